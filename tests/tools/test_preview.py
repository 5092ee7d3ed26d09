"""Making outputs viewable, and the contact sheet."""

import os

import numpy as np
import pytest
from PIL import Image
from support import SAMPLES, assert_same_bits, noise, on_cpu, tensor_config

from vispipe.base import dtypes, resources
from vispipe.config import reader as config
from vispipe.tools.drawing import paint
from vispipe.tools.drawing.layout import MAX_PANES
from vispipe.tools.preview import card, contact_sheet, steps

PIXELS = noise(np.random.default_rng(0), 24, 36)


def saved(tmp_path, array):
    if array.dtype == np.uint8 and array.ndim == 3:
        Image.fromarray(array).save(tmp_path / "in.png")
        return str(tmp_path / "in.png")
    np.save(tmp_path / "in.npy", array)
    return str(tmp_path / "in.npy")


def steps_of(table, file):
    with steps.Stepper(config.load(table), "cpu") as stepper:
        return list(stepper.steps(file))


def panes_of(step):
    return step.value.layout.panes(step.value.array)


def where(image, colour):
    return (np.asarray(image.convert("RGB")) == colour).all(axis=2)


def words(step):
    return [note.words for note in card.notes(step, step.value)]


@pytest.mark.parametrize(
    "stages",
    [
        [],
        [{"op": "transpose", "axes": ["column", "channel", "row"]}],
        [{"op": "tiles", "size": [12, 6]}],
        [{"op": "tiles", "size": 12, "stack": True}],
        [{"op": "tiles", "size": 12}, {"op": "transpose", "axes": ["column", "row", "channel"]}],
        [{"op": "patches", "size": 4}],
        [{"op": "patches", "size": 3, "frames": 2, "merge": 2}],
        [{"op": "patches", "size": 3, "layout": "chw", "frames": 2, "merge": 2, "order": "merged"}],
        [{"op": "patches", "size": 4, "pad_to": 54}, {"op": "abs"}],
    ],
)
def test_every_layout_is_put_back_into_the_image(tmp_path, stages):
    for step in steps_of({"stages": stages}, saved(tmp_path, PIXELS)):
        (pane,) = panes_of(step)
        np.testing.assert_array_equal(pane.values.astype(int), PIXELS)


@pytest.mark.parametrize(
    "stages",
    [
        [{"op": "letterbox", "size": 72, "fill": 0}],
        [{"op": "pad", "size": [40, 50], "align": "center"}],
        [{"op": "pad", "multiple": 16}],
        [{"op": "crop", "size": 8}, {"op": "center_crop", "size": 20}],
        [{"op": "center_crop", "size": 48}, {"op": "resize", "size": 96, "filter": "nearest"}],
        [{"op": "tiles", "size": 36, "canvases": [72]}],
        [{"op": "patches", "size": 4, "pad_to": 70}],
    ],
)
def test_padding_is_found_where_it_is(tmp_path, stages):
    output = steps_of({"stages": stages}, saved(tmp_path, np.full_like(PIXELS, 200)))[-1]
    (pane,) = panes_of(output)
    is_image = pane.values[..., 0] != 0
    rows, columns = np.nonzero(is_image)
    assert pane.content == ((rows.min(), rows.max() + 1), (columns.min(), columns.max() + 1))
    assert f"{100 * (1 - is_image.mean()):.3g}% padding" in words(output)
    drawn = np.asarray(paint.picture([pane._replace(cell=None)], (0, 200), 4 * len(is_image)))
    is_hatched = drawn[..., 0] > drawn[..., 2]
    expected = np.asarray(Image.fromarray(~is_image).resize(is_hatched.shape[::-1]))
    assert 0.1 < is_hatched[expected].mean() < 0.3
    assert is_hatched[~expected].mean() < 0.005


def test_grid_lines_lie_between_the_tiles(tmp_path):
    table = {"stages": [{"op": "tiles", "size": 12}]}
    output = steps_of(table, saved(tmp_path, np.zeros_like(PIXELS)))[-1]
    is_line = np.asarray(paint.picture(panes_of(output), (0, 1), 180))[..., 2] > 0
    assert np.flatnonzero(is_line.all(axis=0)).tolist() == [0, 60, 120, 179]
    assert np.flatnonzero(is_line.all(axis=1)).tolist() == [0, 60, 119]
    assert words(output) == ["2 x 3 tiles"]


def test_steps_hold_what_the_stages_give(tmp_path):
    table = {
        "stages": [
            {"op": "crop", "size": 16, "save": "image"},
            {"op": "max", "over": ["row", "column"]},
            {"op": "clip", "from": "image", "min": 10, "max": 200},
            {"op": "mul", "other": 2},
            {"op": "sub", "other": 100},
        ],
        "output": {"dtype": "u8"},
    }
    actual, crop = steps_of(table, saved(tmp_path, PIXELS)), PIXELS[None, :16, :16]
    clipped = crop.clip(10, 200)
    last = clipped * np.float32(2) - 100
    expected = [PIXELS[None], crop, crop.max((1, 2)).astype("f4"), clipped, last + 100, last]
    for step, array in zip(actual, [*expected, on_cpu(table, [PIXELS])], strict=True):
        assert_same_bits(step.value.array, array, step.title)
    np.testing.assert_array_equal(actual[3].clipped, [crop < 10, crop > 200])
    planar = np.moveaxis(last, 3, 1)
    np.testing.assert_array_equal(actual[-1].clipped, [planar < 0, planar > 255])
    assert words(actual[3])[0].startswith(f"{(crop < 10).sum()} clipped from below")


def test_a_lone_nan_or_infinity_is_seen_in_a_large_tensor(tmp_path):
    array = np.zeros((2000, 1000), "f4")
    array[1501, 251], array[499, 751] = np.nan, -np.inf
    source = steps_of(tensor_config([]), saved(tmp_path, array))[0]
    picture = card.card(source, 200).picture
    assert np.argwhere(where(picture, paint.NAN)).mean(axis=0).tolist() == [150, 25]
    assert np.argwhere(where(picture, paint.INFINITE)).mean(axis=0).tolist() == [49, 75]
    assert words(source) == ["1 NaN (5e-05%)", "1 infinite (5e-05%)"]


@pytest.mark.parametrize("name", ["bf16", "f8e4m3", "f16"])
def test_nan_is_not_clipped(tmp_path, name):
    table = tensor_config([{"op": "cast", "to": name}, {"op": "clip", "min": 0}], ["column"])
    clipped = steps_of(table, saved(tmp_path, np.float32([-1, np.nan, *range(8)])))[2]
    assert words(clipped) == ["1 NaN (10%)", "1 clipped from below (10%)"]
    assert where(card.card(clipped, 200).picture, paint.NAN).mean() == 0.1


def test_the_histogram_counts_the_finite_values():
    values = np.random.default_rng(0).normal(size=1_200_000).astype("f4")
    expected, edges = np.histogram(values.astype("f8"), 64)
    actual = card.counts(np.append(values, [np.nan, np.inf]), (edges[0], edges[-1]))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("preset", resources.presets())
def test_every_preset(tmp_path, preset):
    loaded = config.load(preset)
    item = np.ones((9, 64), "f4") if loaded.input.kind == "tensor" else PIXELS[:6]
    if preset == "sentinel-2":
        item = np.ones((9, 8, 13), "u2")
    result = contact_sheet.preview(loaded, [saved(tmp_path, item)], 1, "cpu")
    assert (result.shown, result.errors) == (1, [])


@pytest.mark.parametrize(
    "stages",
    [
        [{"op": "tiles", "size": 12, "stack": True}, {"op": "mean", "over": "row"}, {"op": "sum"}],
        [{"op": "tiles", "size": 12, "overview": "first"}, {"op": "dot", "other": [1, 2, 3]}],
        [{"op": "tiles", "size": 4}, {"op": "matmul", "other": np.ones((3, 5))}],
        [{"op": "pad", "size": 40}, {"op": "matmul", "other": np.ones((40, 5)), "axis": "row"}],
        [
            {"op": "matmul", "other": np.ones((3, 2)), "axis": "channel"},
            {"op": "patches", "size": 4},
        ],
        [
            {"op": "patches", "size": 4},
            {"op": "matmul", "other": np.ones((48, 7)), "axis": "feature"},
        ],
        [{"op": "patches", "size": 4, "pad_to": 60}, {"op": "max"}, {"op": "cast", "to": "bool"}],
        [{"op": "max", "over": ["row", "column"]}, {"op": "clip", "max": "ramp"}],
    ],
)
def test_reductions_and_products(tmp_path, stages):
    table = {"stages": stages, "tensors": {"ramp": {"axes": ["column"], "values": [*range(9)]}}}
    for step in steps_of(table, saved(tmp_path, PIXELS)):
        assert panes_of(step)
        assert max(card.card(step, 224).picture.size) == 224


@pytest.mark.parametrize("name", ["bool", "i8", "u64", "f16", "f64"])
def test_tensors_of_any_rank_and_range(tmp_path, name):
    dtype, rng = dtypes.TYPES[name], np.random.default_rng(0)
    shapes = [(), (0, 4), (7,), (2, 3), (40, 5, 4), (2, 1, 3, 2, 4, 5)]
    for shape in shapes:
        array = np.array(rng.choice(np.array(dtypes.limits(dtype), dtype), shape))
        table = tensor_config([{"op": "cast", "to": "i8"}], "abcdef"[: len(shape)])
        source, *_ = actual = steps_of(table, saved(tmp_path, array))
        assert all(max(card.card(step, 224).picture.size) <= 224 for step in actual)
        shown = sum(pane.values.size for pane in panes_of(source))
        assert shown == (MAX_PANES * 20 if shape == (40, 5, 4) else array.size)


def test_what_is_too_large_is_not_run(tmp_path):
    table = {"stages": [{"op": "resize", "size": 15_000}, {"op": "center_crop", "size": 8}]}
    _, resized, cropped, _ = steps_of(table, saved(tmp_path, PIXELS))
    assert resized.value == "not shown, since it takes over 512 MiB"
    assert cropped.value.array.shape == (1, 8, 8, 3)


def test_a_bad_input_fails_alone(cli, tmp_path):
    (tmp_path / "bäd\n.jpg").write_text("no picture")
    code, _, err = cli("preview", "luma", "bäd\n.jpg", *SAMPLES, "--limit", 2, "-o", "new/a.png")
    assert (code, "bäd\\n.jpg: not an image" in err, "2 of 6 inputs" in err) == (1, True, True)
    assert cli("preview", "luma", SAMPLES[0], "-o", "b.png")[0] == 0
    both, alone = (np.asarray(Image.open(name)) for name in ("new/a.png", "b.png"))
    np.testing.assert_array_equal(both[-500:], alone[-500:])


def test_only_a_preview_is_replaced(cli, tmp_path):
    (tmp_path / "none.toml").write_text("stages = []")
    photo = saved(tmp_path, PIXELS)
    for _ in range(2):
        code, _, err = cli("preview", "none.toml", ".", "-o", "sheet.png")
        assert (code, "1 of 1 inputs" in err) == (0, True)
    os.mkfifo("pipe.png")
    for arguments, message in [
        (["-o", "pipe.png"], "cannot write pipe.png: File or stream is not seekable"),
        (["-o", photo], "is not a preview"),
        (["-o", photo, "--overwrite"], "both the input and the output"),
        (["-o", "sheet.jpg"], "end its name in .png"),
        (["-o", "none.toml/sheet.png"], "cannot write"),
        (["-o", "sheet.png", "--dtype", "f17"], "unknown type"),
    ]:
        code, _, err = cli("preview", "none.toml", photo, *arguments)
        assert (code, message in err) == (2, True), err
    np.testing.assert_array_equal(Image.open(photo), PIXELS)
