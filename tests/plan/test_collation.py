"""Tiles, patches, letterboxes and extra outputs, on small literal grids and on all back ends."""

import numpy as np
import pytest
from support import PIXELS, assert_same_bits, encode, jpeg_maker, noise, pixel_config, values

import vispipe


def grid(height, width):
    return np.arange(1, height * width + 1, dtype=np.uint8).reshape(height, width)


def with_extra(*stages, **extra):
    return {"stages": list(stages), "output": PIXELS | {"extra": extra}}


def lists(batch):
    return {name: array.tolist() for name, array in batch.numpy().items()}


def test_opencv_bilinear(build):
    cv2 = pytest.importorskip("cv2")
    rng = np.random.default_rng(0)
    for _ in range(build.count(10, 40, 40)):
        height, width = rng.integers(1, 90, 2).tolist()
        shapes = [*rng.integers(1, 150, (5, 2)), (2 * height, 2 * width), (height, 33), (1, 1)]
        images = [noise(rng, *shape) for shape in shapes]
        pipe = build(pixel_config({"op": "resize", "size": [height, width], "match": "opencv"}))
        assert_same_bits(
            values(pipe(images)), np.stack([cv2.resize(x, (width, height)) for x in images])
        )


def test_crop_letterbox_and_channel_order(build):
    stages = [
        {"op": "crop", "top": 1, "left": 1, "size": [1, 4]},
        {"op": "letterbox", "size": 4, "fill": [70, 80, 90]},
        {"op": "channel_order", "order": "bgr"},
    ]
    batch = build(pixel_config(*stages))([grid(2, 5), grid(2, 4)], on_error="skip")
    assert values(batch)[0, :, :, 0].tolist() == [[90] * 4, [7, 8, 9, 10], [90] * 4, [90] * 4]
    assert values(batch)[0, 0, 0].tolist() == [90, 80, 70]
    assert "do not hold the crop" in str(batch.errors[1])
    tight = build(pixel_config({"op": "letterbox", "size": 64, "multiple": 16}))
    assert values(tight([grid(5, 16)])).shape == (1, 32, 64, 3)


@pytest.mark.parametrize(
    "stages",
    [
        [{"op": "letterbox", "size": 80}],
        [
            {"op": "resize", "size": [90, 50]},
            {"op": "center_crop", "size": 40},
            {"op": "resize", "size": 77},
        ],
        [{"op": "crop", "top": 9, "size": 70}, {"op": "pad", "size": 99, "align": "center"}],
    ],
)
def test_scales_and_offsets_map_a_point(stages):
    image = np.zeros((100, 160), np.uint8)
    image[44:56, 58:68] = 255
    batch = vispipe.Pipeline(pixel_config(*stages), "cpu")([image])
    weights = values(batch)[0, :, :, 0] > 127
    centre = [np.average(index + 0.5, weights=weights) for index in np.indices(weights.shape)[::-1]]
    np.testing.assert_allclose((centre - batch.offsets[0]) / batch.scales[0], [63, 50], atol=1.1)


def test_patches_in_merged_order_with_frames(build):
    stage = {
        "op": "patches",
        "size": 1,
        "layout": "chw",
        "frames": 2,
        "merge": 2,
        "order": "merged",
    }
    pipe = build(with_extra(stage, thw="grid_thw", tokens="tokens"))
    batch = pipe([grid(2, 4), grid(3, 2), grid(2, 2)], on_error="skip")
    assert values(batch).tolist() == [[n] * 6 for n in (1, 2, 5, 6, 3, 4, 7, 8, 1, 2, 3, 4)]
    assert (lists(batch)["thw"], lists(batch)["tokens"]) == ([[1, 2, 4], [1, 2, 2]], [2, 1])
    assert batch.splits["pixel_values"] == [(0, 8), (8, 12)]
    assert batch.splits["thw"] == [(0, 1), (1, 2)]
    assert "must be multiples of 2" in str(batch.errors[1])
    assert [entry["tokens"] for entry in pipe.shapes([grid(2, 4), grid(4, 4)])] == [2, 4]


def test_stacked_patches_are_filled_with_zeros_after_the_value_stages(build):
    stages = [{"op": "add", "other": [10, 20, 30]}, {"op": "patches", "size": 2, "pad_to": 3}]
    pipe = build(with_extra(*stages, mask="patch_mask", places="patch_positions", grid="grid"))
    batch = pipe([grid(2, 4), grid(4, 4)], on_error="skip")
    assert values(batch)[0, 1].tolist() == [n + c for n in (3, 4, 7, 8) for c in (10, 20, 30)]
    assert values(batch)[0, 2].tolist() == [0] * 12
    outputs = lists(batch)
    assert (outputs["mask"], outputs["grid"]) == ([[1, 1, 0]], [[1, 2]])
    assert outputs["places"] == [[[0, 0], [1, 0], [-1, -1]]]
    assert "4 patches, more than pad_to = 3" in str(batch.errors[1])
    assert {k: a.shape for k, a in pipe([]).items()}["pixel_values"] == (0, 3, 12)


def test_stages_after_patches_see_features(build):
    rng = np.random.default_rng(1)
    image, weights = noise(rng, 4, 6), rng.integers(-3, 4, (12, 5)).astype(np.float32)
    stages = [{"op": "patches", "size": 2}, {"op": "matmul", "other": weights, "axis": "feature"}]
    expected = image.reshape(2, 2, 3, 2, 3).swapaxes(1, 2).reshape(6, 12) @ weights
    assert_same_bits(values(build({"stages": stages}, dtype="f32")([image])), expected)


def test_stacked_tiles_and_their_mask(build):
    stage = {"op": "tiles", "size": [1, 2], "overview": "last", "stack": True, "filter": "nearest"}
    pipe = build(with_extra(stage, {"op": "add", "other": 10}, mask="pixel_mask", count="count"))
    batch = pipe([grid(1, 4), grid(1, 2), grid(1, 3)], on_error="skip")
    assert values(batch)[:, :, 0, :, 0].tolist() == [
        [[11, 12], [13, 14], [12, 14]],
        [[11, 12], [0, 0], [0, 0]],
    ]
    assert batch.numpy()["mask"][:, :, 0, 0].tolist() == [[1, 1, 1], [1, 0, 0]]
    assert lists(batch)["count"] == [3, 1]
    assert "not whole tiles" in str(batch.errors[2])


def test_a_pixel_mask_marks_the_image(build):
    pipe = build(with_extra({"op": "pad", "multiple": 2}, mask="pixel_mask", size="original_size"))
    outputs = lists(pipe([grid(1, 3), grid(2, 1)]))
    assert outputs["mask"] == [[[1, 1, 1, 0], [0] * 4], [[1, 0, 0, 0]] * 2]
    assert outputs["size"] == [[1, 3], [2, 1]]


@pytest.mark.parametrize(
    "stage",
    [
        {
            "op": "tiles",
            "size": 16,
            "canvases": [[16, 48], [32, 32], [48, 16]],
            "overview": "first",
        },
        {"op": "tiles", "size": 12, "max_tiles": 6, "overview": "last", "stack": True},
        {"op": "strips", "size": 10, "min_aspect": 1.2, "min_length": 8, "max_strips": 3},
    ],
    ids=["canvases", "grid", "strips"],
)
@pytest.mark.parametrize("limit", [1 << 30, 60_000])
def test_several_views_of_an_image_by_every_route(kernels, stage, limit):
    rng = np.random.default_rng(2)
    files = [jpeg_maker.turned(jpeg_maker.any_file(rng), 1 + n % 8) for n in range(10)]
    arrays = [noise(rng, 30, 100), noise(rng, 200, 70)]
    config = with_extra({"op": "resize", "longest": 60}, stage, count="count")
    others = [b"", encode(arrays[0], "PNG")]
    ours = kernels(config, max_scratch_bytes=limit)(
        [*files, *others, *map(kernels.resident, arrays)], on_error="skip"
    )
    theirs = vispipe.Pipeline(config, "cpu")([*files, *others, *arrays], on_error="skip")
    assert (lists(ours), ours.splits) == (lists(theirs), theirs.splits)
    assert max(lists(ours)["count"]) > 2


def test_a_rule_that_refuses_most_shapes_is_not_taken_for_a_fixed_size():
    limits = {"min_pixels": 4, "max_pixels": 400, "multiple": 2, "max_aspect": 1.1}
    config = with_extra({"op": "resize", "rule": "pixel-range", **limits}, size="resized_size")
    batch = vispipe.Pipeline(config, "cpu")([grid(8, 8)])
    assert (values(batch).shape, lists(batch)["size"]) == ((1, 8, 8, 3), [[8, 8]])


def test_shapes_need_only_headers():
    pixels = noise(np.random.default_rng(3), 56, 112)
    turned = {"exif": jpeg_maker.exif(6)}
    png = encode(pixels, "PNG", **turned)
    items = [encode(pixels, "JPEG", **turned)[:900], png[:300], encode(pixels, "TIFF", **turned)]
    expected = {"shapes": {"pixel_values": (32, 1176), "image_grid_thw": (1, 3)}, "tokens": 8}
    pipe = vispipe.Pipeline("qwen2-vl", "cpu")
    assert pipe.shapes([*items, pixels]) == [expected] * 4
    tall = vispipe.Pipeline(pixel_config(), "cpu").shapes(items)
    assert tall == [{"shapes": {"pixel_values": (1, 112, 56, 3)}, "tokens": None}] * 3
    with pytest.raises(vispipe.InputError, match=r"input 1: its aspect ratio is 201\.0"):
        pipe.shapes([pixels, np.zeros((1, 201), np.uint8)])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (with_extra({"op": "pad"}, {"op": "patches", "size": 2}), "cannot be combined"),
        (with_extra({"op": "mean"}, {"op": "patches", "size": 2}), "cannot be combined"),
        (
            with_extra({"op": "tiles", "size": 1}, {"op": "tiles", "size": 1}),
            "cannot be combined",
        ),
        (with_extra({"op": "resize", "size": 4}, {"op": "quarters"}), "tiles differ in size"),
        (with_extra({"op": "tiles", "size": 2, "canvases": [3]}), "multiples of 'size'"),
        (with_extra({"op": "resize", "rule": "fitt", "size": 3}), "did you mean 'fit'"),
        (with_extra(a="grid"), "'grid' needs patches"),
        (with_extra(a="pixelmask"), "did you mean 'pixel_mask'"),
    ],
)
def test_what_cannot_work_is_refused(config, message):
    with pytest.raises(vispipe.ConfigError, match=message):
        vispipe.Pipeline(config, "cpu")


def test_tiles_that_later_stages_enlarge_or_fill_have_limits():
    tiles, image = {"op": "tiles", "size": 4}, grid(8, 8)
    enlarged = pixel_config(tiles, {"op": "resize", "size": 16}, max_pixels=1023)
    with pytest.raises(vispipe.InputError, match="its tiles would have 1,024 pixels"):
        vispipe.Pipeline(enlarged, "cpu")([image])
    filled = {"stages": [tiles, {"op": "patches", "size": 4, "pad_to": 1 << 23}]}
    with pytest.raises(vispipe.InputError, match="pad_to gives an image 536,870,912 pixels"):
        vispipe.Pipeline(filled, "cpu")([image])
    branches = {f"copy {number}": {"stages": [tiles]} for number in range(9)}
    for config, message in [
        (pixel_config(tiles | {"size": 1024, "pad_to": 257}), "the limit is 268,435,456"),
        (with_extra(tiles, **branches), "at most 8 extra outputs"),
    ]:
        with pytest.raises(vispipe.ConfigError, match=message):
            vispipe.Pipeline(config, "cpu")


def test_min_tiles_above_max_tiles_gives_one_tile():
    config = pixel_config({"op": "tiles", "size": 4, "min_tiles": 6, "max_tiles": 4})
    assert values(vispipe.Pipeline(config, "cpu")([grid(8, 16)])).shape == (1, 4, 4, 3)


def test_quarters_and_borders(build):
    batch = build(pixel_config({"op": "quarters"}, {"op": "pad"}))([grid(2, 3)])
    assert values(batch)[..., 0].reshape(5, 6).tolist() == [
        [1, 0, 0, 0, 0, 0],
        [2, 3, 0, 0, 0, 0],
        [4, 0, 0, 0, 0, 0],
        [5, 6, 0, 0, 0, 0],
        [1, 2, 3, 4, 5, 6],
    ]
    square = build(pixel_config({"op": "extend", "square": True, "align": "center", "fill": 9}))
    assert values(square([grid(1, 3)]))[0, ..., 0].tolist() == [[9] * 3, [1, 2, 3], [9] * 3]
    canvas = {"op": "canvas", "grid": {"rule": "enough", "size": 2, "max_tiles": 4}, "fill": 9}
    assert values(build(pixel_config(canvas))([grid(2, 3)]))[0, ..., 0].tolist() == [
        [1, 2, 3, 9],
        [4, 5, 6, 9],
    ]
