"""The `warp` stage through a pipeline. tests/geometry/test_warps.py has more on its arithmetic."""

import math

import numpy as np
import pytest
import support
from PIL import Image
from support import SAMPLES, assert_same_bits, encode, noise, on_cpu, pixel_config, values
from support.layouts import any_layout

import vispipe
from vispipe.geometry import warps

SIZE, FILL = (21, 37), (9, 80, 200)
CASES = [(match, filter) for match, filters in warps.MATCHES.items() for filter in filters]


def matrices(rng, count, is_perspective):
    drawn = np.tile(np.eye(3), (count, 1, 1))
    drawn[:, :2, :2] += rng.normal(0, 0.5, (count, 2, 2))
    drawn[:, :2, 2] = rng.normal(0, 9, (count, 2))
    drawn[:, 2, :2] = rng.normal(0, 0.01, (count, 2)) * is_perspective
    return drawn


def opencv(image, matrix, filter, border):
    cv2 = support.opencv(5)
    flags = {"nearest": cv2.INTER_NEAREST, "bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC}
    mode = cv2.BORDER_CONSTANT if border == "constant" else cv2.BORDER_REPLICATE
    is_affine = not matrix[2, :2].any()
    function, rows = (cv2.warpAffine, matrix[:2]) if is_affine else (cv2.warpPerspective, matrix)
    return function(image, rows, SIZE[::-1], None, flags[filter], mode, FILL)


def pillow(image, matrix, filter, border):
    inverse, is_affine = np.linalg.inv(matrix), not matrix[2, :2].any()
    numbers = inverse.ravel()[:6] if is_affine else (inverse / inverse[2, 2]).ravel()[:8]
    method = Image.AFFINE if is_affine else Image.PERSPECTIVE
    resample = Image.Resampling[filter.upper()]
    picture = Image.fromarray(image)
    return picture.transform(SIZE[::-1], method, numbers.tolist(), resample, fillcolor=FILL)


def stage(**keys):
    return {"op": "warp", "size": SIZE, "fill": FILL} | keys


@pytest.mark.parametrize("filter", warps.FILTERS)
@pytest.mark.parametrize(
    ("oracle", "border"), [(opencv, "constant"), (opencv, "replicate"), (pillow, "constant")]
)
def test_it_equals_the_reference(build, without_ipp, oracle, border, filter):
    rng = np.random.default_rng(len(filter))
    pipe = build(pixel_config(stage(match=oracle.__name__, filter=filter, border=border)))
    arrays = [any_layout(rng, *rng.integers(1, 50, 2)) for _ in range(3)]
    jpeg = encode(noise(rng, 40, 30), "JPEG")
    inputs = [arrays[0], build.resident(arrays[1]), arrays[2], jpeg]
    pixels = [*map(np.ascontiguousarray, arrays), on_cpu(pixel_config(), [jpeg])[0]]
    full = [matrices(rng, count, count % 2) for count in (2, 3, 0, 4)]
    batch = pipe(inputs, transforms=[stack if len(stack) % 2 else stack[:, :2] for stack in full])
    expected = [
        oracle(image, matrix, filter, border)
        for image, stack in zip(pixels, full, strict=True)
        for matrix in stack
    ]
    assert_same_bits(values(batch), np.stack(expected))
    assert batch.splits["pixel_values"] == [(0, 2), (2, 5), (5, 5), (5, 9)]


@pytest.mark.parametrize(("match", "filter"), CASES)
def test_the_kernel_equals_the_cpu_for_any_matrix(kernels, match, filter):
    rng = np.random.default_rng(1)
    images = [any_layout(rng, *rng.integers(1, 40, 2)) for _ in range(4)]
    count = kernels.count(6, 0, 400)
    given = [matrices(rng, count, number % 2) for number in range(4)]
    given[2][:, :2] *= 10.0 ** rng.integers(-12, 12, (count, 2, 3))
    given[0][::2, [0, 1], [1, 0]] = 0  # Pillow has a way of its own for a mere scaling
    given[3][:, 2, :2] *= 30  # the horizon comes into view
    for border in warps.BORDERS:
        config = pixel_config(stage(match=match, filter=filter, border=border))
        result = kernels(config)(images, transforms=given)
        assert_same_bits(values(result), on_cpu(config, images, transforms=given))


def test_later_stages_see_the_warp_as_an_image(build):
    rng = np.random.default_rng(2)
    image, given = noise(rng, 30, 30), matrices(rng, 3, True)
    later = [{"op": "flip"}, {"op": "tiles", "size": 8, "max_tiles": 3, "overview": "first"}]
    warped = on_cpu(pixel_config(stage()), image, transforms=given)
    result = build(pixel_config(stage(), *later))(image, transforms=given)
    assert_same_bits(values(result), on_cpu(pixel_config(*later), list(warped)))


def test_points_go_back_through_the_matrix():
    given, point = matrices(np.random.default_rng(3), 4, True), np.array([7.0, 11.0, 1.0])
    pipe = vispipe.Pipeline(pixel_config(stage(), {"op": "crop", "top": 2, "size": 9}), "cpu")
    batch, moved = pipe(SAMPLES[0], transforms=given), given @ point
    points = batch.to_source(moved[:, :2] / moved[:, 2:] - [0, 2])
    np.testing.assert_allclose(points, [point[:2]] * 4)


def test_requests_mix_matrices_boxes_and_neither(build):
    cv2 = pytest.importorskip("cv2")
    rng, pipe = np.random.default_rng(4), build(pixel_config(stage()), max_wait=0.05)
    image, given = noise(rng, 50, 60), matrices(rng, 2, False)
    boxes = [[n, 2, 30 + 2 * n, 40] for n in range(9)]
    futures = [pipe.submit(image, **keys) for keys in ({"transforms": given}, {"boxes": boxes}, {})]
    warped, cropped, whole = (values(future.result()) for future in futures)
    assert_same_bits(warped, on_cpu(pixel_config(stage()), image, transforms=given))
    crops = [image[y0:y1, x0:x1] for x0, y0, x1, y1 in boxes]
    assert_same_bits(cropped, np.stack([cv2.resize(crop, SIZE[::-1]) for crop in crops]))
    assert_same_bits(whole[0], cv2.resize(image, SIZE[::-1]))


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (
            [np.eye(3), np.ones((3, 3))],
            "transform 1 (1, 1, 1, 1, 1, 1, 1, 1, 1): it is not finite, or",
        ),
        ([[1, 0, np.nan], [0, 1, 0]], "transform 0 (1, 0, nan, 0, 1, 0, 0, 0, 1): it is not"),
    ],
)
def test_a_bad_matrix_costs_only_itself(build, bad, cause):
    image = noise(np.random.default_rng(5), *SIZE)
    given = [bad, np.eye(3)[:2], np.eye(4)]
    batch = build(pixel_config(stage()))([image] * 3, on_error="skip", transforms=given)
    ((number, error),) = batch.box_errors[0].items()
    assert (cause in error.cause, batch.box_indices) == (True, [list(range(number)), [0]])
    assert_same_bits(values(batch), np.stack([image] * (number + 1)))
    assert "are f64 [4, 4], and not numbers in [n, 2, 3] or [n, 3, 3]" in batch.errors[2].cause


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (pixel_config({"op": "flip"}, stage()), "it must be the first stage"),
        (pixel_config(stage(match="scipy", filter="bicubic")), "scipy has no bicubic"),
        (
            {"stages": [], "output": {"extra": {"x": {"kind": "pixels", "stages": [stage()]}}}},
            "only the main output can have it",
        ),
    ],
)
def test_a_misplaced_warp(config, cause):
    with pytest.raises(vispipe.ConfigError, match=cause):
        vispipe.Pipeline(config, "cpu")


def test_the_face_preset_equals_opencvs_blob(build, without_ipp):
    cv2 = support.opencv(5)
    image = np.asarray(Image.open(SAMPLES[0]).convert("RGB"))
    given = np.array([[[0.7, 0.1, -110], [-0.1, 0.7, -5]], [[0.3, -0.2, 9], [0.2, 0.3, -70]]])
    faces = [cv2.warpAffine(image, matrix, (112, 112), borderValue=0.0) for matrix in given]
    expected = cv2.dnn.blobFromImages(faces, 1 / 127.5, (112, 112), (127.5,) * 3)
    assert_same_bits(values(build("face", dtype="f32")(SAMPLES[0], transforms=given)), expected)


@pytest.mark.parametrize("longest", [[0, 0, 90, 17], [0, 0, 500, 17], [0, 0, 330, 48]])
def test_the_text_line_preset_widens_to_its_longest_line(build, longest):
    cv2 = pytest.importorskip("cv2")
    image = np.asarray(Image.open(SAMPLES[0]).convert("RGB"))
    boxes = [[10, 20, 101, 43], longest, [7, 7, 9, 200], [30, 30, 130, 78]]
    widest = int(48 * max(320 / 48, longest[2] / longest[3]))
    expected = np.zeros((len(boxes), 3, 48, widest), np.float32)
    for row, (x0, y0, x1, y1) in zip(expected, boxes, strict=True):
        width = min(math.ceil(48 * ((x1 - x0) / (y1 - y0))), widest)
        line = cv2.resize(image[y0:y1, x0:x1, ::-1], (width, 48)).astype(np.float32)
        row[..., :width] = (line.transpose(2, 0, 1) / 255 - 0.5) / 0.5
    assert_same_bits(values(build("text-line", dtype="f32")(SAMPLES[0], boxes=boxes)), expected)
