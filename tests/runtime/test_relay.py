"""Clients that are woken one after another all get their answers, whoever leaves the line."""

import queue
import threading
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor

import numpy as np
import pytest

from vispipe.backends.limits import Limits
from vispipe.runtime.batcher import Batcher
from vispipe.runtime.relay import Relay

LONG = 60  # seconds, after which a test fails and does not hang


class WatchedRelay(Relay):
    """Tells when a thread has begun to wait, and lets a woken one leave only with a permit."""

    def __init__(self):
        super().__init__()
        self.arrived, self.woken, self.permits = queue.Queue(), queue.Queue(), queue.Queue()

    def wait(self, future, timeout):
        def add_done_callback(function):
            future.add_done_callback(function)
            self.arrived.put(None)

        super().wait(type("Watched", (), {"add_done_callback": add_done_callback}), timeout)

    def _leave(self, bell):
        self.woken.put(threading.current_thread().name)
        self.permits.get(timeout=LONG)
        super()._leave(bell)


def test_each_thread_is_woken_by_the_one_before():
    relay, futures = WatchedRelay(), {name: Future() for name in "abcd"}
    for name, future in futures.items():
        threading.Thread(target=relay.wait, args=(future, None), name=name, daemon=True).start()
        relay.arrived.get(timeout=LONG)
    for name in "cadb":
        futures[name].set_result(None)
    for turn, name in enumerate("cadb"):
        assert relay.woken.get(timeout=LONG) == name
        assert len(relay._due) == 4 - turn
        assert all(bell.locked() for bell in relay._due)
        relay.permits.put(None)


@pytest.mark.parametrize("seed", range(4))
def test_timeouts_and_cancellations_strand_nobody(seed):
    def begin(items):
        return lambda: [ValueError(n) if n % 7 == 0 else -n for n in items]

    batcher = Batcher(begin, lambda: None, Limits(max_wait=1e-4), 5)

    def client(number):
        rng, answered = np.random.default_rng([seed, number]), 0
        for n in rng.integers(1, 1000, 100).tolist():
            future = batcher.submit(n, None)
            if n % 5 == 0:
                threading.Thread(target=future.cancel).start()
            try:
                try:
                    error = future.exception(rng.choice([0, 1e-4, 1e-3, LONG]))
                except TimeoutError:
                    error = future.exception(LONG)
            except CancelledError:
                assert n % 5 == 0
            else:
                assert error.args == (n,) if n % 7 == 0 else future.result() == -n
                answered += 1
        return answered

    with ThreadPoolExecutor(12) as pool:
        assert min(pool.map(client, range(12), timeout=LONG / 2)) > 50
    batcher.close()
    assert (batcher.relay._due, batcher.relay._waiting) == ([], set())


def test_a_callback_may_wait_for_the_client_of_its_own_request():
    release, returned, seen = threading.Event(), threading.Event(), queue.Queue()
    batcher = Batcher(lambda items: lambda: release.wait(LONG) and items, list, Limits(), 1)
    future = batcher.submit(3, None)
    future.add_done_callback(lambda _: seen.put(returned.wait(LONG / 6)))

    def client():
        threading.Timer(0.05, release.set).start()
        answer = future.result(LONG)
        returned.set()
        return answer

    with ThreadPoolExecutor(1) as pool:
        assert (pool.submit(client).result(), seen.get(timeout=LONG)) == (3, True)
    batcher.close()
