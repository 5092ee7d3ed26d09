"""Threads that share the resize of one large image give the bits of one thread."""

from unittest import mock

import numpy as np
import pytest
from support import assert_same_bits, noise
from support.layouts import any_layout

import vispipe
from vispipe.base import _native

FILTERS = [
    *((name, "pillow-13") for name in ("nearest", "box", "hamming", "lanczos")),
    *((name, "torchvision") for name in ("nearest", "nearest-exact", "bicubic")),
    ("bilinear", "opencv"),
]
SMALLER = {"op": "resize", "size": [101, 67]}
STAGES = [
    *([SMALLER | {"filter": name, "match": match}] for name, match in FILTERS),
    [{"op": "resize", "size": [900, 31]}],
    [{"op": "resize", "longest": 90}, {"op": "center_crop", "size": 133}],
    [{"op": "center_crop", "size": [500, 777]}],
    [{"op": "resize", "shortest": 500}, {"op": "center_crop", "size": 480}, SMALLER],
    [{"op": "rotate", "degrees": 90}, SMALLER, {"op": "flip"}],
    [{"op": "reflect"}, SMALLER],
]


def outputs(config, items, threads):
    """The outputs, and whether a resize was cut into bands."""
    with (
        vispipe.Pipeline(config, "cpu", threads=threads) as pipe,
        mock.patch.object(_native, "resample_in_bands", wraps=_native.resample_in_bands) as spy,
    ):
        return pipe(items).numpy(), spy.called


def assert_bands_change_nothing(config, items, threads):
    expected, is_shared = outputs(config, items, 1)
    assert not is_shared
    actual, is_shared = outputs(config, items, threads)
    assert is_shared
    for name, array in expected.items():
        assert_same_bits(actual[name], array, name)


@pytest.mark.parametrize("number", range(len(STAGES)))
def test_any_filter_and_layout(number):
    rng = np.random.default_rng(number)
    pixels = any_layout(rng, *rng.permutation([int(rng.integers(600, 700)), 900]).tolist())
    assert_bands_change_nothing({"stages": STAGES[number]}, [pixels], int(rng.integers(2, 6)))


@pytest.mark.parametrize("preset", ["clip", "yolo", "qwen2-vl", "llava-next", "sam", "detr"])
def test_presets(preset):
    assert_bands_change_nothing(preset, [noise(np.random.default_rng(0), 610, 900)], 5)
