"""`vispipe.read`, with the files that were written and `run` as the oracles."""

import datetime as dt
import io
import os
from pathlib import Path

import numpy as np
import pytest
from support import assert_same_bits, on_cpu, pillow_pixels
from support.jobs import (
    IMAGES,
    PIXELS,
    keep_lines,
    labels,
    lines,
    pictures,
    put,
    table_of,
    tar_of,
    zip_of,
)

import vispipe
from vispipe.sources import entries, kinds

FILES = pictures(4, bad=(2,))
GOOD = FILES["0000.png"]


@pytest.fixture
def run(cli):
    put(".", {"c.toml": PIXELS, "in/cat/a.png": GOOD, "in/dog/b.png": GOOD})
    return lambda *more: cli("run", "c.toml", "--device", "cpu", "-o", "out", *more)


def test_it_gives_what_run_stores(run):
    members = FILES | {"0001.id": b"one"}
    put(".", {"a.tar": tar_of(members), "b.zip": zip_of(FILES), "cut.tar": b"text"})
    put(".", {"t.csv": "id,path\n007,in/cat/a.png\n8,gone.png\n"})
    inputs = ["in", Path("a.tar"), "*.zip", "cut.tar", "gone.png", "t.csv"]
    assert run(*inputs, "--keep", "id")[0] == 1
    stored = iter(vispipe.read_output("out"))
    seen = []
    with vispipe.Pipeline("c.toml", "cpu") as pipe:
        for batch in pipe.map(vispipe.read(iter(inputs), keep="id"), 3, on_error="skip"):
            for item, pixels in zip(batch.sources, batch["pixel_values"], strict=True):
                name, tensors, *_ = next(stored)
                assert item.name == name
                assert_same_bits(pixels, tensors["pixel_values"][0])
            seen += [error.source for error in batch.errors.values()]
    assert next(stored, None) is None
    assert seen == [line["source"] for line in lines("out") if "error" in line] and len(seen) == 5
    assert [item.columns for item in vispipe.read(inputs, keep=["id"])] == labels("out")


def test_nothing_is_opened_before_it_is_wanted(run):
    put(".", {"a.tar": tar_of({"a.png": b"1"}), "b.tar": b"later"})
    items = vispipe.read(["a.tar", "b.tar"])
    assert next(items).content == b"1"
    put(".", {"b.tar": tar_of({"b.png": b"2"})})
    assert [item.content for item in items] == [b"2"]
    assert list(vispipe.read([])) == []


def test_the_folder_is_a_column(run, monkeypatch):
    put(".", {"z.zip": zip_of({"set/bird/c.png": GOOD, "d.png": GOOD})})
    folders = [{"folder": name} for name in ("cat", "dog", "bird", None)]
    assert [item.columns for item in vispipe.read(Path("in"))] == folders[:2]
    assert [item.columns for item in vispipe.read(["in", "z.zip"], keep=["folder"])] == folders
    assert (run("in")[0], labels("out")) == (0, [None, None])
    assert (run("in", "--overwrite", "--keep", "folder")[0], labels("out")) == (0, folders[:2])
    monkeypatch.chdir("in/cat")
    for given in (".", "a.png", "../dog/../cat"):
        assert [item.columns for item in vispipe.read(given)] == folders[:1]


def test_a_job_of_the_last_release_keeps_its_rules(run, monkeypatch):
    put(".", {"l.csv": "path\nin/cat/a.png\n", "z.zip": zip_of({"bird/c.png": GOOD})})
    arguments = ["in/cat", "l.csv", "in/dog", "z.zip", "--keep", "folder", "--batch-size", 2]
    with monkeypatch.context() as patch:
        patch.setattr(kinds, "SEARCH_VERSION", 1)
        assert run(*arguments)[0] == 1
    whole = lines("out")
    assert (whole[1]["source"], labels("out")) == ("l.csv", [{"folder": None}] * 4)
    for count in range(5):
        keep_lines("out", count)
        assert (run(*arguments, "--resume")[0], lines("out")) == (1, whole)
        assert "search_version" not in Path("out/job.json").read_text()


def test_kept_values_have_their_own_types(tmp_path):
    pa = pytest.importorskip("pyarrow")
    columns = {"day": [dt.date(2024, 2, 29)], "n": pa.array([7], pa.int8()), "raw": [b"\xff"]}
    put(tmp_path, {"t.parquet": table_of(columns | {"x": [GOOD], "url": ["s3://a/b?token=1"]})})
    (item,) = vispipe.read(tmp_path / "t.parquet", column="x", keep=[*columns, "url"])
    assert item.columns == {"day": dt.date(2024, 2, 29), "n": 7, "raw": b"\xff", "url": "s3://a/b"}
    (entry,) = entries.entries([f"{tmp_path}/t.parquet"], IMAGES._replace(column="x", keep=("n",)))
    assert entry.types == {"n": pa.int8()}
    assert_same_bits(pillow_pixels(item.content), pillow_pixels(GOOD))


def test_tensors_and_clips(run):
    x = np.arange(192, dtype=np.float32).reshape(3, 64)
    np.save(file := io.BytesIO(), x)
    put("in", {"x.npy": file.getvalue(), "v.mp4": b"1"})
    put(".", {"a.tar": tar_of({"x.npy": file.getvalue(), "v.mp4": b"2", "a.png": GOOD})})
    with vispipe.Pipeline("projection", "cpu") as pipe:
        (batch,) = pipe.map(vispipe.read(["in", "a.tar"], kind="tensor"))
        assert_same_bits(batch["features"], on_cpu("projection", [x, x]))
    clips = vispipe.read(["in", "a.tar"], kind="video")
    assert [item.content for item in clips] == [os.path.join("in", "v.mp4"), b"2"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs": [b"\x89PNG"]}, "paths or URLs, not bytes"),
        ({"inputs": 7}, "paths or URLs, not int"),
        ({"inputs": "*.gif"}, "no input files match"),
        ({"keep": ["id"]}, "only 'folder'"),
        ({"kind": "images"}, "did you mean 'image'"),
        ({"shard": (2, 2)}, "count from 0"),
        ({"shard": (-1, 2)}, "count from 0"),
        ({"shard": "0/2"}, "two whole numbers"),
        ({"shard": (0.5, 2)}, "two whole numbers"),
        ({"downloads": 0}, "from 1 to"),
        ({"timeout": float("nan")}, "positive"),
        ({"retries": -1}, "whole number"),
        ({"headers": ["a: b"]}, "mapping"),
    ],
)
def test_a_wrong_argument_raises_at_once(run, arguments, message):
    with pytest.raises(vispipe.ConfigError, match=message):
        vispipe.read(**{"inputs": "in"} | arguments)
