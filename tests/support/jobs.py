"""Inputs for batch jobs, and a reader of their output that uses only json and safetensors."""

import io
import json
import os
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from support import ROOT, assert_same_bits, child_environment, encode, noise
from vispipe.sources.kinds import file_kind
from vispipe.sources.selection import Selection

IMAGES = Selection(file_kind("image"))
# It pads to each batch's largest image, so a wrong batch boundary shows in the tensors.
PADDED = """
stages = [{ op = "normalize", divisor = 255, mean = 0.5 }, { op = "pad" }]
output.extra = { size = "original_size", mask = "pixel_mask" }
"""
PIXELS = 'stages = []\noutput = { layout = "hwc", dtype = "u8" }'


def pictures(count, bad=(), side=(4, 24)):
    """PNG files of many sizes by name. Those at the places in `bad` are not images."""
    rng = np.random.default_rng(count)
    return {
        f"{n:04}.png": b"text" if n in bad else encode(noise(rng, *rng.integers(*side, 2)), "PNG")
        for n in range(count)
    }


def put(folder, files):
    for name, data in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.encode() if isinstance(data, str) else data)


def tar_of(files, compression=""):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


def zip_of(files, compression=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def table_of(columns, kind="parquet", rows=None, **options):
    """A Parquet file, or an Arrow "file" or "stream", with `rows` in each group or batch."""
    pa, buffer = pytest.importorskip("pyarrow"), io.BytesIO()
    table = pa.table(columns)
    if kind == "parquet":
        pytest.importorskip("pyarrow.parquet").write_table(table, buffer, rows, **options)
    else:
        with getattr(pa.ipc, f"new_{kind}")(buffer, table.schema) as writer:
            writer.write_table(table, rows)
    return buffer.getvalue()


def data_sets(folder, count, bad=(3, 4, 11)):
    """The same images as a table and as WebDataset samples, each with its number as `cls`."""
    files, members = pictures(count, bad), {}
    for number, (name, data) in enumerate(files.items()):
        pair = [(name, data), (name.replace("png", "cls"), b"%d" % number)]
        members |= pair[:: 1 if number % 3 else -1]
    table = table_of({"image": list(files.values()), "cls": range(count)}, rows=7)
    put(folder, {"c.toml": PADDED, "t.parquet": table, "w.tar": tar_of(members)})
    return ["c.toml", "t.parquet", "w.tar", "--keep", "cls", "--batch-size", "4", "--device", "cpu"]


def mixed_job(folder, count=23):
    """Loose files on both sides of two archives, some of them bad. Gives `run`'s arguments."""
    files = pictures(count, bad=(3, 4, 11))
    put(folder / "in", files)
    put(folder, {"c.toml": PADDED, "a.tar": tar_of(files), "b.zip": zip_of(pictures(6))})
    return ["c.toml", "in", "a.tar", "b.zip", "in/0000.png", "--batch-size", "4", "--device", "cpu"]


def lines(folder):
    return [json.loads(line) for line in Path(folder, "manifest.jsonl").read_bytes().splitlines()]


def labels(folder):
    return [line.get("columns") for line in lines(folder)]


def snapshot(folder):
    return {
        str(x.relative_to(folder)): x.read_bytes() for x in Path(folder).rglob("*") if x.is_file()
    }


def keep_lines(folder, count, tail=b""):
    manifest = Path(folder, "manifest.jsonl")
    manifest.write_bytes(b"".join(manifest.read_bytes().splitlines(True)[:count]) + tail)


def sources(folder):
    return [line["source"] for line in lines(folder)]


def results(folder):
    """Each source with its tensors or its error. The folder must hold nothing besides."""
    entries, shards, used = [], {}, {}
    for line in lines(folder):
        if shard := line.get("shard"):
            if shard not in shards:
                shards[shard] = load_file(Path(folder, shard))
            tensors = {
                name: shards[shard][name][slice(*rows)] for name, rows in line["rows"].items()
            }
            for name, rows in tensors.items():
                used[shard, name] = used.get((shard, name), 0) + len(rows)
        entries.append((line["source"], tensors if shard else line["error"]))
    assert used == {(shard, name): len(a) for shard in shards for name, a in shards[shard].items()}
    assert set(os.listdir(folder)) == {"job.json", "manifest.jsonl", *shards}
    return entries


def assert_same_results(actual, expected):
    assert [source for source, _ in actual] == [source for source, _ in expected]
    for (source, tensors), (_, other) in zip(actual, expected, strict=True):
        if isinstance(other, str):
            assert tensors == other
        else:
            assert set(tensors) == set(other)
            for name in other:
                assert_same_bits(tensors[name], other[name], source)


def start(folder, *arguments, program=("-m", "vispipe"), verb="run", **options):
    """Start a job in a process of its own."""
    command = [sys.executable, *map(str, [*program, verb, *arguments])]
    options.setdefault("env", child_environment())
    return subprocess.Popen(
        command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def paused(folder, count, *arguments, **options):
    """Start a job, and return it held still at `count` inputs. `communicate` lets it go on."""
    program = (ROOT / "tests/scenarios/paused_job.py", count)
    process = start(folder, *arguments, program=program, stdin=subprocess.PIPE, **options)
    assert process.stdout.readline() == "paused\n", process.communicate()
    return process


def recorded(folder):
    """How many lines the manifest has so far."""
    path = Path(folder, "manifest.jsonl")
    return path.read_bytes().count(b"\n") if path.exists() else 0
