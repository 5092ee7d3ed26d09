"""Clients that are woken one after another all get their answers, whoever leaves the line."""

import queue
import threading
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait

import numpy as np
import pytest

from vispipe.backends.limits import Limits
from vispipe.runtime.serving.batcher import Batcher
from vispipe.runtime.serving.wake_chain import ChainedFuture, WakeChain

LONG = 60  # seconds, after which a test fails and does not hang


class Watched(WakeChain):
    """Tells when a thread wakes, and lets it go on only with a permit."""

    def __init__(self):
        super().__init__()
        self.woken, self.permits = queue.Queue(), queue.Queue()

    def _leave(self, future, waiter):
        self.woken.put(future)
        self.permits.get(timeout=LONG)
        super()._leave(future, waiter)


class Uncalled(ChainedFuture):
    """Keeps its client from seeing the call, so that one who is late to sleep still sleeps."""

    is_called = property(lambda self: False, lambda self, value: None)


def test_each_thread_is_woken_by_the_one_before():
    wake_chain = Watched()
    futures = [Uncalled(wake_chain) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        answers = [pool.submit(future.result, LONG) for future in futures]
        while wake_chain.sleepers < 4:
            assert not wait(answers, 0.001).done
        for number in (2, 0, 3, 1):
            futures[number].set_result(number)
        for number in (2, 0, 3, 1):
            assert wake_chain.woken.get(timeout=LONG) is futures[number]
            with pytest.raises(queue.Empty):
                wake_chain.woken.get(timeout=0.02)
            wake_chain.permits.put(None)
        assert [answer.result() for answer in answers] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "end",
    [
        lambda future: future.set_result(None),
        lambda future: future.set_exception(ValueError()),
        lambda future: future.cancel(),
    ],
    ids=["result", "exception", "cancelled"],
)
def test_it_ends_for_all_its_waiters_as_a_standard_future_does(end):
    def outcomes(future):
        with ThreadPoolExecutor(3) as pool:
            early = pool.submit(future.result, 0.01).exception()
            waiters = [pool.submit(way) for way in (future.result, future.exception, future.result)]
            assert not wait(waiters, 0.02).done
            end(future)
            return [type(early), *(type(own.exception(LONG) or own.result()) for own in waiters)]

    assert outcomes(ChainedFuture(WakeChain())) == outcomes(Future())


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
    assert (batcher.wake_chain._line, batcher.wake_chain._sleepers) == ([], {})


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


@pytest.mark.parametrize("max_wait", [0, 1e-3])
def test_a_batch_waits_while_the_last_ones_clients_are_being_woken(monkeypatch, max_wait):
    sizes, release = queue.Queue(), threading.Event()

    def begin(items):
        sizes.put(len(items))
        return lambda: release.wait(LONG) and items

    batcher = Batcher(begin, list, Limits(max_wait=max_wait), 8)
    monkeypatch.setattr(WakeChain, "is_running", True)
    batcher.submit(1, None)
    assert sizes.get(timeout=LONG) == 1
    together = [batcher.submit(n, None) for n in (2, 3, 4)]
    release.set()
    assert (sizes.get(timeout=LONG), together[-1].result(LONG)) == (3, 4)
    late = batcher.submit(5, None)
    assert bool(wait([late], 0.05 if max_wait else LONG).done) == (not max_wait)
    monkeypatch.undo()
    assert late.result(LONG) == 5
    batcher.close()
