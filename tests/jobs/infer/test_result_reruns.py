"""`vispipe infer` after a kill, a full disk, a failure or a change, here and on a cluster."""

import contextlib
import errno
import itertools
import os
import random
import shutil
import time
import uuid
from pathlib import Path

import pytest
from support.inference import CORNER, corner, files_of, function, pq, readable, rows_of, summary
from support.jobs import keep_lines, pictures, put, recorded, snapshot, start, tar_of
from support.local_cluster import use_local_cluster

from vispipe.jobs.outputs import interface, result_store
from vispipe.jobs.storage.folders import LocalFolder
from vispipe.models import user_functions

FILES = pictures(14, bad=(0, 5, 6, 13))
OTHER = list(pictures(40).values())
MENDED = {"0000.png": OTHER[0], "0005.png": OTHER[1], "0013.png": OTHER[2]}


@pytest.fixture
def job(cli, monkeypatch):
    """A job's arguments. Its files have about two batches each."""
    monkeypatch.setattr(result_store, "MAX_FILE_BYTES", 700)
    put("in", FILES)
    put(".", {"a.tar": tar_of(pictures(9, bad=[2])), "z.png": OTHER[3]})
    for file in [*Path("in").iterdir(), "z.png"]:
        os.utime(file, (1, 1))
    return [*function(monkeypatch), "in", "a.tar", "z.png"]


def anew(cli, job):
    shutil.rmtree("anew", ignore_errors=True)
    summary(cli, *job, "-o", "anew")
    return rows_of("anew")


def watch(monkeypatch, expected, fails_at):
    """Check `out` as a kill would leave it. From the step `fails_at` on, the disk is full."""
    steps = itertools.count()
    order = [row["source"] for row in expected]

    def checked(real):
        def change(folder, *arguments):
            if (step := next(steps)) >= fails_at:
                raise OSError(errno.ENOSPC, "No space left on device")
            real(folder, *arguments)
            if step != fails_at - 1:
                return
            present = [row["source"] for row in readable("out") if row["source"] in order]
            assert present == sorted(present, key=order.index)

        return change

    def remove(folder, names, remove_one=checked(LocalFolder.remove)):  # noqa: B008
        for name in list(names):
            remove_one(folder, [name])

    monkeypatch.setattr(LocalFolder, "move", checked(LocalFolder.move))
    monkeypatch.setattr(LocalFolder, "remove", remove)


def test_a_kill_loses_little_even_while_the_model_hangs(cli, job, monkeypatch):
    hang = "import time; time.sleep(99)"
    body = f"if len(pixels) == 1 and 'HANG' in os.environ: {hang}\n    {CORNER}"
    arguments = [*function(monkeypatch, body), *job[-3:], "-o", "out"]
    monkeypatch.setenv("HANG", "1")
    process = start(".", *arguments, verb="infer")
    monkeypatch.delenv("HANG")
    deadline = time.monotonic() + 60
    while recorded("out") < 12 and process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.05)
    process.kill()
    process.communicate()
    expected = anew(cli, job)
    assert readable("out") == expected[:9]
    assert summary(cli, *arguments, "--resume")["resumed"] == 12
    assert rows_of("out") == expected


def test_a_manifest_that_ends_anywhere_resumes(cli, job):
    expected = anew(cli, job)
    for count in range(0, 24, 5):
        shutil.copytree("anew", f"out{count}")
        keep_lines(f"out{count}", count, b'{"shard":')
        summary(cli, *job, "-o", f"out{count}", "--resume")
        assert rows_of(f"out{count}") == expected


def test_a_stop_at_each_failure(cli, job):
    while not summary(cli, *job, "-o", "out", "--resume", "--on-error", "stop")["complete"]:
        rows_of("out")
    assert rows_of("out") == anew(cli, job)


def mend():
    put("in", MENDED)
    return "--retry-failed"


def change():
    put(".", {"in/0008.png": OTHER[4], "a.tar": tar_of(pictures(13))})
    return "--resume"


def damage():
    files_of("out")[0].unlink()
    return "--resume"


def cut_short():
    keep_lines("out", 3)
    return "--resume"


@pytest.mark.parametrize("prepare", [mend, change, damage, cut_short])
def test_the_results_are_sound_after_every_step_and_go_on_from_it(cli, job, monkeypatch, prepare):
    summary(cli, *job, "-o", "out")
    flag = prepare()
    shutil.copytree("out", "before")
    expected = anew(cli, job)
    for step in itertools.count():
        with monkeypatch.context() as patch:
            watch(patch, expected, step)
            code, _, err = cli("infer", *job, "-o", "out", flag)
        if code == 2:
            assert "No space left on device" in err
            summary(cli, *job, "-o", "out", flag)
        assert rows_of("out") == expected
        if code != 2:
            break
        shutil.rmtree("out")
        shutil.copytree("before", "out")
    assert step > 3


def test_a_wider_schema_never_lies_beside_the_old_one(cli, job, monkeypatch):
    put(".", {"a.tar": tar_of({"a.png": OTHER[0], "a.cls": b"7"})})
    job += ["--keep", "cls"]
    expected = anew(cli, job)
    assert [row["cls"] for row in expected] == [None] * 10 + [7, None]
    monkeypatch.setattr(result_store, "MAX_FILE_BYTES", 1)
    for step in range(5, 13):
        shutil.rmtree("out", ignore_errors=True)
        with monkeypatch.context() as patch:
            watch(patch, expected, step)
            cli("infer", *job, "-o", "out")
        summary(cli, *job, "-o", "out", "--resume")
        assert rows_of("out") == expected


def test_a_changed_file_costs_only_its_batch(cli, job, monkeypatch):
    monkeypatch.setattr(result_store, "MAX_FILE_BYTES", 1 << 20)
    summary(cli, *job, "-o", "out")
    put("in", {"0009.png": OTHER[5]})
    assert summary(cli, *job, "-o", "out", "--resume")["resumed"] == 20
    assert {"source": "in/0009.png", "corner": corner(OTHER[5])} in rows_of("out")


@pytest.mark.parametrize("ray", [[], ["--ray", "local"]])
def test_any_series_of_changes_gives_what_a_new_job_would(cli, job, monkeypatch, ray):
    use_local_cluster(monkeypatch)
    monkeypatch.setattr(interface, "MAX_BACKLOG_BYTES", 1000)
    rng = random.Random(len(ray))
    summary(cli, *job, "-o", "out", *ray)
    assert rows_of("out") == anew(cli, job)
    for turn in range(2, 7):
        name = f"in/{rng.randrange(14):04}.png"
        put(".", {name: rng.choice([b"text", *OTHER[:3]])})
        os.utime(name, (turn, turn))
        if rng.random() < 0.6:
            put(".", {"a.tar": tar_of(pictures(rng.randrange(1, 40), bad=[2]))})
            os.utime("a.tar", (turn, turn))
        if rng.random() < 0.5:
            file = rng.choice(files_of("out"))
            data = file.read_bytes()
            file.write_bytes(rng.choice([data[:-20], data[:9] + b"damage" + data[15:], b""]))
        for flag in "--resume", "--retry-failed":
            summary(cli, *job, "-o", "out", flag, *ray)
        assert rows_of("out") == anew(cli, job)


def test_rows_that_come_between_two_files_may_fill_more(cli, job):
    summary(cli, *job, "-o", "out")
    for count in 20, 30:
        put(".", {"a.tar": tar_of(pictures(count))})
        summary(cli, *job, "-o", "out", "--resume")
        assert rows_of("out") == anew(cli, job)
        assert sum("_" in file.name for file in files_of("out")) > 1


def test_a_worker_with_another_model_is_refused(cli, job, monkeypatch):
    use_local_cluster(monkeypatch)
    monkeypatch.setattr(user_functions, "_digest", lambda *given: uuid.uuid4().hex)
    code, _, err = cli("infer", *job, "-o", "out", "--ray", "local")
    assert (code, "a worker finds other weights" in err, files_of("out")) == (2, True, [])


@pytest.mark.parametrize("ray", [[], ["--ray", "local"]])
@pytest.mark.parametrize("error", ["KeyError('k')", "OSError(5, 'k')", "SystemExit('k')"])
def test_a_models_exception_stops_the_job_and_loses_nothing(cli, job, monkeypatch, error, ray):
    use_local_cluster(monkeypatch)
    body = f"if len(pixels) == 1 and os.path.exists('trouble'): raise {error}\n    {CORNER}"
    arguments = [*function(monkeypatch, body), *job[-3:], "-o", "out", *ray]
    put(".", {"trouble": b""})
    code, _, err = cli("infer", *arguments)
    assert code == 2
    assert f"in/0012.png to in/0013.png: the model raised {error.split('(')[0]} at model_" in err
    expected = anew(cli, job)
    assert rows_of("out") == expected[:9]
    os.remove("trouble")
    assert summary(cli, *arguments, "--resume")["resumed"] == 12
    assert rows_of("out") == expected


def test_a_model_that_runs_out_of_memory_gets_less(cli, job, monkeypatch):
    lack = "raise RuntimeError('CUDA out of memory')"
    arguments = function(monkeypatch, f"if len(pixels) > 1: {lack}\n    {CORNER}")
    summary(cli, *arguments, *job[-3:], "-o", "out")
    assert rows_of("out") == anew(cli, job)
    arguments = [*function(monkeypatch, lack), "z.png", "--retries", 0, "-o", "never"]
    code, _, err = cli("infer", *arguments)
    assert (code, "z.png: there is not enough GPU memory" in err) == (2, True)


def test_each_command_resumes_only_its_own_and_overwrites_either(cli, job):
    run = ["run", "corner.toml", "in", "--device", "cpu", "-o", "out"]
    infer = ["infer", *job, "-o", "out"]
    cli(*infer)
    for other, name in (run, "infer"), (infer, "run"):
        before = snapshot("out")
        for flag in "--resume", "--retry-failed":
            code, _, err = cli(*other, flag)
            assert (code, f"it is a job of `vispipe {name}`" in err) == (2, True)
        assert snapshot("out") == before
        assert cli(*other, "--overwrite")[0] == 1
        assert bool(files_of("out")) == (other is infer)
    assert cli(*infer, "--overwrite", "--batch-size", 64)[0] == 1
    assert rows_of("out") == anew(cli, job)


@pytest.mark.parametrize("is_object_store", [True, False])
def test_a_remote_folder(cli, job, monkeypatch, is_object_store):
    fsspec = pytest.importorskip("fsspec")
    if is_object_store:
        monkeypatch.setattr("vispipe.jobs.storage.buckets._OBJECT_STORES", ("memory",))
        url = f"memory://{uuid.uuid4().hex}"
    else:
        url = f"local://{os.getcwd()}/remote"
    system, path = fsspec.url_to_fs(url)

    def assert_as_new():
        shutil.rmtree("copy", ignore_errors=True)
        system.get(path, "copy", recursive=True)
        assert rows_of("copy") == anew(cli, job)

    summary(cli, *job, "-o", url, "--on-error", "stop")
    summary(cli, *job, "-o", url, "--resume")
    assert_as_new()
    summary(cli, *job, "-o", url, mend())
    assert_as_new()
    system.pipe_file(min(system.ls(f"{path}/results", detail=False)), b"damaged")
    summary(cli, *job, "-o", url, change())
    assert_as_new()
    assert pq.read_table(f"{path}/results", filesystem=system).num_rows == 27


def test_a_quick_job_makes_one_file(cli, job, monkeypatch):
    monkeypatch.setattr(result_store, "MAX_FILE_BYTES", 1 << 20)
    monkeypatch.setattr(result_store, "MIN_SECONDS", 60)
    assert summary(cli, *job, "-o", "out")["shards"] == 1


def test_progress_counts_from_what_was_done(cli, job, monkeypatch):
    def progress(label, total):
        counts.append(total)
        return contextlib.nullcontext(counts.append)

    counts = []
    arguments = [*job[:-2], "-o", "out", "--resume"]
    summary(cli, *arguments, "--on-error", "stop")
    monkeypatch.setattr("vispipe.cli.terminal.progress", progress)
    summary(cli, *arguments)
    total, *steps = filter(None, counts)
    assert (total, steps[0], steps[-1], steps) == (14, 1, 14, sorted(steps))
