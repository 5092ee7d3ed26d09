"""The order in which batches' tasks get a thread."""

import threading
from concurrent.futures import CancelledError
from functools import partial

import pytest

from vispipe.base.backlog import MAX_LATENESS, Backlog
from vispipe.base.threads import CancelScope, Workers, spare_threads


@pytest.fixture
def held():
    """Gives a backlog whose one thread is busy, and the function that frees it."""
    workers, is_free = Workers(1), threading.Event()
    workers.submit(is_free.wait)
    yield Backlog(workers), is_free.set
    is_free.set()
    workers.close()


def test_a_long_task_passes_as_many_batches_as_it_lasts(held):
    (backlog, release), begun = held, []
    batches = {"a": [4, 6], "b": [10], "c": [10], "d": [1, 27]}
    futures = [
        future
        for name, times in batches.items()
        for future in backlog.add([partial(begun.append, f"{name}{t}") for t in times], times)
    ]
    assert backlog.waiting_time() == 58
    release()
    for future in futures:
        future.result()
    assert begun == ["a6", "a4", "b10", "d27", "c10", "d1"]
    assert backlog.waiting_time() == 0


def test_no_task_passes_those_of_a_batch_that_found_the_threads_idle(held):
    (backlog, release), begun = held, []
    futures = backlog.add([partial(begun.append, "first")] * 3, [3, 2, 1])
    futures += backlog.add([partial(begun.append, "long")], [100])
    release()
    for future in futures:
        future.result()
    assert begun == ["first", "first", "first", "long"]


def test_a_failure_or_a_cancellation_stays_with_its_own_tasks(held):
    (backlog, release), scope = held, CancelScope()
    stopped = scope.run(backlog.add, [list] * 3, [1] * 3)
    dropped, failing, good = backlog.add([list, lambda: 1 / 0, lambda: 7], [9, 9, 9])
    scope.cancel()
    dropped.cancel()
    release()
    assert good.result() == 7
    assert isinstance(failing.exception(), ZeroDivisionError)
    for future in (*stopped, dropped):
        with pytest.raises(CancelledError):
            future.result()


def test_only_a_task_that_would_hold_its_batch_up_gets_more_threads():
    workers, is_queued, is_over = Workers(4), threading.Event(), threading.Event()
    all_busy = threading.Barrier(5)
    for event in (is_queued, is_over, is_over, is_over):
        workers.submit(lambda event: (all_busy.wait(), event.wait()), event)
    all_busy.wait()
    backlog, long, short = Backlog(workers), 2 * MAX_LATENESS, MAX_LATENESS / 4
    first = backlog.add([spare_threads] * 2, [long, short])
    backlog.add([list] * 40, [short] * 40)
    later = backlog.add([spare_threads] + [list] * 20, [long] + [short] * 20)
    is_queued.set()
    threads = [future.result() for future in (*first, later[0])]
    is_over.set()
    workers.close()
    assert threads == [2, 1, 1]


def test_a_hurried_tasks_second_core_takes_no_task_until_it_is_done():
    workers, begun = Workers(2), []
    has_begun, is_over = threading.Event(), threading.Event()
    backlog = Backlog(workers)
    (late,) = backlog.add([lambda: (has_begun.set(), is_over.wait())], [4 * MAX_LATENESS])
    has_begun.wait()
    (short,) = backlog.add([lambda: begun.append(is_over.is_set())], [1])
    workers.submit(list).result()  # the pool's other thread has had its chance
    is_over.set()
    late.result(), short.result()
    workers.close()
    assert begun == [True]


def test_a_closed_pool_leaves_any_number_of_tasks_to_the_caller():
    workers = Workers(4)
    workers.close()
    futures = Backlog(workers).add([int] * 5000, [1] * 5000)
    assert [future.result(0) for future in futures] == [0] * 5000


def test_the_pools_other_work_does_not_wait_for_a_long_backlog(held):
    (backlog, release), begun = held, []
    futures = backlog.add([partial(begun.append, "task")] * 9, [1] * 9)
    backlog.workers.submit(begun.append, "other")
    release()
    for future in futures:
        future.result()
    assert begun.index("other") == 1
