"""After --retry-failed, the output is what a job on the mended inputs would have written."""

import itertools
import json
import os
import shutil
import uuid

import pytest
from support.jobs import (
    PIXELS,
    assert_same_results,
    data_sets,
    labels,
    lines,
    paused,
    pictures,
    put,
    results,
    snapshot,
    table_of,
    tar_of,
)
from support.local_cluster import use_local_cluster

import vispipe
from vispipe.jobs.storage import folders, shards

BAD = (0, 3, 4, 11)
ARGUMENTS = ["c.toml", "in", "t.parquet", "w.tar", "cut.tar", "late.tar", "in/0003.png"]
ARGUMENTS += ["--keep", "cls", "--batch-size", 4, "--device", "cpu"]
RETRY = ["run", *ARGUMENTS, "-o", "out", "--retry-failed"]


def write_inputs(bad):
    """Images of one size, so that a shard holds several."""
    good = pictures(14, side=(8, 9))
    files = good | {name: b"text" for n, name in enumerate(good) if n in bad}
    samples = {
        name.replace("png", end): data if end == "png" else b"%d" % n
        for n, (name, data) in enumerate(files.items())
        for end in ("png", "cls")
    }
    table = table_of({"image": list(files.values()), "cls": range(14)}, rows=5)
    put("in", files)
    put(".", {"c.toml": PIXELS, "t.parquet": table, "w.tar": tar_of(samples)})
    put(".", {"cut.tar": tar_of(samples)[: 11_300 if bad else None]})
    if len(bad) < len(BAD):
        put(".", {"late.tar": tar_of(samples)})


@pytest.fixture
def job(cli):
    """`out` was written from damaged inputs, and `whole` from those that are there now."""
    write_inputs(BAD)
    assert cli("run", *ARGUMENTS, "-o", "out")[0] == 1
    write_inputs(())
    assert cli("run", *ARGUMENTS, "-o", "whole")[0] == 0


def assert_is_whole(folder="out"):
    assert_same_results(results(folder), results("whole"))
    assert labels(folder) == labels("whole")
    assert_same_results(list(vispipe.read_output(folder)), results("whole"))
    assert snapshot(folder)["job.json"] == snapshot("whole")["job.json"]


def test_mended_inputs_take_their_places(cli, job, monkeypatch):
    before, failed = snapshot("out"), sum("error" in line for line in lines("out"))
    succeeded = len(lines("out")) - failed
    write_inputs(BAD[1:3])
    code, out, _ = cli(*RETRY, "--json", "--on-error", "stop")
    summary = json.loads(out)
    assert (code, summary["resumed"], summary["inputs"]) == (1, succeeded, len(lines("out")))
    assert 0 < summary["failed"] == sum("error" in line for line in lines("out")) < failed
    write_inputs(())
    for flags in ([], [], ["--resume"]):
        assert cli(*RETRY, *flags)[0] == 0
        assert_is_whole()
    assert all(snapshot("out")[name] == before[name] for name in before if "shard" in name)
    assert cli(*RETRY[:-1], "--resume")[0] == 0
    assert_is_whole()

    decoded, decode = [], shards.decode
    monkeypatch.setattr(shards, "decode", lambda data: decoded.append(data) or decode(data))
    assert len(list(vispipe.read_output("out"))) == 71
    assert len(decoded) == len(os.listdir("out")) - 2


def test_a_kill_leaves_the_output_as_it_was(cli, job, tmp_path):
    before = list(vispipe.read_output("out"))
    process = paused(tmp_path, len(before) + 8, *RETRY[1:])
    code, _, err = cli(*RETRY)
    assert (code, "in use by another run" in err) == (2, True)
    process.kill()
    process.communicate()
    assert_same_results(list(vispipe.read_output("out")), before)
    assert cli(*RETRY)[0] == 0
    assert_is_whole()


def test_a_stop_at_any_write_leaves_the_old_output_or_the_new(cli, job, monkeypatch):
    def stopping(*arguments):
        if next(calls) >= last:
            raise OSError(28, "No space left")

    shutil.move("out", "old")
    old, new = (list(vispipe.read_output(folder)) for folder in ("old", "whole"))
    monkeypatch.setattr(os, "fsync", stopping)
    shutil.copytree("old", "out")
    calls, last, seen = itertools.count(), 10**9, set()
    cli(*RETRY)
    for first_failure in range(next(calls)):
        shutil.rmtree("out")
        shutil.copytree("old", "out")
        calls, last = itertools.count(), first_failure
        cli(*RETRY)
        seen.add(len(stored := list(vispipe.read_output("out"))))
        assert_same_results(stored, old if len(stored) == len(old) else new)
        last = 10**9
        assert cli(*RETRY)[0] == 0
        assert_is_whole()
    assert len(seen) == 2


def test_the_new_manifest_is_locked_too(tmp_path):
    folder = folders.folder_at(str(tmp_path))
    with folder.lock() as manifest:
        manifest.replace([b"{}\n"])
        with pytest.raises(vispipe.ConfigError, match="in use"), folder.lock():
            pass


def test_a_retried_job_that_loses_a_shard_is_resumed(cli, job):
    arguments = ["run", "c.toml", "in", "w.tar", "--batch-size", 4, "--device", "cpu"]
    cli(*arguments, "-o", "whole", "--overwrite")
    write_inputs(BAD)
    cli(*arguments, "-o", "out", "--overwrite")
    write_inputs(())
    cli(*arguments, "-o", "out", "--retry-failed")
    for number, name in enumerate(sorted(name for name in os.listdir("out") if "shard" in name)):
        os.unlink(f"{shutil.copytree('out', f'lost{number}')}/{name}")
        assert cli(*arguments, "-o", f"lost{number}", "--resume")[0] == 0
        assert_same_results(list(vispipe.read_output(f"lost{number}")), results("whole"))


@pytest.mark.parametrize("rows", [range(1, 14), range(15), range(13, -1, -1)])
def test_a_table_with_other_rows_is_refused(cli, job, rows):
    before = snapshot("out")
    image = pictures(1)["0000.png"]
    put(".", {"t.parquet": table_of({"image": [image] * len(rows), "cls": rows})})
    code, _, err = cli(*RETRY)
    assert (code, "t.parquet cannot be read, or no longer" in err) == (2, True)
    assert snapshot("out") == before


def test_only_a_finished_job_is_retried(cli, tmp_path):
    arguments = ["run", *data_sets(tmp_path, 6), "-o", "out"]
    assert "--overwrite, not both" in cli(*arguments, "--retry-failed", "--overwrite")[2]
    for flags, more in ((["--on-error", "stop"], []), (["--resume"], ["more.png"])):
        cli(*arguments, *flags)
        code, _, err = cli(*arguments, *more, "--retry-failed")
        assert (code, "no finished job" in err) == (2, True)


def test_in_a_bucket(cli, job):
    system, bucket = pytest.importorskip("fsspec").filesystem("memory"), f"memory://{uuid.uuid4()}"
    system.pipe({f"{bucket}/{name}": data for name, data in snapshot("out").items()})
    assert cli("run", *ARGUMENTS, "-o", bucket, "--retry-failed")[0] == 0
    system.get(f"{bucket}/", "copy", recursive=True)
    assert_is_whole("copy")


def test_on_a_cluster(cli, job, monkeypatch):
    use_local_cluster(monkeypatch)
    write_inputs(BAD)
    os.unlink("late.tar")
    assert cli("run", *ARGUMENTS, "-o", "out", "--overwrite", "--ray", "here")[0] == 1
    for bad in (BAD[1:3], ()):
        write_inputs(bad)
        assert cli(*RETRY, "--ray", "here")[0] == bool(bad)
    assert_is_whole()
