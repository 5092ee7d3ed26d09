"""Planes as inputs: the formula on every triple, and any layout, depth, size and strides."""

import itertools
import platform

import numpy as np
import pytest
from support import assert_same_bits, outcomes, pixel_config, scattered, values

import vispipe
from vispipe import Planes

COLOURS = list(itertools.product(["bt601", "bt709", "bt2020"], ["limited", "full"]))
WEIGHTS = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020": (0.2627, 0.0593)}


def formula(y, u, v, matrix="bt601", range="limited", bits=8):
    """The documented rule, with its numbers worked out from the standards' weights."""
    y, u, v = (
        np.minimum(plane / 2 ** (bits - 8) + 0.5, 255).astype(np.int32) for plane in (y, u, v)
    )
    u, v = (plane.repeat(2, 0).repeat(2, 1)[: len(y), : y.shape[1]] - 128 for plane in (u, v))
    (red, blue), is_full = WEIGHTS[matrix], range == "full"
    green, gain = 1 - red - blue, 2 * 8192 * (1 if is_full else 255 / 224)
    rv, bu = round(gain * (1 - red)), round(gain * (1 - blue))
    gu, gv = (-round(gain * weight * (1 - weight) / green) for weight in (blue, red))
    y = y if is_full else (y - 16) * round(8192 * 255 / 219) >> 13
    channels = [y + (v * rv >> 13), y + (u * gu >> 13) + (v * gv >> 13), y + (u * bu >> 13)]
    return np.stack(channels, -1).clip(0, 255).astype(np.uint8)


def every_triple():
    """Return a 4096x4096 frame in which each pair of chroma values meets each luma once."""
    blocks = np.arange(1 << 22, dtype=np.uint32).reshape(2048, 2048)
    y = (4 * (blocks % 64)).astype(np.uint8).repeat(2, 0).repeat(2, 1)
    y += np.tile(np.array([[0, 1], [2, 3]], np.uint8), (2048, 2048))
    return y, (blocks >> 6).astype(np.uint8), (blocks >> 14).astype(np.uint8)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="FFmpeg rounds otherwise elsewhere")
@pytest.mark.parametrize(("matrix", "range"), COLOURS)
def test_every_triple_gives_ffmpegs_colour(build, matrix, range):
    av = pytest.importorskip("av")
    from support import video_maker as maker

    y, u, v = every_triple()
    if build.name == "shim":  # which is slow, and compiles the CPU's own arithmetic
        y, u, v = y.reshape(2048, 2, -1)[::128].reshape(32, -1), u[::128], v[::128]
    packed = np.concatenate([plane.ravel() for plane in (y, u, v)]).reshape(-1, 4096)
    frame = av.VideoFrame.from_numpy_buffer(packed, "yuv420p")
    frame.colorspace, frame.color_range = maker.MATRICES[matrix], 1 + (range == "full")
    actual = values(build(pixel_config())(Planes(packed, "i420", matrix=matrix, range=range)))
    assert np.array_equal(actual[0], frame.to_ndarray(format="rgb24", threads=1))


def random_frame(rng, place):
    """Return planes of a random form, whose arrays `place` is applied to, and their RGB."""
    (matrix, range), bits = COLOURS[rng.integers(6)], int(rng.choice([8, 8, 10, 12, 16]))
    form, (height, width) = rng.integers(5), rng.integers(1, 70, 2)
    if form < 2:
        height, width = height + height % 2, width + width % 2
    dtype, half = np.uint8 if bits == 8 else np.uint16, ((height + 1) // 2, (width + 1) // 2)
    y, u, v = (
        rng.integers(0, 1 << bits, shape).astype(dtype) for shape in ((height, width), half, half)
    )
    pairs = np.stack([u, v], -1)
    if form == 0:
        data = place(np.concatenate([y.ravel(), u.ravel(), v.ravel()]).reshape(-1, width))
    elif form == 1:
        data = place(scattered(rng, np.concatenate([y, pairs.reshape(len(u), -1)])))
    else:
        parts = [(y, pairs), (y, pairs.reshape(len(u), -1)), (y, u, v)][form - 2]
        data = tuple(place(scattered(rng, part)) for part in parts)
    layout, colours = "nv12" if 0 < form < 4 else "i420", {"matrix": matrix, "range": range}
    return Planes(data, layout, bits=bits, **colours), formula(y, u, v, bits=bits, **colours)


def test_any_form_on_the_host_or_the_device(build):
    rng = np.random.default_rng(0)
    cases = [random_frame(rng, build.resident if i % 2 else np.asarray) for i in range(60)]
    pipe = build(pixel_config())
    images = pipe.decode([planes for planes, _ in cases])
    for index, (image, (planes, expected)) in enumerate(zip(images, cases, strict=True)):
        assert_same_bits(image.get() if build.name == "cuda" else image, expected, index)
        assert pipe.shapes(planes) == pipe.shapes(expected)


CONVERSIONS = {"nv12": "NV12", "nv21": "NV21", "i420": "I420", "yuyv": "YUY2", "uyvy": "UYVY"}


def test_every_layout_gives_opencvs_pixels(build, without_ipp):
    import cv2

    rng = np.random.default_rng(4)
    frames, expected = [], []
    for index, (layout, name) in enumerate([*CONVERSIONS.items()] * 8):
        height, width = 2 * rng.integers(1, 30, 2)
        is_packed = layout in ("yuyv", "uyvy")
        shape = (height - index % 2, width, 2) if is_packed else (height * 3 // 2, width)
        data = rng.integers(0, 256, shape, np.uint8)
        expected.append(cv2.cvtColor(data, getattr(cv2, f"COLOR_YUV2RGB_{name}")))
        place = build.resident if rng.random() < 0.5 else np.asarray
        if layout == "nv21" and index > 20:
            data = place(data[:height]), place(data[height:].reshape(height // 2, -1, 2))
        elif layout == "i420":
            data = place(data)
        else:
            data = place(scattered(rng, data.reshape(len(data), -1) if index > 20 else data))
        frames.append(Planes(data, layout, match="opencv"))
    other, its_rgb = random_frame(rng, np.asarray)
    images = build(pixel_config()).decode([other, *frames]).numpy()
    for index, (image, rgb) in enumerate(zip(images, [its_rgb, *expected], strict=True)):
        assert_same_bits(image, rgb, index)


def test_every_triple_gives_opencvs_colour():
    cv2 = pytest.importorskip("cv2")
    packed = np.concatenate([plane.ravel() for plane in every_triple()]).reshape(-1, 4096)
    (image,) = vispipe.Pipeline(pixel_config(), "cpu").decode(
        Planes(packed, "i420", match="opencv")
    )
    assert np.array_equal(image, cv2.cvtColor(packed, cv2.COLOR_YUV2RGB_I420))


@pytest.mark.parametrize("bits", [8, 10])
def test_the_other_layouts_follow_the_formula(build, bits):
    rng = np.random.default_rng(5)
    dtype = np.uint8 if bits == 8 else np.uint16
    y, u, v = (rng.integers(0, 1 << bits, (6, width)).astype(dtype) for width in (10, 5, 5))
    keys = {"matrix": "bt709", "range": "full", "bits": bits}
    pairs = np.stack([u, v], -1).reshape(6, 10)
    frames = [
        Planes(np.dstack([y, pairs]), "yuyv", **keys),
        Planes(build.resident(np.dstack([pairs, y])), "uyvy", **keys),
        Planes((y, np.dstack([v[:3], u[:3]])), "nv21", **keys),
    ]
    of_rows = formula(y.repeat(2, 0), u, v, **keys)[::2]  # each row has its own chroma
    expected = np.stack([of_rows, of_rows, formula(y, u[:3], v[:3], **keys)])
    assert_same_bits(values(build(pixel_config())(frames)), expected)


def test_planes_are_resized_like_their_rgb_beside_other_inputs(build):
    rng = np.random.default_rng(1)
    cases = [random_frame(rng, build.resident if i % 2 else np.asarray) for i in range(6)]
    pipe = build(pixel_config({"op": "resize", "size": [20, 24]}))
    images = values(pipe([item for case in cases for item in case]))
    assert_same_bits(images[::2], images[1::2])
    assert_same_bits(values(pipe.submit(cases[1][0]).result())[0], images[2])


def test_the_launches_do_not_depend_on_the_batch(kernels, launches):
    rng, pipe, counts = (
        np.random.default_rng(2),
        kernels(pixel_config({"op": "resize", "size": [9, 9]})),
        [],
    )
    for size in (2, 12):
        launches.clear()
        pipe([random_frame(rng, kernels.resident)[0] for _ in range(size)])
        counts.append([kernel.name for kernel in launches].count("planes_to_rgb"))
    assert counts == [1, 1]


def test_a_frame_too_large_for_the_scratch_memory_goes_to_the_cpu(kernels):
    data = np.random.default_rng(3).integers(0, 256, (300, 200), np.uint8)
    pipe = kernels(pixel_config(), max_scratch_bytes=50_000)
    images, routes = outcomes(pipe, [Planes(data), Planes(kernels.resident(data))])
    assert routes["cpu: too large"] == 2
    for image in images:
        assert_same_bits(image, formula(data[:200], data[200:, ::2], data[200:, 1::2]))


def test_arrays_that_do_not_fit_fail_alone(build):
    y, half = np.zeros((6, 8), np.uint8), np.zeros((3, 4), np.uint8)
    cases = {
        "3/2 rows": Planes(y[:5]),
        "sides are even": Planes(y[:, :7]),
        "half the rows": Planes((y, half)),
        "[6, 8], [3, 4], [2, 4]": Planes((y, half, half[:2]), "i420"),
        "are u16, not u8": Planes(y, bits=10),
        "are u8, not f32": Planes(build.resident(y.astype(np.float32))),
        "must be contiguous": Planes(y[:, :4], "i420"),
        "yuyv is rows x columns x 2": Planes(y[:, :6], "yuyv"),
        "this one is [6, 3, 2]": Planes(np.zeros((6, 3, 2), np.uint8), "uyvy"),
        "empty": Planes(y[:0]),
        "max_pixels": Planes(np.zeros((12, 8), np.uint8)),
    }
    results, _ = outcomes(build(pixel_config(max_pixels=48)), [*cases.values(), Planes(y)])
    for cause, message in zip(cases, results, strict=False):
        assert cause in message
    assert results[-1].shape == (4, 8, 3)


def test_wrong_arguments_are_named():
    y = np.zeros((6, 8), np.uint8)
    wrong = {"layout": "yv12", "matrix": "709", "range": "tv", "bits": 9, "match": "pillow"}
    for name, value in wrong.items():
        with pytest.raises(vispipe.InputError, match=f"^{name}: expected one of"):
            Planes(y, **{name: value})
    for data in (b"bytes", (y, y, y), ()):
        with pytest.raises(vispipe.InputError, match=r"^data: for nv12"):
            Planes(data)
    with pytest.raises(vispipe.InputError, match=r"^data: for yuyv it is one array$"):
        Planes((y, y), "yuyv")
    with pytest.raises(vispipe.InputError, match=r"^match: OpenCV converts only"):
        Planes(y, matrix="bt709", match="opencv")
