"""Geometry on samples as they are stored, against Pillow, torch and NumPy on every back end."""

import itertools

import numpy as np
import PIL
import pytest
from PIL import Image
from shim import SANITIZE
from support import assert_same_bits, noise, on_cpu, scattered, torch_with_avx2, values
from support.rasters import TYPES, assert_same_values, kept, raster

import vispipe
from vispipe.backends.cuda import workspace
from vispipe.base import _native
from vispipe.config import reader
from vispipe.stages import STAGES

FILTERS = ["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"]
TORCH = {
    "torch": {"antialias": True},
    "torch-aliased": {},
    "torch-corners": {"align_corners": True},
}
torch = pytest.fixture(torch_with_avx2, name="torch")


def each_result(pipe, images):
    return [row for batch in pipe.map(images) for row in values(batch)]


def with_specials(rng, image):
    """Floats get a few of each value that a sum can lose or spread."""
    if image.dtype == np.float32:
        for special in (np.nan, np.inf, -np.inf, -0.0, 1e-42, -3e38):
            image.flat[rng.integers(image.size)] = special
    return image


def by_pillow(image, size, filter, match):
    """Resize each band an axis at a time, which gives either order of passes in any Pillow."""
    height, width = image.shape[:2]
    is_rows_first = match == "pillow-13" and height - size[0] > max(2 * (width - size[1]), 0)
    between = (width, size[0]) if is_rows_first else (size[1], height)
    resample = Image.Resampling[filter.upper()]
    bands = []
    for band in np.moveaxis(image, 2, 0):
        band = Image.fromarray(band.astype(np.int32) if band.dtype == np.int16 else band.copy())
        bands.append(np.asarray(band.resize(between, resample).resize(size[::-1], resample)))
    resized = np.dstack(bands)
    return resized.clip(-32768, 32767) if image.dtype == np.int16 else resized


@pytest.mark.parametrize("filter", FILTERS)
@pytest.mark.parametrize("match", ["pillow-13", "pillow-11"])
def test_each_band_equals_pillows(build, match, filter):
    if int(PIL.__version__.partition(".")[0]) < 13:
        pytest.skip("needs Pillow 13")  # in earlier ones, I;16 wraps where it overshoots
    rng = np.random.default_rng(list((match + filter).encode()))
    for _ in range(build.count(1, 6, 6)):
        size = rng.integers(1, 50, 2).tolist()
        shapes = [*rng.integers(1, 110, (2, 2)), (size[0], 70), (90, size[1]), size]
        images = [
            with_specials(rng, raster(rng, name, *shape, rng.integers(1, 6)))
            for name in TYPES
            for shape in shapes
        ]
        pipe = build(kept({"op": "resize", "size": size, "filter": filter, "match": match}))
        given = [build.resident(scattered(rng, image)) for image in images]
        for image, actual in zip(images, each_result(pipe, given), strict=True):
            expected = by_pillow(image, size, filter, match)
            assert_same_values(actual, expected, (image.dtype, image.shape, size))


@pytest.mark.parametrize(
    ("match", "filter"),
    [
        *((match, filter) for match in TORCH for filter in ("bilinear", "bicubic")),
        ("torch", "nearest"),
        ("torch", "nearest-exact"),
    ],
)
def test_all_bands_equal_torchs(build, torch, match, filter):
    rng = np.random.default_rng(list((match + filter).encode()))
    options = {} if filter.startswith("nearest") else TORCH[match]
    # torch has another kernel if the sides add up to 128 or less, and its vectors take 8 bands.
    for bounds in [(65, 80), (2, 64)] * build.count(1, 4, 4):
        size = rng.integers(*bounds, 2).tolist()
        shapes = [*rng.integers(17, 120, (2, 2)), (size[0], 99), (19, size[1])]
        shapes = [shape for shape in shapes if list(shape) != size]  # that would be no resize
        images = [
            with_specials(rng, raster(rng, name, *shape, bands))
            for name, bands in [("u8", 1), ("u16", 13), ("i16", 2), ("f32", 9)]
            for shape in shapes
        ]
        pipe = build(kept({"op": "resize", "size": size, "filter": filter, "match": match}))
        given = [scattered(rng, image) for image in images]
        for image, actual in zip(images, each_result(pipe, given), strict=True):
            planes = torch.from_numpy(image.astype(np.float32)).permute(2, 0, 1).contiguous()
            expected = torch.nn.functional.interpolate(planes[None], size, mode=filter, **options)
            assert_same_values(actual, expected[0].permute(1, 2, 0), (image.shape, size))


def test_a_large_image_equals_torchs_on_any_number_of_threads(torch):
    image = raster(np.random.default_rng(0), "u16", 700, 900, 5)
    config = kept(
        {"op": "resize", "size": [400, 500], "match": "torch"},
        {"op": "center_crop", "size": [420, 480], "fill": -1},
    )
    planes = torch.from_numpy(image.astype(np.float32)).permute(2, 0, 1).contiguous()[None]
    resized = torch.nn.functional.interpolate(planes, (400, 500), mode="bilinear", antialias=True)
    expected = np.full((420, 480, 5), -1.0)
    expected[10:410] = resized[0].permute(1, 2, 0)[:, 10:490]
    for threads in (1, 3):
        assert_same_values(
            values(vispipe.Pipeline(config, "cpu", threads=threads)(image))[0], expected
        )


def random_step(rng, image, fill):
    """Return a random geometry stage, and what NumPy or Pillow makes of an image by it."""
    height, width = image.shape[:2]
    size = rng.integers(1, 40, 2).tolist()
    match rng.integers(6):
        case 0:
            return {"op": "flip"}, image[:, ::-1]
        case 1:
            turns = int(rng.integers(4))
            return {"op": "turn", "degrees": 90 * turns}, np.rot90(image, turns)
        case 2:
            top, left = rng.integers((height, width)).tolist()
            stage = {"op": "crop", "top": top, "left": left, "size": [height - top, width - left]}
            return stage, image[top:, left:]
        case 3:
            stage = {"op": "extend", "size": [height + size[0], width + size[1]], "fill": fill}
            return stage, np.pad(image, [(0, size[0]), (0, size[1]), (0, 0)], constant_values=fill)
        case 4:
            margins = [(0, -height % 8), (0, -width % 8), (0, 0)]
            stage = {"op": "extend", "multiple": 8, "mirror": True}
            return stage, np.pad(image, margins, "symmetric")
    resized = by_pillow(image, size, "bilinear", "pillow-13").astype(image.dtype)
    return {"op": "resize", "size": size}, resized


@pytest.mark.parametrize(
    ("name", "fill"), [("u8", 7), ("u16", 65535), ("i16", -9999), ("f32", float("nan"))]
)
def test_random_chains(build, name, fill):
    rng = np.random.default_rng(list(name.encode()))
    for _ in range(build.count(12, 60, 60)):
        image = raster(rng, name, *rng.integers(1, 40, 2), rng.integers(1, 7))
        bands = rng.integers(image.shape[2], size=rng.integers(1, 5)).tolist()
        expected = image[..., bands]
        stages = []
        for _ in range(rng.integers(6)):
            stage, expected = random_step(rng, expected, fill)
            stages.append(stage)
        is_chw = bool(rng.integers(2))
        pipe = build(kept(*stages, bands=bands, layout="chw" if is_chw else "hwc"))
        given = scattered(rng, image.transpose(2, 0, 1) if is_chw else image)
        for actual in values(pipe([given, build.resident(given)])):
            assert_same_values(actual, expected, stages)


@pytest.mark.parametrize("name", TYPES)
def test_the_cpus_vectors_equal_its_portable_code(request, name):
    request.addfinalizer(lambda: _native.use_vectors(True))
    rng = np.random.default_rng(list(name.encode()))
    for match in ["pillow-13", *TORCH] * 6:
        image = with_specials(rng, raster(rng, name, *rng.integers(1, 120, 2), rng.integers(1, 20)))
        planar = image.transpose(2, 0, 1).copy().transpose(1, 2, 0)
        resize = {"op": "resize", "size": rng.integers(1, 100, 2).tolist()}
        resize |= {"match": match, "filter": rng.choice(["bilinear", "bicubic"])}
        config = kept(resize, {"op": "center_crop", "size": [30, 80], "fill": 5})
        _native.use_vectors(False)
        expected = on_cpu(config, [image])
        _native.use_vectors(True)
        assert_same_values(on_cpu(config, [image, planar]), [expected[0]] * 2, config)


def test_a_band_that_is_not_picked_never_shows(build):
    image = raster(np.random.default_rng(0), "f32", 30, 40, 4)
    spoilt = image.copy()
    spoilt[..., 1] = np.nan
    stages = {"op": "resize", "size": 17}, {"op": "dot", "axis": "channel", "other": [1, 0, 2]}
    actual = values(build(kept(*stages, bands=[3, 0, 2]))([spoilt, build.resident(spoilt)]))
    assert_same_values(actual, on_cpu(kept(*stages), [image[..., [3, 0, 2]]] * 2))


@pytest.mark.parametrize("name", TYPES)
def test_padding_tiles_patches_and_boxes(build, name):
    rng = np.random.default_rng(0)
    images = [raster(rng, name, *size, 5) for size in [(8, 12), (16, 4)]]
    first, second = images

    padded = np.full((2, 16, 12, 5), 3.0)
    padded[0, :8], padded[1, :, :4] = images
    assert_same_values(values(build(kept({"op": "pad", "value": 3}))(images)), padded)

    def cut(image, step=4):
        tops, lefts = (range(0, side - 3, step) for side in image.shape[:2])
        return [image[top : top + 4, left : left + 4] for top in tops for left in lefts]

    squares = np.array(cut(first) + cut(second))
    assert_same_values(values(build(kept({"op": "tiles", "size": 4}))(images)), squares)
    patches = values(build(kept({"op": "patches", "size": 4}))(images))
    assert_same_values(patches, squares.reshape(len(squares), -1))
    windows = values(build(kept({"op": "tiles", "size": 4, "overlap": 0.5}))(images))
    assert_same_values(windows, cut(first, 2) + cut(second, 2))
    apart = kept({"op": "tiles", "size": 4}, {"op": "flip"}, {"op": "pad"})
    assert_same_values(values(build(apart)(images)), squares[:, :, ::-1])

    boxes = [[[2, 1, 6, 7], [10, 4, 14, 10], [40, 40, 44, 46]], [[0, 3, 4, 9]]]
    wider = np.pad(first, [(0, 40), (0, 40), (0, 0)])
    crops = [wider[1:7, 2:6], wider[4:10, 10:14], wider[40:46, 40:44], second[3:9]]
    expected = [by_pillow(crop, (5, 7), "bilinear", "pillow-13") for crop in crops]
    actual = build(kept({"op": "resize", "size": [5, 7]}))(images, boxes=boxes)
    assert_same_values(values(actual), expected)


@pytest.mark.parametrize("preset", ["detr", "gemma3", "llava-next", "qwen2-vl", "smolvlm", "yolo"])
def test_kept_rgb_equals_the_8_bit_path(preset):
    _, table = reader.read_table(preset)
    for stage in table["stages"]:
        if "match" in STAGES[stage["op"]].keys:
            stage["match"] = "pillow-13"
    images = [noise(np.random.default_rng(0), *size) for size in [(90, 400), (300, 280)]]
    expected = vispipe.Pipeline(table, "cpu")(images).numpy()
    table["input"] = {"samples": "keep"}
    actual = vispipe.Pipeline(table, "cpu")(images).numpy()
    assert list(actual) == list(expected)
    for name, array in actual.items():
        assert_same_bits(array, expected[name], name)


@pytest.mark.parametrize("match", ["pillow-11", *TORCH])
def test_the_fused_kernel_equals_the_cpu(kernels, launches, match):
    """The cases have several tiles along each axis, and reach as far as the ring allows."""
    rng = np.random.default_rng(list(match.encode()))
    cases = [  # a source's shape, the size of its resize, and the filter
        ((330, 9, 35), (140, 11), "bilinear"),
        ((40, 150, 2), (90, 270), "bicubic"),
        ((240, 70, 3), (20, 110), "bilinear"),
        ((120, 70, 1), (20, 110), "bicubic"),
    ]
    if match in ("torch-aliased", "torch-corners"):
        cases.append(((900, 20, 1), (9, 130), "bicubic"))  # it skips most of the rows
    for (shape, size, filter), name in zip(cases, itertools.cycle(rng.permutation(list(TYPES)))):
        image = with_specials(rng, raster(rng, name, *shape))
        planar = image.transpose(2, 0, 1).copy().transpose(1, 2, 0)
        resize = {"op": "resize", "size": size, "filter": filter, "match": match}
        window = {"op": "center_crop", "size": [size[0] + 3, size[1] - 2], "fill": 5}
        config = kept({"op": "flip"}, resize, window)
        launches.clear()
        actual = values(kernels(config)([image, kernels.resident(planar)]))
        assert_same_values(actual, on_cpu(config, [image] * 2), config)
        assert "fused_sample_pass" in [kernel.name for kernel in launches]


@pytest.mark.skipif(SANITIZE, reason="a sanitized run does not count its arenas' bytes")
def test_weights_stay_on_the_gpu_up_to_a_limit(kernels, monkeypatch):
    sent, reserve = [], workspace.Workspace.reserve_table
    monkeypatch.setattr(
        workspace.Workspace, "reserve_table", lambda *a: sent.append(1) or reserve(*a)
    )
    rng = np.random.default_rng(0)
    images = [raster(rng, "u16", *size, 2) for size in [(20, 21), (21, 22), (23, 20)]]
    config = kept({"op": "resize", "size": 9})
    pipe = kernels(config)

    def tables_sent(given):
        sent.clear()
        assert_same_values(values(pipe(given)), on_cpu(config, given))
        return len(sent)

    assert [tables_sent(images[:count]) for count in (1, 1, 3, 3)] == [2, 0, 2, 0]
    monkeypatch.setattr(workspace, "_MAX_TABLE_BYTES", 0)
    assert tables_sent(images[::-1]) == 4

    # A batch that fails before its upload must leave no table that seems to be there.
    monkeypatch.setattr(workspace, "_MAX_TABLE_BYTES", 1 << 20)
    other = [raster(rng, "u16", 30, 30, 2)]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(workspace.Workspace, "flush", lambda space: 1 / 0)
        pipe(list(map(kernels.resident, other)))
    assert tables_sent(other) == 1


def test_the_kernels_work_within_little_scratch_memory(kernels):
    rng = np.random.default_rng(0)
    images = [raster(rng, "u16", side, side, 4) for side in (20, 24, 28, 150, 20)]
    config = kept({"op": "resize", "size": 16, "match": "torch"}, bands=[2, 0], layout="chw")
    planes = [image.transpose(2, 0, 1) for image in images]
    pipe = kernels(config, max_scratch_bytes=8000)
    for given in (planes, list(map(kernels.resident, planes))):
        assert_same_values(values(pipe(given)), on_cpu(config, planes))


@pytest.mark.parametrize(("match", "count"), [("torch", 2), ("pillow-13", 4)])
def test_a_batch_of_any_sizes_takes_few_launches(kernels, launches, match, count):
    """Pillow 13 blends a tall image's rows first, which takes two plain passes."""
    rng = np.random.default_rng(0)
    images = [kernels.resident(raster(rng, "u16", *rng.integers(20, 40, 2), 13)) for _ in range(12)]
    stages = (
        {"op": "resize", "size": 8, "match": match},
        {"op": "normalize", "divisor": list(range(1, 14))},
    )
    kernels(kept(*stages))(images)
    assert len(launches) == count


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (kept({"op": "warp", "size": 8}), r"stage 1 \(warp\): not with"),
        (kept({"op": "grayscale"}), "pick a band"),
        (kept({"op": "channel_order", "order": "bgr"}), "give the order in"),
        (kept({"op": "to_float", "scale": 2}), "takes no keys"),
        (kept({"op": "letterbox", "size": 8}), "opencv has only the nearest filter"),
        (kept({"op": "resize", "size": 8, "match": "torchvision"}), "only the nearest filter"),
        (kept({"op": "tiles", "size": 8, "overview_size": {"size": 4, "match": "opencv"}}), "only"),
        (kept({"op": "extend", "size": 8, "fill": 1e39}), "too large for f32"),
        (kept({"op": "add", "other": [1, 2]}, bands=[0]), r"picks 1, but stage 1 \(add\)"),
        (kept(alpha=[0, 0, 0]), "key 'alpha' cannot be combined"),
        (kept(range=[0, 9]), "key 'range' cannot be combined"),
        (kept(grey="refuse"), "key 'grey' cannot be combined"),
        (kept(kind="video"), "works on images"),
        (kept(bands=[]), "key 'bands'"),
        (kept(bands=[-1]), "key 'bands'"),
        (kept(samples="rgb", bands=[0]), "needs samples"),
        (kept({"op": "extend", "size": 8, "fill": 256}, samples="rgb"), "key 'fill'.*255"),
        (kept({"op": "extend", "size": 8, "fill": 0.5}, samples="rgb"), "key 'fill'.*int"),
    ],
)
def test_what_cannot_apply_is_refused(config, message):
    with pytest.raises(vispipe.ConfigError, match=message):
        vispipe.Pipeline(config, "cpu")
