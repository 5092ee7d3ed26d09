"""A slow file in `submit` holds up no quick one, and still shares a model's call."""

import queue
import threading
from concurrent.futures import wait

import numpy as np
import pytest
from support import assert_same_bits, encode, noise, on_cpu, values
from support.threads import LONG, Gate, eventually, held_up

import vispipe
from vispipe.base.timings import Timings
from vispipe.decode.probe import probe
from vispipe.pipeline import plan_of
from vispipe.runtime.serving import predictions, requests

SMALL = {"stages": [{"op": "resize", "size": [6, 8]}]}
RNG = np.random.default_rng(0)
QUICK = [encode(noise(RNG, 9 + n, 12), "JPEG") for n in range(3)]
PNGS = [encode(noise(RNG, 60 + n, 70) // 8, "PNG") for n in range(4)]
PROGRESSIVE = encode(noise(RNG, 70, 60), "JPEG", progressive=True)
BMP = encode(noise(RNG, 90, 90), "BMP")
LIMIT = 25_000  # nanoseconds: above the quick files, and below the others


@pytest.fixture(autouse=True)
def small_files_are_slow(monkeypatch):
    monkeypatch.setattr(predictions, "MAX_QUICK_TIME", LIMIT)
    monkeypatch.setattr(predictions, "_MAX_TIME_BEFORE_GPU_MODEL", LIMIT)


@pytest.fixture(params=["at once", "in a batch"])
def found(request, monkeypatch):
    """When a file is found to be slow. A path's is always read in a batch."""
    if request.param == "in a batch":
        monkeypatch.setattr(predictions.Predictions, "of_file", lambda self, file: None)


@pytest.fixture
def slow_on_any(build, monkeypatch):
    """`build`, with the same files slow on every back end."""
    if build.name in ("cpu", "wgpu"):
        monkeypatch.setattr(predictions, "MAX_MERGED_TIME", LIMIT)
        monkeypatch.setattr(predictions, "_MAX_TIME_BEFORE_CPU_MODEL", LIMIT)
    return build


@pytest.fixture
def lanes(monkeypatch):
    """Holds up the lanes until its gate opens, and notes the files of each of their batches."""
    gate, run = Gate(), requests.Requests._run_aside
    gate.batches = []

    def held(self, given, is_apart):
        gate.batches.append([request.item for request in given])
        gate.function()
        return run(self, given, is_apart)

    monkeypatch.setattr(requests.Requests, "_run_aside", held)
    yield gate
    gate.open.set()


def together(pipe, items):
    """Submit some items so that they enter one batch."""
    gate, _ = held_up(pipe)
    futures = list(map(pipe.submit, items))
    gate.open.set()
    return futures


def test_on_a_gpu_even_a_tiny_file_for_another_decoder_takes_a_lane(build, lanes, monkeypatch):
    monkeypatch.setattr(predictions, "MAX_QUICK_TIME", 20 * LIMIT)
    lanes.open.set()
    pipe = build(SMALL)
    tiny = encode(noise(RNG, 4, 4), "PNG")
    for file in QUICK[0], tiny:
        assert_same_bits(values(pipe.submit(file).result(LONG)), on_cpu(SMALL, [file]))
    assert lanes.batches == ([] if build.name in ("cpu", "wgpu") else [[tiny]])


def test_the_files_are_on_both_sides_of_the_limit():
    pipe = vispipe.Pipeline(SMALL, "cpu")
    files = [*QUICK, *PNGS, PROGRESSIVE]
    table = probe(files, plan_of(pipe).config.input, pipe._engine.backend.workers, Timings())
    assert table.gpu_time[:3].max() < LIMIT and table.cpu_time[:3].max() < LIMIT
    assert min(table.gpu_time[3:].min(), table.cpu_time[3:].min()) > LIMIT


def test_slow_files_are_merged_for_the_gpu_while_quick_ones_pass(kernels, lanes, found):
    pipe = kernels(SMALL)
    first = pipe.submit(PNGS[0])
    assert lanes.reached.wait(LONG)
    slow = [*PNGS[1:], PROGRESSIVE, BMP]
    futures = together(pipe, [*slow, PNGS[0][:-200], *QUICK])
    *waiting, cut = futures[:-3]
    assert_same_bits(
        np.concatenate([values(x.result(LONG)) for x in futures[-3:]]), on_cpu(SMALL, QUICK)
    )
    assert not any(future.done() for future in [first, *waiting])
    lanes.open.set()
    assert_same_bits(np.concatenate([values(x.result(LONG)) for x in waiting]), on_cpu(SMALL, slow))
    assert isinstance(cut.exception(LONG), vispipe.InputError)
    assert set(lanes.batches[1]) >= set(slow)
    routes = waiting[0].result().timings["routes"]
    assert (routes["gpu: PNG"], routes["gpu: progressive JPEG"]) == (3, 1)
    assert (pipe.stats()["succeeded"], pipe.stats()["failed"]) == (10, 1)


def test_the_slowest_files_have_lanes_apart(kernels, lanes, monkeypatch):
    def probe_with_times(files, *rest):
        table = probe(files, *rest)
        for row, file in enumerate(files):
            if file is PNGS[1]:
                table.gpu_time[row], table.cpu_time[row] = 2e7, 1e8
            elif file is BMP:
                table.cpu_time[row] = 1e8
        return table

    monkeypatch.setattr("vispipe.runtime.executor.probe", probe_with_times)
    monkeypatch.setattr(predictions.Predictions, "of_file", lambda self, file: None)
    files = [PNGS[0], PNGS[1], PNGS[1], PNGS[2], BMP]
    futures = together(kernels(SMALL), files)
    eventually(lambda: len(lanes.batches) == 3)
    assert sorted(lanes.batches) == sorted([[PNGS[0], PNGS[2]], [PNGS[1]] * 2, [BMP]])
    lanes.open.set()
    assert_same_bits(
        np.concatenate([values(x.result(LONG)) for x in futures]), on_cpu(SMALL, files)
    )


def test_a_request_in_a_lane_counts_and_can_be_cancelled(slow_on_any, lanes, found):
    pipe = slow_on_any(SMALL, threads=1, max_queue=3)
    running = pipe.submit(PNGS[0])
    assert lanes.reached.wait(LONG)
    cancelled, kept = pipe.submit(PNGS[1]), pipe.submit(PNGS[2])
    eventually(lambda: sum(len(lane.queue) for lane in pipe._requests.batcher._lanes) == 2)
    assert pipe.stats()["queue_depth"] == 2
    with pytest.raises(queue.Full):
        pipe.submit(QUICK[0], timeout=0)
    assert (cancelled.running(), cancelled.cancel()) == (False, True)
    assert (running.running(), running.cancel()) == (True, False)
    assert wait([cancelled], 0).done
    assert pipe.submit(QUICK[0], timeout=0).result(LONG).indices == [0]
    lanes.open.set()
    pipe.close()
    assert_same_bits(values(kept.result(0)), on_cpu(SMALL, PNGS[2:3]))
    assert lanes.batches == [PNGS[:1], PNGS[2:3]]


class Held:
    """A function that waits until it is free, and then describes each input of its batch."""

    def __init__(self):
        self.free, self.sizes = threading.Event(), []

    def __call__(self, batch):
        assert self.free.wait(LONG)
        self.sizes.append(len(batch.indices))
        return described(batch)


def described(batch):
    arrays = batch.numpy()
    pictures = len(batch._pictures().matrices)
    boxes = batch.boxes_to_source(np.tile([[[1.0, 2, 3, 4]]], (pictures, 1, 1)))
    numbers = batch.box_indices or [[0]] * len(batch.indices)
    offsets = np.split(batch.offsets, np.cumsum(list(map(len, numbers))))
    return [
        {name: array[slice(*batch.splits[name][n])] for name, array in arrays.items()}
        | {"boxes": boxes[n], "numbers": numbers[n], "offsets": offsets[n], "source": source}
        for n, source in enumerate(batch.sources)
        for _ in numbers[n]
    ]


@pytest.mark.parametrize(
    ("stages", "has_boxes", "calls"),
    [
        ([{"op": "resize", "shortest": 8}, {"op": "center_crop", "size": 6}], False, [6]),
        (SMALL["stages"], True, [6]),
        ([{"op": "tiles", "size": 8, "max_tiles": 4}], False, [6]),
        (
            [
                {"op": "resize", "rule": "shrink", "size": 30, "multiple": 4},
                {"op": "patches", "size": 4},
            ],
            False,
            [6],
        ),
        ([], False, [1] * 6),
        ([{"op": "pad"}], False, [1] * 6),
    ],
    ids=["fixed", "boxes", "tiles", "patches", "any size", "padded"],
)
def test_slow_files_join_the_functions_next_call(slow_on_any, lanes, stages, has_boxes, calls):
    config = {"stages": stages, "output": {"extra": {"size": "original_size"}}}
    files = [*PNGS[:2], PROGRESSIVE, BMP, *QUICK[1:]]
    options = {n: {"boxes": [[0, 0, 5, 6], [2, 1, 8, 8]]} for n in (0, 2) if has_boxes}
    model = Held()
    with slow_on_any(config, threads=4).then(model) as pipe:
        queues = pipe._requests.batcher.queues
        futures = [pipe.submit(x, **options.get(n, {})) for n, x in enumerate(files[:4])]
        eventually(lambda: queues._aside == 4)
        # Two batches fill the function's thread, so the main queue takes no third.
        for count in (1, 2):
            pipe.submit(QUICK[0])
            eventually(lambda count=count: queues._finishing == count)
        lanes.open.set()
        eventually(lambda: len(queues._returned) == 4)
        futures += map(pipe.submit, files[4:])
        model.free.set()
        results = [future.result(LONG) for future in futures]
    assert model.sizes == [1, 1, *calls]
    alone = vispipe.Pipeline(config, "cpu")
    for n, (file, result) in enumerate(zip(files, results, strict=True)):
        expected = alone([file], **{key: [x] for key, x in options.get(n, {}).items()})
        np.testing.assert_equal(result["output"], described(expected))
        np.testing.assert_equal((result.indices, result.offsets), ([0], expected.offsets))
        assert "function" in result.timings["seconds"]
    assert pipe.stats()["succeeded"] == 8


def test_a_slow_file_that_the_function_fails_on_fails_alone(slow_on_any, found):
    def picky(batch):
        if PNGS[1] in batch.sources:
            raise ValueError("no")
        return values(batch)

    files = [*PNGS, *QUICK]
    with slow_on_any(SMALL).then(picky) as pipe:
        futures = together(pipe, files)
    assert str(futures.pop(1).exception(0)) == "no"
    outputs = np.concatenate([future.result(0)["output"] for future in futures])
    assert_same_bits(outputs, on_cpu(SMALL, files[:1] + files[2:]))
    assert (pipe.stats()["succeeded"], pipe.stats()["errors"]) == (7, {"ValueError": 1})


def test_the_lanes_load_only_a_little_ahead_of_a_slow_function(slow_on_any, lanes):
    model = Held()
    with slow_on_any(SMALL, threads=1, max_batch_size=2).then(model) as pipe:
        queues = pipe._requests.batcher.queues
        futures = [pipe.submit(PNGS[0]) for _ in range(12)]
        eventually(lambda: queues._aside == 12)
        lanes.open.set()
        eventually(lambda: queues._finishing == 2 and all(x.idle_threads for x in queues._lanes))
        assert sum(map(len, lanes.batches)) <= 2 * 2 + 3  # two batches, and those that wait
        model.free.set()
    assert [future.result(0).indices for future in futures] == [[0]] * 12


def test_a_lone_client_takes_its_slow_file_through_the_lanes_itself(
    slow_on_any, monkeypatch, tmp_path
):
    monkeypatch.setattr("vispipe.runtime.serving.lanes._AT_ONCE_SECONDS", LONG)
    (tmp_path / "slow.png").write_bytes(PNGS[0])
    threads = set()

    def function(batch):
        threads.add(threading.current_thread())
        return values(batch)

    with slow_on_any(SMALL).then(function) as pipe:

        def is_served_here():
            result = pipe.submit(tmp_path / "slow.png").result()
            assert_same_bits(result["output"], on_cpu(SMALL, PNGS[:1]))
            return threading.current_thread() in threads

        eventually(is_served_here)


def test_no_batch_waits_for_a_client_that_has_gone_to_a_lane(slow_on_any, lanes):
    pipe = slow_on_any(SMALL, max_wait=10 * LONG)
    assert not wait(together(pipe, QUICK[:2]), LONG).not_done
    pipe.submit(PNGS[0])
    assert pipe.submit(QUICK[0]).result(LONG).indices == [0]
    lanes.open.set()


@pytest.mark.parametrize(("clients", "gives_way"), [(1, True), (8, False)])
def test_a_lane_gives_way_to_a_few_quick_requests_but_not_to_many(
    kernels, monkeypatch, clients, gives_way
):
    monkeypatch.setattr("vispipe.runtime.serving.queues._MAX_TURN_SECONDS", 10 * LONG)
    pipe = kernels(SMALL)
    assert not wait(together(pipe, QUICK[:1] * clients), LONG).not_done
    gate, _ = held_up(pipe)
    slow = pipe.submit(PNGS[0])
    assert bool(wait([slow], 0.3 if gives_way else LONG).not_done) == gives_way
    gate.open.set()
    assert_same_bits(values(slow.result(LONG)), on_cpu(SMALL, PNGS[:1]))


def test_a_lane_gives_way_only_for_a_while(kernels):
    pipe = kernels(SMALL)
    gate, held = held_up(pipe)
    assert pipe.submit(PNGS[0]).result(LONG / 2).indices == [0]
    assert not held.done()
    gate.open.set()


def test_a_lone_clients_slow_files_give_way_to_nobody(kernels, monkeypatch):
    monkeypatch.setattr("vispipe.runtime.serving.queues._MAX_TURN_SECONDS", 10 * LONG)
    pipe = kernels(SMALL, max_wait=10 * LONG)
    for file in [*QUICK, PNGS[0]] * 2:
        assert pipe.submit(file).result(LONG).indices == [0]
