"""Real traffic: files of every size and format, lone large files, and a request's neighbours.

These run on the GPU if there is one, and else on the CPU back end beside Pillow.
"""

import statistics
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any
from unittest import mock

import torch
from transformers import Qwen2VLImageProcessor

import vispipe
from benchmarks.inputs import workloads
from benchmarks.inputs.traffic_files import Setup, build
from benchmarks.library import images, pillow_peer, service
from benchmarks.library.images import POOL, RATE, check, new_sizes, pillow_rgb
from benchmarks.measure import Row, median, require

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PASSES = 4  # over a workload in one `map`, so that its start and its end count for little
_NOT_IN_NVIMAGECODEC = ("AVIF", "GIF")
_NEIGHBOURS, _SECONDS, _ROUNDS = 4, 2, 3


@cache
def reference(setup: Setup, name: str) -> torch.Tensor:
    return torch.cat(list(POOL.map(lambda data: images.hugging_face([data]), build(setup, name))))


def batches(pipe: vispipe.Pipeline, files: list[bytes], size: int) -> Iterator[vispipe.Batch]:
    return pipe.map(files * PASSES, size, "raise")


def drain(pipe: vispipe.Pipeline, files: list[Any], size: int) -> None:
    for _ in batches(pipe, files, size):
        pass


def checked_files(pipe: vispipe.Pipeline, setup: Setup, name: str, size: int) -> list[bytes]:
    """Return a workload, once `map` has given the reference's tensors for it."""
    files = build(setup, name)
    outputs = [batch.torch()["pixel_values"].cpu() for batch in pipe.map(files, size, "raise")]
    require(torch.equal(torch.cat(outputs), reference(setup, name)), f"{name} differs")
    return files


def _in_processes(files: list[bytes]) -> tuple[str, float]:
    with pillow_peer.processes([partial(pillow_rgb, data) for data in files]) as (count, run):
        return f"Pillow in {count} processes", len(files) / median(run)


@cache
def _peers(setup: Setup, name: str) -> list[tuple[str, float]]:
    """Return the name and the images a second of each of a workload's peers."""
    files = build(setup, name)
    can_decode = DEVICE == "cuda" and name not in _NOT_IN_NVIMAGECODEC
    if can_decode and (decode := images.nvimagecodec(files)):
        return [("decoding alone, nvImageCodec", len(files) / median(decode))]
    peers = [_in_processes(files)]
    if name == "AVIF":  # by default, each process starts a thread on every core
        with mock.patch("PIL.AvifImagePlugin.DEFAULT_MAX_THREADS", 1):
            peer, rate = _in_processes(files)
        peers.append((f"{peer} of one thread", rate))
    return peers


def mapped(name: str, batch_size: int, setup: Setup) -> Iterator[Row]:
    size = setup.scaled(batch_size)
    with vispipe.Pipeline("clip", DEVICE) as pipe:
        files = checked_files(pipe, setup, name, size)
        print(f"{name}: {len(files)} files of {sum(map(len, files)) / len(files) / 1000:.0f} kB")
        with new_sizes():
            rate = PASSES * len(files) / median(partial(drain, pipe, files, size))
    for peer in _peers(setup, name):
        yield Row(f"{name}, `map` in batches of {size}", RATE, rate, *peer)


def _expected(preset: str, data: bytes) -> torch.Tensor:
    if preset == "clip":
        return images.hugging_face([data])
    outputs = Qwen2VLImageProcessor()([pillow_rgb(data)], return_tensors="pt")
    return outputs["pixel_values"].to(torch.bfloat16)


def lone(name: str, preset: str, setup: Setup) -> Iterator[Row]:
    """Yield the median over a few files of each one's median."""
    ours, theirs = [], []
    with vispipe.Pipeline(preset, DEVICE) as pipe:
        for data in build(setup, name):
            batch = pipe([data])
            check(batch, _expected(preset, data))
            print(f"{name}: {len(data) / 1000:.0f} kB, {batch.timings['routes']}")
            with new_sizes():
                ours.append(1000 * median(partial(pipe, [data]), 0.1))
            decode = images.nvimagecodec([data]) if DEVICE == "cuda" else None
            theirs.append(1000 * median(decode or partial(pillow_rgb, data), 0.1))
    peer = f"decoding alone, {'nvImageCodec' if decode else 'Pillow'}"
    yield Row(
        f"one {name} to `{preset}`", "ms", statistics.median(ours), peer, statistics.median(theirs)
    )


def _beside_neighbours(
    pipe: vispipe.Pipeline, small: list[bytes], large: list[bytes], count: int
) -> tuple[float, float]:
    """Return a small request's p99 in milliseconds, and the requests a second of its neighbours."""
    is_over = threading.Event()

    def neighbour(number: int) -> int:
        sent = 0
        while not is_over.is_set():
            data = large[(number * len(large) // count + sent) % len(large)]
            pipe.submit(data).result().torch()
            sent += 1
        return sent

    def request(index: int) -> None:
        pipe.submit(small[index]).result().torch()

    with ThreadPoolExecutor(_NEIGHBOURS) as pool:
        sent = pool.map(neighbour, range(count))
        try:
            _, _, p99 = service.load(request, 1, _SECONDS)
        finally:
            is_over.set()
        return p99, sum(sent) / _SECONDS


def neighbours(setup: Setup) -> Iterator[Row]:
    """Each client sends one file at a time through `submit`, and waits for its tensor."""
    small, large = workloads.build(setup.folder, "web"), build(setup, "tail")
    with vispipe.Pipeline("clip", DEVICE) as pipe:
        expected = torch.cat([images.reference(setup.folder, "web"), reference(setup, "tail")])
        for index, data in enumerate(small + large):
            check(pipe.submit(data).result(), expected[index : index + 1])
        with new_sizes():
            # They take turns, since the host's speed drifts.
            rounds = [
                [_beside_neighbours(pipe, small, large, count) for count in (0, _NEIGHBOURS)]
                for _ in range(_ROUNDS)
            ]
    (alone, _), (p99, rate) = torch.tensor(rounds).median(dim=0).values.tolist()
    yield Row(
        f"p99 of a web request beside {_NEIGHBOURS} clients of tail", "ms", p99, "alone", alone
    )
    yield Row("those clients together", RATE, rate)


GROUPS = {
    "tail": partial(mapped, "tail", 256),
    "tail_64": partial(mapped, "tail", 64),
    "tail_baseline": partial(mapped, "tail, baseline", 256),
    "photographs": partial(mapped, "photographs, 25% progressive", 256),
    "avif": partial(mapped, "AVIF", 256),
    "tiff": partial(mapped, "TIFF (LZW)", 256),
    "gif": partial(mapped, "GIF", 256),
    "webp": partial(mapped, "lossy WebP", 256),
    "png_fhd": partial(lone, "1920x1080 PNG", "qwen2-vl"),
    "png_12mp": partial(lone, "4032x3024 PNG", "clip"),
    "screenshot_fhd": partial(lone, "1920x1080 screenshot", "qwen2-vl"),
    "screenshot_12mp": partial(lone, "4032x3024 screenshot", "clip"),
    "progressive_fhd": partial(lone, "1920x1080 progressive JPEG", "clip"),
    "neighbours": neighbours,
}
