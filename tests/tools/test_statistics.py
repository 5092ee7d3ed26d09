"""`vispipe stats` against NumPy in f64, and the stages that it writes against the pipeline."""

import io
import itertools
import json
import os
import shutil
import sys
import tomllib
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from conftest import has_gpu
from PIL import Image
from support import SAMPLES, noise, on_cpu, outcomes, pixel_config, tensor_config

import vispipe
from vispipe.base import dtypes, resources
from vispipe.base.dtypes import TYPES
from vispipe.config import reader as configs
from vispipe.config.text import inline
from vispipe.inputs import arrays
from vispipe.sources.selection import Entry
from vispipe.tools.statistics import advice, histograms, moments, pieces
from vispipe.tools.statistics.passes import gather_statistics
from vispipe.tools.statistics.point import MeasuringPoint

PERCENTILES = [0, 0.1, 7, 50, 99, 100]
SIZES = [(9, 30), (25, 11), (16, 16), (5, 7), (9, 30)]
IMAGES = [noise(np.random.default_rng(n), *size) for n, size in enumerate(SIZES)]


def measure(config, items, device="cpu", percentiles=PERCENTILES, **point):
    entries = list(map(Entry, map(str, itertools.count()), items))
    return gather_statistics(
        MeasuringPoint(configs.load(config), **point), lambda: entries, percentiles, device, 3
    )


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    if request.param == "cuda" and not has_gpu():
        pytest.skip("needs a GPU")
    for name in ("HOST_PIECE", "DEVICE_PIECE"):  # so that small data takes several
        monkeypatch.setattr(pieces, name, 1000)
    return request.param


def assert_matches(measured, groups, exact=True):
    """`groups` holds all the values of each channel or column."""
    assert len(measured.count) == len(groups)
    for n, group in enumerate(groups):
        with np.errstate(invalid="ignore"):
            group = np.ravel(group).astype(np.float64)
        finite = group[np.isfinite(group)]
        counts = len(finite), np.isnan(group).sum(), np.isinf(group).sum()
        assert (measured.count[n], measured.nan[n], measured.infinite[n]) == counts
        assert (measured.min[n], measured.max[n]) == (finite.min(), finite.max())
        assert measured.mean[n] == pytest.approx(finite.mean(), rel=1e-14, abs=1e-13 * finite.std())
        assert measured.std[n] == pytest.approx(finite.std(), rel=1e-7, abs=0)
        true = np.percentile(finite, list(measured.percentiles), method="inverted_cdf")
        error = abs(
            np.array([percentile[n] for percentile in measured.percentiles.values()]) - true
        )
        assert (error <= measured.percentile_error[n] + (not exact) * np.spacing(abs(true))).all()
        assert measured.percentile_error[n] <= (0 if exact else abs(true).max() / 2000)


def channels(images):
    return np.concatenate([image.reshape(-1, 3) for image in images]).T


def random_values(name, shape):
    rng, dtype = np.random.default_rng(1), TYPES[name]
    if name in ("bool", "f64", "i64", "u64"):
        return dtypes.cast(rng.normal(0, 1e6, shape).round() * rng.integers(0, 2, shape), dtype)
    return np.frombuffer(rng.bytes(np.prod(shape) * dtype.itemsize), dtype).reshape(shape)


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize("max_bins", [1 << 24, 1 << 14], ids=["roomy", "cramped"])
def test_every_type_equals_numpy(device, name, max_bins, monkeypatch):
    """Random bits hold NaN, infinities and subnormals."""
    monkeypatch.setattr(histograms, "MAX_BINS", max_bins)
    data = random_values(name, (7, 300, 2))
    measured = measure(tensor_config([]), data, device)
    exact = data.itemsize <= 2 or (name == "f32" and max_bins == 1 << 24)
    assert_matches(measured, np.moveaxis(data, 2, 0), exact)


@pytest.mark.parametrize(("name", "mean", "spread"), [("f32", 1e6, 0.5), ("f64", -1e9, 1e-3)])
def test_a_large_mean_with_a_small_spread(device, name, mean, spread):
    data = np.random.default_rng(2).normal(mean, spread, (9, 200, 3)).astype(TYPES[name])
    measured = measure(tensor_config([]), data, device)
    centred = data.astype(np.float64) - mean  # which is exact
    np.testing.assert_allclose(measured.std, centred.std(axis=(0, 1)), rtol=1e-5)
    np.testing.assert_allclose(measured.mean - mean, centred.mean(axis=(0, 1)), atol=spread / 1000)
    true = np.percentile(data, PERCENTILES, axis=(0, 1), method="inverted_cdf")
    np.testing.assert_allclose(
        list(measured.percentiles.values()), true, rtol=0, atol=spread / 1000
    )
    assert "subtract an offset" in advice.notes(measured)[0]


def test_thousands_of_columns_are_exact_in_bounded_memory(monkeypatch):
    """A whole histogram for each would take 1.5 GB."""
    monkeypatch.setattr(histograms, "MAX_BINS", 1 << 20)
    data = random_values("u16", (4, 30, 3000))
    tracemalloc.start()
    measured = measure(tensor_config([]), data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 * 8 * histograms.MAX_BINS
    true = np.percentile(data, PERCENTILES, axis=(0, 1), method="inverted_cdf")
    np.testing.assert_array_equal(list(measured.percentiles.values()), true)


def test_tensors_of_mixed_types_and_widths(device, monkeypatch):
    monkeypatch.setattr(histograms, "MAX_BINS", 1 << 17)  # so that new columns coarsen the bins
    items = [random_values(name, (50, n)) for name, n in [("u8", 1), ("i16", 2), ("i8", 5)]]
    measured = measure(tensor_config([]), items, device)
    columns = [np.concatenate([a[:, n] for a in items if n < a.shape[1]]) for n in range(5)]
    assert_matches(measured, columns)
    assert "lengths from 1 to 5" in advice.notes(measured)[0]


def test_columns_with_one_value_or_none():
    data = np.float32([[0.1, np.nan, 1], [0.1, np.inf, 3]] * 50)
    measured = measure(tensor_config([]), [data])
    assert measured.as_json()["std"] == [0, None, 1]
    stage = advice.normalize_stage(measured)
    assert (stage["mean"], stage["std"]) == ([0.1, 0, 2], [1, 1, 1])
    assert advice.notes(measured)[0] == "50 NaN and 50 infinite values are left out"
    assert len(advice.notes(measured)) == 3


def test_inputs_that_change_between_passes_are_noticed():
    passes = iter([[Entry("a", IMAGES[0])], [Entry("a", 0 * IMAGES[0])]])
    point = MeasuringPoint(configs.load({"stages": [{"op": "sqrt"}]}))
    with pytest.raises(vispipe.InputError, match="changed between two passes"):
        gather_statistics(point, passes.__next__, [50], "cpu", 64)


NORMALIZE = {"op": "normalize", "divisor": 3, "mean": 9}


@pytest.mark.parametrize(
    "stages",
    [
        [],
        [{"op": "pad", "value": 77}, NORMALIZE],
        [NORMALIZE, {"op": "pad", "size": 40, "align": "center"}],
        [{"op": "center_crop", "size": 32, "fill": 200}, {"op": "cast", "to": "bf16"}],
        [{"op": "center_crop", "size": 30}, {"op": "center_crop", "size": 33, "fill": 9}],
        [{"op": "center_crop", "size": 32}, {"op": "tiles", "size": 8, "stack": True}],
        [{"op": "patches", "size": 1, "pad_to": 300}],
        [{"op": "pad"}, {"op": "transpose", "axes": ["column", "channel", "row"]}],
    ],
    ids=range(8),
)
def test_padding_borders_and_added_tiles_do_not_count(device, stages):
    assert_matches(measure({"stages": stages}, IMAGES, device), channels(IMAGES))


def test_padding_does_not_count_in_floats_by_column_or_in_patches(device):
    config = {"stages": [{"op": "mul", "other": 0.5}, {"op": "pad", "size": 30}]}
    columns = [
        np.concatenate([image[:, n].ravel() / 2 for image in IMAGES if n < image.shape[1]])
        for n in range(30)
    ]
    assert_matches(measure(config, IMAGES, device, axis="column"), columns)
    config = {"stages": [{"op": "patches", "size": 1, "pad_to": 300}]}
    assert_matches(measure(config, IMAGES, device, after=1, axis="feature"), channels(IMAGES))


def test_a_letterbox_is_measured_without_its_bars(device):
    images = [np.full((*size, 3), 10, np.uint8) for size in SIZES]
    boxed = {"op": "letterbox", "size": 64}
    for stages in ([boxed], [boxed, {"op": "resize", "size": 48, "filter": "nearest"}]):
        measured = measure({"stages": stages}, images, device, axis="none")
        inside = (on_cpu(pixel_config(*stages), images) == 10).sum()
        assert measured.max == 10
        assert (0.97 if len(stages) > 1 else 1) * inside <= measured.count <= inside


def test_the_kernels_give_the_cpus_figures(kernels):
    config = {"stages": [{"op": "letterbox", "size": 24}, {"op": "sqrt"}]}
    ours, cpus = (measure(config, IMAGES, device).as_json() for device in ("cuda", "cpu"))
    for key in ("mean", "std"):
        assert ours.pop(key) == pytest.approx(cpus.pop(key), rel=1e-13)
    assert ours == cpus | {"device": "cuda:0"}


def test_batches_stay_on_the_gpu(gpu, monkeypatch):
    sizes = []

    def spy(array):
        sizes.append(0 if isinstance(array, np.ndarray) else array.size)
        return arrays.to_host(array)

    for module in (moments, histograms):
        monkeypatch.setattr(module, "to_host", spy)
    crop = {"op": "center_crop", "size": 224}
    photos = [path for path in SAMPLES if path.suffix == ".jpg"] * 40
    pixels = on_cpu(pixel_config(crop), photos)
    assert_matches(measure({"stages": [crop]}, photos, "cuda"), channels(pixels))
    assert sum(sizes) == 3 * 256
    halved = measure({"stages": [crop, {"op": "mul", "other": 0.5}]}, photos, "cuda")
    assert_matches(halved, channels(pixels) / 2)


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos").mkdir()
    for n, image in enumerate(IMAGES):
        Image.fromarray(image // np.uint8([1, 2, 3])).save(tmp_path / "photos" / f"{n}.png")
    return sorted((tmp_path / "photos").iterdir())


def write_config(*stages, **rest):
    table = {"stages": list(stages), **rest}
    text = "".join(f"{key} = {inline(value)}\n" for key, value in table.items())
    Path("mine.toml").write_text(text)
    return "mine.toml"


RESIZE = {"op": "resize", "size": [6, 8]}


@pytest.mark.parametrize(
    ("stages", "options", "over"),
    [
        ("clip", [], (0, 2, 3)),
        ("standardize", [], (0, 2, 3)),
        ("luma", [], None),
        ([RESIZE], ["--axis", "column"], (0, 1, 2)),
        ([RESIZE, {"op": "div", "other": 255}], [], (0, 2, 3)),
        ([RESIZE, {"op": "channel_order", "order": "bgr"}, NORMALIZE, NORMALIZE], [], (0, 2, 3)),
        ([RESIZE, {"op": "cast", "to": "f8e4m3"}, NORMALIZE | {"axis": "row"}], [], (0, 1, 3)),
        ([RESIZE | {"save": "a"}, {"op": "exp"}, NORMALIZE | {"from": "a"}], [], (0, 2, 3)),
    ],
    ids=range(8),
)
def test_the_written_config_gives_mean_0_and_std_1(cli, photos, stages, options, over):
    name = stages if isinstance(stages, str) else write_config(*stages)
    code, printed, _ = cli("stats", name, "photos", "-o", "ready.toml", *options)
    with vispipe.Pipeline("ready.toml", "cpu", "f32") as pipe:
        result = pipe(photos)["pixel_values"].astype(np.float64)
    np.testing.assert_allclose(result.mean(over), 0, atol=1e-6)
    np.testing.assert_allclose(result.std(over), 1, atol=1e-6)
    assert code == 0
    assert printed.splitlines()[-1] == Path("ready.toml").read_text().splitlines()[-2]


def test_a_preset_gets_constants_on_the_usual_scale(cli, photos):
    geometry = tomllib.loads((resources.CONFIGS / "clip.toml").read_text())["stages"][:2]
    pixels = channels(on_cpu(pixel_config(*geometry), photos)) / 255
    code, printed, _ = cli("stats", "clip", "photos", "--json")
    report = json.loads(printed)
    assert (code, report["after"], report["dtype"]) == (0, 2, "u8")
    assert report["normalize"] == {
        "op": "normalize",
        "divisor": 255,
        "mean": pytest.approx(pixels.mean(1), rel=2e-7),
        "std": pytest.approx(pixels.std(1), rel=2e-7),
    }
    assert "in place of stage 3 (normalize)" in cli("stats", "clip", "photos")[1]


def test_a_written_config_elsewhere_keeps_its_tensors_and_outputs(cli, photos):
    Path("sub").mkdir()
    assert cli("stats", "demo", "photos", "-o", "sub/demo.toml")[0] == 0
    before, after = configs.load("demo"), configs.load("sub/demo.toml")
    np.testing.assert_array_equal(after.tensors["low"].value, before.tensors["low"].value)
    assert cli("stats", "detr", photos[2], "-o", "detr.toml")[0] == 0
    assert configs.load("detr.toml").output == configs.load("detr").output


@pytest.mark.parametrize(("axis", "over"), [("column", (0, 1, 3)), ("none", None)])
def test_clip_loads_the_written_bounds(cli, photos, axis, over):
    stages, name = [RESIZE, {"op": "log"}, {"op": "clip", "min": 0}], 'a "b" ü.safetensors'
    options = ["--axis", axis, "--percentiles", "10,50,80", "--bounds", name]
    lines = cli("stats", write_config(*stages), "photos", *options)[1].splitlines()
    assert lines[-5].startswith("To clip, put this as the last stage")
    clip, tensors = tomllib.loads(f"s = [{lines[-4]}]")["s"], tomllib.loads("\n".join(lines[-2:]))
    output = {"layout": "hwc", "dtype": "f32"}
    plain = on_cpu(write_config(*stages, output=output), photos)
    clipped = on_cpu(write_config(*stages, *clip, tensors=tensors, output=output), photos)
    low, high = np.percentile(plain, [10, 80], over, method="inverted_cdf", keepdims=True)
    np.testing.assert_array_equal(clipped, plain.clip(low, high))


def test_a_link_to_itself_is_replaced_by_the_bounds(cli, photos):
    os.symlink("b.safetensors", "b.safetensors")
    assert cli("stats", "clip", "photos", "--bounds", "b.safetensors")[0] == 0
    assert Path("b.safetensors").is_file()


def test_bad_files_fail_alone(cli, photos):
    Path("photos/[red]bad.jpg").write_bytes(b"")
    code, printed, said = cli("stats", write_config(), "photos", "--json")
    report = json.loads(printed)
    assert (code, report["succeeded"], report["failed"]) == (1, 5, 1)
    good, _ = outcomes(vispipe.Pipeline(pixel_config(), "cpu"), photos)
    assert report["mean"] == pytest.approx(channels(good).mean(1))
    assert "photos/[red]bad.jpg: the file is empty" in said
    code, printed, said = cli("stats", "clip", "photos/[red]bad.jpg", "-o", "new.toml")
    assert (code, printed, Path("new.toml").exists()) == (1, "", False)


def test_archives_and_a_list_on_stdin_serve_both_passes(cli, photos, monkeypatch):
    archive = shutil.make_archive("shard", "tar", "photos")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\n".join(map(bytes, photos)))))
    config = write_config({"op": "sqrt"})
    reports = [json.loads(cli("stats", config, x, "--json")[1]) for x in ("photos", archive, "-")]
    assert reports[0]["succeeded"] == 5
    assert reports[1:] == reports[:1] * 2


def test_tensor_files(cli):
    data = random_values("f16", (3, 40, 2))
    for n, array in enumerate(data):
        np.save(f"{n}.npy", array)
    np.save("flat.npy", data[0, 0])
    Path("empty.npy").touch()
    config = write_config(input={"kind": "tensor", "axes": ["row", "column"]})
    code, printed, said = cli("stats", config, ".", "--json")
    report = json.loads(printed)
    assert (code, report["failed"], report["axis"], report["dtype"]) == (1, 2, "column", "f16")
    assert report["count"] == np.isfinite(data).sum(axis=(0, 1)).tolist()
    assert "flat.npy: shape [2] does not suit" in said


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--axis", "colum"], "did you mean 'column'?"),
        (["--after", "1"], "--after must be from 2 to 3"),
        (["--percentiles", "1;99"], "numbers from 0 to 100"),
        (["--percentiles", "nan"], "numbers from 0 to 100"),
        (["--bounds", "b.npy"], "ends in .safetensors"),
        (["-o", "photos/0.png"], "--overwrite replaces it"),
        (["-o", "no/such.toml"], "a folder that exists"),
        (["-o", "x" * 300 + "/a.toml"], "a folder that exists"),
        (["-o", "pipe", "--overwrite"], "it must be a file"),
    ],
)
def test_wrong_calls(cli, photos, options, message):
    os.mkfifo("pipe")
    code, printed, said = cli("stats", "clip", "photos", *options)
    assert (code, printed) == (2, "")
    assert message in said
