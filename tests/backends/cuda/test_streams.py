"""Work on several streams gives the right bits, and would not if any one of its waits were missing.

The shim's streams put their work off, so each of these tests shows a fault that needs no GPU.
"""

import numpy as np
import pytest
from support import encode, noise, on_cpu, tensor_config, values

from vispipe.backends.cuda import connection, results
from vispipe.backends.cuda.workspace import Workspace

pytestmark = pytest.mark.parametrize("kernels", ["shim"], indirect=True)
SMALL = {"stages": [{"op": "resize", "size": [20, 24]}]}
PIXELS = noise(np.random.default_rng(0), 30, 40)
PNG = encode(PIXELS // 8, "PNG")


def slow_decoder(pipe):
    return [PNG], values(pipe([PNG]))


def download(pipe):
    return [PIXELS], values(pipe([PIXELS], stream=connection.connect(None).new_stream()))


def hand_over(pipe):
    batch = pipe([PIXELS], stream=connection.connect(None).new_stream())
    return [PIXELS], batch["pixel_values"].copy()


def loading_ahead(pipe):
    (batch,) = pipe.map([PIXELS])
    return [PIXELS], values(batch)


def move_without_waiting(space, stream):
    space.stream, space._mark = stream, None


@pytest.mark.parametrize("has_wait", [True, False], ids=["as-built", "wait-removed"])
@pytest.mark.parametrize(
    ("work", "removal"),
    [
        (slow_decoder, (Workspace, "join", lambda space: space._apart.clear())),
        (download, (results.DeviceResult, "wait", lambda result: None)),
        (hand_over, (results._Lease, "lend", lambda lease, reader: None)),
        (loading_ahead, (Workspace, "move_to", move_without_waiting)),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_each_wait_is_needed(kernels, monkeypatch, work, removal, has_wait):
    if not has_wait:
        monkeypatch.setattr(*removal)
    inputs, actual = work(kernels(SMALL))
    assert (actual.tobytes() == on_cpu(SMALL, inputs).tobytes()) == has_wait


@pytest.mark.parametrize("way", ["call", "map"])
def test_an_input_is_read_after_its_writer_and_before_its_reuse(kernels, way):
    pipe, shim, pixels = kernels(SMALL), connection.connect(None), np.zeros_like(PIXELS)
    writer = shim.current_stream = shim.new_stream()
    writer.enqueue(lambda: np.copyto(pixels, PIXELS))
    given, ours = [kernels.resident(pixels)], shim.new_stream()
    (batch,) = [pipe(given, stream=ours)] if way == "call" else pipe.map(given, stream=ours)
    writer.enqueue(lambda: pixels.fill(9))
    if way == "call":
        writer.synchronize()
    assert values(batch).tobytes() == on_cpu(SMALL, [PIXELS]).tobytes()


def test_batches_that_are_queued_on_many_streams_keep_their_own_memory(kernels):
    pipe, shim, rng = kernels(SMALL), connection.connect(None), np.random.default_rng(1)
    images = [noise(rng, 30, 40) for _ in range(9)]
    batches = [pipe([image], stream=shim.new_stream()) for image in images]
    actual = np.concatenate([values(batch) for batch in reversed(batches)])
    assert actual.tobytes() == on_cpu(SMALL, images[::-1]).tobytes()


@pytest.mark.parametrize("has_wait", [True, False], ids=["as-built", "wait-removed"])
def test_a_small_operand_arrives_before_its_kernel(kernels, monkeypatch, has_wait):
    if not has_wait:
        monkeypatch.setattr(Workspace, "move_to", move_without_waiting)
    pipe = kernels(tensor_config([{"op": "add", "other": "y"}], y={"axes": ["column"]}))
    x, y = np.ones((2, 9), np.float32), np.arange(18, dtype=np.float32)[::-2]
    for _ in range(2):
        y += 1
        assert np.array_equal(values(pipe([x], {"y": y}))[0], x + y) == has_wait
