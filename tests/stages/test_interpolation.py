"""The resizes in floats, those without antialiasing, and mirrored borders, on every back end."""

import numpy as np
import pytest
from support import assert_same_bits, noise, on_cpu, outcomes, pixel_config, torch_with_avx2, values

import vispipe
from vispipe.stages.geometry import FLOAT_MATCHES

LEVELS = {"op": "to_float", "scale": 1 / 255, "mean": [0.25, 0.5, 0.75], "std": 0.3}
TORCH = {
    "torch": {"antialias": True},
    "torch-aliased": {},
    "torch-corners": {"align_corners": True},
}
torch = pytest.fixture(torch_with_avx2, name="torch")


def cases(seed, count):
    """Yield a size and images for it. torch has another kernel if the sides add up to 128 or less.

    No size is one pixel wide, since torch's antialiased resize then repeats its first row.
    """
    rng = np.random.default_rng(list(seed.encode()))
    for case in range(count):
        size = rng.integers(*[(65, 110), (2, 64)][case % 2], 2).tolist()
        shapes = [*rng.integers(2, 240, (4, 2)), (size[0], 150), (9, size[1]), size, (1, 1)]
        yield size, [noise(rng, *shape) for shape in shapes]


def in_floats(*stages):
    return {"stages": [LEVELS, *stages], "output": {"layout": "hwc", "dtype": "f32"}}


@pytest.mark.parametrize("filter", ["bilinear", "bicubic"])
@pytest.mark.parametrize("match", TORCH)
def test_floats_equal_torchs(build, torch, match, filter):
    for size, images in cases(match + filter, build.count(2, 20, 20)):
        pipe = build(in_floats({"op": "resize", "size": size, "filter": filter, "match": match}))
        for image, actual in zip(images, values(pipe(images)), strict=True):
            x = (image * np.float32(1 / 255) - np.float32(LEVELS["mean"])) / np.float32(0.3)
            planes = torch.from_numpy(x).permute(2, 0, 1).contiguous()[None]
            expected = torch.nn.functional.interpolate(planes, size, mode=filter, **TORCH[match])
            assert_same_bits(actual, expected[0].permute(1, 2, 0).numpy(), (image.shape, size))


@pytest.mark.parametrize("filter", ["bilinear", "bicubic"])
def test_8_bits_without_antialiasing_equal_torchvisions(build, torch, filter):
    functional = pytest.importorskip("torchvision.transforms.v2.functional")
    mode = functional.InterpolationMode(filter)
    for size, images in cases(filter, build.count(2, 20, 20)):
        stage = {"op": "resize", "size": size, "filter": filter, "match": "torchvision-aliased"}
        for image, actual in zip(images, values(build(pixel_config(stage))(images)), strict=True):
            planes = torch.from_numpy(image).permute(2, 0, 1)
            expected = functional.resize(planes, size, mode, antialias=False)
            assert_same_bits(actual, expected.permute(1, 2, 0).numpy(), (image.shape, size))


@pytest.mark.parametrize("match", FLOAT_MATCHES)
def test_the_kernels_floats_equal_the_cpus_between_crops(any_kernels, match):
    for size, images in cases(match, any_kernels.count(2, 0, 20)):
        config = in_floats(
            {"op": "center_crop", "size": [3 * size[0] + 1, 2 * size[1] + 5], "fill": 9},
            {"op": "resize", "size": size, "match": match},
            {"op": "center_crop", "size": [40, 90]},
        )
        images = images[: any_kernels.count(2, 0, 8)]
        assert_same_bits(values(any_kernels(config)(images)), on_cpu(config, images), size)


def test_mirrored_borders_equal_numpys(build):
    rng = np.random.default_rng(0)
    images = [noise(rng, *shape) for shape in [*rng.integers(2, 90, (6, 2)), (1, 16), (3, 2)]]
    mirror = {"op": "extend", "multiple": 8, "margin": [1, 0], "mirror": True}
    mirrored, reflected = (
        outcomes(build(pixel_config(stage)), images)[0] for stage in (mirror, {"op": "reflect"})
    )
    for image, first, second in zip(images, mirrored, reflected, strict=True):
        height, width, _ = image.shape
        margins = (0, 8 - height % 8), (0, -width % 8), (0, 0)
        assert_same_bits(first, np.pad(image, margins, "symmetric"), image.shape)
        margins = [[int(3 * np.sqrt(side / 2))] * 2 for side in (height, width, 0)]
        assert_same_bits(second, np.pad(image, margins, "reflect"), image.shape)


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([{"op": "resize", "size": 8, "match": "torch"}], "to_float must come before"),
        ([LEVELS, {"op": "resize", "size": 8}], "no other can follow"),
        ([LEVELS, *[{"op": "resize", "size": n, "match": "torch"} for n in (8, 9)]], "only a crop"),
        ([LEVELS | {"std": [1, 0, 1]}], "holds a zero"),
        ([{"op": "extend"}], "give one of the keys"),
        ([{"op": "tiles", "size": 8, "grid": {"rule": "widows"}}], "unknown rule 'widows'"),
    ],
)
def test_faulty_stages_are_refused(stages, message):
    with pytest.raises(vispipe.ConfigError, match=message):
        vispipe.Pipeline({"stages": stages}, "cpu")
