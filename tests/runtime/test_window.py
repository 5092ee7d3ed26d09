"""`map` starts the files that would hold a batch up long before its turn, in a bounded window."""

import itertools
import math
import threading
from concurrent.futures import wait
from contextlib import nullcontext

import numpy as np
import pytest
from support import assert_same_bits, encode, noise, pixel_config, values

import vispipe
from vispipe.backends.cpu import early
from vispipe.backends.cuda import workspace
from vispipe.backends.cuda.backend import CudaRun
from vispipe.runtime import prefetch, window

RNG = np.random.default_rng(0)
SMALL = [encode(noise(RNG, 8, 8), "BMP") for _ in range(7)]
LARGE = [encode(noise(RNG, 90 + n, 120), "BMP") for n in range(3)]
RESIZE = {"op": "resize", "size": [6, 5]}
PATIENCE = 30  # seconds, which only a failing test waits for


@pytest.fixture(autouse=True)
def small_files_straggle(monkeypatch):
    monkeypatch.setattr(early, "MIN_STRAGGLER_TIME", 50_000)
    monkeypatch.setattr(window, "QUICK_SOURCE", math.inf)  # a busy machine has no say


class Source:
    """An endless series of batches of four files, of which the first of each is `first`."""

    def __init__(self, first=LARGE[0]):
        self._files = itertools.cycle([first, *SMALL[:3]])
        self.batches = 0

    def __iter__(self):
        for count, data in enumerate(self._files, 1):
            self.batches = count / 4
            yield data


@pytest.fixture
def held_up(monkeypatch):
    """Holds the second batch in its pixels step until `map` has nothing left to do but wait."""
    is_released = threading.Event()
    advance, wait_until_loaded = (
        prefetch.Prefetcher._advance,
        prefetch.Prefetcher._wait_until_loaded,
    )

    def slow_advance(prefetcher, pending, goal):
        if goal is prefetch.Phase.LOADED and pending.work.first_position == 4:
            assert is_released.wait(PATIENCE)
        advance(prefetcher, pending, goal)

    def waiting(prefetcher):
        wait([entry.planning for entry in prefetcher._queue])
        loading = prefetcher._queue[0].loading
        if prefetcher._queue[0].pending.work.first_position == 4:
            result = loading.result
            loading.result = lambda: is_released.set() or result()
        wait_until_loaded(prefetcher)

    monkeypatch.setattr(prefetch.Prefetcher, "_advance", slow_advance)
    monkeypatch.setattr(prefetch.Prefetcher, "_wait_until_loaded", waiting)


def taken(pipe, source, count=2):
    """Return how many batches have been taken as each of the first ones comes."""
    batches = pipe.map(source, 4)
    return [source.batches for _ in itertools.islice(batches, count)]


@pytest.mark.parametrize(
    "stages",
    [
        [RESIZE],
        [RESIZE, {"op": "channel_order", "order": "bgr"}],
        [{"op": "resize", "size": [100, 100]}],  # a straggler then waits as it was decoded
        [{"op": "resize", "size": [8, 12]}, {"op": "tiles", "size": 4}],
    ],
)
def test_results_and_errors_are_those_of_plain_calls(build, stages):
    rng = np.random.default_rng(1)
    choices = [*SMALL, *LARGE, LARGE[0][:-4000], b"junk", encode(noise(RNG, 16, 16), "JPEG")]
    files = [choices[index] for index in rng.integers(len(choices), size=48)]
    config = pixel_config(*stages)
    expected = vispipe.Pipeline(config, "cpu")(files, on_error="skip")
    batches = list(build(config, threads=4).map(files, 4, "skip"))
    assert [index for batch in batches for index in batch.indices] == expected.indices
    assert [sorted([*x.indices, *x.errors]) for x in batches] == np.arange(48).reshape(
        -1, 4
    ).tolist()
    causes = {index: error.cause for batch in batches for index, error in batch.errors.items()}
    assert causes == {index: error.cause for index, error in expected.errors.items()}
    assert_same_bits(np.concatenate([values(x) for x in batches if x.indices]), values(expected))


def test_each_box_of_a_straggler_is_its_own(build):
    files, boxes = [LARGE[1], *SMALL[:3]] * 5, [[[0, 0, 5, 7], [2, 1, 8, 8]]] * 20
    expected = values(vispipe.Pipeline(pixel_config(RESIZE), "cpu")(files, boxes=boxes))
    batches = build(pixel_config(RESIZE), threads=4).map(files, 4, boxes=boxes)
    assert_same_bits(np.concatenate(list(map(values, batches))), expected)


@pytest.mark.parametrize("kind", [iter, list])
def test_a_straggler_starts_while_one_of_many_batches_before_it_is_decoded(
    build, monkeypatch, kind
):
    has_begun, decode = threading.Event(), early.decode

    def spy(plan, table, row, timings):
        if table.contents[row] is LARGE[2]:
            has_begun.set()
        elif table.contents[row] is LARGE[1]:
            assert has_begun.wait(PATIENCE)
        return decode(plan, table, row, timings)

    monkeypatch.setattr(early, "decode", spy)
    firsts = [LARGE[0], LARGE[1], *[LARGE[0]] * 20, LARGE[2]]
    files = [data for first in firsts for data in (first, *SMALL[:3])]
    batches = build(pixel_config(RESIZE), threads=4).map(kind(files), 4)
    assert sum(len(batch.indices) for batch in batches) == len(files)


@pytest.mark.parametrize(
    ("limit", "value", "most"),
    [
        ("MAX_WINDOW_BATCHES", 64, 64),
        ("WINDOW_INPUTS", 10, 10),
        ("WINDOW_BYTES", 6 * len(LARGE[0]) / 4, 6),
        ("QUICK_SOURCE", 0, 3),
    ],
)
def test_the_window_is_bounded_and_the_first_batch_never_waits_for_it(
    held_up, monkeypatch, limit, value, most
):
    monkeypatch.setattr(window, limit, value)
    pipe = vispipe.Pipeline(pixel_config(RESIZE), "cpu", threads=4)
    assert taken(pipe, Source()) == [3, 1 + most]


def test_files_that_are_read_by_path_count_too(held_up, monkeypatch, tmp_path):
    (path := tmp_path / "large.bmp").write_bytes(LARGE[0])
    monkeypatch.setattr(window, "WINDOW_BYTES", 6 * len(LARGE[0]) / 4)
    pipe = vispipe.Pipeline(pixel_config(RESIZE), "cpu", threads=4)
    assert taken(pipe, Source(path)) == [3, 7]


def test_even_batches_open_no_window():
    pipe = vispipe.Pipeline(pixel_config(RESIZE), "cpu", threads=4)
    assert taken(pipe, Source(SMALL[6]), 100) == list(range(3, 103))


def test_the_window_takes_no_memory_on_the_gpu(kernels, held_up, monkeypatch):
    spaces, acquire = [], workspace.Workspaces.acquire
    monkeypatch.setattr(
        workspace.Workspaces, "acquire", lambda *given: spaces.append(0) or acquire(*given)
    )
    first, second = taken(kernels(pixel_config(RESIZE), threads=4), Source())
    assert first == 3 and 65 - window.MAX_MERGED_BATCHES < second <= 65
    assert len(spaces) <= 4


@pytest.mark.parametrize("ending", ["end", "bad input", "failing source"])
def test_batches_that_share_their_launches_stay_the_callers(kernels, held_up, monkeypatch, ending):
    sizes, pixels = [], CudaRun.pixels
    monkeypatch.setattr(
        CudaRun,
        "pixels",
        lambda run, *given: sizes.append(len(run.contents)) or pixels(run, *given),
    )
    rows = [{"file": data} for data in [LARGE[0], *SMALL[:3]] * 10 + SMALL[:2]]

    def source():
        yield from rows
        if ending == "bad input":
            yield from [{"file": b"junk"}, *rows]
        elif ending == "failing source":
            raise OSError

    pipe, batches = kernels(pixel_config(RESIZE), threads=4), []
    with nullcontext() if ending == "end" else pytest.raises((vispipe.InputError, OSError)):
        batches.extend(pipe.map(source(), 4, key=lambda row: row["file"]))
    assert max(sizes) == 4 * window.MAX_MERGED_BATCHES
    assert [batch.sources for batch in batches] == [rows[at : at + 4] for at in range(0, 42, 4)]
    expected = values(vispipe.Pipeline(pixel_config(RESIZE), "cpu")([x["file"] for x in rows]))
    assert_same_bits(np.concatenate(list(map(values, batches))), expected)


def test_a_third_batch_loads_while_two_wait_for_their_stragglers(monkeypatch):
    third_has_loaded, advance = threading.Event(), prefetch.Prefetcher._advance

    def slow_advance(prefetcher, pending, goal):
        is_loading, batch = goal is prefetch.Phase.LOADED, pending.work.first_position // 4
        if is_loading and batch < 2:
            assert third_has_loaded.wait(PATIENCE)
        advance(prefetcher, pending, goal)
        if is_loading and batch == 2:
            third_has_loaded.set()

    monkeypatch.setattr(prefetch.Prefetcher, "_advance", slow_advance)
    with vispipe.Pipeline({"stages": [RESIZE]}, "cpu", threads=4) as pipe:
        batches = pipe.map(itertools.islice(Source(), 16), 4)
        assert [batch.indices[0] for batch in batches] == [0, 4, 8, 12]
