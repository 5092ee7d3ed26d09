"""Samples as they are stored, through each entry point."""

import numpy as np
import pytest
from PIL import Image
from support import assert_same_bits, encode, on_cpu, values
from support.rasters import TYPES, assert_same_values, kept, raster

import vispipe
from vispipe.runtime.serving import predictions

RESIZE = {"op": "resize", "size": 6}


@pytest.fixture
def mixed():
    rng = np.random.default_rng(0)
    formats = [("u16", 4), ("u16", 4), ("i16", 4), ("u16", 5), ("u16", 4)]
    return [raster(rng, name, 9, 11, bands) for name, bands in formats]


@pytest.mark.parametrize("stages", [[], [RESIZE], [{"op": "pad"}]])
def test_another_pixel_format_fails_alone_or_starts_a_batch(build, mixed, stages):
    pipe = build(kept(*stages))
    alone = [on_cpu(kept(*stages), [image])[0] for image in mixed]
    batch = pipe(mixed, on_error="skip")
    assert_same_bits(values(batch), np.array([alone[n] for n in (0, 1, 4)]))
    assert "it has 4 bands of i16, but the batch's first input has 4 bands of u16" in str(
        batch.errors[2]
    )
    assert "5 bands of u16" in str(batch.errors[3])
    assert [list(batch.indices) for batch in pipe.map(mixed)] == [[0, 1], [2], [3], [4]]
    for future, expected in zip(list(map(pipe.submit, mixed)), alone, strict=True):
        assert_same_bits(values(future.result())[0], expected)


def test_batches_with_no_rows(build, mixed):
    pipe = build(kept(RESIZE))
    assert len(values(pipe([]))) == len(pipe.decode([])) == 0
    none = np.empty((0, 4))
    assert len(values(pipe(mixed[:2], boxes=[none, none]))) == 0
    assert pipe.shapes(mixed[:1], boxes=[none])[0]["shapes"] == {"pixel_values": (0, 6, 6, 4)}
    boxes = [none, [[0, 0, 4, 4]], [[0, 0, 11, 9], [5, 5, 1, 1]]]
    batch = pipe([mixed[0], b"bad", mixed[1]], on_error="skip", boxes=boxes)
    assert_same_bits(values(batch), on_cpu(kept(RESIZE), [mixed[1]]))


def test_what_only_an_input_can_tell_fails_that_input():
    stages = {"op": "center_crop", "size": 6, "fill": -1}, {"op": "add", "other": [1, 2, 3]}
    pipe = vispipe.Pipeline(kept(*stages), "cpu")
    faults = {
        "it has 1 band of i16, but stage 2 (add) has values for 3 bands": np.zeros((4, 4), "i2"),
        "4 bands of i16, but stage 2": np.zeros((4, 4, 4), "i2"),
        "u16 samples cannot hold the 'fill' of stage 1": np.zeros((4, 4, 3), "u2"),
        "its samples are f64, and only u8, u16, i16, f32": np.zeros((4, 4, 3)),
        "its samples are i32": np.zeros((4, 4, 3), "i4"),
        "an image has from 1 to 4,096": np.zeros((1, 1, 5000), "i2"),
        "it has 0 bands": np.zeros((1, 1, 0), "i2"),
        "is empty": np.zeros((0, 1, 3), "i2"),
        "rows x columns x bands, not": np.zeros((1, 4, 4, 3), "i2"),
        'probably needs [input] layout = "chw"': np.zeros((13, 64, 64), "i2"),
    }
    batch = pipe([*faults.values(), np.zeros((4, 4, 3), "i2")], on_error="skip")
    assert list(batch.indices) == [len(faults)]
    for index, message in enumerate(faults):
        assert message in str(batch.errors[index])
    assert not len(values(pipe(list(faults.values()), on_error="skip")))
    with pytest.raises(vispipe.InputError, match=r"3 band\(s\), numbered from 0, but .* names 3"):
        on_cpu(kept(bands=[3]), [np.zeros((4, 4, 3), "u2")])


@pytest.mark.parametrize(
    "stage",
    [
        {"op": "resize", "size": 4000},
        {"op": "pad", "size": 8000},
        {"op": "pad", "min_size": 4000},
        {"op": "tiles", "size": 2, "pad_to": 1024, "overview": "none"},
    ],
)
def test_many_bands_meet_a_limit_in_bytes(stage):
    stages = [stage, {"op": "resize", "size": 256}] if stage["op"] == "tiles" else [stage]
    with pytest.raises(vispipe.InputError, match="bytes; the limit is"):
        on_cpu(kept(*stages), [np.zeros((2, 2, 200), "f4")])


def test_decode_gives_each_its_own_format(build):
    rng = np.random.default_rng(0)
    images = [raster(rng, name, 5 + n, 7, 2 + n) for n, name in enumerate(TYPES)]
    given = [*images, *map(build.resident, images)]
    for actual, image in zip(build(kept(RESIZE)).decode(given).numpy(), images * 2, strict=True):
        assert_same_bits(actual, image)
        assert actual.flags.c_contiguous


def test_order_and_layout_describe_arrays_and_stacks(build):
    stack = raster(np.random.default_rng(0), "u16", 2, 4, 5, 6)
    pipe = build(kept(layout="chw", order="bgr", bands=[3, 0]))
    for given in (stack, build.resident(stack)):
        assert_same_values(values(pipe(given)), stack[:, [3, 2]].transpose(0, 2, 3, 1))
    grey = build(kept(layout="chw"))([stack[0, 0], build.resident(stack[0, 0])])
    assert_same_values(values(grey), [stack[0, 0, ..., None]] * 2)


def test_bands_are_picked_once_where_an_input_is_decoded_early(build, monkeypatch):
    image = raster(np.random.default_rng(0), "u8", 9, 9, 4)
    pipe = build(kept(bands=[3, 0], order="bgr"))
    monkeypatch.setattr(predictions, "MAX_MERGED_TIME", 10)
    monkeypatch.setattr(predictions, "MAX_QUICK_TIME", 10)
    assert_same_values(values(pipe.submit(encode(image, "PNG")).result())[0], image[..., [3, 0]])
    inks = Image.frombytes("CMYK", (9, 9), image.tobytes())
    (batch,) = pipe.map(iter([inks]))
    assert_same_values(values(batch)[0], image[..., [3, 0]])


def test_shapes_branches_and_per_call_tensors(build, mixed):
    extra = {"small": {"stages": [{"op": "resize", "size": 3}]}, "sizes": "original_size"}
    config = kept(RESIZE, {"op": "mul", "other": "gain"}, extra=extra)
    config["tensors"] = {"gain": {"axes": ["channel"]}}
    pipe = build(config)
    gain = np.arange(4, dtype=np.float32)
    batch = pipe(mixed, {"gain": gain}, "skip")
    assert sorted(batch.errors) == [2, 3]
    outputs = batch.numpy()
    good = [mixed[n] for n in batch.indices]
    assert_same_bits(outputs["pixel_values"], on_cpu(kept(RESIZE), good) * gain)
    small = on_cpu(kept({"op": "resize", "size": 3}), good)
    assert_same_bits(outputs["small"], small.transpose(0, 3, 1, 2))
    shapes = pipe.shapes([build.resident(mixed[3])])[0]["shapes"]
    assert shapes == {"pixel_values": (1, 6, 6, 5), "small": (1, 5, 3, 3), "sizes": (1, 2)}


def test_masks_and_maps_follow_a_turned_file(build):
    rng = np.random.default_rng(0)
    image = raster(rng, "u16", 12, 8)
    exif = Image.Exif()
    exif[274] = 6
    labels = rng.integers(0, 400, (12, 8))
    pipe = build(kept({"op": "tiles", "size": 6, "overlap": 0.5, "match": "torch"}))
    batch = pipe([encode(image, "PNG", exif=exif)], masks=[labels])
    outputs = batch.numpy()
    upright = np.rot90(image, -1)
    assert_same_values(outputs["pixel_values"][1, ..., 0], upright[:6, 3:9])
    np.testing.assert_array_equal(outputs["masks"][1], np.rot90(labels, -1)[:6, 3:9])
    (whole,) = batch.maps_to_source(outputs["pixel_values"][..., 0])
    np.testing.assert_allclose(whole, upright, rtol=1e-6)
    (boxes,) = batch.boxes_to_source([[[0, 0, 2, 2]]] * 6)
    np.testing.assert_array_equal(boxes[1], [3, 0, 5, 2])


@pytest.mark.parametrize(
    ("config", "rare"),
    [
        (kept(RESIZE), {"sample_pass"}),
        ({"stages": [{"op": "letterbox", "size": 8}]}, set()),
        ({"stages": [{"op": "letterbox", "size": 8, "filter": "area"}]}, {"opencv_filters"}),
        ({"stages": [{"op": "warp", "size": 8}]}, {"warp"}),
    ],
)
def test_warmup_compiles_only_the_rare_kernels_that_a_config_uses(
    kernels, monkeypatch, config, rare
):
    pipe = kernels(config)
    driver = pipe._engine.backend.driver
    names, load = set(), driver.load
    monkeypatch.setattr(driver, "load", lambda kernel: names.add(kernel.name) or load(kernel))
    pipe.warmup("u16")
    assert names & {"sample_pass", "opencv_filters", "warp"} == rare
