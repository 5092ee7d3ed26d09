"""Which scratch block each piece of work gets, and the order that its streams must keep."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
from shim import SANITIZE, ShimDriver
from support import assert_same_bits, bytes_in, encode, noise, on_cpu, values

from vispipe.backends.cuda import scratch
from vispipe.backends.cuda.workspace import Workspace, Workspaces
from vispipe.backends.limits import Limits

SMALL = {"stages": [{"op": "resize", "size": [20, 24]}]}
pytestmark = pytest.mark.skipif(SANITIZE, reason="a sanitized run has one block at a time")


class Step:
    """A stream or an event, with the names of all the work that comes before it."""

    def __init__(self, finished, before=()):
        self.finished, self.before, self.ptr = finished, set(before), id(self)

    def is_done(self):
        return self.before <= self.finished

    def synchronize(self):
        self.finished |= self.before

    def wait_event(self, event):
        self.before |= event.before


class FakeGpu(ShimDriver):
    """Its work finishes only when the host waits for it."""

    def __init__(self, free=1 << 32):
        super().__init__()
        self.finished, self.free_bytes = set(), lambda: free

    def new_stream(self):
        return Step(self.finished)

    def record(self, stream):
        return Step(self.finished, stream.before)


def pool_on(gpu, limit):
    spaces = Workspaces(gpu, Limits(), 1)
    return spaces, scratch.Scratch(gpu, spaces.device, limit)


def work(blocks, space, name, size, is_slow):
    with blocks.lease(size) as address:
        blocks.wait_for_block(space, is_slow)
        before = set(space.stream.before)
        space.stream.before.add(name)
        space._mark = None
    return SimpleNamespace(name=name, address=address, before=before, block=blocks._blocks[-1])


@pytest.mark.parametrize(
    ("is_slow", "limit", "free", "count"),
    [
        (False, 10_000, 1 << 32, 1),
        (True, 10_000, 1 << 32, 8),
        (True, 300, 1 << 32, 2),
        (True, 10_000, 300, 1),
    ],
)
def test_only_slow_work_gets_further_blocks_and_only_with_room(is_slow, limit, free, count):
    spaces, blocks = pool_on(FakeGpu(free), limit)
    made = [work(blocks, Workspace(spaces), n, 100, is_slow) for n in range(12)]
    assert len({job.address for job in made}) == count
    assert sum(not job.before for job in made) == count


@pytest.mark.parametrize("seed", range(20))
def test_a_block_serves_one_piece_of_work_at_a_time_within_the_limit(seed):
    gpu, rng = FakeGpu(), np.random.default_rng(seed)
    (spaces, blocks), last = pool_on(gpu, 1000), {}
    for batch in range(40):
        space, names = Workspace(spaces), [(batch, k) for k in range(rng.integers(1, 4))]
        for name in names:
            size = int(rng.choice([50, 200, 1000]) * rng.random())
            job = work(blocks, space, name, size, rng.random() < 0.7)
            assert size <= job.block.memory.size and bytes_in(blocks) <= 1000
            assert job.block not in last or last[job.block] in job.before | gpu.finished
            last[job.block] = name
            assert all(last[x] in gpu.finished for x in last.keys() - set(blocks._blocks))
        space.join()
        assert space.stream.before >= set(names)
        if rng.random() < 0.3:
            space.stream.synchronize()


def mixed_files(rng):
    formats = [("JPEG", {}), ("JPEG", {"progressive": True}), ("PNG", {}), ("WEBP", {})]
    return [encode(noise(rng, 90, 70) // 8, name, **options) for name, options in formats * 3]


@pytest.mark.parametrize("joined", [True, False], ids=["as-built", "join-removed"])
def test_the_output_waits_for_decoders_on_other_streams(gpu, monkeypatch, joined):
    """The second case shows that the first can fail."""
    import cupyx
    from cuda.bindings import driver as api

    pipe, rng, flag = gpu(SMALL), np.random.default_rng(0), cupyx.zeros_pinned(1, np.uint32)
    driver, wait_for_block = pipe._engine.backend.driver, scratch.Scratch.wait_for_block

    def held_wait(self, space, is_slow):
        wait_for_block(self, space, is_slow)
        if is_slow:
            assert api.cuStreamWaitValue32(space.stream.ptr, flag.ctypes.data, 1, 0) == (0,)

    # Streams of one priority may share a hardware queue, and then one would hold up the other.
    with driver.active():
        stream = driver.cuda.Stream(non_blocking=True, priority=-1)
    monkeypatch.setattr(scratch.Scratch, "wait_for_block", held_wait)
    for attempt in range(6):  # the first ones allocate, which waits for the whole GPU
        if attempt == 5 and not joined:
            monkeypatch.setattr(Workspace, "join", lambda self: self._apart.clear())
        files, flag[0] = mixed_files(rng), 0
        threading.Timer(0.3, flag.fill, [1]).start()
        actual = values(pipe(files, stream=stream))
        with driver.active():
            driver.synchronize()
    assert (actual.tobytes() == on_cpu(SMALL, files).tobytes()) == joined


@pytest.mark.parametrize("limit", [200_000, 2 << 30])
def test_mixed_batches_in_flight(kernels, limit):
    rng = np.random.default_rng(1)
    files = [data for _ in range(kernels.count(2, 0, 40)) for data in mixed_files(rng)]
    pipe = kernels(SMALL, max_scratch_bytes=limit)
    actual = np.concatenate([values(batch) for batch in list(pipe.map(files, 10, "raise"))])
    assert_same_bits(actual, on_cpu(SMALL, files))
    assert bytes_in(pipe._engine.backend.scratch) <= limit
