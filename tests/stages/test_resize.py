import numpy as np
import PIL
import pytest
from PIL import Image
from support import assert_same_bits, noise, on_cpu, outcomes, pixel_config, scattered, values
from support.layouts import any_layout

import vispipe

PILLOW_FILTERS = ["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"]
TORCH_FILTERS = ["nearest", "nearest-exact", "bilinear", "bicubic", "lanczos"]


def side(rng):
    return int(
        rng.choice([1, rng.integers(2, 9), *rng.integers(9, 130, 3), rng.integers(130, 400)])
    )


def cases(seed, targets):
    """For each target size, a batch of sources: smaller, larger, equal, tiny and very long."""
    rng = np.random.default_rng(seed)
    for _ in range(targets):
        size = side(rng), side(rng)
        shapes = [(side(rng), side(rng)) for _ in range(6)]
        shapes += [(size[0], side(rng)), (side(rng), size[1]), (3, 2500), (2500, 3)]
        yield size, [noise(rng, *shape) for shape in shapes]


def pillow_resize(pixels, size, filter, rows_first):
    """One axis at a time, so that any version of Pillow can show either order."""
    image, method = Image.fromarray(pixels), Image.Resampling[filter.upper()]
    between = (image.width, size[0]) if rows_first else (size[1], image.height)
    return np.asarray(image.resize(between, method).resize(size[::-1], method))


@pytest.mark.parametrize("match", ["pillow-11", "pillow-13"])
@pytest.mark.parametrize("filter", PILLOW_FILTERS)
def test_equals_pillow(build, filter, match):
    orders = set()
    for size, images in cases(
        [len(filter), ord(filter[2]), int(match[-1])], build.count(3, 12, 30)
    ):
        pipe = build(pixel_config({"op": "resize", "size": size, "filter": filter, "match": match}))
        for image, result in zip(images, values(pipe(images)), strict=True):
            fewer_rows, fewer_columns = np.subtract(image.shape[:2], size)
            rows_first = match == "pillow-13" and fewer_rows > max(2 * fewer_columns, 0)
            orders.add(rows_first)
            assert_same_bits(
                result, pillow_resize(image, size, filter, rows_first), (image.shape, size)
            )
    assert orders == ({False, True} if match == "pillow-13" else {False})


@pytest.mark.skipif(not PIL.__version__.startswith("13."), reason="needs Pillow 13")
@pytest.mark.parametrize("filter", PILLOW_FILTERS)
def test_pillow_13_chooses_the_order_as_pillow_13_does(filter):
    for size, images in cases(13, 8):
        results = on_cpu(pixel_config({"op": "resize", "size": size, "filter": filter}), images)
        for image, result in zip(images, results, strict=True):
            expected = Image.fromarray(image).resize(size[::-1], Image.Resampling[filter.upper()])
            assert_same_bits(result, np.asarray(expected), (image.shape, size))


@pytest.mark.parametrize("filter", TORCH_FILTERS)
def test_equals_torchvision(build, filter):
    functional = pytest.importorskip("torchvision.transforms.v2.functional")
    import torch
    import torchvision

    if filter == "lanczos" and torchvision.__version__ < "0.27":
        pytest.skip("this torchvision has no Lanczos for tensors")
    if filter == "bilinear" and not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("without AVX2, torchvision's bilinear is not the reference")
    mode = functional.InterpolationMode(filter)
    for size, images in cases(len(filter), build.count(4, 25, 40)):
        stage = {"op": "resize", "size": size, "filter": filter, "match": "torchvision"}
        for image, result in zip(images, values(build(pixel_config(stage))(images)), strict=True):
            expected = functional.resize(torch.from_numpy(image).permute(2, 0, 1), size, mode)
            assert_same_bits(result, expected.permute(1, 2, 0).numpy(), (image.shape, size))


@pytest.mark.parametrize("size", [(41, 1), (47, 1), (123, 5), (123, 6), (235, 8)])
def test_nearest_exact_breaks_ties_as_torchvision_does(build, size):
    functional = pytest.importorskip("torch.nn.functional")
    import torch

    stage = {"op": "resize", "size": size, "filter": "nearest-exact", "match": "torchvision"}
    columns = [np.arange(n, dtype=np.uint8)[:, None] for n in range(1, 60)]
    for column, result in zip(columns, values(build(pixel_config(stage))(columns)), strict=True):
        planes = torch.from_numpy(column).repeat(1, 3, 1, 1)
        expected = functional.interpolate(planes, size, mode="nearest-exact")[0].permute(1, 2, 0)
        assert_same_bits(result, expected.numpy(), len(column))


@pytest.mark.parametrize(
    ("rule", "source", "expected"),
    [
        ({"shortest": 224}, (480, 640), (224, 298)),
        ({"shortest": 224}, (1001, 333), (673, 224)),
        ({"longest": 100}, (480, 640), (75, 100)),
        ({"longest": 100}, (200, 3), (100, 2)),
        ({"longest": 100}, (1, 4000), (1, 100)),
        ({"size": 7}, (3, 90), (7, 7)),
    ],
)
def test_size_rules(rule, source, expected):
    config = pixel_config({"op": "resize", **rule})
    assert on_cpu(config, [np.zeros((*source, 3), np.uint8)]).shape == (1, *expected, 3)


@pytest.mark.parametrize(
    ("round", "length", "kept"),
    [
        ("floor", 5, [2, 3]),
        ("even", 5, [3, 4]),
        ("floor", 7, [3, 4]),
        ("even", 7, [3, 4]),
        ("floor", 1, [1, 0]),
    ],
)
def test_center_crop_offsets(build, round, length, kept):
    row = np.arange(1, length + 1, dtype=np.uint8)[None]
    pipe = build(pixel_config({"op": "center_crop", "size": [1, 2], "round": round}))
    assert values(pipe([row, build.resident(row)]))[:, 0, :, 1].tolist() == [kept, kept]


def crop(pixels, size):
    margins = [max(want - have, 0) for want, have in zip(size, pixels.shape, strict=False)]
    pixels = np.pad(pixels, [*((m // 2, m - m // 2) for m in margins), (0, 0)])
    top, left = (pixels.shape[0] - size[0]) // 2, (pixels.shape[1] - size[1]) // 2
    return pixels[top : top + size[0], left : left + size[1]]


def test_chains_of_resizes_and_crops_over_any_strides(build):
    rng = np.random.default_rng(5)
    for _ in range(build.count(15, 40, 100)):
        images = [noise(rng, *rng.integers(1, 70, 2)) for _ in range(4)]
        expected, stages = images, []
        for _ in range(rng.integers(1, 5)):
            size, filter = rng.integers(1, 60, 2).tolist(), str(rng.choice(PILLOW_FILTERS))
            if rng.random() < 0.5:
                stages.append({"op": "center_crop", "size": size})
                expected = [crop(image, size) for image in expected]
            else:
                stages.append(
                    {"op": "resize", "size": size, "filter": filter, "match": "pillow-11"}
                )
                expected = [pillow_resize(image, size, filter, False) for image in expected]
        planar = np.ascontiguousarray(images[1].transpose(2, 0, 1)).transpose(1, 2, 0)
        with_alpha = np.dstack([images[2], images[2][..., :1]])
        given = [*map(build.resident, (scattered(rng, images[0]), planar, with_alpha)), images[3]]
        assert_same_bits(values(build(pixel_config(*stages))(given)), np.stack(expected), stages)


@pytest.mark.parametrize("match", ["pillow-13", "torchvision"])
def test_cropping_after_a_resize_changes_no_pixel(build, match):
    rng = np.random.default_rng(6)
    resize = {"op": "resize", "shortest": 24, "filter": "bicubic", "match": match}
    images = [noise(rng, *shape) for shape in [(8, 900), (900, 8), (50, 777), (301, 97), (24, 40)]]
    whole, _ = outcomes(vispipe.Pipeline(pixel_config(resize), "cpu"), images)
    cropped = values(build(pixel_config(resize, {"op": "center_crop", "size": 21}))(images))
    assert_same_bits(cropped, np.stack([crop(image, (21, 21)) for image in whole]))


def test_a_resize_that_would_grow_too_large_fails_alone(build):
    pipe = build(pixel_config({"op": "resize", "shortest": 224}, max_pixels=10**6))
    batch = pipe([np.zeros((8, 2000, 3), np.uint8), np.zeros((8, 8, 3), np.uint8)], on_error="skip")
    assert batch.indices == [1]
    assert "input 0: its 2000x8 pixels would grow to 12,544,000" in str(batch.errors[0])


def test_a_hundred_sizes_use_the_same_kernels_and_launches(kernels, launches):
    rng = np.random.default_rng(7)
    pipe = kernels(pixel_config({"op": "resize", "size": 16}))
    pipe([noise(rng, 20, 30), noise(rng, 20, 30)[:, ::-1]])  # a mirrored one has its own first pass
    first = list(launches)
    pipe([noise(rng, 10 + n, 110 - n) for n in range(100)])
    assert launches == first * 2
    for n in range(100):
        kernels.pipelines[0]([noise(rng, 17 + n, 5)])
    assert set(launches) == set(first)


def test_a_hundred_output_sizes_compile_once(kernels, launches):
    pipe = kernels({"stages": [{"op": "normalize", "divisor": 255}]})
    for n in range(1, 101):
        pipe([np.ones((n, 101 - n, 3), np.uint8)])
    assert len(launches) == 100
    assert len(set(launches)) == 1


@pytest.mark.parametrize("match", ["pillow-13", "torchvision"])
def test_turned_and_mirrored_layouts(any_kernels, match):
    rng = np.random.default_rng(10)
    config = pixel_config({"op": "resize", "size": [19, 23], "filter": "bicubic", "match": match})
    images = [
        any_layout(rng, *rng.integers(1, 90, 2)) for _ in range(any_kernels.count(80, 0, 2000))
    ]
    expected = on_cpu(config, [image.copy() for image in images])
    for given in (images, list(map(any_kernels.resident, images))):
        assert_same_bits(values(any_kernels(config)(given)), expected)
