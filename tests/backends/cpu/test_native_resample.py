"""The extension's resize, in its vector and its portable code, against the references."""

import numpy as np
import pytest
from PIL import Image
from support import assert_same_bits
from support.layouts import any_layout

from vispipe.backends.cpu.pixels import resample
from vispipe.base import _native
from vispipe.geometry.views import View
from vispipe.stages.geometry import grayscale, resized

PILLOW = ["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"]
OPENCV = ["nearest", "bilinear", "bicubic", "lanczos", "area"]
METHODS = [
    *((name, "pillow-13") for name in PILLOW),
    *((name, "torchvision") for name in ("nearest", "nearest-exact", "bicubic", "lanczos")),
    *((name, "opencv") for name in OPENCV),
]
# These take several runs of weights, or several strips, along one axis.
LONG = [
    ((3, 70_000), (2, 300)),
    ((5, 900), (3, 9000)),
    ((2, 40_000), (2, 1)),
    ((9, 4200), (4, 4200)),
]


@pytest.fixture(params=["vectors", "portable"])
def code(request):
    wanted = request.param == "vectors"
    if _native.use_vectors(wanted) != wanted:
        assert wanted, "the portable code runs anywhere"
        pytest.skip("needs AVX2")
    yield
    _native.use_vectors(True)


def any_size(rng):
    return tuple(int(rng.integers(1, rng.choice([2, 9, 50, 50, 150, 330]))) for _ in range(2))


def cases(seed, count):
    """Yield pixels and a new size, which sometimes keeps one side."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        old, new = any_size(rng), any_size(rng)
        new = tuple(a if rng.random() < 0.1 else b for a, b in zip(old, new, strict=True))
        yield any_layout(rng, *old), new
    for old, new in LONG:
        yield any_layout(rng, *old), new
        yield any_layout(rng, *old[::-1]), new[::-1]


def pillow_resize(pixels, size, filter, rows_first):
    image, method = Image.fromarray(pixels.copy()), Image.Resampling[filter.upper()]
    between = (image.width, size[0]) if rows_first else (size[1], image.height)
    return np.asarray(image.resize(between, method).resize(size[::-1], method))


def check(pixels, view, expected):
    assert_same_bits(resample(pixels, view), expected, (pixels.strides, view))


@pytest.mark.parametrize("filter", PILLOW)
def test_equals_pillow_in_either_order(code, filter):
    for pixels, size in cases(PILLOW.index(filter), 80):
        for rows_first in (False, True):
            view = resized(View.whole(*pixels.shape[:2]), size, filter, "pillow-11")
            view = view._replace(rows_first=rows_first)
            check(pixels, view, pillow_resize(pixels, size, filter, rows_first))


@pytest.mark.parametrize("filter", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_equals_torchvision(code, filter):
    functional = pytest.importorskip("torchvision.transforms.v2.functional")
    import torch

    if filter == "bilinear" and not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("without AVX2, torchvision's bilinear is not the reference")
    for pixels, size in cases(len(filter), 100):
        planes = torch.from_numpy(pixels.copy()).permute(2, 0, 1)
        expected = functional.resize(planes, size, functional.InterpolationMode(filter))
        view = resized(View.whole(*pixels.shape[:2]), size, filter, "torchvision")
        check(pixels, view, expected.permute(1, 2, 0).numpy())


def test_equals_the_opencv_library():
    cv2 = pytest.importorskip("cv2")
    for pixels, size in cases(20, 200):
        view = resized(View.whole(*pixels.shape[:2]), size, "bilinear", "opencv")
        check(pixels, view, cv2.resize(pixels.copy(), size[::-1], interpolation=cv2.INTER_LINEAR))


@pytest.mark.parametrize("filter", OPENCV)
def test_opencvs_filters_give_in_any_layout_what_they_give_in_planes(filter):
    # Planes take the code that reads a byte at a time.
    rng = np.random.default_rng(22)
    for _ in range(60):
        size = rng.integers(1, 20, 2)
        old = size * rng.integers(1, 5, 2) if rng.random() < 0.5 else rng.integers(1, 50, 2)
        pixels, whole = any_layout(rng, *old), View.whole(*old.tolist())
        source, before = pixels, whole
        if rng.random() < 0.3:
            before = grayscale(whole, channels=3)
            source = resample(pixels, before)
        planes = source.transpose(2, 0, 1).copy().transpose(1, 2, 0)
        method = tuple(size.tolist()), filter, "opencv"
        check(pixels, resized(before, *method), resample(planes, resized(whole, *method)))


def test_a_chain_in_vector_code_equals_its_steps_in_portable_code(request):
    request.addfinalizer(lambda: _native.use_vectors(True))
    rng = np.random.default_rng(21)
    for _ in range(500):
        pixels = any_layout(rng, *any_size(rng))
        view, expected = View.whole(*pixels.shape[:2]), pixels.copy()
        _native.use_vectors(False)
        for _ in range(rng.integers(1, 5)):
            old, new = view.size, any_size(rng)
            if rng.random() < 0.6:
                method = METHODS[rng.integers(len(METHODS))]
                view = resized(view, new, *method)
                expected = resample(expected, resized(View.whole(*old), new, *method))
            else:
                # The window overlaps the image, and may reach past any of its edges.
                top, left = (int(rng.integers(1 - b, a)) for a, b in zip(old, new, strict=True))
                fill = (int(rng.integers(2)), 77, 200)
                view = view.window(top, left, *new, fill)
                canvas = np.full((*(np.multiply(new, 2) + old), 3), fill, np.uint8)
                canvas[new[0] : -new[0], new[1] : -new[1]] = expected
                expected = canvas[new[0] + top :, new[1] + left :][: new[0], : new[1]]
        _native.use_vectors(True)
        check(pixels, view, expected)


@pytest.mark.parametrize(
    "change",
    [
        {"origin": 1},
        {"origin": -1},
        {"length": 0},
        {"first": 1},
        {"offset": 1},
        {"resized": 0},
        {"filter": "copy"},
        {"filter": "pick_floor"},
    ],
)
def test_a_view_that_does_not_fit_is_refused(change):
    view = resized(View.whole(9, 9), (4, 4), "bicubic", "pillow-13")
    with pytest.raises(ValueError, match="does not fit"):
        resample(np.zeros((9, 9, 3), np.uint8), view._replace(rows=view.rows._replace(**change)))
