"""How many threads work, and how they share a list."""

import os
import threading

import numpy as np
import pytest

import vispipe
from vispipe.base import _native, threads


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/pod/own", {"pod/cpu.max": "50000 100000", "pod/own/cpu.max": "max 100000"}, 1),
        (
            "4:cpu,cpuacct:/x",
            {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        (None, {}, 64),
    ],
)
def test_a_containers_quota_bounds_the_cores(monkeypatch, tmp_path, membership, files, expected):
    for name, text in (files | {"membership": membership} if membership else {}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(threads, "_GROUPS", tmp_path)
    monkeypatch.setattr(threads, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(64), raising=False)
    assert threads.cores() == expected


@pytest.mark.parametrize("count", [1, 3])
def test_a_pipeline_uses_as_many_threads_as_it_is_given(monkeypatch, count):
    seen, meeting = set(), threading.Barrier(count, timeout=60)

    def write_resized(*arguments, real=_native.write_resized):
        seen.add(threading.get_ident())
        meeting.wait()
        return real(*arguments)

    with vispipe.Pipeline("clip", "cpu", threads=count) as pipe:
        monkeypatch.setattr("vispipe.base._native.write_resized", write_resized)
        pipe([np.zeros((9, 9), np.uint8)] * 12)
    assert len(seen) == count


def test_a_failure_stops_the_rest_of_a_list():
    workers, begun = threads.Workers(1), []
    with pytest.raises(ZeroDivisionError):
        workers.map(lambda n: begun.append(n) or 1 / (n - 3), range(99))
    assert (begun, workers.map(abs, [-1, 2])) == ([0, 1, 2, 3], [1, 2])
