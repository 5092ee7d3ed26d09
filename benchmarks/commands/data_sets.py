"""`vispipe run` over Parquet files, beside the same images as loose files in the page cache.

It works in the folder for temporary files (TMPDIR), which needs 8 GB on a GPU.
"""

import io
import os
import shutil
import statistics
import tempfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from PIL import Image

import vispipe
from benchmarks.commands.job import measured, write_files
from benchmarks.inputs import workloads
from benchmarks.library.images import RATE
from benchmarks.measure import Row, once, require

_ROUNDS = 3
# Its output is so small that the disk cannot hide the time to read the inputs.
_THUMBNAILS = 'stages = [{ op = "resize", size = [32, 32] }]\noutput.dtype = "u8"'
_GROUPS = {"groups of 100": 100, "one row group": 1 << 20}  # as datasets and as pyarrow write


def _distinct(jpegs: list[bytes], count: int) -> list[bytes]:
    """Each with a comment of its own, or Parquet's dictionary would store only the first few."""
    return [b"\xff\xd8\xff\xfe\0\x0a%08d" % n + jpegs[n % len(jpegs)][2:] for n in range(count)]


def _write_table(path: Path, jpegs: list[bytes], group: int) -> Path:
    import pyarrow as pa  # the other groups do without it
    import pyarrow.parquet as pq

    pieces = [jpegs[start : start + 1024] for start in range(0, len(jpegs), 1024)]
    images = pa.chunked_array([[{"bytes": data, "path": ""} for data in part] for part in pieces])
    with open(path, "wb") as file:
        pq.write_table(pa.table({"image": images, "id": range(len(jpegs))}), file, group)
        file.flush()
        os.fsync(file)  # or the disk would be busy with it during the timing
    return path


def _run(config: str, source: Path, device: str) -> tuple[float, float, list[int]]:
    """The rate, the peak megabytes, and a checksum of each input's tensor."""
    out, keep = source.with_name("out"), ["--keep", "id"] * source.is_file()
    summary, megabytes = measured(config, source, "-o", out, "--device", device, *keep)
    sums = []
    for number, (name, tensors, kept) in enumerate(vispipe.read_output(out, columns=True)):
        require(kept == ({"id": number} if keep else {}), f"{name} has another's id")
        sums.append(zlib.crc32(tensors["pixel_values"].tobytes()))
    shutil.rmtree(out)
    return summary["images_per_second"], megabytes, sums


def _speed(web: list[bytes], scratch: Path, small: str, device: str) -> Iterator[Row]:
    jpegs = _distinct(web, 2_000 if device == "cpu" else 10_000)
    write_files(jpegs, scratch / "loose")
    sources = {"loose files": scratch / "loose"}
    for name, group in _GROUPS.items():
        sources[name] = _write_table(scratch / f"{group}.parquet", jpegs, group)
    for label, config in {"`clip`": "clip", "32x32": small}.items():
        *_, expected = _run(config, sources["loose files"], device)  # it fills the caches too
        rates: dict[str, list[float]] = {name: [] for name in sources}
        for _ in range(_ROUNDS):  # in turn, since a disk's speed drifts
            for name, source in sources.items():
                rate, _, sums = _run(config, source, device)
                require(sums == expected and len(sums) == len(jpegs), f"{name} gives other tensors")
                rates[name].append(rate)
        loose = statistics.median(rates.pop("loose files"))
        for name, its_rates in rates.items():
            measure = f"{label}, {len(jpegs):,} web rows, {name}"
            yield Row(measure, RATE, statistics.median(its_rates), "loose files", loose)


def _reader(web: list[bytes], scratch: Path, small: str, device: str) -> Iterator[Row]:
    jpegs = _distinct(web, 10_000)
    expected = sum(map(len, jpegs))

    def drain(table: Path) -> None:
        size = sum(len(item.content) for item in vispipe.read(table, keep=["id"]))
        require(size == expected, "a row is missing")

    for name, group in _GROUPS.items():
        table = _write_table(scratch / f"{group}.parquet", jpegs, group)
        seconds = statistics.median(once(partial(drain, table)) for _ in range(_ROUNDS))
        yield Row(f"`read` alone, {len(jpegs):,} web rows, {name}", RATE, len(jpegs) / seconds)


def _memory(web: list[bytes], scratch: Path, small: str, device: str) -> Iterator[Row]:
    jpegs = []
    for data in web:
        Image.open(io.BytesIO(data)).resize((96, 96)).save(file := io.BytesIO(), "JPEG", quality=90)
        jpegs.append(file.getvalue())
    for name, group in _GROUPS.items():
        for count in (2_000, 20_000, 200_000):
            table = _write_table(scratch / "small.parquet", _distinct(jpegs, count), group)
            _, megabytes, sums = _run(small, table, device)
            require(sums == [sums[n % len(jpegs)] for n in range(count)], "a row is out of place")
            yield Row(f"Peak memory, {count:,} rows of 96x96, {name}", "MB", megabytes)


def parquet(folder: Path) -> Iterator[Row]:
    yield from _rows_of([_reader, _speed], folder)


def parquet_memory(folder: Path) -> Iterator[Row]:
    yield from _rows_of([_memory], folder)


def _rows_of(parts: list[Callable[..., Iterator[Row]]], folder: Path) -> Iterator[Row]:
    device, web = "cuda" if torch.cuda.is_available() else "cpu", workloads.build(folder, "web")
    with tempfile.TemporaryDirectory() as scratch:
        (small := Path(scratch, "small.toml")).write_text(_THUMBNAILS)
        for part in parts:
            yield from part(web, Path(scratch), str(small), device)
