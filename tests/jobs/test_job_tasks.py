"""How a cluster's work is cut and repeated. test_job_ray.py runs a real one."""

import pickle
import shutil

import pytest
from support.jobs import (
    assert_same_results,
    data_sets,
    keep_lines,
    labels,
    lines,
    pictures,
    put,
    results,
    table_of,
)
from support.local_cluster import Death, use_local_cluster

from vispipe.jobs.workers import FromConfig
from vispipe.runtime.engine import Engine


@pytest.fixture
def job(cli, tmp_path, monkeypatch):
    arguments = ["run", *data_sets(tmp_path, 30)]
    cli(*arguments, "-o", "whole")
    return [*arguments, "--ray", "here", "--resume"], use_local_cluster(monkeypatch)


def kill_at(monkeypatch, is_deadly):
    begin = Engine.begin

    def dying(engine, work, *details, **options):
        if is_deadly(work.items):
            raise Death
        return begin(engine, work, *details, **options)

    monkeypatch.setattr(Engine, "begin", dying)


def test_an_actor_has_the_limits_that_the_command_gives(cli, job, monkeypatch):
    given = []

    def recording(source, device, real=FromConfig.open, **limits):
        given.append(limits)
        return real(source, device, **limits)

    monkeypatch.setattr(FromConfig, "open", recording)
    cli(*job[0], "-o", "out", "--threads", "1", "--max-scratch-bytes", "12345678")
    assert given == [{"threads": 1, "max_scratch_bytes": 12345678}] * 2  # the driver's comes first


def test_a_table_and_a_tar_are_shared_from_wherever_a_job_stopped(cli, job):
    arguments, begun = job
    for count in (0, 3, 8, 29, 30, 33, 47, 59):
        keep_lines(shutil.copytree("whole", f"out{count}"), count)
        assert cli(*arguments, "-o", f"out{count}")[0] == 1
        assert_same_results(results(f"out{count}"), results("whole"))
        assert labels(f"out{count}") == labels("whole")
    starts = [pickle.loads(row["part"]).span.start for row in begun[:16]]
    assert starts == [*range(0, 30, 4)] * 2


def test_one_huge_row_group_is_cut_once_for_each_actor(cli, job):
    put(".", {"t.parquet": table_of({"image": list(pictures(64).values()), "cls": range(64)})})
    cli(*(word for word in job[0] if word != "w.tar"), "-o", "out")
    assert [pickle.loads(row["part"]).span[:2] for row in job[1]] == [(0, 32), (32, None)]


def test_inputs_that_kill_are_found_and_the_others_lose_nothing(cli, job, tmp_path, monkeypatch):
    images, (arguments, begun) = list(pictures(30).values()), job
    data_sets(tmp_path, 30, bad=())
    with monkeypatch.context() as patch:
        kill_at(patch, lambda items: {images[n] for n in (5, 6, 29)} & set(items))
        assert cli(*arguments, "-o", "out")[0] == 1
    failed = [n for n, line in enumerate(lines("out")) if "killed" in line.get("error", "")]
    assert failed == [5, 6, 29, 35, 36, 59]
    assert len(begun) == 16 + 2 * (2 * 2 + 3 * 2)
    assert labels("out") == labels("whole")

    files = {f"{n:04}.png": b"" if n in failed else data for n, data in enumerate(images)}
    put("in", files)
    cli("run", "c.toml", "in", "--batch-size", 4, "--device", "cpu", "-o", "loose")
    expected = [("", output) for _, output in results("loose") if not isinstance(output, str)]
    actual = [("", output) for _, output in results("out") if not isinstance(output, str)]
    assert_same_results(actual, expected * 2)


def test_deaths_that_no_input_causes_blame_none(cli, job, monkeypatch):
    calls = iter(range(10**6))
    kill_at(monkeypatch, lambda items: next(calls) in (0, 1, 3))  # the last in the first input
    assert cli(*job[0], "-o", "out")[0] == 1
    assert_same_results(results("out"), results("whole"))


@pytest.mark.parametrize("most", [0, 1], ids=["of any image", "of any batch"])
def test_actors_that_keep_dying_end_the_job(cli, job, monkeypatch, most):
    kill_at(monkeypatch, lambda items: len(items) > most)
    code, _, err = cli(*job[0], "-o", "out")
    assert (code, "6 actors died" in err, len(job[1]), lines("out")) == (2, True, 7, [])
