"""How many threads work, and how they share a list."""

import os
import threading

import numpy as np
import pytest
from support import assert_same_bits, encode, noise, values

import vispipe
from vispipe.backends.cpu import backend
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


def test_a_task_may_use_the_threads_that_others_leave_idle():
    workers, meeting = threads.Workers(4), threading.Barrier(2, timeout=60)

    def share(_):
        meeting.wait()
        spare = threads.spare_threads()
        meeting.wait()
        return spare

    assert workers.map(share, range(2)) == [2, 2]
    assert workers.map(lambda _: threads.spare_threads(), [0]) == [4]
    assert workers.submit(threads.spare_threads).result() == 4
    assert threads.Workers(3).submit(threads.spare_threads, inline=True).result() == 3


def test_the_longest_work_begins_first_and_results_keep_their_order(monkeypatch):
    rng, begun = np.random.default_rng(0), []
    small, large = noise(rng, 20, 20), noise(rng, 200, 200)
    cut = encode(noise(rng, 99, 99), "GIF")[:-999]
    items = [small, encode(small, "PNG"), large, cut, encode(large, "WEBP"), encode(large, "BMP")]

    def decode(plan, table, row, timings, real=backend.decode):
        begun.append(row)
        return real(plan, table, row, timings)

    with vispipe.Pipeline("clip", "cpu", threads=1) as pipe:
        alone = np.concatenate([values(pipe([item])) for item in items if item is not cut])
        monkeypatch.setattr(backend, "decode", decode)
        batch = pipe(items, on_error="skip")
    assert begun == [4, 5, 3, 2, 1, 0]
    assert list(batch.errors) == [3]
    assert_same_bits(values(batch), alone)
