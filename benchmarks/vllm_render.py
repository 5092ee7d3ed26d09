"""The time that vLLM takes to render a chat request, with the plugin off and on.

Run it in vLLM's environment: `python -m benchmarks.vllm_render PHOTOS`. It needs no GPU and no
weights, and starts no engine. Each side is a process with vLLM's renderer, and they take turns.
"""

import argparse
import asyncio
import base64
import hashlib
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
import zlib
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.inputs import workloads
from vispipe.base.threads import cores
from vispipe.integrations import vllm_plugin

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
}
_QWEN_TEMPLATE = (
    "{% for message in messages %}{% for part in message['content'] %}"
    "{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endfor %}"
)
_WARM_UP_ROUNDS = 2
# The workload, the number of images in a request, and whether that request was sent before.
_CASES = {
    "A new JPEG": ("1920x1080", 1, False),
    "Eight new JPEGs": ("1920x1080", 8, False),
    "A JPEG sent again": ("1920x1080", 1, True),
    "A new PNG": ("screens", 1, False),
    "A PNG sent again": ("screens", 1, True),
}


def download(model: str) -> str:
    """Return a folder with a model's files, but for its weights."""
    from huggingface_hub import snapshot_download

    return snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.jinja"])


def write_qwen2_vl(folder: Path) -> str:
    """Save transformers' Qwen2-VL processor for up to 12.8 MP, with a tokenizer of a few words."""
    import tokenizers
    import transformers

    names = "vision_start", "vision_end", "image_pad", "video_pad"
    words = ["?", *(f"<|{name}|>" for name in names)]
    vocabulary = tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}, unk_token="?")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(vocabulary), additional_special_tokens=words[1:]
    )
    images = transformers.Qwen2VLImageProcessor(
        size={"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 16384}
    )
    clips = transformers.Qwen2VLVideoProcessor()
    processor = transformers.Qwen2VLProcessor(images, tokenizer, clips, _QWEN_TEMPLATE)
    processor.save_pretrained(folder)
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    transformers.Qwen2VLConfig(
        architectures=["Qwen2VLForConditionalGeneration"],
        text_config={"rope_parameters": rope},
        vision_start_token_id=1,
        vision_end_token_id=2,
        image_token_id=3,
        video_token_id=4,
        dtype="bfloat16",
    ).save_pretrained(folder)
    return str(folder)


def new_renderer(folder: str, **options: Any) -> Any:
    """Return what a server turns requests into tokens and tensors with. This loads the plugins."""
    from vllm.config import VllmConfig
    from vllm.engine.arg_utils import EngineArgs
    from vllm.renderers.registry import renderer_from_config

    model = EngineArgs(folder, **options).create_model_config()
    return renderer_from_config(VllmConfig(model_config=model))


def data_url(file: bytes) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(file).decode()}"


def chat(urls: list[str]) -> list[dict[str, Any]]:
    images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*images, {"type": "text", "text": "What is it?"}]}]


def summary(prompt: Any) -> tuple[Any, ...]:
    """Return a prompt's tokens, its cache keys, and a digest of each tensor that is not cached."""
    import torch

    def digest(tensor: Any) -> tuple[Any, ...]:
        bits = tensor.flatten().contiguous().view(torch.uint8).numpy()
        return str(tensor.dtype), tuple(tensor.shape), hashlib.sha256(bits).hexdigest()

    tensors = [
        item and {name: digest(tensor) for name, tensor in item.get_data().items()}
        for items in prompt["mm_kwargs"].values()
        for item in items
    ]
    return prompt["prompt_token_ids"], prompt["mm_hashes"], tensors


_renderer = cache(new_renderer)
_loop = cache(asyncio.new_event_loop)


def _switch(value: str, keeps_processors: bool) -> None:
    os.environ["VISPIPE_VLLM"] = value
    if keeps_processors:
        vllm_plugin._accelerate_processors = lambda device: None


def _render(folder: str, files: list[bytes]) -> tuple[float, float, Any]:
    """Return the seconds, the CPU seconds of all threads, and the summary of one request."""
    from vllm.renderers import ChatParams

    renderer = _renderer(folder)
    messages = chat([data_url(file) for file in files])
    start, cpu_start = time.perf_counter(), time.process_time()
    _, [prompt] = _loop().run_until_complete(renderer.render_chat_async([messages], ChatParams()))
    return time.perf_counter() - start, time.process_time() - cpu_start, summary(prompt)


def _lines(name: str, folder: str, photos: Path, rounds: int, sides: list[Any]) -> Iterator[str]:
    serial = itertools.count()
    for case, (workload, count, is_repeated) in _CASES.items():
        pool = itertools.cycle(workloads.build(photos, workload))
        times: list[list[tuple[float, float]]] = [[], []]
        for turn in range(_WARM_UP_ROUNDS + rounds):
            files = [_marked(next(pool), next(serial)) for _ in range(count)]
            summaries = []
            for index in (turn % 2, 1 - turn % 2):
                for _ in range(1 + is_repeated):
                    wall, cpu, result = sides[index].submit(_render, folder, files).result()
                times[index].append((wall, cpu))
                summaries.append(result)
            if summaries[0] != summaries[1]:
                raise SystemExit(f"wrong output, so no figure: {name}, {case}")
        (off, off_cpu), (on, on_cpu) = (
            [1000 * statistics.median(clock) for clock in zip(*side[_WARM_UP_ROUNDS:], strict=True)]
            for side in times
        )
        figures = f"{off:.1f} | {on:.1f} | {off / on:.2f}x | {off_cpu:.1f} | {on_cpu:.1f}"
        yield f"| {name} | {case} | {figures} |"


def _marked(file: bytes, number: int) -> bytes:
    """Return the file with a number in a comment, so that no cache has seen it."""
    body = b"n\0%08d" % number
    if file.startswith(b"\xff\xd8"):
        return file[:2] + b"\xff\xfe" + (len(body) + 2).to_bytes(2) + body + file[2:]
    chunk = b"tEXt" + body
    return file[:33] + len(body).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) + file[33:]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vllm_render", description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of .jpg photographs")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument(
        "--connector-only", action="store_true", help="as for a processor that is not supported"
    )
    arguments = parser.parse_args()
    smolvlm = download(SMOLVLM)
    os.environ.update(ENVIRONMENT, VLLM_LOGGING_LEVEL="WARNING")
    packages = ("vllm", "torch", "transformers", "pillow")
    print(f"{cores()} cores;", ", ".join(f"{p} {metadata.version(p)}" for p in packages))
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(1, spawn, _switch, ("0", False)) as off,
        ProcessPoolExecutor(1, spawn, _switch, ("1", arguments.connector_only)) as on,
    ):
        qwen2_vl = off.submit(write_qwen2_vl, Path(scratch)).result()
        print("\n| Processor | Request | Off, ms | On, ms | Gain | Off, CPU ms | On, CPU ms |")
        print("|---|---|--:|--:|--:|--:|--:|")
        for name, folder in {"Qwen2-VL": qwen2_vl, "SmolVLM": smolvlm}.items():
            for line in _lines(name, folder, arguments.photos, arguments.rounds, [off, on]):
                print(line, flush=True)


if __name__ == "__main__":
    main()
