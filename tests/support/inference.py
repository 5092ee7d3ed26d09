"""Small jobs of `vispipe infer`, and checks of their results that use only pyarrow and Pillow."""

import io
import json
import os
import sys
import uuid
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support.jobs import lines, put

pq = pytest.importorskip("pyarrow.parquet")

CONFIG = """
stages = [{ op = "pad" }]
output = { layout = "hwc", dtype = "u8" }
"""
# The first pixel depends on no padding, so Pillow can tell every answer.
MODULE = """
import os
import numpy as np

def model(batch):
    pixels = batch.numpy()["pixel_values"]
    {body}
"""
CORNER = 'return {"corner": pixels[:, 0, 0].astype(np.float32)}'


def function(monkeypatch, body=CORNER, name=None):
    """Write a module whose function has this body, and return the arguments that name it."""
    name = name or f"model_{uuid.uuid4().hex}"
    put(".", {f"{name}.py": MODULE.format(body=body), "corner.toml": CONFIG})
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return [f"{name}:model", "--config", "corner.toml", "--device", "cpu", "--batch-size", "4"]


def corner(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))[0, 0].tolist()


def files_of(folder):
    return sorted(Path(folder, "results").glob("*"))


def readable(folder):
    """The rows at this moment. Every file is whole, they have one schema, and no source repeats."""
    tables = [pq.read_table(file) for file in files_of(folder)]
    assert all(table.schema == tables[0].schema for table in tables)
    rows = [row for table in tables for row in table.to_pylist()]
    assert len({row["source"] for row in rows}) == len(rows)
    if tables:
        assert pq.read_table(Path(folder, "results")).to_pylist() == rows
    return rows


def rows_of(folder):
    """The rows of a job that has ended, which must agree with its manifest."""
    rows = readable(folder)
    places = []
    for file in files_of(folder):
        crc = zlib.crc32(file.read_bytes())
        count = pq.read_metadata(file).num_rows
        places += [(f"results/{file.name}", crc, row) for row in range(count)]
    successes = [line for line in lines(folder) if "error" not in line]
    assert [(line["shard"], line["crc32"], line["row"]) for line in successes] == places
    names = [line["source"].encode(errors="backslashreplace").decode() for line in successes]
    assert [row["source"] for row in rows] == names
    assert set(os.listdir(folder)) == {"job.json", "manifest.jsonl", "results"}
    return rows


def summary(cli, *arguments, code=None):
    actual, out, err = cli("infer", *arguments, "--json")
    assert actual == code if code is not None else actual in (0, 1), err
    return json.loads(out)
