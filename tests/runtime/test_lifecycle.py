"""Whatever is dropped, cancelled, closed or interrupted, nothing hangs and nothing is lost."""

import gc
import math
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from support import ROOT, SAMPLES, assert_same_bits, encode, noise, on_cpu, values
from support.threads import LONG, Gate, Hook, held_up, in_background

import vispipe
from vispipe.backends.limits import Limits
from vispipe.base import _native, threads
from vispipe.decode import host
from vispipe.inputs.items import Item
from vispipe.runtime import prefetch
from vispipe.runtime.serving import predictions

SMALL = {"stages": [{"op": "resize", "size": [6, 8]}]}
PIXELS = noise(np.random.default_rng(0), 12, 16)
PNG = encode(PIXELS, "PNG")


@pytest.mark.parametrize("owns_pipeline", [False, True])
def test_a_map_that_is_collected_on_its_own_loader(build, owns_pipeline):
    pipe, may_collect, collected = build(SMALL), threading.Event(), threading.Event()

    def owner(items):
        with pipe:
            yield from pipe.map(items, 1)

    items = [PNG, Hook(lambda: (may_collect.wait(LONG), gc.collect(), collected.set())), PNG, PNG]
    cycle = [owner(items) if owns_pipeline else pipe.map(items, 1)]
    cycle.append(cycle)
    gc.disable()
    try:
        next(cycle[0])
        del cycle
        may_collect.set()
        assert collected.wait(LONG)
    finally:
        gc.enable()
    if not owns_pipeline:
        assert_same_bits(values(pipe([PNG])), on_cpu(SMALL, [PNG]))
    in_background(pipe.close).result(LONG)
    assert pipe.stats()["device_bytes"] == pipe.stats()["pinned_bytes"] == 0


def test_maps_that_are_dropped_leave_nothing_behind(build):
    pipe = build(SMALL)
    inputs = weakref.WeakSet()
    for _ in range(30):
        items = [Hook(lambda: None) for _ in range(9)]
        inputs.update(items)
        next(pipe.map(items, 1))
    del items
    # A dropped batch may still be loading. The first call after that lets go of it.
    deadline = time.monotonic() + LONG
    while inputs and time.monotonic() < deadline:
        pipe([PNG])
        gc.collect()
    assert not inputs
    assert_same_bits(values(pipe([PNG])), on_cpu(SMALL, [PNG]))


def test_map_gives_what_it_took_before_its_iterator_failed():
    def items():
        yield from [PNG] * 5
        raise OSError("the source broke")

    indices = []
    with pytest.raises(OSError, match="the source broke"):
        indices.extend(batch.indices for batch in vispipe.Pipeline(SMALL, "cpu").map(items(), 2))
    assert indices == [[0, 1], [2, 3], [4]]


def test_map_looks_ahead_within_a_bound_in_bytes(monkeypatch):
    monkeypatch.setattr(prefetch, "MAX_PREFETCHED_BYTES", len(PNG))
    items = iter([PNG] * 9)
    next(vispipe.Pipeline(SMALL, "cpu").map(items, 2))
    assert len(list(items)) == 7


@pytest.mark.parametrize(("is_read", "left"), [(True, 7), (False, 3)])
def test_the_bound_counts_a_readers_pages_and_no_bare_array(monkeypatch, is_read, left):
    page = np.zeros((8, 8, 3), np.uint8)
    monkeypatch.setattr(prefetch, "MAX_PREFETCHED_BYTES", 2 * page.nbytes)
    items = iter([Item("a.pdf/0", page) if is_read else page] * 9)
    next(vispipe.Pipeline(SMALL, "cpu").map(items, 2))
    assert len(list(items)) == left


@pytest.mark.parametrize("way", ["call", "map", "submit"])
def test_close_lets_the_work_that_has_begun_finish(build, way):
    pipe, gate = build(SMALL), Gate()
    work = {
        "call": lambda: [pipe([gate, PNG, PNG])],
        "map": lambda: list(pipe.map([gate, PNG, PNG], 1)),
        "submit": lambda: [pipe.submit(gate).result(LONG)],
    }
    working = in_background(work[way])
    assert gate.reached.wait(LONG)
    closing = in_background(pipe.close)
    assert not wait([closing], 0.05).done
    gate.open.set()
    closing.result(LONG)
    if way == "map":
        with pytest.raises(vispipe.Error, match="closed"):
            working.result(LONG)
    else:
        assert_same_bits(values(working.result(LONG)[0])[:1], on_cpu(SMALL, SAMPLES[2:3]))


def test_close_from_within_the_pipelines_own_work(build):
    pipe = build(SMALL)
    assert in_background(pipe, [Hook(pipe.close), PNG]).result(LONG).indices == [0, 1]
    pipe, gate = build(SMALL, max_batch_size=1), Gate()
    first = pipe.submit(gate)
    first.add_done_callback(lambda future: pipe.close())
    later = [pipe.submit(PNG) for _ in range(3)]
    gate.open.set()
    assert [future.result(LONG).indices for future in later] == [[0]] * 3


@pytest.mark.parametrize(
    ("config", "limits", "batches"),
    [
        (SMALL, {}, 2),
        (SMALL, {"max_batch_size": 100}, 3),
        (SMALL, {"max_device_bytes": 1 << 30}, 5),
        ({"stages": []}, {}, 5),
    ],
)
def test_more_requests_share_a_batch_where_their_rows_are_small(kernels, config, limits, batches):
    pipe = kernels(config, **limits)
    gate, first = held_up(pipe)
    futures = [pipe.submit(PIXELS) for _ in range(260)]
    gate.open.set()
    assert all(future.result(LONG).indices == [0] for future in (first, *futures))
    assert pipe.stats()["batches"] == 1 + batches


def test_a_cancelled_request_gives_up_its_place():
    pipe = vispipe.Pipeline(SMALL, "cpu", max_queue=2)
    gate, _ = held_up(pipe)
    waiting = [pipe.submit(PNG), pipe.submit(PNG)]
    blocked = in_background(pipe.submit, PNG)
    assert all(future.cancel() for future in waiting)
    assert wait(waiting, 0).done == set(waiting)
    kept = [blocked.result(LONG), pipe.submit(PNG, timeout=0)]
    gate.open.set()
    assert [future.result(LONG).indices for future in kept] == [[0], [0]]


def leave():
    raise SystemExit(3)


def test_no_future_stays_pending():
    pipe = vispipe.Pipeline(SMALL, "cpu", max_queue=6)
    gate, _ = held_up(pipe)
    fatal, rude, answered, nested, good = map(pipe.submit, [Hook(leave), PNG, PNG, PNG, PNG])
    rude.add_done_callback(lambda future: leave())
    answered.set_result(None)
    more = []
    nested.add_done_callback(lambda future: more.extend(pipe.submit(PNG) for _ in range(9)))
    gate.open.set()
    assert "interrupted by SystemExit(3)" in str(fatal.exception(LONG))
    assert good.result(LONG).indices == [0]  # the callbacks of those before it have run
    assert [future.result(LONG).indices for future in more] == [[0]] * 9


def test_a_fault_in_the_serving_loop_leaves_no_future_pending(monkeypatch):
    pipe = vispipe.Pipeline(SMALL, "cpu")
    gate, held = held_up(pipe)
    futures = [pipe.submit(PNG) for _ in range(3)]
    with monkeypatch.context() as patch:
        patch.setattr(pipe._requests.batcher, "_started", lambda futures: leave())
        gate.open.set()
        assert not wait([held, *futures], LONG).not_done
    assert all("SystemExit" in str(future.exception()) for future in futures)
    assert pipe.submit(PNG).result(LONG).indices == [0]


def test_when_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    pipe = vispipe.Pipeline(SMALL, "cpu")
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        with pytest.raises(vispipe.Error, match="no thread can serve"):
            pipe.submit(PNG)
        assert [batch.indices for batch in pipe.map([PNG] * 3, 2)] == [[0, 1], [2]]
    assert pipe.submit(PNG).result(LONG).indices == [0]


def test_a_slow_image_holds_up_no_other_request(build, monkeypatch):
    slow, gate, pixels = encode(np.tile(PIXELS, (3, 3, 1)), "PNG"), Gate(), host.pixels
    monkeypatch.setattr(predictions, "MAX_MERGED_TIME", 10_000)
    monkeypatch.setattr(predictions, "MAX_QUICK_TIME", 10_000)
    monkeypatch.setattr(
        host,
        "pixels",
        lambda item, policy: (item is slow and gate.function(), pixels(item, policy))[1],
    )
    pipe = build(SMALL)
    first, *others = map(pipe.submit, [slow, PNG, SAMPLES[0].read_bytes()[:9], PNG])
    assert gate.reached.wait(LONG)
    assert (wait(others, LONG).not_done, first.done()) == (set(), False)
    gate.open.set()
    pipe.close()
    assert_same_bits(values(first.result(0)), on_cpu(SMALL, [slow]))
    assert (pipe.stats()["succeeded"], pipe.stats()["failed"]) == (3, 1)


def test_the_next_request_is_read_before_the_last_one_is_answered():
    pipe, gate, events = vispipe.Pipeline(SMALL, "cpu", max_batch_size=1), Gate(), []
    first = pipe.submit(gate)
    first.add_done_callback(lambda _: events.append("answer 0"))
    pipe.submit(Hook(lambda: events.append("read 1")))
    pipe.submit(Hook(lambda: events.append("read 2")))
    gate.open.set()
    pipe.close()
    assert list(dict.fromkeys(events)) == ["read 1", "answer 0", "read 2"]


def test_clients_that_wait_at_once_and_those_that_never_do(build):
    pipe, expected = build(SMALL), on_cpu(SMALL, SAMPLES[2:3])

    def client(number):
        for request in range(build.count(2, 12, 30)):
            future = pipe.submit(SAMPLES[2])
            if (number + request) % 3 == 0:
                assert wait([future], LONG).done
            assert_same_bits(values(future.result()), expected)

    for _ in range(5):
        client(1)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(client, range(3)))


@pytest.mark.parametrize("name", [name for name in vars(Limits()) if name != "max_wait"])
@pytest.mark.parametrize("value", [0, -1, 0.5, math.nan, "8", True, [1]])
def test_every_limit_is_checked(name, value):
    with pytest.raises(vispipe.ConfigError, match=f"{name} must be positive"):
        vispipe.Pipeline(SMALL, "cpu", **{name: value})


def test_times_and_numbers_of_other_types():
    for options in [{"max_wait": v} for v in (-1, math.nan, None, "1")] + [{"max_queue": None}]:
        with pytest.raises(vispipe.ConfigError, match="max_"):
            vispipe.Pipeline(SMALL, "cpu", **options)
    limits = {"max_batch_size": 2.0, "max_queue": np.int64(4), "max_scratch_bytes": 10**30}
    with vispipe.Pipeline(SMALL, "cpu", max_wait=math.inf, **limits) as pipe:
        assert pipe.submit(PNG, timeout=-1).result(LONG).indices == [0]
        assert [batch.indices for batch in pipe.map([PNG], 10**30)] == [[0]]
        for wrong in ("1", math.nan):
            with pytest.raises(vispipe.ConfigError, match="timeout"):
                pipe.submit(PNG, timeout=wrong)


def test_ctrl_c_in_one_client_holds_up_no_other(interrupt_main):
    pipe = vispipe.Pipeline(SMALL, "cpu")
    gate, _ = held_up(pipe)
    interrupted, awaited = pipe.submit(PNG), pipe.submit(PNG)
    client = in_background(awaited.result)

    def wait_until_interrupted():
        threading.Timer(0.05, interrupt_main).start()
        interrupted.result(LONG)

    with pytest.raises(KeyboardInterrupt):
        wait_until_interrupted()
    gate.open.set()
    assert client.result(LONG).indices == [0]
    assert interrupted.result(LONG).indices == [0]


@pytest.mark.parametrize("way", ["call", "map"])
@pytest.mark.parametrize(("images", "boxes"), [(60, 1), (1, 2000), (2, 2000)])
def test_ctrl_c_stops_the_work_that_has_not_begun(monkeypatch, interrupt_main, way, images, boxes):
    pipe, begun = vispipe.Pipeline("clip", "cpu", threads=1), []
    is_cancelled, cancel = threading.Event(), threads.CancelScope.cancel

    def write_resized(*arguments, real=_native.write_resized):
        begun.append(len(arguments[-1]))
        if len(begun) == 1:
            interrupt_main()
            assert is_cancelled.wait(LONG)
        return real(*arguments)

    monkeypatch.setattr(_native, "write_resized", write_resized)
    monkeypatch.setattr(threads.CancelScope, "cancel", lambda s: (cancel(s), is_cancelled.set()))
    given = {"boxes": [[[0, 0, 9, 9]] * boxes] * images}
    with pytest.raises(KeyboardInterrupt):
        pipe([PNG] * images, **given) if way == "call" else list(pipe.map([PNG] * images, **given))
    pipe.close()
    assert begun == [min(boxes, 16)]


@pytest.mark.parametrize("work", ["pipe([frame] * 8)", "pipe([png])", "list(pipe.map([png] * 4))"])
def test_a_program_exits_while_its_daemon_threads_are_at_work(work):
    program = f"""
import sys, threading, numpy, vispipe
pipe, frame = vispipe.Pipeline("clip", "cpu"), numpy.zeros((600, 800, 3), "u1")
png, has_begun = open(sys.argv[1], "rb").read(), threading.Event()
def forever():
    while True:
        {work}
        has_begun.set()
for _ in range(4):
    threading.Thread(target=forever, daemon=True).start()
has_begun.wait()
sys.exit(7)
"""
    png = next(path for path in SAMPLES if path.suffix == ".png")
    done = subprocess.run([sys.executable, "-c", program, png], cwd=ROOT, capture_output=True)
    assert (done.returncode, done.stderr) == (7, b"")
