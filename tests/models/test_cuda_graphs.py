"""A replayed model gives what the model itself does."""

import itertools
import time

import pytest

from vispipe.models.cuda_graphs import Replayed

torch = pytest.importorskip("torch")


def doubled(pixels):
    return 2 * pixels.flatten(1)


def by_its_own_result(pixels):
    return doubled(pixels) if pixels.sum() >= 0 else -pixels.flatten(1)


def by_python(pixels, calls=itertools.count(1)):  # noqa: B008
    return doubled(pixels) * next(calls) ** 4


class Slow:
    """A model whose Python takes longer than any graph of it, and which counts its calls."""

    def __init__(self, function):
        self.function, self.calls = function, 0

    def __call__(self, tensors):
        self.calls += 1
        time.sleep(0.02)
        return self.function(tensors["pixels"])


def batch(count, width=5):
    return {"pixels": torch.randn(count, 3, width, device="cuda")}


def test_any_batch_of_the_first_shape_is_replayed(gpu):
    model = Slow(doubled)
    replayed = Replayed(model)
    replayed(batch(1))
    calls = model.calls
    batches = [batch(count) for count in (3, 128, 1, 4, 17, 3, 261)]
    outputs = list(map(replayed, batches))
    assert model.calls == calls
    batches += batch(2, width=6), batch(2) | {"mask": torch.ones(2)}
    outputs += map(replayed, batches[-2:])
    assert model.calls == calls + 2
    for tensors, output in zip(batches, outputs, strict=True):
        assert torch.equal(output, doubled(tensors["pixels"]))


@pytest.mark.parametrize("function", [by_its_own_result, by_python])
def test_a_model_that_no_graph_can_stand_for_runs_as_it_is(gpu, function):
    model = Slow(function)
    replayed = Replayed(model)
    replayed(batch(1))
    calls = model.calls
    assert replayed(batch(1)).shape == (1, 15)
    assert (model.calls, torch.cuda.get_sync_debug_mode()) == (calls + 1, 0)
