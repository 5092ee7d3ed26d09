"""The futures of `Pipeline.submit` work as standard ones do, and every client gets its answer.

A client here waits with no timeout, since one that nobody woke would else find its result at last.
"""

import gc
import queue
import sys
import threading
import time
import weakref
from concurrent.futures import CancelledError, wait

import numpy as np
import pytest
from support import assert_same_bits, noise, on_cpu, threads, values
from support.threads import LONG, held_up

import vispipe

SMALL = {"stages": [{"op": "resize", "size": [6, 8]}]}
IMAGES = [noise(np.random.default_rng(seed), 12, 16) for seed in range(8)]
BAD = b"not an image"


def hold_up(pipe):
    """Return a gate, until whose opening all further requests stay in the queue."""
    gate, _ = held_up(pipe)
    pipe.submit(IMAGES[0])  # a client that was alone in the queue could do its own work
    return gate


def in_background(function, *arguments):
    """Call a function on a thread of its own. Return a future of its value or its exception."""

    def outcome():
        try:
            return function(*arguments)
        except BaseException as error:
            return error

    return threads.in_background(outcome)


def let_them_sleep(clients):
    """Give some clients time to start waiting. None can have an answer yet."""
    assert not wait(clients, 0.05).done


@pytest.fixture
def pipe():
    with vispipe.Pipeline(SMALL, "cpu") as pipeline:
        yield pipeline


def test_every_client_of_a_batch_wakes_with_its_own_answer(pipe):
    for _ in range(2):  # the first round must leave nothing in the second's way
        gate = hold_up(pipe)
        futures = [pipe.submit(item) for item in [BAD, *IMAGES]]
        clients = [in_background(future.result) for future in futures]
        let_them_sleep(clients)
        gate.open.set()
        error, *batches = [client.result(LONG) for client in clients]
        assert isinstance(error, vispipe.InputError)
        assert_same_bits(np.concatenate(list(map(values, batches))), on_cpu(SMALL, IMAGES))


@pytest.mark.parametrize(
    ("ending", "from_result", "from_exception"),
    [
        ("result", vispipe.Batch, type(None)),
        ("error", vispipe.InputError, vispipe.InputError),
        ("cancelled", CancelledError, CancelledError),
    ],
)
@pytest.mark.parametrize("first_way", ["result", "exception"])
def test_all_who_wait_for_one_request_wake(pipe, first_way, ending, from_result, from_exception):
    gate = hold_up(pipe)
    future = pipe.submit(BAD if ending == "error" else IMAGES[0])
    ways = [first_way, "result", "exception"]
    clients = [in_background(getattr(future, way)) for way in ways]
    let_them_sleep(clients)
    if ending == "cancelled":
        assert future.cancel()
    gate.open.set()
    wait(clients, LONG)
    # Those who come after the end do not wait at all.
    clients += [in_background(getattr(future, way)) for way in ways]
    expected = {"result": from_result, "exception": from_exception}
    for way, client in zip(ways * 2, clients, strict=True):
        assert isinstance(client.result(LONG), expected[way])


@pytest.mark.parametrize("way", ["result", "exception"])
@pytest.mark.parametrize("timeout", [-1, 0, 0.01])
def test_a_client_that_has_timed_out_holds_up_nobody(pipe, way, timeout):
    gate = hold_up(pipe)
    abandoned, awaited = map(pipe.submit, IMAGES[:2])
    impatient = in_background(getattr(abandoned, way), timeout)
    assert isinstance(impatient.result(LONG), TimeoutError)
    patient = in_background(awaited.result)
    let_them_sleep([patient])
    gate.open.set()
    assert patient.result(LONG).indices == [0]
    assert abandoned.result(LONG).indices == [0]


@pytest.mark.parametrize("impatient", range(3))
def test_a_timeout_that_meets_its_answer_holds_up_nobody(pipe, impatient):
    gate = hold_up(pipe)
    futures = [pipe.submit(image) for image in IMAGES[:3]]
    clients = [
        in_background(future.result, 0.1 if number == impatient else None)
        for number, future in enumerate(futures)
    ]
    wait(clients, 0.05)
    # This thread keeps the GIL, so the timeout passes, but its client runs only after the answers.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(LONG)
    try:
        end = time.monotonic() + 0.1
        while time.monotonic() < end:
            pass
        assert all(future.cancel() for future in futures)
    finally:
        sys.setswitchinterval(interval)
        gate.open.set()
    for client in clients:
        assert isinstance(client.result(LONG), CancelledError | TimeoutError)


@pytest.mark.parametrize("seed", range(2))
def test_many_timeouts_and_cancellations_strand_nobody(seed):
    pipe = vispipe.Pipeline(SMALL, "cpu", max_batch_size=5, max_wait=1e-4)
    expected = on_cpu(SMALL, IMAGES)

    def client(number):
        rng = np.random.default_rng([seed, number])
        for n in rng.integers(1, 1000, 50).tolist():
            is_bad = n % 7 == 0
            may_be_cancelled = n % 5 == 0
            future = pipe.submit(BAD if is_bad else IMAGES[n % 8])
            if may_be_cancelled:
                in_background(future.cancel)
            try:
                try:
                    error = future.exception(rng.choice([0, 1e-4, 1e-3, None]))
                except TimeoutError:
                    error = future.exception()
            except CancelledError:
                assert may_be_cancelled
                continue
            if is_bad:
                assert isinstance(error, vispipe.InputError)
            else:
                assert_same_bits(values(future.result())[0], expected[n % 8])

    clients = [in_background(client, number) for number in range(12)]
    assert [client.result(LONG) for client in clients] == [None] * 12
    pipe.close()


@pytest.mark.parametrize("ending", ["result", "error", "cancelled"])
def test_a_callback_may_wait_for_the_client_of_its_own_request(pipe, ending):
    gate = hold_up(pipe)
    future = pipe.submit(BAD if ending == "error" else IMAGES[0])
    client = in_background(future.result)
    seen = queue.Queue()
    future.add_done_callback(lambda _: seen.put(wait([client], LONG / 2).done))
    let_them_sleep([client])
    if ending == "cancelled":
        assert future.cancel()
    gate.open.set()
    assert seen.get(timeout=LONG) == {client}


@pytest.mark.parametrize("max_wait", [0, 1e-3])
def test_a_request_is_answered_though_the_last_batchs_clients_never_return(max_wait):
    with vispipe.Pipeline(SMALL, "cpu", max_wait=max_wait) as pipe:
        gate = hold_up(pipe)
        clients = [in_background(pipe.submit(image).result) for image in IMAGES]
        let_them_sleep(clients)
        gate.open.set()
        assert not wait(clients, LONG).not_done
        assert pipe.submit(IMAGES[0]).result(LONG).indices == [0]
        assert pipe.stats()["batches"] == 3


def test_waiting_leaves_no_future_and_no_thread_behind():
    earlier_threads = set(threading.enumerate())
    pipe = vispipe.Pipeline(SMALL, "cpu")
    gate = hold_up(pipe)
    futures = [pipe.submit(image) for image in IMAGES[:3]]
    assert isinstance(in_background(futures[0].result, 0.01).result(LONG), TimeoutError)
    clients = [in_background(future.result) for future in futures[1:]]
    let_them_sleep(clients)
    assert futures[1].cancel()
    gate.open.set()
    assert not wait(clients, LONG).not_done
    pipe.close()
    for thread in set(threading.enumerate()) - earlier_threads:
        thread.join(LONG)
        assert not thread.is_alive()
    references = list(map(weakref.ref, futures))
    del futures, clients
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
