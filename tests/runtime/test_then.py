"""`Pipeline.then`: a user's function after each batch, in a call, `map` and `submit`."""

import pickle
import queue
import threading
import weakref

import numpy as np
import pytest
from support import SAMPLES, assert_same_bits, encode, pixel_config, values
from support.threads import LONG, Hook, in_background

import vispipe
from vispipe.inputs.items import Item

SMALL = pixel_config({"op": "resize", "size": [4, 4]})
FILES = [encode(np.full((8, 8, 3), level, np.uint8), "PNG") for level in range(40)]


def levels(batch):
    """Each row's level, which is its file's number."""
    return values(batch)[:, 0, 0, 0].astype(int)


class Model:
    """Records the batches that it sees, and waits in each until it may go on."""

    def __init__(self, is_held=False):
        self.seen = []
        self.entered = threading.Semaphore(0)
        self.free = threading.Event()
        if not is_held:
            self.free.set()

    def __call__(self, batch):
        self.seen.append(levels(batch).tolist())
        self.entered.release()
        assert self.free.wait(LONG)
        return levels(batch) * 2


@pytest.fixture
def pipe():
    with vispipe.Pipeline(SMALL, "cpu") as pipe:
        yield pipe


def test_the_function_sees_the_good_inputs_once(build):
    whole = encode(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8), "JPEG")
    model = Model()
    plain = build(SMALL)
    with plain.then(model) as pipe:
        # Only the decoder finds that the third is cut short.
        batch = pipe([FILES[1], b"junk", whole[:-900] + whole[-2:], FILES[4]], on_error="skip")
        assert (pipe.device, pipe.stats()["failed"]) == (plain.device, 2)
    assert model.seen == [[1, 4]]
    assert (batch["output"].tolist(), batch.indices, list(batch.errors)) == ([2, 8], [0, 3], [1, 2])
    assert (batch.splits, batch.sources) == ({"output": [(0, 1), (1, 2)]}, [FILES[1], FILES[4]])
    assert batch.scales.tolist() == [[0.5, 0.5]] * 2
    assert "function" in batch.timings["seconds"]
    assert list(plain(FILES[:1])) == ["pixel_values"]


def test_outputs_may_be_arrays_and_lists_and_functions_follow_one_another(pipe):
    def describe(batch):
        numbers = levels(batch)
        return {"number": numbers, "words": [[str(n)] * n for n in numbers]}

    model = pipe.then(describe)
    batch = model(FILES[1:3])
    assert batch["words"] == batch.numpy()["words"] == [["1"], ["2", "2"]]
    assert repr(batch) == "<Batch number: int64[2], words: list[2]; 0 failed>"
    assert model.submit(FILES[2]).result()["words"] == [["2", "2"]]
    lengths = model.then(lambda batch: list(map(len, batch["words"])))
    assert dict(lengths(FILES[3:5])) == {"output": [3, 4]}
    assert model.shapes(FILES[:1]) == pipe.shapes(FILES[:1])
    assert model.decode(FILES[5:6])[0].max() == 5


def test_outputs_are_converted_between_libraries(pipe):
    torch = pytest.importorskip("torch")

    def model(batch):
        rows = batch.torch()["pixel_values"][:, 0, 0].to(torch.bfloat16).requires_grad_()
        nested = [{"rgb": row, "name": "x"} for row in rows]
        return {
            "rgb": rows,
            "nested": nested,
            "back": levels(batch)[::-1],
            "t": np.array(["a"] * 2),
        }

    batch = pipe.then(model)(FILES[1:3])
    on_host = batch.numpy()
    assert (on_host["rgb"].dtype.name, on_host["rgb"].tolist()) == ("bfloat16", [[1] * 3, [2] * 3])
    assert isinstance(on_host["nested"][1]["rgb"], np.ndarray)
    assert batch.torch()["rgb"] is batch["rgb"]
    assert torch.equal(batch.torch()["back"], torch.tensor([2, 1]))
    assert batch.torch()["t"].tolist() == ["a", "a"]


def test_boxes_and_tiles_have_entries_of_their_own(pipe):
    box = [0, 0, 4, 4]
    boxes = [[box, box], np.empty((0, 4)), [[9, 9, 9, 9], box]]
    batch = pipe.then(levels)(FILES[1:4], on_error="skip", boxes=boxes)
    assert batch["output"].tolist() == [1, 1, 3]
    assert batch.splits["output"] == [(0, 2), (2, 2), (2, 3)]
    assert (batch.box_indices, list(batch.box_errors[2])) == ([[0, 1], [], [1]], [0])

    tiles = vispipe.Pipeline(pixel_config({"op": "tiles", "size": 4}), "cpu")
    batch = tiles.then(lambda batch: {"tile": levels(batch), "image": batch.indices})(FILES[1:3])
    assert batch.splits == {"tile": [(0, 4), (4, 8)], "image": [(0, 1), (1, 2)]}


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (np.zeros(3), r"'output' has 3 entries along its first axis, but the batch has 2 input"),
        ({"a": [1, 2], "b": [1]}, r"'b' has 1 entries"),
        ((np.zeros(2), np.zeros(2)), "is tuple; give an array or a list"),
        (np.zeros(()), "an array with no axis"),
        ("ab", "is str"),
        (None, "is NoneType"),
        ({}, "empty mapping"),
        ({0: [1, 2]}, "texts for names"),
    ],
)
def test_a_result_that_does_not_suit_the_batch_is_refused(pipe, result, message):
    model = pipe.then(lambda batch: result)
    with pytest.raises(vispipe.Error, match=message):
        model(FILES[:2], on_error="skip")
    with pytest.raises(vispipe.Error, match=message):
        list(model.map(FILES[:2], on_error="skip"))


def test_a_batch_with_no_good_input_has_empty_outputs(pipe):
    model = Model()
    first, good, last = pipe.then(model).map([b"junk", FILES[3], b"junk"], 1, "skip")
    assert model.seen == [[3]]
    assert (len(first["output"]), len(first.numpy()["output"]), list(first.errors)) == (0, 0, [0])
    assert np.concatenate([good["output"], last["output"]]).tolist() == [6]
    assert last["output"].dtype == good["output"].dtype


def test_the_function_s_own_exception_reaches_the_caller(build):
    fault = KeyError("the model's own")

    def fail(batch):
        raise fault

    with build(SMALL).then(fail) as model:
        for use in (
            lambda: model(FILES[:2], on_error="skip"),
            lambda: list(model.map(FILES, 2, "skip")),
            lambda: model.submit(FILES[0]).result(LONG),
        ):
            with pytest.raises(KeyError) as raised:
                use()
            assert raised.value is fault


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        type("OutOfMemoryError", (RuntimeError,), {})(),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes"),
        RuntimeError("RESOURCE_EXHAUSTED: while trying to allocate 8 bytes"),
    ],
)
def test_a_batch_is_halved_until_it_fits(build, error):
    held = []

    def model(batch):
        assert all(reference() is None for reference in held), "a failed try's memory is still held"
        if len(levels(batch)) > 3:
            activations = np.zeros(1)
            held.append(weakref.ref(activations))
            raise type(error)(*error.args)
        counts = list(map(len, batch.box_indices))
        assert [FILES.index(file) for file in batch.sources] == batch.indices
        assert np.repeat(batch.indices, counts).tolist() == levels(batch).tolist()
        return {"level": levels(batch), "left": (-batch.offsets[:, 0]).tolist()}

    counts = [1, 2, 0, 0, 3, 1, 1]
    boxes = [
        np.reshape([[n % 4, 0, n % 4 + 4, 4]] * count, (-1, 4)) for n, count in enumerate(counts)
    ]
    with build(SMALL).then(model) as pipe:
        batch = pipe(FILES[:7], boxes=boxes)
        assert batch["level"].tolist() == [0, 1, 1, 4, 4, 4, 5, 6]
        assert batch["left"] == [0, 1, 1, 0, 0, 0, 1, 2]
        assert batch.splits["left"] == [(0, 1), (1, 3), (3, 3), (3, 3), (3, 6), (6, 7), (7, 8)]
        with pytest.raises(type(error)):
            pipe(FILES[:1], boxes=[[[0, 0, 4, 4]] * 4])


def test_halves_of_torch_s_tensors_are_joined(pipe):
    torch = pytest.importorskip("torch")

    def model(batch):
        torch.empty((1 << 60) if len(batch.indices) > 2 else 1, dtype=torch.uint8)
        return batch.torch()["pixel_values"]

    assert_same_bits(pipe.then(model)(FILES[:5])["output"].numpy(), values(pipe(FILES[:5])))


def test_map_loads_the_next_batch_while_the_function_runs(pipe):
    model = Model(is_held=True)
    is_read = threading.Event()

    def read_later():
        assert model.entered.acquire(timeout=LONG)
        is_read.set()

    batches = in_background(list, pipe.then(model).map([FILES[1], Hook(read_later)], 1))
    assert is_read.wait(LONG)
    assert model.seen == [[1]]
    model.free.set()
    assert [batch.indices for batch in batches.result(LONG)] == [[0], [1]]


def test_requests_are_merged_and_loaded_while_the_function_runs(build):
    model = Model(is_held=True)
    with build(SMALL).then(model) as pipe:
        first = pipe.submit(FILES[0])
        assert model.entered.acquire(timeout=LONG)
        is_read = threading.Event()
        second = pipe.submit(Hook(is_read.set))
        assert is_read.wait(LONG)
        others = [pipe.submit(file) for file in [*FILES[1:5], b"junk", *FILES[5:9]]]
        model.free.set()
        assert isinstance(others.pop(4).exception(LONG), vispipe.InputError)
        results = [future.result(LONG) for future in [first, *others]]
        assert second.result(LONG).sources[0].__fspath__() == str(SAMPLES[2])
    assert model.seen[2:] == [list(range(1, 9))]
    assert [result["output"].tolist() for result in results] == [[2 * n] for n in range(9)]


def test_a_request_that_the_function_fails_on_fails_alone(pipe):
    model = Model(is_held=True)

    def picky(batch):
        if 7 in levels(batch):
            raise ValueError("seven")
        return model(batch)

    with pipe.then(picky) as pipe:
        futures = [pipe.submit(file) for file in FILES[:10]]
        model.free.set()
        assert [str(future.exception(LONG)) for future in futures[6:9]] == ["None", "seven", "None"]
    assert (pipe.stats()["succeeded"], pipe.stats()["errors"]) == (9, {"ValueError": 1})


def test_a_slow_function_sheds_load():
    model = Model(is_held=True)
    with vispipe.Pipeline(SMALL, "cpu", max_queue=3, max_batch_size=2).then(model) as pipe:
        accepted = []
        with pytest.raises(queue.Full):
            for file in FILES:
                accepted.append(pipe.submit(file, timeout=0.2))
        assert len(accepted) <= 3 + 2 * 2  # the queue, and two batches
        assert (pipe.stats()["queue_depth"], pipe.stats()["succeeded"]) == (3, 0)
        assert accepted.pop().cancel()
        model.free.set()
    assert [future.result(0)["output"][0] for future in accepted] == [
        *range(0, 2 * len(accepted), 2)
    ]
    assert sum(map(len, model.seen)) == len(accepted)
    assert pipe.stats()["latency_seconds"]["p50"] >= 0.2


def test_many_clients_get_their_own_entries_and_never_share_the_function(pipe):
    inside = threading.Lock()

    def model(batch):
        assert inside.acquire(blocking=False)
        try:
            return [[level] for level in levels(batch).tolist()]
        finally:
            inside.release()

    def client(number):
        for turn in range(25):
            batch = pipe(FILES[number]) if turn % 5 == 0 else pipe.submit(FILES[number]).result()
            assert batch["output"] == [[number]]

    with pipe.then(model) as pipe:
        for future in [in_background(client, number) for number in range(12)]:
            future.result(LONG)


def test_a_pipeline_pickles_with_its_functions(pipe):
    assert pickle.loads(pickle.dumps(pipe.then(levels)))(FILES[6])["output"].tolist() == [6]


def test_then_takes_only_a_function(pipe):
    with pytest.raises(vispipe.ConfigError, match="takes a function, not str"):
        pipe.then("model")


def test_a_reader_s_item_fails_under_its_own_name(pipe):
    items = [Item("a.tar/1.png", FILES[1]), Item("a.tar/2.png", vispipe.InputError("cut short"))]
    (batch,) = pipe.map(iter(items), on_error="skip")
    assert (levels(batch).tolist(), batch.sources) == ([1], items[:1])
    assert str(batch.errors[1]) == "a.tar/2.png: cut short"
    assert levels(pipe(items[0])).tolist() == [1]
