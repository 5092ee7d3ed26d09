"""A row for each box: Pillow's `crop`, followed by the config."""

import io
import itertools

import numpy as np
import pytest
from PIL import Image, ImageOps
from support import PIXELS, SAMPLES, assert_same_bits, encode, noise, pixel_config, values
from support.layouts import any_layout

import vispipe
from vispipe.decode import probe

RESIZE = {"op": "resize", "size": [9, 12], "filter": "bicubic", "match": "pillow-11"}
TILES = {"op": "tiles", "size": 8, "max_tiles": 4, "overview": "last"}
PATCHES = [
    {"op": "resize", "rule": "pixel-range", "min_pixels": 64, "max_pixels": 600, "multiple": 4},
    {"op": "patches", "size": 2, "merge": 2},
]
IN_FLOATS = [{"op": "to_float"}, {"op": "resize", "size": 7, "match": "torch"}]


def config(*stages, **output):
    return {"stages": list(stages), "output": {"dtype": "f32"} | output}


CONFIGS = {
    "resize": config(RESIZE, {"op": "normalize", "divisor": 255}),
    "crop": config({"op": "resize", "shortest": 10}, {"op": "center_crop", "size": 13}),
    "no resize": config({"op": "center_crop", "size": 6, "fill": 9}),
    "letterbox": config({"op": "letterbox", "size": 16}, extra={"size": "original_size"}),
    "turned": config({"op": "turn", "degrees": 90}, RESIZE, {"op": "flip"}),
    "padded": config({"op": "pad"}, extra={"mask": "pixel_mask"}),
    "tiles": config(TILES, extra={"count": "count"}),
    "stacked tiles": config(TILES | {"stack": True}, extra={"mask": "tile_mask"}),
    "quarters": config({"op": "quarters"}, {"op": "pad"}, nested=True),
    "patches": config(*PATCHES, extra={"grid": "grid_thw"}),
    "in floats": config(*IN_FLOATS),
    "branch": config(RESIZE, extra={"local": {"kind": "pixels", "stages": [TILES]}}),
    "warp": config({"op": "warp", "size": 5}),
}


def random_boxes(rng, image, count):
    """Boxes in halves of a pixel: inside the image, over its edges, around it and beside it."""
    size = np.array(image.size)
    corners = rng.integers(-size, 2 * size + 1, (count, 2)) / 2
    corners[rng.random(count) < 0.1] += 3 * size
    sides = rng.integers(4, 2 * size + 9, (count, 2)) / rng.choice([2, 2, 4], (count, 1))
    return np.hstack([corners, corners + sides + 1.5])


def sources(rng, build):
    """Return inputs that take each route, and their upright pictures."""
    exif = Image.Exif()
    exif[274] = int(rng.integers(2, 9))
    sizes = rng.integers(12, 70, (5, 2)).tolist()
    files = [
        encode(noise(rng, *sizes[0]), "JPEG", exif=exif),
        encode(noise(rng, *sizes[1]), "PNG"),
        encode(noise(rng, *sizes[2]), "BMP"),
    ]
    arrays = [any_layout(rng, *size) for size in sizes[3:]]
    pictures = [ImageOps.exif_transpose(Image.open(io.BytesIO(data))) for data in files]
    pictures += [Image.fromarray(np.ascontiguousarray(array)) for array in arrays]
    return [*files, arrays[0], build.resident(arrays[1])], pictures


def crops_of(pictures, boxes):
    pairs = zip(pictures, boxes, strict=True)
    return [
        picture.crop(tuple(box))
        for picture, its_boxes in pairs
        for box in np.array(its_boxes).tolist()
    ]


@pytest.mark.parametrize("name", CONFIGS)
def test_each_row_equals_the_config_on_pillows_crop(build, name):
    rng, pipe = np.random.default_rng(len(name)), build(CONFIGS[name])
    for _ in range(build.count(2, 6, 12)):
        inputs, pictures = sources(rng, build)
        counts = rng.permutation([0, 1, 2, 3, 5]).tolist()
        boxes = [random_boxes(rng, *pair) for pair in zip(pictures, counts, strict=True)]
        batch = pipe(inputs, boxes=boxes)
        with vispipe.Pipeline(CONFIGS[name], "cpu") as plain:
            expected = plain(crops_of(pictures, boxes))
        assert (batch.indices, list(batch)) == ([0, 1, 2, 3, 4], list(expected))
        firsts = [0, *itertools.accumulate(counts)]
        for output, array in batch.numpy().items():
            assert_same_bits(array, expected[output], output)
            edges = [0, *(stop for _, stop in expected.splits[output])]
            assert batch.splits[output] == list(itertools.pairwise(edges[k] for k in firsts))


def test_it_equals_pillow_alone(build):
    rng, picture = np.random.default_rng(0), Image.open(SAMPLES[0]).convert("RGB")
    boxes = [*random_boxes(rng, picture, 6), (0.5, 1.5, 30.5, 41.5), (-9, -9, 0, 0)]
    pipe = build(pixel_config(RESIZE))
    # One axis at a time, so that any version of Pillow takes them in this order.
    expected = [
        crop.resize((12, crop.height)).resize((12, 9)) for crop in crops_of([picture], [boxes])
    ]
    assert_same_bits(values(pipe(SAMPLES[0], boxes=boxes)), np.stack(expected))


GRID = np.arange(1, 25, dtype=np.uint8).reshape(4, 6)
BOXES = [[1, 1, 3, 2], [5, 3, 7, 4]]
ROWS = [[[8, 9]], [[24, 0]]]


def greys(batch):
    return values(batch)[..., 0].tolist()


def test_boxes_in_any_form(build):
    pipe, array = build(pixel_config()), np.array(BOXES)
    forms = [BOXES, tuple(map(tuple, BOXES)), list(array), array.astype("bfloat16")]
    forms += [array.astype(">f4"), array.astype(np.uint8), build.resident(array)]
    forms.append([build.resident(box) for box in array])
    for boxes in forms:
        assert greys(pipe([GRID, GRID], boxes=[boxes, None])) == ROWS
        assert greys(pipe(GRID, boxes=boxes)) == ROWS
    stack = np.stack([GRID[..., None].repeat(3, 2)] * 2)
    assert greys(pipe(stack, boxes=build.resident(np.stack([array, array])))) == 2 * ROWS
    assert greys(pipe([GRID, GRID], boxes=iter(BOXES))) == ROWS  # one box for each


def test_torchs_boxes(build):
    torch, tv_tensors = pytest.importorskip("torch"), pytest.importorskip("torchvision.tv_tensors")
    pipe = build(pixel_config())
    device = "cuda" if build.name == "cuda" else "cpu"
    boxes = torch.tensor(BOXES, dtype=torch.float16, device=device, requires_grad=True)
    for given in (boxes, list(boxes), [list(box) for box in boxes], boxes[None]):
        assert greys(pipe([GRID], boxes=given)) == ROWS
    corners = tv_tensors.BoundingBoxes(BOXES, format="XYXY", canvas_size=(4, 6))
    assert greys(pipe([GRID], boxes=[corners])) == ROWS
    sizes = tv_tensors.BoundingBoxes(BOXES, format="XYWH", canvas_size=(4, 6))
    for given in (sizes, [sizes]):
        with pytest.raises(vispipe.InputError, match="are XYWH; convert them"):
            pipe([GRID], boxes=given)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ([2, 1, 2.4, 3], "box 1 (2, 1, 2.4, 3): it is empty"),
        ([0, 0, 0, 0], "box 1 (0, 0, 0, 0): it is empty"),
        ([3, 1, 1, 2], "box 1 (3, 1, 1, 2): it is inverted"),
        ([0, 0, float("nan"), 2], "box 1 (0, 0, nan, 2): it is not finite"),
        ([-np.inf, 0, 2, np.inf], "it is not finite"),
        ([0, 0, 1e300, 1], "it reaches beyond 8,388,608"),
        ([0, 0, 1e5, 1e5], "more pixels than [input] max_pixels"),
    ],
)
def test_a_bad_box_costs_only_itself(build, bad, cause):
    pipe, boxes = build(pixel_config()), [[bad], BOXES, [BOXES[0], bad, BOXES[1]]]
    batch = pipe([GRID, b"junk", GRID], on_error="skip", boxes=boxes)
    assert (greys(batch), batch.indices, list(batch.errors)) == (ROWS, [0, 2], [1])
    assert (batch.splits["pixel_values"], batch.box_indices) == ([(0, 0), (0, 2)], [[], [0, 2]])
    assert {index: list(errors) for index, errors in batch.box_errors.items()} == {0: [0], 2: [1]}
    assert (batch.box_errors[2][1].source, cause in batch.box_errors[2][1].cause) == (
        "input 2",
        True,
    )
    assert batch.to_source(np.zeros((2, 2))).tolist() == [[1, 1], [5, 3]]
    with pytest.raises(vispipe.InputError, match=r"^input 1: box 1 "):
        pipe([GRID] * 2, boxes=boxes[1:])


@pytest.mark.parametrize("name", CONFIGS)
def test_the_boxes_beside_a_bad_one_are_as_they_would_be_without_it(build, name):
    rng, pipe = np.random.default_rng(3), build(CONFIGS[name])
    inputs, pictures = sources(rng, build)
    good = [random_boxes(rng, picture, 2) for picture in pictures]
    given = [np.insert(boxes, n % 3, [4, 4, 4, 9], axis=0) for n, boxes in enumerate(good)]
    batch, expected = pipe(inputs, on_error="skip", boxes=given), pipe(inputs, boxes=good)
    assert batch.splits == expected.splits
    for output, array in batch.numpy().items():
        assert_same_bits(array, expected.numpy()[output], output)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ([[0.1, 0.2, 0.8, 0.9]], "probably fractions"),
        ([[0, 0, 1, 1]], "probably fractions"),
        ([[0, 0, 0, 0], [-0.02, 0.1, 1.03, 0.7], [np.nan] * 4], "probably fractions"),
        ([[0, 0, 2e4, 1e4]] * 6, "its rows would have 1,200,000,000 pixels"),
        (np.ones((65537, 4)), "it has 65,537 boxes; the limit is 65,536"),
        ([BOXES[0], [0, 0, 3, 3]], "its boxes come out in different sizes"),
        ([[0, 0, 3, 3]], "the batch's first input is"),
        ([[0, 0, 2, 1, 0.9]], "its boxes are f64 [1, 5], and not numbers in [n, 4]"),
        (np.ones((1, 4), bool), "its boxes are bool"),
        ([[0, 0, 2], BOXES[0]], "its boxes cannot be read"),
        ([["0", "0", "2", "1"]], "its boxes cannot be read"),
        ({"boxes": BOXES}, "its boxes cannot be read"),
    ],
)
def test_bad_boxes_as_a_whole_fail_only_their_image(build, bad, cause):
    pipe, boxes = build(pixel_config()), [BOXES[:1], bad, BOXES, BOXES[1:]]
    batch = pipe([GRID, GRID, b"junk", GRID], on_error="skip", boxes=boxes)
    assert (greys(batch), batch.indices) == (ROWS, [0, 3])
    assert batch.splits == {"pixel_values": [(0, 1), (1, 2)]}
    assert cause in batch.errors[1].cause
    assert "not an image" in batch.errors[2].cause
    with pytest.raises(vispipe.InputError, match=r"^input 1: "):
        pipe([GRID] * 4, boxes=boxes)


def test_a_tiny_box_is_no_fraction_beside_others_or_in_one_pixel():
    pipe = vispipe.Pipeline(pixel_config({"op": "pad"}), "cpu")
    batch = pipe([GRID, GRID[1:2, :1]], boxes=[[[0, 0, 1, 1], BOXES[0]], [[0, 0, 1, 1]]])
    assert greys(batch) == [[[1, 0]], [[8, 9]], [[7, 0]]]


@pytest.mark.parametrize("name", CONFIGS)
def test_shapes_are_those_of_a_call(name):
    rng, pipe = np.random.default_rng(2), vispipe.Pipeline(CONFIGS[name], "cpu")
    pictures = [Image.fromarray(noise(rng, 40, 50)) for _ in range(3)]
    boxes = [random_boxes(rng, picture, n) for picture, n in zip(pictures, (3, 0, 1), strict=True)]
    for entry, picture, its_boxes in zip(
        pipe.shapes(pictures, boxes=boxes), pictures, boxes, strict=True
    ):
        outputs = pipe([picture], boxes=[its_boxes])
        assert entry["shapes"] == {output: array.shape for output, array in outputs.items()}
    with pytest.raises(vispipe.InputError, match=r"input 1: box 0 \(3, 3, 3, 9\): it is empty"):
        pipe.shapes(pictures[:2], boxes=[boxes[0], [[3, 3, 3, 9]]])


def test_a_box_that_the_stages_refuse_is_named():
    pipe = vispipe.Pipeline(pixel_config({"op": "crop", "size": 2}), "cpu")
    with pytest.raises(vispipe.InputError, match=r"box 1 \(1, 1, 3, 2\): its 2x1 pixels do not"):
        pipe(GRID, boxes=[[0, 0, 2, 2], BOXES[0]])


def test_wrong_arguments():
    pipe = vispipe.Pipeline(pixel_config(), "cpu")
    with pytest.raises(vispipe.InputError, match="boxes: it has 3 entries for 2 images"):
        pipe([GRID, GRID], on_error="skip", boxes=[BOXES] * 3)
    with pytest.raises(vispipe.InputError, match="boxes: expected one entry for each image"):
        pipe([GRID], boxes=7)
    with pytest.raises(vispipe.ConfigError, match="whose first stage is `warp`"):
        pipe([GRID], transforms=[np.eye(3)])
    with pytest.raises(vispipe.ConfigError, match="not both"):
        pipe([GRID], boxes=[BOXES], transforms=[np.eye(3)])
    with pytest.raises(vispipe.ConfigError, match="`boxes` works on images"):
        vispipe.Pipeline({"stages": [], "input": {"kind": "tensor", "axes": ["row"]}}, "cpu")(
            [], boxes=[]
        )


@pytest.mark.parametrize("name", CONFIGS)
def test_no_box_at_all(build, name):
    pipe, jpeg = build(CONFIGS[name]), encode(noise(np.random.default_rng(0), 20, 30), "JPEG")
    batch = pipe([jpeg, jpeg[:-200], GRID], on_error="skip", boxes=[[], [], None])
    assert (batch.indices, list(batch.errors)) == ([0, 2], [1])
    for output, array in batch.numpy().items():
        assert (array.shape, batch.splits[output]) == (pipe([])[output].shape, [(0, 0), (0, 0)])


def test_a_per_call_tensor_and_a_buffer_go_by_image_and_by_row(build):
    table = config({"op": "add", "other": "shift"}, layout="hwc")
    pipe = build(table | {"tensors": {"shift": {"axes": ["batch"]}}})
    out, shift = build.resident(np.zeros((4, 1, 2, 3), np.float32)), np.float32([100, 200, 300])
    batch = pipe([GRID] * 3, {"shift": shift}, out=out, boxes=[BOXES, [], BOXES[:1]])
    assert greys(batch) == [[[108, 109]], [[124, 100]], [[308, 309]]]


def test_map(build):
    pipe, all_boxes = (
        build(pixel_config()),
        [BOXES, [], [[0, 0, 0, 0]], BOXES[:1], [[0, 0, 1, 2]], None],
    )
    rows = [{"image": GRID, "boxes": boxes} for boxes in all_boxes]
    for batches in (
        pipe.map([GRID] * 6, 2, "skip", boxes=iter(all_boxes)),
        pipe.map(rows, 2, "skip", key=lambda row: row["image"], boxes=lambda row: row["boxes"]),
    ):
        actual = [(b.indices, list(b.errors), greys(b), b.splits["pixel_values"]) for b in batches]
        assert actual == [
            ([0, 1], [], ROWS, [(0, 2), (2, 2)]),
            ([2, 3], [], ROWS[:1], [(0, 0), (0, 1)]),
            ([4, 5], [], [[[1], [7]]], [(0, 1), (1, 1)]),
        ]
    first, second = pipe.map([GRID] * 6, on_error="skip", boxes=all_boxes)
    assert (first.indices, second.indices, list(first.box_errors)) == ([0, 1, 2, 3], [4, 5], [2])
    for count, word in ((1, "more"), (3, "fewer")):
        batches = pipe.map([GRID] * count, boxes=[BOXES] * 2)
        assert next(batches).indices == [0, 1][:count]
        with pytest.raises(vispipe.InputError, match=f"boxes: it has {word} entries"):
            next(batches)


@pytest.mark.parametrize("name", ["resize", "padded", "patches"])
def test_requests_with_and_without_boxes_share_a_batch(build, name):
    rng, pipe = np.random.default_rng(1), build(CONFIGS[name], max_wait=0.05)
    inputs, pictures = sources(rng, build)
    inputs.append(encode(np.zeros((1100, 1000), np.uint8), "BMP"))  # this one is put aside
    boxes = [random_boxes(rng, pictures[0], n) for n in (3, 1, 0, 2)]
    boxes = [boxes[0], None, *boxes[1:], BOXES]
    futures = [pipe.submit(x, boxes=its_boxes) for x, its_boxes in zip(inputs, boxes, strict=True)]
    bad = pipe.submit(GRID, boxes=[[1, 1, 0, 0]])
    for future, image, its_boxes in zip(futures, inputs, boxes, strict=True):
        result, alone = (
            future.result(),
            pipe([image], boxes=None if its_boxes is None else [its_boxes]),
        )
        assert result.splits == alone.splits
        assert np.array_equal(result.offsets, alone.offsets)
        for output, array in result.numpy().items():
            assert_same_bits(array, alone.numpy()[output])
    assert "box 0 (1, 1, 0, 0): it is inverted" in str(bad.exception())


def test_boxes_follow_the_decoded_size_where_the_header_gave_another(build, monkeypatch):
    monkeypatch.setattr(probe.pictures, "stored_size", lambda *_: (9, 9, 1))
    assert greys(build(pixel_config())([encode(GRID, "BMP")], boxes=[BOXES])) == ROWS


@pytest.mark.parametrize(
    "stages",
    [
        [{"op": "letterbox", "size": 90}],
        [{"op": "flip"}, {"op": "resize", "size": [60, 90]}, {"op": "pad", "align": "center"}],
        [{"op": "resize", "size": [60, 90]}, {"op": "turn", "degrees": 270}],
        [{"op": "turn", "degrees": 90}, {"op": "extend", "size": 99, "align": "center"}],
    ],
)
def test_points_go_back_to_the_source(stages):
    image = np.zeros((80, 100), np.uint8)
    image[29:33, 48:52] = 255
    with vispipe.Pipeline({"stages": stages, "output": PIXELS}, "cpu") as pipe:
        batch = pipe(
            [image, image], boxes=[[[40, 20, 70, 41]], [[-5, 9.6, 60, 50], [45, 0, 99, 60]]]
        )
    spots = [np.argwhere(row[..., 0] > 128).mean(0)[::-1] + 0.5 for row in values(batch)]
    np.testing.assert_allclose(batch.to_source(spots), [[50, 31]] * 3, atol=0.3)
    assert batch.to_source(np.zeros((3, 5, 7, 2))).shape == (3, 5, 7, 2)
    with pytest.raises(vispipe.InputError, match=r"points: shape \[2, 2\] is not \[3, \.\.\., 2\]"):
        batch.to_source(spots[:2])
    if any(stage["op"] == "turn" for stage in stages):
        with pytest.raises(vispipe.Error, match="use `to_source`"):
            _ = batch.scales
    else:
        np.testing.assert_allclose((spots - batch.offsets) / batch.scales, [[50, 31]] * 3, atol=0.3)


@pytest.mark.parametrize(
    "stages",
    [
        [{"op": "tiles", "size": 40}],
        [{"op": "tiles", "size": 40, "max_tiles": 6, "overview": "first"}],
        [{"op": "tiles", "size": 40, "max_tiles": 6, "stack": True}],
        [{"op": "tiles", "size": 40}, {"op": "resize", "size": 60}],
        [{"op": "quarters"}, {"op": "pad"}],
    ],
)
@pytest.mark.parametrize("boxes", [None, [[[40, 0, 120, 80]], [[0, 0, 80, 40]]]])
def test_points_of_each_tile_go_back_to_the_source(stages, boxes):
    images = [np.zeros((80, 120), np.uint8), np.zeros((40, 80), np.uint8)]
    images[0][56:64, 96:104] = images[1][6:14, 46:54] = 255
    batch = vispipe.Pipeline({"stages": stages, "output": PIXELS}, "cpu")(images, boxes=boxes)
    tiles = values(batch).reshape(-1, *values(batch).shape[-3:])[..., 0]
    seen = [n for n, tile in enumerate(tiles) if tile.max() > 128]
    spots = np.zeros((len(tiles), 2))
    spots[seen] = [np.argwhere(tiles[n] > 128).mean(0)[::-1] + 0.5 for n in seen]
    points_seen = {tuple(point) for point in np.round(batch.to_source(spots)[seen] / 2) * 2}
    assert points_seen == {(100, 60), (50, 10)}


def test_the_launches_do_not_depend_on_the_number_of_boxes(kernels, launches):
    pipe, counts = kernels(CONFIGS["resize"]), []
    jpeg = encode(noise(np.random.default_rng(0), 30, 40), "JPEG")
    for copies in (1, 20):
        pipe([jpeg] * 2, boxes=[[[1, 2, 21 + n, 22], [-3, 0, 9 + n, 9]] * copies for n in (0, 1)])
        counts.append(len(launches) - sum(counts))
    assert counts[0] == counts[1] > 0
