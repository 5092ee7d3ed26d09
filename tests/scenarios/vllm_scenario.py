"""Has a real vLLM server prepare a request with the plugin off and on, and compares the answers.

`make test-vllm` runs this. It needs no GPU and no weights, since the server only renders requests.
"""

import base64
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import msgspec

MODEL, PORT = "HuggingFaceTB/SmolVLM-256M-Instruct", 8123
SAMPLES = Path(__file__).parents[2] / "sample_images"
QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
LOCAL = {"VLLM_HOST_IP": "127.0.0.1", "no_proxy": "127.0.0.1"}
NO_GPU = {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": ""}


def request(folder, *names):
    images = [base64.b64encode((SAMPLES / name).read_bytes()).decode() for name in names]
    urls = [{"url": f"data:image/jpeg;base64,{image}"} for image in images]
    content = [{"type": "image_url", "image_url": url} for url in urls]
    messages = [{"role": "user", "content": [*content, {"type": "text", "text": "What is it?"}]}]
    body = json.dumps({"model": folder, "messages": messages}).encode()
    url = f"http://127.0.0.1:{PORT}/v1/chat/completions/render"
    call = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    with urllib.request.urlopen(call, timeout=300) as response:
        answer = json.load(response)
    # The order of an image's fields varies from one process to the next.
    items = [
        msgspec.msgpack.decode(base64.b64decode(x))
        for x in answer["features"]["kwargs_data"]["image"]
    ]
    return answer["token_ids"], items


def is_listening():
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", PORT)) == 0


def render(folder, switch):
    """Return the server's answers, and all that it has logged."""
    command = [Path(sys.executable).with_name("vllm"), "launch", "render", folder]
    command += ["--host", "127.0.0.1", "--port", str(PORT)]
    environment, log = os.environ | {"VISPIPE_VLLM": switch, "PYTHONUNBUFFERED": "1"}, ""
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as server:
        try:
            while "Application startup complete" not in log:
                log += (line := server.stdout.readline())
                assert line, log
            while server.poll() is None and not is_listening():  # it says so a moment too soon
                time.sleep(0.05)
            answers = request(folder, "coffee.jpg"), request(folder, "chelsea.jpg", "astronaut.jpg")
        finally:
            server.terminate()
        return answers, log + server.stdout.read()


def compare(folder):
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    (theirs, off), (ours, on) = render(folder, ""), render(folder, "1")
    assert "vispipe stands in" not in off, off
    assert "vispipe stands in" in on and "runs without vispipe" not in on, on
    sizes = [len(msgspec.msgpack.encode(item)) for _, items in theirs for item in items]
    assert len(sizes) == 3 and min(sizes) > 1_000_000, sizes  # the pixels are in the answers
    assert ours == theirs, "the answers differ"
    print("vLLM's tokens and tensors are equal with the plugin off and on.")


if __name__ == "__main__" and sys.argv[1:]:
    compare(sys.argv[1])
elif __name__ == "__main__":
    from huggingface_hub import snapshot_download

    folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.jinja"])
    # vLLM itself runs with no network but loopback.
    isolated = ["unshare", "--net", "--map-root-user", sys.executable, __file__, folder]
    sys.exit(subprocess.run(isolated, env=os.environ | QUIET | LOCAL | NO_GPU).returncode)
