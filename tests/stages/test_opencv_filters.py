"""`match = "opencv"` against cv2 itself, without IPP."""

import platform

import numpy as np
import pytest
from support import assert_same_bits, encode, noise, pillow_pixels, pixel_config, values
from support.layouts import any_layout

cv2 = pytest.importorskip("cv2")
pytestmark = [
    pytest.mark.usefixtures("without_ipp"),
    pytest.mark.skipif(platform.machine() != "x86_64", reason="OpenCV rounds otherwise elsewhere"),
]

FILTERS = {
    "nearest": cv2.INTER_NEAREST,
    "bilinear": cv2.INTER_LINEAR,
    "bicubic": cv2.INTER_CUBIC,
    "lanczos": cv2.INTER_LANCZOS4,
    "area": cv2.INTER_AREA,
}


def resize(size, filter):
    return {"op": "resize", "size": list(size), "filter": filter, "match": "opencv"}


def oracle(image, size, filter):
    return cv2.resize(np.ascontiguousarray(image), size[::-1], interpolation=FILTERS[filter])


@pytest.mark.parametrize("filter", FILTERS)
def test_any_ratio_and_any_strides(build, filter):
    rng = np.random.default_rng(len(filter))
    for _ in range(build.count(5, 40, 100)):
        height, width = size = tuple(rng.choice([1, 2, *rng.integers(3, 50, 4)], 2).tolist())
        shapes = [*rng.integers(1, 130, (6, 2)), size, (1, 1), (2, 2500), (2500, 2)]
        shapes += [(height, 77), (max(height // 2, 1), max(width // 2, 1))]
        # 49 is whole, but not as OpenCV works it out.
        ratios = [(2, 2), (3, 3), (2, 1), (4, 2), (1, 49), (20, 1)]
        shapes += [(height * down, width * across) for down, across in ratios]
        images = [any_layout(rng, *shape) for shape in shapes]
        given = [build.resident(x) if rng.random() < 0.5 else x for x in images]
        results = values(build(pixel_config(resize(size, filter)))(given))
        for image, result in zip(images, results, strict=True):
            assert_same_bits(result, oracle(image, size, filter), (image.shape, size))


@pytest.mark.parametrize("filter", FILTERS)
def test_long_sides(build, filter):
    rng = np.random.default_rng(1)
    for size, shapes in {
        (3, 2101): [(2, 5), (6, 4202), (7, 5000)],
        (1, 2): [(300, 600), (301, 599), (1, 70001)],
    }.items():
        images = [noise(rng, *shape) for shape in shapes]
        results = values(build(pixel_config(resize(size, filter)))(images))
        assert_same_bits(results, np.stack([oracle(image, size, filter) for image in images]))


def test_a_mean_whose_sum_overflows_in_opencv_is_right(build):
    if build.is_emulated:
        pytest.skip("too slow without a GPU")
    white = np.broadcast_to(np.uint8(255), (4096, 4096, 3))
    assert values(build(pixel_config(resize((1, 1), "area")))(white)).ravel().tolist() == [255] * 3


def test_the_last_columns_of_bicubic_depend_on_the_channels(build):
    # A halving has many ties, which floats round to even and integers upwards.
    image, size = noise(np.random.default_rng(2), 8000, 10), (4000, 5)
    bgr, rgb = ({"op": "channel_order", "order": order} for order in ("bgr", "rgb"))
    grey = {"op": "grayscale", "match": "opencv"}
    levels = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    cases = [
        ([], [], oracle(image, size, "bicubic")),
        ([bgr], [rgb], oracle(image[..., ::-1], size, "bicubic")[..., ::-1]),
        ([grey], [], oracle(levels, size, "bicubic")[..., None]),
        ([grey | {"channels": 3}], [], oracle(np.dstack([levels] * 3), size, "bicubic")),
    ]
    assert (cases[0][2] != cases[1][2]).any()
    assert (cases[2][2] != cases[3][2]).any()
    for before, after, expected in cases:
        pipe = build(pixel_config(*before, resize(size, "bicubic"), *after))
        assert_same_bits(values(pipe(image))[0], expected, before)


@pytest.mark.parametrize("filter", FILTERS)
def test_with_other_geometry(build, filter):
    rng = np.random.default_rng(3)
    # The GPU decodes only the part of a JPEG that the filter reads.
    files = [encode(noise(rng, *shape), "JPEG") for shape in [(160, 203), (84, 126), (23, 31)]]
    images = list(map(pillow_pixels, files))
    stage = resize((42, 63), filter)

    def check(stages, expected, **options):
        actual = values(build(pixel_config(*stages))(files, **options))
        assert_same_bits(actual, np.concatenate(list(map(expected, images))), stages)

    def resized(image):
        return oracle(image, (42, 63), filter)

    for top, left in [(0, 0), (11, 17), (29, 44)]:
        crop = {"op": "crop", "top": top, "left": left, "size": [13, 19]}
        check([stage, crop], lambda x, y=top, z=left: [resized(x)[y : y + 13, z : z + 19]])
    crop = {"op": "crop", "top": 3, "left": 5, "size": [20, 25]}
    turn, flip = {"op": "turn", "degrees": 90}, {"op": "flip"}
    check([crop, turn, stage, flip], lambda x: [resized(np.rot90(x[3:23, 5:30]))[:, ::-1]])
    border = {"op": "center_crop", "size": [46, 61], "fill": 9}
    margins = (2, 2), (0, 0), (0, 0)
    check([stage, border], lambda x: [np.pad(resized(x)[:, 1:62], margins, constant_values=9)])
    check(
        [stage],
        lambda x: [resized(x[2:22, 1:30]), resized(np.pad(x[:20, :9], [(0, 0), (4, 0), (0, 0)]))],
        boxes=[[[1, 2, 30, 22], [-4, 0, 9, 20]]] * 3,
    )
    tiles = {"op": "tiles", "size": 21, "min_tiles": 6, "max_tiles": 6}
    tiles |= {"filter": filter, "match": "opencv"}
    check(
        [tiles], lambda x: resized(x).reshape(2, 21, 3, 21, 3).swapaxes(1, 2).reshape(6, 21, 21, 3)
    )
