"""`boxes_to_source` and `maps_to_source`: a model's results, back on the upright images."""

import numpy as np
import pytest
from PIL import Image
from support import assert_same_bits, encode, noise, pixel_config, tensor_config, values

import vispipe
from vispipe.runtime.to_source import maps as source_maps

WINDOWS = {"op": "tiles", "size": [16, 12], "overlap": 0.3}
# These only move pixels, so each source pixel that a row shows can be found again in it.
MOVES = {
    "none": [],
    "crop": [{"op": "center_crop", "size": [20, 50], "fill": 0}],
    "turn and flip": [
        {"op": "crop", "top": 3, "left": 2, "size": [20, 22]},
        {"op": "rotate", "degrees": 90},
        {"op": "flip", "direction": "vertical"},
        {"op": "extend", "size": 30, "align": "center"},
    ],
    "windows": [WINDOWS],
    "turned windows": [WINDOWS, {"op": "rotate", "degrees": 270}],
    "padding": [{"op": "pad", "multiple": 16, "align": "center"}],
    "padded quarters": [{"op": "quarters"}, {"op": "pad", "multiple": 7}],
}


def numbered(height, width):
    """An image in which each pixel has its row and its column, and a mark that no border has."""
    rows, columns = np.indices((height, width))
    return np.stack([rows, columns, np.full_like(rows, 9)], -1).astype(np.uint8)


def run(stages, images, **options):
    return vispipe.Pipeline(pixel_config(*stages), "cpu")(images, **options)


def seen_by(rows, image):
    is_seen = np.zeros(image.shape[:2], bool)
    shown = rows[rows[..., 2] == 9]
    is_seen[shown[:, 0], shown[:, 1]] = True
    return is_seen


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("with_boxes", [False, True])
@pytest.mark.parametrize("name", MOVES)
def test_the_output_itself_goes_back_to_the_image(name, with_boxes, dtype, monkeypatch):
    monkeypatch.setattr(source_maps, "_BAND_VALUES", 500)
    images = [numbered(37, 41), numbered(37, 41) if name == "none" else numbered(29, 44)]
    boxes = [[[1, 2, 27, 27], [20, 5, 46, 30]], []] if with_boxes else None
    batch = run(MOVES[name], images, boxes=boxes)
    maps = batch.maps_to_source(values(batch).transpose(0, 3, 1, 2).astype(dtype), fill=77)
    for image, result, span in zip(images, maps, batch.splits["pixel_values"], strict=True):
        is_seen = seen_by(values(batch)[slice(*span)], image)
        expected = np.where(is_seen, image.transpose(2, 0, 1), 77).astype(dtype)
        assert_same_bits(result, expected)


@pytest.mark.parametrize("name", MOVES)
def test_a_box_goes_back_to_the_pixels_that_it_holds(name):
    rng = np.random.default_rng(0)
    images = [numbered(37, 41), numbered(37, 41) if name == "none" else numbered(29, 44)]
    batch = run(MOVES[name], images)
    boxes, expected = [], []
    for row in values(batch):
        y, x = np.nonzero(row[..., 2] == 9)
        picks = rng.integers(0, len(y), (rng.integers(0, 3), 2))
        boxes.append([[x[p].min(), y[p].min(), x[p].max() + 1, y[p].max() + 1] for p in picks])
        inside = [row[y0:y1, x0:x1, 1::-1].reshape(-1, 2) for x0, y0, x1, y1 in boxes[-1]]
        expected.append([[*pixels.min(0), *pixels.max(0) + 1] for pixels in inside])
    spans = batch.splits["pixel_values"]
    for result, span in zip(batch.boxes_to_source(boxes), spans, strict=True):
        assert result.tolist() == [box for row in expected[slice(*span)] for box in row]


def test_boxes_leave_a_letterbox_clipped_and_upright():
    exif = Image.Exif()
    exif[274] = 6
    turned = encode(np.zeros((100, 200, 3), np.uint8), "JPEG", exif=exif)
    batch = run([{"op": "letterbox", "size": 50}], [turned, np.zeros((100, 200, 3), np.uint8)])
    boxes = np.array([[[17, 5, 22, 10], [-5, -5, 60, 60]]] * 2, np.float32)
    first, second = batch.boxes_to_source(boxes)
    assert (first.dtype, first.tolist()) == (np.float32, [[20, 20, 40, 40], [0, 0, 100, 200]])
    assert second.tolist() == [[68, 0, 88, 0], [0, 0, 200, 100]]


@pytest.mark.parametrize("cells", [(32, 32), (8, 8), (5, 64)])
def test_maps_are_resized_as_torch_does_and_labels_by_their_centres(cells):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(1)
    sizes = [(75, 49), (13, 131), (32, 32)]
    batch = run([{"op": "resize", "size": 32}], [noise(rng, *size) for size in sizes])
    logits = rng.normal(size=(3, 4, *cells)).astype(np.float32)
    for size, given, result in zip(sizes, logits, batch.maps_to_source(logits), strict=True):
        expected = torch.nn.functional.interpolate(torch.tensor(given[None]), size, mode="bilinear")
        np.testing.assert_allclose(result, expected[0], atol=2e-5)
    labels = rng.integers(0, 1000, (3, *cells))
    for size, given, result in zip(sizes, labels, batch.maps_to_source(labels), strict=True):
        rows, columns = (
            (2 * np.arange(n) + 1) * m // (2 * n) for n, m in zip(size, cells, strict=True)
        )
        assert_same_bits(result, given[rows][:, columns])


def test_nothing_of_a_border_leaks_in():
    batch = run([{"op": "letterbox", "size": 32}], [np.zeros((50, 100, 3), np.uint8)])
    depth = np.full((1, 32, 32), np.inf, np.float32)
    depth[0, 8:24] = 2
    assert (batch.maps_to_source(depth)[0] == 2).all()


def test_what_a_crop_left_out_has_the_fill():
    batch = run([{"op": "center_crop", "size": 2}], [np.zeros((2, 4, 3), np.uint8)])
    for dtype, fill in (("f2", 0), ("i8", 255), ("i1", 127), ("?", False)):
        (result,) = batch.maps_to_source(np.ones((1, 2, 2), dtype))
        assert result.tolist() == [[fill, 1, 1, fill]] * 2
        assert result.dtype == ("f4" if dtype == "f2" else dtype)
    assert np.isnan(batch.maps_to_source(np.ones((1, 2, 2)), np.nan)[0][0, 0])


def test_overlapping_windows_are_averaged_and_labels_come_from_the_nearest():
    batch = run([{"op": "tiles", "size": 4, "overlap": 0.5}], [np.zeros((4, 8, 3), np.uint8)])
    maps = np.array([1, 2, 6]).reshape(3, 1, 1)
    assert batch.maps_to_source(maps * 1.0)[0].tolist() == [[1, 1, 1.5, 1.5, 4, 4, 6, 6]] * 4
    assert batch.maps_to_source(maps)[0].tolist() == [[1, 1, 1, 2, 2, 6, 6, 6]] * 4


@pytest.mark.parametrize("match", ["opencv", "pillow"])
def test_a_warp_is_undone(match):
    image = numbered(60, 60) * np.uint8(4)
    matrices = [[[1.6, 0.7, -30], [-0.7, 1.6, 10], [0.001, 0, 1]]]
    batch = run([{"op": "warp", "size": 48, "match": match}], [image], transforms=[matrices])
    (result,) = batch.maps_to_source(values(batch)[..., 0].astype(float), np.nan)
    errors = (result - image[..., 0])[15:45, 12:45]
    errors = errors[~np.isnan(errors)]
    assert 300 < errors.size < 900
    assert abs(np.median(errors)) < 0.6  # Pillow rounds down; a shift of half a pixel would give 2
    (boxes,) = batch.boxes_to_source([[[10, 10, 20, 20]]])
    points = batch.to_source([[[10, 10], [20, 10], [10, 20], [20, 20]]])[0]
    np.testing.assert_allclose(boxes, [[*points.min(0), *points.max(0)]], rtol=1e-6)


def test_each_frame_of_a_clip_is_an_image():
    clips = [np.stack([numbered(10, 12) + np.uint8(n) for n in range(count)]) for count in (2, 3)]
    config = pixel_config({"op": "center_crop", "size": 12}, kind="video")
    config["output"] = config["output"] | {"nested": True, "pad_frames": True}
    batch = vispipe.Pipeline(config, "cpu")(clips)
    maps = batch.maps_to_source(values(batch)[..., 1].reshape(6, 12, 12))
    assert_same_bits(np.stack(maps), np.concatenate(clips)[..., 1])
    boxes = batch.boxes_to_source([[[n, 1, 9, 9]] for n in range(6)])
    assert [box[0, 0] for box in boxes] == [0, 1, 3, 4, 5]


def test_patches_have_a_map_for_each_image():
    images = [numbered(8, 12), numbered(16, 4)]
    batch = vispipe.Pipeline({"stages": [{"op": "patches", "size": 4}]}, "cpu")(images)
    maps = batch.maps_to_source([image[::4, ::4, 0] for image in images])
    assert [result[:, 0].tolist() for result in maps] == [
        [0] * 4 + [4] * 4,
        np.repeat([0, 4, 8, 12], 4).tolist(),
    ]


def test_stacks_requests_and_a_function_s_batches_go_back_too():
    stack = np.stack([numbered(6, 8)] * 2)
    assert_same_bits(np.stack(run([], stack).maps_to_source(stack[..., 0])), stack[..., 0])

    def model(batch):
        return batch.maps_to_source(values(batch)[..., 1])

    images = [numbered(20, 30 + n) for n in range(6)]
    with vispipe.Pipeline(pixel_config(WINDOWS), "cpu") as pipe, pipe.then(model) as whole:
        for image, future in zip(images, list(map(pipe.submit, images)), strict=True):
            assert_same_bits(model(future.result())[0], image[..., 1])
        assert_same_bits(
            whole([b"junk", images[3]], on_error="skip")["output"][0], images[3][..., 1]
        )
    assert run([WINDOWS], [b"junk"], on_error="skip").maps_to_source(np.zeros((0, 2, 2))) == []
    assert run([WINDOWS], [b"junk"], on_error="skip").boxes_to_source([]) == []


@pytest.mark.parametrize(
    ("library", "build"),
    [("torch", "cpu"), ("torch", "cuda"), ("cupy", "cuda")],
    indirect=["build"],
)
def test_results_stay_in_their_library_with_the_same_bits(library, build):
    device = build.name
    module = pytest.importorskip(library)
    put = module.asarray if library == "cupy" else lambda x: module.tensor(x, device=device)
    rng = np.random.default_rng(2)
    for last in ({"op": "resize", "size": 9}, {"op": "rotate", "degrees": 90}):
        batch = run([{"op": "resize", "shortest": 20}, WINDOWS, last], [numbered(37, 41)])
        count = len(values(batch))
        for method, given in (
            (batch.maps_to_source, rng.normal(size=(count, 2, 5, 7)).astype(np.float32)),
            (batch.maps_to_source, rng.integers(0, 99, (count, 5, 7))),
            (batch.boxes_to_source, rng.uniform(-2, 12, (count, 3, 4)).astype(np.float32)),
        ):
            (result,) = method(put(given))
            assert (type(result), result.device) == (type(put(given)), put(given).device)
            on_host = result.get() if library == "cupy" else result.cpu().numpy()
            assert_same_bits(on_host, method(given)[0])


def test_wrong_shapes_are_refused():
    batch = run([WINDOWS], [numbered(16, 20)])
    for call, message in (
        (
            lambda: batch.boxes_to_source(np.zeros((1, 3, 4))),
            "1 entries; give one for each of the 2",
        ),
        (lambda: batch.boxes_to_source(np.zeros((2, 4))), r"boxes of shape \[n, 4\], not \[4\]"),
        (lambda: batch.boxes_to_source(None), "expected an array or a list"),
        (lambda: batch.maps_to_source(np.zeros((2, 5))), r"\[H, W\] or \[C, H, W\], not \[5\]"),
        (lambda: batch.maps_to_source([np.zeros((2, 2, 2)), np.zeros((2, 2))]), "they differ"),
        (lambda: batch.maps_to_source(np.zeros((2, 2, 2), "u1"), -1), "cannot hold -1"),
    ):
        with pytest.raises(vispipe.InputError, match=message):
            call()
    tensors = vispipe.Pipeline(tensor_config([]), "cpu")([np.zeros((2, 2))])
    with pytest.raises(vispipe.Error, match="only images and clips"):
        tensors.maps_to_source(np.zeros((1, 2, 2)))
