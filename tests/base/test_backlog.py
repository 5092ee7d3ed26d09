"""The order in which batches' tasks get a thread."""

import threading
from concurrent.futures import CancelledError
from functools import partial

import pytest

from vispipe.base.backlog import Backlog
from vispipe.base.threads import CancelScope, Workers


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
