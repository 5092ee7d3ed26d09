"""Shards are disjoint, even and cheap, and together are what an unsharded reading gives."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from support.jobs import (
    PIXELS,
    assert_same_results,
    keep_lines,
    lines,
    pictures,
    put,
    results,
    snapshot,
    table_of,
    tar_of,
    zip_of,
)
from support.local_cluster import use_local_cluster

import vispipe
from vispipe.sources.data_sets import archives
from vispipe.sources.tables import pages


def blobs(count, size=8):
    rng = np.random.default_rng(count)
    return {f"{n:04}.png": rng.bytes(size) for n in range(count)}


def labelled(files):
    members = {}
    for number, (name, data) in enumerate(files.items()):
        pair = [(name, data), (name.replace("png", "cls"), b"%d" % number)]
        members |= pair[:: 1 if number % 3 else -1]
    return members


def as_table(files, **options):
    return table_of({"x": list(files.values()), "cls": range(len(files))}, **options)


def as_csv(files):
    return "path,cls\n" + "".join(f"{name},{n}\n" for n, name in enumerate(files))


WRITERS = {
    "tar": lambda files: tar_of(labelled(files)),
    "tgz": lambda files: tar_of(labelled(files), "gz"),
    "zip": lambda files: zip_of(labelled(files)),
    "parquet": lambda files: as_table(files, rows=7),
    "arrow": lambda files: as_table(files, kind="stream", rows=7),
    "csv": as_csv,
}


def read(inputs, **options):
    return [(i.name, str(i.content), str(i.columns)) for i in vispipe.read(inputs, **options)]


def shards_of(inputs, total, **options):
    """The shards, which must each keep the order and together be the whole."""
    whole = read(inputs, **options)
    shards = [read(inputs, shard=(number, total), **options) for number in range(total)]
    assert sorted(item for shard in shards for item in shard) == sorted(whole)
    for shard in shards:
        assert shard == sorted(shard, key=whole.index)
    return shards


@pytest.mark.parametrize("ending", WRITERS)
def test_one_container_is_divided_evenly(tmp_path, ending):
    put(tmp_path, {f"a.{ending}": WRITERS[ending](blobs(23))})
    for total in (1, 2, 5, 30):
        counts = [len(shard) for shard in shards_of(tmp_path / f"a.{ending}", total, keep="cls")]
        assert max(counts) - min(counts) <= 1


@pytest.mark.parametrize("seed", range(6))
def test_any_mixture_with_damage_adds_up(tmp_path, seed):
    rng = np.random.default_rng(seed)
    put(tmp_path / "loose", blobs(rng.integers(1, 9)))
    inputs = [tmp_path / "loose", tmp_path / "gone.png"]
    for number in range(8):
        ending = rng.choice(list(WRITERS))
        data = WRITERS[ending](blobs(rng.integers(0 if number > 4 else 1, 20)))
        if number > 4 and rng.random() < 0.6:
            data = data[: rng.integers(len(data))]
        put(tmp_path, {f"{number}.{ending}": data})
        inputs.append(tmp_path / f"{number}.{ending}")
    for total in (2, 3, 7):
        shards_of(inputs, total)


@pytest.mark.parametrize("ending", ["tar", "tgz"])
def test_containers_of_unequal_sizes_give_even_shards(tmp_path, ending):
    for number, count in enumerate([3, 150, 4, 20, 3, 20]):
        put(tmp_path, {f"{number}.{ending}": WRITERS[ending](blobs(count, 2000))})
    assert all(40 <= len(shard) <= 60 for shard in shards_of(tmp_path, 4))


def test_of_many_archives_each_is_opened_by_one_shard(tmp_path, monkeypatch):
    put(tmp_path, {f"{n:02}.tgz": tar_of(blobs(2), "gz") for n in range(61)})
    opened, members = [], archives.members
    monkeypatch.setattr(archives, "members", lambda *a: opened.append(a[0]) or members(*a))
    counts = [len(read(tmp_path, shard=(number, 4))) for number in range(4)]
    assert (len(opened), len(set(opened)), sorted(counts)) == (61, 61, [30, 30, 30, 32])


def test_a_remote_table_and_zip_are_cut_too():
    system = pytest.importorskip("fsspec").filesystem("memory")
    files = blobs(40, 100)
    table = as_table(files, write_batch_size=4, data_page_size=100, use_dictionary=False)
    for name, data in {"a.parquet": table, "a.zip": zip_of(files)}.items():
        system.pipe_file(f"/cut/{name}", data)
        items = vispipe.read(f"memory://cut/{name}", shard=(2, 4))
        assert [item.content for item in items] == list(files.values())[20:30]


def bytes_read():
    if not os.path.exists("/proc/self/io"):
        pytest.skip("only Linux counts the bytes that a process reads")
    return int(Path("/proc/self/io").read_text().split()[1])


LARGE = {
    "a.tar": tar_of,
    "a.zip": lambda files: zip_of(files, 0),
    "groups.parquet": lambda files: as_table(files, rows=10),
    "one.parquet": lambda files: as_table(files, write_batch_size=4, data_page_size=1 << 16),
}


@pytest.mark.parametrize("name", LARGE)
def test_a_shard_reads_little_more_than_its_own_bytes(tmp_path, name):
    files = blobs(400, 40_000)
    put(tmp_path, {name: LARGE[name](files)})
    next(vispipe.read(tmp_path / name, shard=(9, 10)))  # imports read files too
    for number in range(4):
        before = bytes_read()
        contents = [item.content for item in vispipe.read(tmp_path / name, shard=(number, 4))]
        assert bytes_read() - before < 1.2 * 100 * 40_000
        assert contents == list(files.values())[100 * number : 100 * (number + 1)]


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("compression", ["none", "snappy", "zstd"])
def test_every_layout_of_pages_can_be_entered_anywhere(tmp_path, monkeypatch, version, compression):
    monkeypatch.setattr(pages, "RUN_BYTES", 2000)
    pa = pytest.importorskip("pyarrow")
    rng = np.random.default_rng(0)
    data = [None if rng.random() < 0.1 else rng.bytes(rng.integers(1, 400)) for _ in range(150)]
    full = [cell or b"1" for cell in data]
    required = pa.schema([pa.field("x", pa.binary(), False), ("id", pa.string())])
    ids = [f"{n:040}" for n in range(150)]
    structs = [
        {"bytes": cell, "path": f"{n}.png"} if n % 9 else None for n, cell in enumerate(data)
    ]
    for table, options in [
        (pa.table([full, ids], schema=required), {"use_dictionary": False}),
        ({"x": data, "id": ids}, {"dictionary_pagesize_limit": 3000}),
        ({"x": pa.array(data).dictionary_encode(), "id": ids}, {"write_page_checksum": True}),
        (
            {"x": structs, "id": ids},
            {"dictionary_pagesize_limit": 500, "write_page_index": True, "rows": 100},
        ),
        (
            {"x": data, "id": ids},
            {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"},
        ),
    ]:
        small = {"write_batch_size": 8, "data_page_size": 500, "data_page_version": version}
        put(tmp_path, {"t.parquet": table_of(table, compression=compression, **small | options)})
        shards_of(tmp_path / "t.parquet", 7, keep="id")
        shards_of(tmp_path / "t.parquet", 2)


@pytest.fixture
def run(cli):
    files = pictures(14, bad=(3, 11))
    put("in", files)
    put(".", {"c.toml": PIXELS, "in/l.csv": as_csv(files), "one.zip": zip_of(pictures(1))})
    put(".", {f"a.{ending}": WRITERS[ending](files) for ending in ("tar", "tgz")})
    return lambda *more: cli("run", "c.toml", "--device", "cpu", "--batch-size", 2, *more)


@pytest.mark.parametrize("source", ["in", "a.tar", "a.tgz", "in/l.csv", "a.parquet", "one.zip"])
def test_the_jobs_of_shards_resume_retry_and_add_up(run, source, monkeypatch):
    if source == "a.parquet":
        put(".", {source: WRITERS["parquet"](pictures(14, bad=(3, 11)))})
    use_local_cluster(monkeypatch)
    inputs = [source, "in/0000.png", "in/0001.png"]
    run(*inputs, "-o", "whole")
    stored = []
    for number in range(2):
        arguments = [*inputs, "--shard", f"{number}/2", "-o", number]
        code = run(*arguments)[0]
        first = results(str(number))
        for flags in (["--resume"], ["--retry-failed"], ["--resume", "--ray", "local"]):
            if "--resume" in flags:
                keep_lines(str(number), 3)
            assert run(*arguments, *flags)[0] == code < 2
            assert_same_results(results(str(number)), first)
        stored += first
    expected = sorted(results("whole"), key=lambda result: result[0])
    assert_same_results(sorted(stored, key=lambda result: result[0]), expected)


def test_a_folder_belongs_to_one_shard(run):
    run("in", "--shard", "0/2", "-o", "out")
    before = snapshot("out")
    assert json.loads(before["job.json"])["shard"]["index"] == 0
    for flags, message in [
        (["--shard", "1/2"], "holds shard 0/2, and this run has shard 1/2"),
        (["--shard", "1/2", "--resume"], "holds shard 0/2"),
        (["--shard", "1/2", "--overwrite"], "holds shard 0/2"),
        (["--shard", "0/3", "--retry-failed"], "holds shard 0/2"),
        (["--resume"], "this run has no --shard"),
        (["a.tar", "--shard", "0/2", "--resume"], "the inputs have changed"),
        (["--shard", "2/2"], "count from 0"),
        (["--shard", "half"], "such as 0/8"),
    ]:
        code, _, err = run("in", *flags, "-o", "out")
        assert (code, message in err, snapshot("out")) == (2, True, before), err
    assert (run("in", "-o", "out", "--overwrite")[0], len(lines("out"))) == (1, 14)


def test_a_shard_may_be_empty(run):
    for flags in ([], ["--resume"], ["--retry-failed"]):
        code, out, _ = run("in/0000.png", "--shard", "0/2", "-o", "out", "--json", *flags)
        assert (code, json.loads(out)["complete"], lines("out")) == (0, True, [])
    assert list(vispipe.read_output("out")) == []


def test_a_job_keeps_its_borders_when_a_size_changes(run):
    arguments = ["a.tar", "a.tgz", "--shard", "0/2", "-o", "out"]
    run(*arguments)
    first = lines("out")
    put(".", {"a.tgz": tar_of(blobs(9, 9000), "gz")})
    assert (run(*arguments, "--resume")[0], lines("out")) == (1, first)
    os.remove("a.tgz")
    code, _, err = run(*arguments, "--overwrite")
    assert (code, "without the size of a.tgz" in err) == (2, True)
