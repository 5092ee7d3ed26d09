"""After inputs change or shards are damaged, --resume gives what a new job would."""

import itertools
import json
import os
import shutil
import uuid
from pathlib import Path

import pytest
from support.jobs import (
    PADDED,
    assert_same_results,
    data_sets,
    keep_lines,
    labels,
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
from vispipe.jobs import batches

FILES = pictures(6, bad=[1])
LARGE = pictures(1, side=(30, 31))["0000.png"]  # it changes the padding of its whole batch
INPUTS = ["in", "a.tar", "t.parquet", "last.png"]
RUN = ["run", "c.toml", *INPUTS, "--keep", "id", "--batch-size", 4, "--max-shard-bytes", 15_000]
RUN += ["--device", "cpu", "--json"]
# Each with the number of inputs that need not be done again, of those that there are then.
CHANGES = {
    "a file": ({"in/0002.png": LARGE}, 15),
    "the last file": ({"last.png": LARGE}, 18),
    "a file that is spoilt": ({"in/0005.png": b"text"}, 17),
    "a cell's file": ({"cells/0004.png": LARGE}, 17),
    "a cell's zip": ({"z.zip": zip_of({"z.png": LARGE})}, 15),
    "a member": ({"a.tar": tar_of(FILES | {"0003.png": LARGE})}, 13),
    "fewer members": ({"a.tar": tar_of({"x.png": LARGE})}, 13),
    "more members": ({"a.tar": tar_of(pictures(9))}, 13),
    "several": ({"in/0000.png": LARGE, "in/0005.png": LARGE, "a.tar": tar_of(pictures(2))}, 7),
}


@pytest.fixture
def job(cli):
    paths = ["zip://z.png::z.zip", *(f"cells/{name}" for name in list(FILES)[1:])]
    put("in", FILES)
    put("cells", FILES)
    put(".", {"c.toml": PADDED, "a.tar": tar_of(FILES), "last.png": FILES["0000.png"]})
    put(".", {"z.zip": zip_of({"z.png": FILES["0000.png"]})})
    put(".", {"t.parquet": table_of({"path": paths, "id": range(6)})})
    cli(*RUN, "-o", "out")


def assert_resumes(cli, *flags, folder="out"):
    summary = json.loads(cli(*RUN, "-o", folder, "--resume", *flags)[1])
    if not os.path.exists("new"):
        cli(*RUN, "-o", "new")
    assert_same_results(results(folder), results("new"))
    assert labels(folder) == labels("new")
    assert snapshot(folder)["job.json"] == snapshot("new")["job.json"]
    return summary["resumed"]


@pytest.mark.parametrize("name", CHANGES)
def test_only_the_batches_of_changed_inputs_are_done_again(cli, job, name):
    put(".", CHANGES[name][0])
    assert assert_resumes(cli) == CHANGES[name][1]
    assert assert_resumes(cli) == len(lines("new"))


def test_on_a_cluster_and_from_every_line_of_the_manifest(cli, job, monkeypatch):
    use_local_cluster(monkeypatch)
    put(".", CHANGES["several"][0] | CHANGES["a cell's file"][0])
    for count in (1, 5, 8, 14, 17, 19):
        keep_lines(shutil.copytree("out", f"out{count}"), count)
        assert_resumes(cli, "--ray", "here", folder=f"out{count}")


def test_in_a_bucket(cli, job):
    system, bucket = pytest.importorskip("fsspec").filesystem("memory"), f"memory://{uuid.uuid4()}"
    stored = snapshot("out") | {"shard-000000.safetensors": b"cut"}
    system.pipe({f"{bucket}/{name}": data for name, data in stored.items()})
    put(".", CHANGES["a member"][0] | CHANGES["the last file"][0])
    cli(*RUN, "-o", bucket, "--resume")
    system.get(f"{bucket}/", "copy", recursive=True)
    assert assert_resumes(cli, folder="copy") == 19


def test_each_shard_in_turn_is_lost_cut_or_altered(cli, job):
    damages = itertools.cycle([None, lambda data: data[:-1], lambda data: data[:-9] + b"?" * 9])
    for number, shard in enumerate(sorted({line.get("shard") for line in lines("out")} - {None})):
        path = Path(shutil.copytree("out", folder := f"out{number}"), shard)
        path.write_bytes(damage(path.read_bytes())) if (damage := next(damages)) else path.unlink()
        with pytest.raises(vispipe.Error, match=shard):
            list(vispipe.read_output(folder))
        assert cli(*RUN, "-o", folder, "--retry-failed")[0] == 2
        assert 15 <= assert_resumes(cli, folder=folder) < 19


def test_results_are_not_given_up_for_inputs_that_are_gone(cli, job):
    put(".", {"cells/0005.png": LARGE})
    os.unlink("cells/0004.png")
    before = snapshot("out")
    code, _, err = cli(*RUN, "-o", "out", "--resume")
    assert (code, "cells/0004.png, which is gone" in err, snapshot("out")) == (2, True, before)


def test_a_stop_at_any_write_loses_nothing(cli, job, monkeypatch):
    def stopping(descriptor):
        if next(calls) >= last:
            raise OSError(28, "No space left")

    put(".", CHANGES["fewer members"][0])
    monkeypatch.setattr(os, "fsync", stopping)
    for first_failure in range(10):
        calls, last = itertools.count(), first_failure
        cli(*RUN, "-o", shutil.copytree("out", folder := f"out{first_failure}"), "--resume")
        assert len(list(vispipe.read_output(folder))) in (16, 12)
        last = 10**9
        assert_resumes(cli, folder=folder)


def test_a_file_that_changes_as_it_is_processed(cli, job, monkeypatch):
    class Noting(batches.Outcome):
        def __init__(self, name, *details):
            if name == "in/0002.png":
                put(".", CHANGES["a file"][0])

    with monkeypatch.context() as patch:
        patch.setattr(batches, "Outcome", Noting)
        cli(*RUN, "-o", "raced")
    assert_resumes(cli, folder="raced")


@pytest.mark.parametrize("name", ["a.tar", "t.parquet"])
def test_a_job_that_lacks_a_container_is_not_complete(cli, job, name):
    os.rename(name, "away")
    for flags in ([], [], ["--skip-unavailable"], []):
        code, out, _ = cli(*RUN, "-o", "lacking", "--resume", *flags)
        is_complete = json.loads(Path("lacking/job.json").read_text())["complete"]
        assert (code, json.loads(out)["complete"], len(lines("lacking"))) == (1, is_complete, 14)
        assert is_complete == (bool(flags) or os.path.exists("accepted"))
        put(".", {"accepted": b""} if flags else {})
    os.rename("away", name)
    assert assert_resumes(cli, folder="lacking") == 13


@pytest.mark.parametrize(("name", "count"), [("t.parquet", 8), ("t.parquet", 6), ("w.tar", 22)])
def test_a_half_read_container_that_is_away(cli, tmp_path, name, count):
    arguments = ["run", *data_sets(tmp_path, 14), "--max-shard-bytes", 1, "--resume", "-o"]
    cli(*arguments, "whole")
    keep_lines(shutil.copytree("whole", "out"), count)
    os.rename(name, "away")
    code, _, err = cli(*arguments, "out")
    assert (code, f"{name}: No such file" in err, len(lines("out"))) == (2, True, count)
    assert cli(*arguments, shutil.copytree("out", "skipped"), "--skip-unavailable")[0] == 1
    assert lines("skipped")[count]["source"] == name
    os.rename("away", name)
    for folder in ("out", "skipped"):
        cli(*arguments, folder)
        assert_same_results(results(folder), results("whole"))
