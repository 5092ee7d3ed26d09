"""Has a real vLLM prepare requests with the plugin off and on, and compares the results.

`make test-vllm` runs this. It needs no GPU and no weights, since requests are only rendered. A
server shows what clients see, and a renderer in this process shows what is decoded.
"""

import asyncio
import base64
import functools
import http.server
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from pathlib import Path
from unittest import mock

import msgspec
from PIL import Image, ImageFile

from vispipe.decode.image import pictures
from vispipe.integrations import vllm_plugin

ROOT = Path(__file__).parents[2]
sys.path += [str(ROOT), str(ROOT / "tests" / "support")]

from served_files import DAMAGED, OTHER, PLAIN, saved  # noqa: E402

from benchmarks import vllm_render  # noqa: E402
from benchmarks.vllm_render import chat, data_url, summary  # noqa: E402

PORT, FILES_PORT = 8123, 8124
SAMPLES = ROOT / "sample_images"
LIMITS = {"VLLM_MAX_IMAGE_PIXELS": "1000000", "VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES": "9000000"}
LARGE, TOO_LARGE = (saved(Image.new("RGB", (side, 1000)), "PNG") for side in (1000, 1001))
FILES = PLAIN | OTHER | DAMAGED


def sample(name):
    return data_url((SAMPLES / name).read_bytes())


# The URLs of each request to the server, and whether it must be refused.
REQUESTS = [
    ([sample("coffee.jpg")], False),
    ([sample("chelsea.jpg"), sample("coffee.jpg"), sample("astronaut.jpg")], False),
    ([f"http://127.0.0.1:{FILES_PORT}/coffee.jpg"], False),
    ([f"http://localhost:{FILES_PORT}/coffee.jpg"], True),
    ([(SAMPLES / "chelsea.jpg").resolve().as_uri()], False),
    ([(ROOT / "README.md").resolve().as_uri()], True),
    ([sample("coffee.jpg"), data_url(DAMAGED["cut JPEG"])], True),
    ([data_url(DAMAGED["no image"])], True),
    ([data_url(TOO_LARGE)], True),
    ([data_url(LARGE)], False),
    ([data_url(LARGE)] * 3, True),  # over the request's budget, although it is cached
]


def request(folder, urls):
    """Return the status, and the error or else the tokens, the cache keys and the tensors."""
    body = json.dumps({"model": folder, "messages": chat(urls)}).encode()
    url = f"http://127.0.0.1:{PORT}/v1/chat/completions/render"
    call = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(call, timeout=300) as response:
            answer = json.load(response)
    except urllib.error.HTTPError as error:
        return error.code, without_addresses(error.read().decode())
    features = answer["features"]
    # The order of an image's fields varies from one process to the next.
    items = [msgspec.msgpack.decode(base64.b64decode(x)) for x in features["kwargs_data"]["image"]]
    assert min(len(msgspec.msgpack.encode(item)) for item in items) > 1_000_000  # it has the pixels
    return 200, answer["token_ids"], features["mm_hashes"], items


def without_addresses(message):
    return re.sub(r"0x\w+", "", message)


def is_listening():
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", PORT)) == 0


def serve(folder, switch):
    """Return the server's answers, and all that it has logged."""
    command = [Path(sys.executable).with_name("vllm"), "launch", "render", folder]
    command += ["--host", "127.0.0.1", "--port", str(PORT), "--allowed-media-domains", "127.0.0.1"]
    command += ["--allowed-local-media-path", SAMPLES]
    environment = os.environ | {"VISPIPE_VLLM": switch, "PYTHONUNBUFFERED": "1"}
    with tempfile.NamedTemporaryFile() as log:
        with subprocess.Popen(command, env=environment, stdout=log, stderr=log) as server:
            try:
                while "Application startup complete" not in (text := Path(log.name).read_text()):
                    assert server.poll() is None, text
                    time.sleep(0.2)
                while server.poll() is None and not is_listening():  # it says so a moment too soon
                    time.sleep(0.05)
                answers = [request(folder, urls) for urls, _ in REQUESTS]
            finally:
                server.terminate()
        return answers, Path(log.name).read_text()


def compare_servers(folder):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=SAMPLES)
    with http.server.HTTPServer(("127.0.0.1", FILES_PORT), handler) as files:
        threading.Thread(target=files.serve_forever, daemon=True).start()
        (theirs, off), (ours, on) = serve(folder, ""), serve(folder, "1")
        files.shutdown()
    assert "vispipe stands in" not in off and "vispipe decodes" not in off, off
    assert "vispipe stands in" in on and "vispipe decodes images" in on, on
    assert "runs without vispipe" not in on, on
    for index, (_, is_refused) in enumerate(REQUESTS):
        assert theirs[index][0] == (400 if is_refused else 200), (index, theirs[index][:2])
        assert ours[index] == theirs[index], (index, ours[index][:2])
    print("A server's tokens, tensors and errors are equal with the plugin off and on.")


def render(renderer, messages, loop, **options):
    """Return a request's summary, or its error. Without a `loop`, render it as `LLM.chat` does."""
    from vllm.renderers import ChatParams

    extras = {"prompt_extras": options}
    try:
        if loop is None:
            _, [prompt] = renderer.render_chat([messages], ChatParams(), **extras)
        else:
            rendering = renderer.render_chat_async([messages], ChatParams(), **extras)
            _, [prompt] = loop.run_until_complete(rendering)
    except Exception as error:
        # Offline and with no cache, a damaged file is found within the processor's call.
        while error.__cause__ and str(error).startswith("Failed to apply"):
            error = error.__cause__
        return type(error), without_addresses(str(error))
    return summary(prompt)


def render_all(folder, loop, **engine_options):
    """Return the result of each request to a new renderer."""
    renderer = vllm_render.new_renderer(folder, **engine_options)
    options = {
        "new": {},
        "again": {},
        "smaller": {"mm_processor_kwargs": {"max_pixels": 3136}},
        "on red": {"media_io_kwargs": {"image": {"rgba_background_color": [255, 0, 0]}}},
        "as stored": {"media_io_kwargs": {"image": {"image_mode": None}}},
    }
    results = {
        (name, how): render(renderer, chat([data_url(data)]), loop, **options[how])
        for name, data in FILES.items()
        for how in options
    }
    together = chat([data_url(data) for data in (PLAIN | OTHER).values()])
    results["all"] = render(renderer, together, loop, mm_processor_kwargs={"min_pixels": 9000})
    frames = ",".join([base64.b64encode(PLAIN["JPEG turned by 6"]).decode()] * 4)
    clip = {"type": "video_url", "video_url": {"url": f"data:video/jpeg;base64,{frames}"}}
    results["clip"] = render(renderer, [{"role": "user", "content": [clip]}], loop)
    for key in ("all", "clip", *((name, how) for name in PLAIN for how in options)):
        assert isinstance(results[key][0], list), (key, results[key])
    return results


def count_decodes(renderer, files, loop):
    """Return how often vispipe and Pillow decode for a request."""
    load = ImageFile.ImageFile.load
    with (
        mock.patch.object(pictures, "decode", wraps=pictures.decode) as ours,
        mock.patch.object(ImageFile.ImageFile, "load", autospec=True, side_effect=load) as pillows,
    ):
        assert isinstance(render(renderer, chat([*map(data_url, files)]), loop)[0], list)
    return ours.call_count, pillows.call_count


def compare_renderers(folder):
    loop = asyncio.new_event_loop()

    def render_in_each_way():
        ways = [(way, size) for way in (loop, None) for size in (4, 0)]
        return [render_all(folder, way, mm_processor_cache_gb=size) for way, size in ways]

    def assert_unchanged():
        for way, (ours, theirs) in enumerate(zip(render_in_each_way(), expected, strict=True)):
            for key in theirs:
                assert ours[key] == theirs[key], (way, key, ours[key], theirs[key])

    expected = render_in_each_way()
    vllm_plugin._install_connector()  # alone, as for a processor that vispipe does not take
    assert_unchanged()
    vllm_plugin._accelerate_processors("cpu")
    assert_unchanged()
    renderer = vllm_render.new_renderer(folder)
    for way in (loop, None):
        renderer.clear_mm_cache()
        assert count_decodes(renderer, PLAIN.values(), way) == (len(PLAIN), 0)
        assert count_decodes(renderer, OTHER.values(), way)[1] > 0
        assert count_decodes(renderer, (PLAIN | OTHER).values(), way) == (0, 0)
    print(f"So are a renderer's for {len(FILES)} kinds of file, and no cached one is decoded.")


def compare(folder):
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    compare_servers(folder)
    with tempfile.TemporaryDirectory() as scratch:
        compare_renderers(vllm_render.write_qwen2_vl(Path(scratch)))


if __name__ == "__main__" and sys.argv[1:]:
    compare(sys.argv[1])
elif __name__ == "__main__":
    folder = vllm_render.download(vllm_render.SMOLVLM)
    # vLLM itself runs with no network but loopback.
    isolated = ["unshare", "--net", "--map-root-user", sys.executable, __file__, folder]
    local = {"no_proxy": "127.0.0.1,localhost", "VISPIPE_VLLM": ""}
    environment = os.environ | vllm_render.ENVIRONMENT | LIMITS | local
    sys.exit(subprocess.run(isolated, env=environment).returncode)
