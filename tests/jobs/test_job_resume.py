"""However a job is stopped, --resume gives what one undisturbed run gives."""

import errno
import itertools
import json
import os
import random
import resource
import shutil
import signal
import stat
from pathlib import Path

import pytest
from support.jobs import (
    PADDED,
    PIXELS,
    assert_same_results,
    data_sets,
    keep_lines,
    labels,
    lines,
    mixed_job,
    paused,
    pictures,
    put,
    recorded,
    results,
    snapshot,
    start,
    tar_of,
)


@pytest.fixture
def job(cli, tmp_path):
    """The arguments of a job, which has run undisturbed into `whole`."""
    arguments = [*mixed_job(tmp_path, 14), "--max-shard-bytes", 15_000]
    assert cli("run", *arguments, "-o", "whole")[0] == 1
    return arguments


@pytest.fixture
def long_job(cli, tmp_path):
    arguments = mixed_job(tmp_path, 150)
    assert cli("run", *arguments, "-o", "whole")[0] == 1
    return arguments


def assert_resumes(cli, arguments, folder="out"):
    code, out, _ = cli("run", *arguments, "-o", folder, "--resume", "--json")
    summary, expected = json.loads(out), results("whole")
    assert_same_results(results(folder), expected)
    assert (code, summary["complete"], summary["inputs"]) == (1, True, len(expected))
    assert sum(summary["errors"].values()) == sum(isinstance(x, str) for _, x in expected)
    return summary


def test_from_every_line_of_the_manifest(cli, job):
    tails = itertools.cycle([b"", b'{"source": "in/', bytes(40), b"\0\0\n"])
    for count in range(len(lines("whole")) + 1):
        shutil.copytree("whole", f"out{count}")
        keep_lines(f"out{count}", count, next(tails))
        put(f"out{count}", {f".shard-000099.safetensors.{'0' * 32}.part": b"half"})
        assert count - 4 <= assert_resumes(cli, job, f"out{count}")["resumed"] <= count


def test_a_missing_or_cut_shard_is_made_again(cli, job):
    shutil.copytree("whole", "out")
    os.unlink("out/shard-000002.safetensors")
    os.truncate("out/shard-000001.safetensors", 100)
    assert_resumes(cli, job)


def test_resume_starts_a_job_and_leaves_a_finished_one_alone(cli, job):
    assert assert_resumes(cli, job)["resumed"] == 0
    before = snapshot("out")
    os.unlink("a.tar")  # it is finished, so it is not opened again
    assert assert_resumes(cli, job)["resumed"] == len(lines("whole"))
    assert snapshot("out") == before


def test_stopping_at_each_failure_in_turn(cli, job):
    failures = [place for place, line in enumerate(lines("whole")) if "error" in line]
    for place in failures:
        code, out, _ = cli("run", *job, "-o", "out", "--resume", "--on-error", "stop", "--json")
        assert (code, len(results("out")), json.loads(out)["complete"]) == (1, place + 1, False)
    assert_resumes(cli, job)


def test_kills_at_random_points(cli, long_job, tmp_path):
    rng = random.Random(0)
    for count in [0, *sorted(rng.sample(range(200), 5))]:
        process = paused(tmp_path, count, *long_job, "-o", "out", "--resume")
        process.kill()
        process.communicate()
        assert (process.returncode, recorded("out") >= count) == (-signal.SIGKILL, True)
    assert 0 < assert_resumes(cli, long_job)["resumed"] < len(lines("whole"))


def test_each_row_keeps_its_own_label_through_kills(cli, tmp_path):
    arguments, rng = data_sets(tmp_path, 90), random.Random(1)
    cli("run", *arguments, "-o", "whole")
    for count in sorted([*rng.sample(range(80), 2), *rng.sample(range(90, 170), 2)]):
        process = paused(tmp_path, count, *arguments, "-o", "out", "--resume")
        process.kill()
        process.communicate()
    assert 90 <= assert_resumes(cli, arguments)["resumed"] < 180
    assert labels("out") == [{"cls": number} for number in range(90)] * 2


def test_data_sets_from_every_line_of_the_manifest(cli, tmp_path):
    arguments = [*data_sets(tmp_path, 14), "--max-shard-bytes", 15_000]
    cli("run", *arguments, "-o", "whole")
    for count in range(29):
        keep_lines(shutil.copytree("whole", f"out{count}"), count)
        assert count - 4 <= assert_resumes(cli, arguments, f"out{count}")["resumed"] <= count
        assert labels(f"out{count}") == [{"cls": number} for number in range(14)] * 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [([], "it had --keep cls"), (["--keep", "cls", "--column", "image"], "it had no --column")],
)
def test_other_columns_are_another_job(cli, tmp_path, flags, message):
    cli("run", *data_sets(tmp_path, 2), "-o", "out")
    code, _, err = cli("run", "c.toml", "t.parquet", "w.tar", *flags, "-o", "out", "--resume")
    assert (code, message in err) == (2, True)


def test_a_second_run_is_refused_and_ctrl_c_is_clean(cli, long_job, tmp_path):
    def listen():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background shell ignores it

    process = paused(tmp_path, 21, *long_job, "-o", "out", preexec_fn=listen)
    process.send_signal(signal.SIGSTOP)
    try:
        os.waitpid(process.pid, os.WUNTRACED)
        before = snapshot("out")
        for flags in ([], ["--resume"], ["--overwrite"]):
            code, _, err = cli("run", *long_job, "-o", "out", *flags)
            assert (code, "in use by another run" in err, snapshot("out")) == (2, True, before)
        process.send_signal(signal.SIGINT)
    finally:
        process.send_signal(signal.SIGCONT)
    _, err = process.communicate()
    assert (process.returncode, "--resume" in err, "Traceback" in err) == (130, True, False)
    assert_resumes(cli, long_job)


@pytest.mark.parametrize("limit", [9_000, 28_000], ids=["in a shard", "in the manifest"])
def test_a_disk_that_takes_no_more(cli, long_job, tmp_path, limit):
    def confine():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    process = start(tmp_path, *long_job, "-o", "out", preexec_fn=confine)
    _, err = process.communicate()
    assert (process.returncode, err.count("\n")) == (2, 1), err
    assert "cannot write to out: File too large" in err and "--resume" in err
    assert not list(Path("out").glob(".*"))
    assert_resumes(cli, long_job)


def test_a_failure_of_any_one_sync_loses_nothing(cli, job, monkeypatch):
    for failing in range(0, 24, 3):
        calls = itertools.count()

        def fsync(descriptor, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        monkeypatch.setattr(os, "fsync", fsync)
        code, _, err = cli("run", *job, "-o", f"out{failing}")
        if next(calls) > failing:
            assert (code, "No space left" in err) == (2, True)
        monkeypatch.setattr(os, "fsync", lambda descriptor: None)
        assert_resumes(cli, job, f"out{failing}")


def test_nothing_is_named_before_it_would_outlast_a_power_cut(cli, job, monkeypatch):
    synced_sizes, synced_names, checked = {}, set(), []

    def fsync(descriptor):
        status = os.fstat(descriptor)
        if stat.S_ISDIR(status.st_mode):
            synced_names.update(os.listdir("out"))
        elif status.st_ino == os.stat("out/manifest.jsonl").st_ino:
            for name in {line["shard"] for line in lines("out") if "shard" in line}:
                shard = os.stat(f"out/{name}")
                is_stored = synced_sizes.get(shard.st_ino) == shard.st_size
                checked.append(is_stored and {name, "job.json"} <= synced_names)
        synced_sizes[status.st_ino] = status.st_size

    monkeypatch.setattr(os, "fsync", fsync)
    cli("run", *job, "-o", "out")
    assert checked and all(checked)
    assert all(synced_sizes[p.stat().st_ino] == p.stat().st_size for p in Path("out").iterdir())


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        ({"c.toml": PADDED.replace("0.5", "0.25")}, [], "different config"),
        ({}, ["--dtype", "f32"], "different config"),
        ({}, ["--batch-size", 5], "it had --batch-size 4"),
        ({"in/0002a.png": b""}, [], "had in/0003.png, there is now in/0002a.png"),
        ({"in/9999.png": b""}, [], "had a.tar/0000.png, there is now in/9999.png"),
        ({"in/0001.png": None}, [], "had in/0001.png, there is now in/0002.png"),
        ({"in/0013.png": None}, [], "had in/0013.png, there is now a.tar"),
        ({"out/job.json": '{"format_version": 1}'}, [], "is not a vispipe job's"),
        ({"out/job.json": '{"format_version": 2}'}, [], "output format 2"),
    ],
)
def test_another_job_is_not_resumed(cli, job, tmp_path, change, flags, message):
    shutil.copytree("whole", "out")
    keep_lines("out", 22)
    for name, data in change.items():
        os.unlink(name) if data is None else put(tmp_path, {name: data})
    code, _, err = cli("run", *job, *flags, "-o", "out", "--resume")
    assert (code, message in err, lines("out")) == (2, True, lines("whole")[:22]), err


@pytest.mark.parametrize(
    ("member", "message"), [("0001.png", "there is now a.tar/0001"), ("0000.png", "they now end")]
)
def test_an_archive_with_no_stamp_must_hold_the_same_names(cli, job, member, message):
    unstamped = [line | {"stamp": None} for line in lines("whole")[:22]]
    shutil.copytree("whole", "out")
    put("out", {"manifest.jsonl": "".join(json.dumps(line) + "\n" for line in unstamped)})
    put(".", {"a.tar": tar_of({member: b""})})
    code, _, err = cli("run", *job, "-o", "out", "--resume")
    assert (code, message in err, lines("out")) == (2, True, unstamped)


def test_what_may_change(cli, tmp_path):
    put(tmp_path, {"c.toml": PIXELS, "same.toml": f"# the same\n{PIXELS}".replace("u8", "uint8")})
    files = pictures(9, bad=[8])
    put("in", dict(list(files.items())[:5]))
    cli("run", "c.toml", "in", "-o", "out", "--batch-size", 2)
    put("in", dict(list(files.items())[5:]))
    cli("run", "c.toml", "in", "-o", "whole")
    assert assert_resumes(cli, ["same.toml", "in", "--batch-size", 3])["resumed"] == 5


def test_the_batch_size_is_remembered(cli, job):
    shutil.copytree("whole", "out")
    keep_lines("out", 2)
    assert_resumes(cli, job[: job.index("--batch-size")])


def test_overwrite_removes_only_a_jobs_files(cli, job):
    theirs = {"notes.txt": b"1", "shard-best.safetensors": b"2", ".x.part": b"3"}
    put("whole", theirs)
    assert cli("run", "c.toml", "in/0000.png", "-o", "whole", "--overwrite")[0] == 0
    assert theirs.items() <= snapshot("whole").items()
    assert len(snapshot("whole")) == len(theirs) + 3


@pytest.mark.parametrize(
    "more",
    [["phtos"], ["in/0003.png"], ["gone.tar"], ["in/0003.png", "in", "--on-error", "stop"]],
)
def test_overwrite_waits_for_a_success(cli, job, more):
    before = snapshot("whole")
    code, _, err = cli("run", "c.toml", *more, "-o", "whole", "--overwrite")
    assert (code, "no input succeeded" in err, snapshot("whole")) == (1, True, before)


@pytest.mark.parametrize(
    "theirs",
    [
        {"job.json": b'{"format_version": 1, "run": 7}'},
        {"shard-000099.safetensors": b"their weights"},
    ],
)
def test_overwrite_spares_what_only_has_a_jobs_names(cli, job, theirs):
    put("whole", theirs)
    before = snapshot("whole")
    code, _, err = cli("run", *job, "-o", "whole", "--overwrite")
    assert (code, next(iter(theirs)) in err, snapshot("whole")) == (2, True, before)


@pytest.mark.parametrize("name", ["manifest.jsonl", "job.json", "shard-000000.safetensors"])
def test_another_programs_files_are_never_replaced(cli, job, name):
    put("out", {name: b'{"id": 1}\n'})
    for flags in ([], ["--resume"], ["--overwrite"]):
        code, _, err = cli("run", *job, "-o", "out", *flags)
        assert (code, name in err, snapshot("out")) == (2, True, {name: b'{"id": 1}\n'})
