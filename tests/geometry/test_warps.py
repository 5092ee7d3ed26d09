"""The arithmetic of warps, against the libraries that it matches."""

import hashlib
import itertools

import numpy as np
import pytest
from PIL import Image
from support import noise, opencv

from vispipe.base import _native
from vispipe.geometry import warps
from vispipe.geometry.pose import pose_matrices

FILL = (9, 130, 255)
KINDS = [(match, filter) for match, filters in warps.MATCHES.items() for filter in filters]
TURNS = np.array([[[1, 0], [0, 1]], [[0, -1], [1, 0]], [[-1, 0], [0, 1]], [[0, 1], [1, 0]]])


def warp(pixels, matrix, match, filter, border, size):
    """Return a warp, after checking that the CPU's loops and the kernels' function agree."""
    (record,) = warps.records(matrix[None], match, filter, border, FILL, size)
    quick, plain = np.zeros((2, *size, 3), np.uint8)
    _native.warp(pixels, record, quick)
    _native.warp(pixels, record, plain, is_plain=True)
    np.testing.assert_array_equal(quick, plain)
    return quick


def cases(seed, count):
    """Yield pixels, a matrix and an output's size. Many places fall on a rounding's edge."""
    rng = np.random.default_rng(seed)
    for number in range(count):
        height, width, *size = (int(rng.integers(1, rng.choice([3, 30, 90]))) for _ in range(4))
        matrix, kind = np.eye(3), number % 8
        if kind in (0, 1):  # quarter turns and flips, by simple ratios
            matrix[:2, :2] = rng.choice(TURNS) * rng.choice([-1, 1, 1, 2, 0.5, 3, 0.2, 1.5, 10], 2)
        elif kind == 2:  # scalings
            matrix[:2, :2] *= rng.uniform(-3, 3, 2)
        else:  # turns and shears
            matrix[:2, :2] = rng.uniform(-2, 2, (2, 2))
        matrix[:2, 2] = (size[::-1] - matrix[:2, :2] @ (width, height)) / 2 + rng.uniform(-2, 2, 2)
        if kind in (0, 1):  # whole and half shifts
            matrix[:2, 2] = np.rint(matrix[:2, 2] * 2) / 2
        elif kind == 5:  # perspectives
            matrix[2] = *rng.uniform(-0.01, 0.01, 2), rng.uniform(0.5, 2)
        elif kind == 6:  # a horizon in view
            matrix[2, :2] = rng.uniform(-0.3, 0.3, 2)
        elif kind == 7:  # a horizon through the centres of pixels, in either convention
            matrix = np.array([[1, 0, 0], [0, 1, 0], [*rng.choice([0, 0.125, 0.25, 2], 2), 1]])
        if not warps.unusable(matrix[None], "pillow")[0]:
            yield noise(rng, height, width), matrix, tuple(size)


def is_affine(matrix):
    return (matrix[2] == (0, 0, 1)).all()


def by_pillow(pixels, matrix, filter, size):
    inverse = np.linalg.inv(matrix)
    method, data = Image.Transform.AFFINE, inverse.ravel()[:6]
    if not is_affine(matrix):
        method, data = Image.Transform.PERSPECTIVE, (inverse / inverse[2, 2]).ravel()[:8]
    image, resample = Image.fromarray(pixels), Image.Resampling[filter.upper()]
    return np.asarray(image.transform(size[::-1], method, data.tolist(), resample, fillcolor=FILL))


def by_opencv(cv2, pixels, matrix, filter, border, size, fill=FILL):
    function, rows = (cv2.warpAffine, 2) if is_affine(matrix) else (cv2.warpPerspective, 3)
    codes = {"flags": warps.FILTERS.index(filter), "borderMode": warps.BORDERS.index(border)}
    return function(pixels, matrix[:rows], size[::-1], borderValue=fill, **codes)


def by_scipy(ndimage, pixels, matrix, filter, border, size):
    inverse = np.linalg.inv(matrix)
    order, mode = warps.FILTERS.index(filter), {"replicate": "nearest"}.get(border, border)
    if is_affine(matrix):
        function, arguments = ndimage.affine_transform, (inverse[1::-1, [1, 0, 2]], 0, size)
    else:
        y, x = np.indices(size)
        across, down, divisor = (c + b * y + a * x for a, b, c in inverse)
        with np.errstate(all="ignore"):
            # SciPy leaves a place that is not finite undefined.
            places = np.nan_to_num([down / divisor, across / divisor], nan=-1e9).clip(-1e9, 1e9)
        function, arguments = ndimage.map_coordinates, (places,)
    planes = zip(pixels.transpose(2, 0, 1), FILL, strict=True)
    return np.dstack([function(p, *arguments, order=order, mode=mode, cval=c) for p, c in planes])


def on_horizon(matrix, size):
    """Return which of an output's pixels come from infinity, in OpenCV's coordinates."""
    (y, x), (a, b, c) = np.indices(size), np.linalg.inv(matrix)[2]
    return a * x + b * y + c == 0


@pytest.mark.parametrize("filter", warps.FILTERS)
def test_pillow(filter):
    for pixels, matrix, size in cases(1, 400):
        made = warp(pixels, matrix, "pillow", filter, "constant", size)
        np.testing.assert_array_equal(made, by_pillow(pixels, matrix, filter, size))


def test_pillows_nearest_adds_up_its_roundings_over_long_walks():
    rng = np.random.default_rng(2)
    wide, drifts = noise(rng, 3, 45_000), 0
    for step, shear, start in itertools.product((0.1, -0.3, 1 / 3, 1.4), (0, 1e-4), (-200, 40_000)):
        inverse = np.array([[step, shear, start + step / 2], [shear, 0.4, 0], [0, 0, 1]])
        for pixels, order in (wide, [0, 1, 2]), (wide.transpose(1, 0, 2), [1, 0, 2]):
            matrix = np.linalg.inv(inverse[order][:, order])
            size = tuple((4, 2000)[axis] for axis in order[:2])
            made = warp(pixels, matrix, "pillow", "nearest", "constant", size)
            np.testing.assert_array_equal(made, by_pillow(pixels, matrix, "nearest", size))
            # The same warp as a perspective has a closed formula.
            drifts += (
                made != warp(pixels, 2 * matrix, "pillow", "nearest", "constant", size)
            ).any()
    assert drifts >= 8


@pytest.mark.parametrize("filter", warps.FILTERS)
def test_pillows_replicated_border_is_its_warp_of_a_padded_image(filter):
    rng, margin = np.random.default_rng(3), 64
    for _ in range(60):
        pixels, size = noise(rng, *rng.integers(1, 12, 2)), (13, 17)
        # These matrices and their inverses are exact, so the margin changes no rounding.
        matrix = np.array(
            [[2, rng.integers(-4, 5) / 4, 0], [0, rng.choice([0.5, 4]), 0], [0, 0, 1]]
        )
        matrix[:2] = np.c_[rng.choice(TURNS) @ matrix[:2, :2], rng.integers(0, 100, 2) / 8]
        shifted = matrix @ [[1, 0, -margin], [0, 1, -margin], [0, 0, 1]]
        padded = np.pad(pixels, [(margin, margin), (margin, margin), (0, 0)], "edge")
        made = warp(pixels, matrix, "pillow", filter, "replicate", size)
        np.testing.assert_array_equal(made, by_pillow(padded, shifted, filter, size))


@pytest.mark.parametrize("border", warps.BORDERS)
@pytest.mark.parametrize("filter", warps.FILTERS)
def test_opencv(without_ipp, filter, border):
    cv2 = opencv(5)
    for pixels, matrix, size in cases(4, 300):
        expected = by_opencv(cv2, pixels, matrix, filter, border, size)
        if filter == "bilinear" and (infinite := on_horizon(matrix, size)).any():
            # OpenCV blends NaN there, to black or white. Ours is the border.
            expected[infinite] = warp(pixels, matrix, "opencv", "nearest", border, size)[infinite]
            assert border == "replicate" or (expected[infinite] == FILL).all()
        np.testing.assert_array_equal(
            warp(pixels, matrix, "opencv", filter, border, size), expected
        )


@pytest.mark.parametrize("border", warps.BORDERS)
@pytest.mark.parametrize("filter", warps.FILTERS[:2])
def test_opencv_4(without_ipp, filter, border):
    """OpenCV 5 keeps the older arithmetic of these filters for images of two channels."""
    cv2 = opencv(4)
    for pixels, matrix, size in cases(5, 300):
        expected = by_opencv(cv2, pixels[..., :2].copy(), matrix, filter, border, size)
        made = warp(pixels, matrix, "opencv-4", filter, border, size)
        np.testing.assert_array_equal(made[..., :2], expected)


def digest_of_cubics(function):
    """Hash the bicubic warps of some cases that need neither random numbers nor a sine."""
    pixels = np.frombuffer(hashlib.shake_128().digest(37 * 41 * 3), np.uint8).reshape(37, 41, 3)
    digest = hashlib.sha256()
    for k, lean, border in itertools.product(range(8), (0, 0.003, -0.04), warps.BORDERS):
        matrix = np.array([[2.3 - k / 3, k / 7, 3.1], [-k / 9, 1.7, 2.6 * k], [lean, lean / 3, 1]])
        digest.update(function(pixels, matrix, "bicubic", border, (9 + 9 * k, 130)).tobytes())
    return digest.hexdigest()[:16]


def test_opencv_4s_cubic():
    cv2 = opencv(4)
    recorded = "f07fba3f98526f66"  # from OpenCV 4.10 to 4.14, since 5 has lost this arithmetic
    assert digest_of_cubics(lambda p, m, *rest: warp(p, m, "opencv-4", *rest)) == recorded
    if cv2.__version__ < "5":
        assert digest_of_cubics(lambda *arguments: by_opencv(cv2, *arguments)) == recorded


@pytest.mark.parametrize("border", warps.BORDERS)
@pytest.mark.parametrize("filter", warps.MATCHES["scipy"])
def test_scipy(filter, border):
    ndimage = pytest.importorskip("scipy.ndimage")
    for pixels, matrix, size in cases(6, 300):
        made = warp(pixels, matrix, "scipy", filter, border, size)
        np.testing.assert_array_equal(made, by_scipy(ndimage, pixels, matrix, filter, border, size))


@pytest.mark.parametrize("dtype", ["float64", "float32", "int64"])
def test_vitposes_matrices(dtype):
    reference = pytest.importorskip("transformers.models.vitpose.image_processing_vitpose")
    rng = np.random.default_rng(7)
    boxes = rng.uniform((-20, -20, 1, 1), 130, (300, 4)).astype(dtype)
    boxes[0] = 10, 20, 48, 64
    for size in (256, 192), (31, 47):
        matrices = pose_matrices(boxes, size)
        for box, matrix in zip(boxes, matrices, strict=True):
            centre, scale = reference.box_to_center_and_scale(box, *size[::-1])
            theirs = reference.get_warp_matrix(
                0, centre * 2, np.array(size[::-1]) - 1.0, scale * 200
            )
            np.testing.assert_array_equal(matrix, [*theirs, (0, 0, 1)])


@pytest.mark.parametrize(("match", "filter"), KINDS)
def test_strides_change_nothing(match, filter):
    for (pixels, matrix, size), border in zip(cases(8, 24), itertools.cycle(warps.BORDERS)):
        for view in (
            pixels[::-1, ::-1],
            pixels[::2, ::3, ::-1],
            pixels.transpose(1, 0, 2),
            np.asfortranarray(pixels),
            np.dstack([pixels, pixels])[..., :3],
            np.broadcast_to(pixels[..., :1], pixels.shape),
            np.broadcast_to(pixels[-1, -1], pixels.shape),
        ):
            made = warp(view, matrix, match, filter, border, size)
            np.testing.assert_array_equal(
                made, warp(view.copy(), matrix, match, filter, border, size)
            )


@pytest.mark.parametrize(("match", "filter"), KINDS)
def test_absurd_matrices_read_only_the_source(match, filter):
    rng = np.random.default_rng(9)
    sizes = [0, 0, 1, 1, 0.5, 5e-324, 1e-300, 1e-40, 1e-9, 2**15, 2**21, 2**31, 1e19, 1e39, 1.7e308]
    matrices = rng.choice(sizes, (400, 3, 3)) * rng.choice([-1, 1], (400, 3, 3))
    matrices[::2, 2] = 0, 0, 1
    surrounded = np.zeros((15, 15, 3), np.uint8)
    pixels = surrounded[5:-5, 4:-4]
    pixels[:] = FILL
    for matrix, border in zip(matrices, rng.choice(warps.BORDERS, 400), strict=True):
        made = warp(pixels, matrix, match, filter, border, (3, 19))
        assert (made == FILL).all(), matrix


@pytest.mark.parametrize("match", warps.MATCHES)
def test_unusable_matrices(match):
    good = [np.eye(3), np.diag([-1e-9, 1e9, 1]), [[1, 2, 3], [0, 1, 4], [0.1, 0.2, 1]]]
    bad = [np.zeros((3, 3)), [[1, 2, 3], [2, 4, 5], [0, 0, 1]], [[1, 2, 3], [0, 1, 1], [1, 2, 3]]]
    bad += [np.diag([1, value, 1]) for value in (np.nan, np.inf, 5e-324)]
    bad += [[[1, 0, -np.inf], [0, 1, 0], [0, 0, 1]], [[1e-9, 0, 1e305], [0, 1, 0], [0, 0, 1]]]
    assert warps.unusable(np.array(good + bad), match).tolist() == [False] * 3 + [True] * 8
    # Pillow's eight coefficients cannot say that the output's corner comes from infinity.
    assert warps.unusable(np.eye(3)[None, ::-1], match).tolist() == [match == "pillow"]


@pytest.mark.parametrize(("match", "filter"), KINDS)
def test_a_batch_has_the_records_of_its_rows(match, filter):
    _, matrices, sizes = (list(part) for part in zip(*cases(10, 40), strict=True))
    matrices, sizes = np.array([*matrices, np.zeros((3, 3))]), np.array([*sizes, (1, 1)]) * 300
    options = match, filter, "constant", FILL
    rows = [warps.records(m[None], *options, s)[0] for m, s in zip(matrices, sizes, strict=True)]
    np.testing.assert_array_equal(warps.records(matrices, *options, tuple(sizes.T)), rows)
    assert warps.records(matrices[:0], *options, (5, 5)).shape == (0, warps.RECORD_FIELDS)


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="no bicubic warp with a constant border"):
        warps.records(np.eye(3)[None], "scipy", "bicubic", "constant", FILL, (2, 2))
    (good,) = warps.records(np.eye(3)[None], "scipy", "bilinear", "constant", FILL, (2, 2))
    pixels, target = np.zeros((2, 2, 2, 3), np.uint8)
    for field, value in (9, -1), (9, 5), (11, 0), (11, 3), (11, 4), (13, 256), (15, -1):
        record = good.copy()
        record[field] = value
        with pytest.raises(ValueError, match="not a warp's"):
            _native.warp(pixels, record, target)
    with pytest.raises(ValueError, match="empty or too long"):
        _native.warp(pixels[:0], good, target)
    with pytest.raises(ValueError, match="wrong type or size"):
        _native.warp(pixels, good[1:], target)
