"""`vispipe run` over files on disk, beside the slower of the library and the disk.

It works in the folder for temporary files (TMPDIR), which needs 10 GB on a GPU.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import vispipe
from benchmarks.inputs import workloads
from benchmarks.library.images import RATE, reference
from benchmarks.measure import Row, once, require

_ROUNDS = 3
_WRITERS = (1, 4, 8, 16)
# A child's peak memory starts at its parent's, so a small process stands between.
_MEASURED = """
import resource, subprocess, sys
code = subprocess.call(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(code)
"""


class _Run(NamedTuple):
    rate: float
    rate_with_start: float
    megabytes: float
    shard_sizes: list[int]


def write_files(jpegs: list[bytes], folder: Path) -> list[str]:
    files = [folder / f"{n:06}.jpg" for n in range(len(jpegs))]
    folder.mkdir()
    for file, data in zip(files, jpegs, strict=True):
        file.write_bytes(data)
    os.sync()  # or the disk would be busy with them during the timing
    return list(map(str, files))


def measured(*arguments: object, verb: str = "run") -> tuple[dict[str, Any], float]:
    """The summary of a job, and its peak memory in megabytes."""
    command = [sys.executable, "-m", "vispipe", verb, *map(str, arguments), "--json"]
    done = subprocess.run(
        [sys.executable, "-c", _MEASURED, *command], capture_output=True, text=True
    )
    require(done.returncode == 0, done.stderr)
    summary, kilobytes = map(json.loads, done.stdout.splitlines())
    return summary, kilobytes / 1024


def _build(photos: Path, folder: Path, count: int) -> list[str]:
    web = workloads.build(photos, "web")
    return write_files([web[number % len(web)] for number in range(count)], folder)


def _run(photos: Path, files: list[str], device: str, out: Path) -> _Run:
    start = time.perf_counter()
    summary, megabytes = measured("clip", os.path.dirname(files[0]), "-o", out, "--device", device)
    seconds = time.perf_counter() - start
    _check(photos, files, out)
    sizes = [path.stat().st_size for path in sorted(out.glob("shard-*"))]
    shutil.rmtree(out)
    return _Run(summary["images_per_second"], len(files) / seconds, megabytes, sizes)


def _check(photos: Path, files: list[str], out: Path) -> None:
    expected, sources = reference(photos, "web").view(torch.int16).numpy(), []
    for number, (source, tensors) in enumerate(vispipe.read_output(out)):
        bits = tensors["pixel_values"].view(np.int16)[0]
        require(np.array_equal(bits, expected[number % len(expected)]), f"{source} differs")
        sources.append(source)
    require(sources == files, "the manifest does not have each file once, in order")


def _library(pipe: vispipe.Pipeline, files: list[str]) -> float:
    def drain() -> None:
        require(sum(len(batch.indices) for batch in pipe.map(files)) == len(files), "a file failed")

    return len(files) / once(drain)


def _disk_seconds(out: Path, sizes: list[int], threads: int) -> float:
    """Files of these sizes, each synced and then renamed, from memory that is ready."""
    data = memoryview(os.urandom(max(sizes)))

    def write(number: int) -> None:
        with open(partial := out / f"{number}.part", "wb") as file:
            file.write(data[: sizes[number]])
            file.flush()
            os.fsync(file)
        partial.rename(out / str(number))

    def write_all() -> None:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(write, range(len(sizes))))

    out.mkdir()
    seconds = once(write_all)
    shutil.rmtree(out)
    return seconds


def job(folder: Path) -> Iterator[Row]:
    device, counts = (
        ("cuda", (2_000, 20_000)) if torch.cuda.is_available() else ("cpu", (200, 2_000))
    )
    with tempfile.TemporaryDirectory() as scratch, vispipe.Pipeline("clip", device) as pipe:
        few, many = (_build(folder, Path(scratch, str(count)), count) for count in counts)
        out = Path(scratch, "out")
        _library(pipe, few)  # it also fills the cache of kernels
        small, runs, library, disk = _run(folder, few, device, out), [], [], []
        sizes = small.shard_sizes
        writers = min(_WRITERS, key=lambda threads: _disk_seconds(out, sizes, threads))
        for _ in range(_ROUNDS):  # in turn, since a disk's speed drifts
            runs.append(_run(folder, many, device, out))
            library.append(_library(pipe, many))
            disk.append(len(many) / _disk_seconds(out, runs[0].shard_sizes, writers))
    peers = {
        "the library's `map`": statistics.median(library),
        f"the disk, with {writers} writer(s)": statistics.median(disk),
    }
    slower, label = min(peers, key=peers.__getitem__), f"`run`, {len(many):,} web files"
    rate = statistics.median(run.rate for run in runs)
    for peer, theirs in peers.items():
        yield Row(label, RATE, rate, peer + " (the slower)" * (peer == slower), theirs)
    with_start = statistics.median(run.rate_with_start for run in runs)
    yield Row(f"{label}, with the process's start", RATE, with_start, slower, peers[slower])
    yield Row(f"Peak memory, {len(few):,} files", "MB", small.megabytes)
    yield Row(f"Peak memory, {len(many):,} files", "MB", max(run.megabytes for run in runs))
