"""`[input] order` and `layout`: each form of array gives what its RGB gives."""

import numpy as np
import pytest
from PIL import Image
from support import assert_same_bits, encode, noise, on_cpu, outcomes, pixel_config, values
from support.rasters import kept

import vispipe
from vispipe.decode.probe import probe
from vispipe.inputs import decoded
from vispipe.inputs.items import Item, content_of
from vispipe.pipeline import plan_of
from vispipe.tools.stills import source_of

FORMS = [("bgr", "hwc"), ("rgb", "chw"), ("bgr", "chw")]
GEOMETRY = [
    {"op": "resize", "size": [20, 24]},
    {"op": "letterbox", "size": 26, "fill": [1, 2, 3], "match": "pillow-13"},
]


def stored(image, order, layout):
    """An image or a stack of RGB, with any alpha, as another library would hold it."""
    if order == "bgr" and image.shape[-1] >= 3:
        image = image[..., [2, 1, 0, 3][: image.shape[-1]]]
    return np.ascontiguousarray(np.moveaxis(image, -1, -3) if layout == "chw" else image)


@pytest.mark.parametrize("alpha", ["drop", [200, 100, 0]])
@pytest.mark.parametrize(("order", "layout"), FORMS)
def test_arrays_are_described_and_other_inputs_are_not(build, order, layout, alpha):
    rng = np.random.default_rng(0)
    images = [rng.integers(0, 256, (33, 41, channels), np.uint8) for channels in (3, 4, 1, 2)]
    file = encode(images[0], "PNG")
    others = [file, np.frombuffer(file, np.uint8), Image.fromarray(images[1]), images[0][..., 0]]
    others += [Item("page", images[0]), vispipe.Planes(images[0][:, :40, 0])]
    arrays = [stored(image, order, layout) for image in images]
    given = [*arrays, *map(build.resident, arrays), *others]
    for stage in GEOMETRY:
        expected = on_cpu(pixel_config(stage, alpha=alpha), [*images, *images, *others])
        pipe = build(pixel_config(stage, alpha=alpha, order=order, layout=layout))
        assert_same_bits(values(pipe(given)), expected)
    assert_same_bits(values(pipe(iter(given))), expected)
    assert_same_bits(values(next(pipe.map(given))), expected)
    for index in (1, 4, 5):
        assert_same_bits(values(pipe(given[index]))[0], expected[index])
        assert_same_bits(values(pipe.submit(given[index]).result())[0], expected[index])
    assert_same_bits(pipe.decode(given[4]).numpy()[0], arrays[0])


@pytest.mark.parametrize(("order", "layout"), [("rgb", "hwc"), *FORMS])
def test_decoded_images_go_back_in_as_they_are_or_are_refused(build, order, layout):
    image = noise(np.random.default_rng(2), 3, 3)  # its shape suits either layout
    pipe = build(pixel_config(order=order, layout=layout))
    images = pipe.decode([encode(image, "PNG")])
    (on_host,) = images.numpy()
    assert_same_bits(on_host, stored(image, order, layout))
    for given in (images, images[0], on_host, on_host.copy(), np.stack([on_host])):
        assert_same_bits(values(pipe(given))[0], image)
    for other in {("rgb", "hwc"), *FORMS} - {(order, layout)}:
        second = build(pixel_config(order=other[0], layout=other[1]))
        errors = second([images[0], on_host], on_error="skip").errors
        key = "order" if other[0] != order else "layout"
        assert [f"the same {key}" in error.cause for error in errors.values()] == [True, True]
        with pytest.raises(vispipe.InputError, match="it was decoded with"):
            second.submit(images[0]).result()


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_decoded_tensors_are_known_too_and_then_forgotten(library):
    pytest.importorskip(library)
    image = noise(np.random.default_rng(2), 3, 3)
    pipe = vispipe.Pipeline(pixel_config(order="bgr", layout="chw"), "cpu")
    tensors = getattr(pipe.decode(encode(image, "PNG")), library)()
    assert_same_bits(values(pipe(tensors))[0], image)
    with pytest.raises(vispipe.InputError, match="it was decoded with"):
        on_cpu(pixel_config(), tensors)
    (tensor,) = pipe.decode(encode(image, "PNG"))
    key = id(tensor)
    del tensor
    assert key not in decoded._LIVING


def test_decoded_samples_are_not_rearranged_twice():
    image = noise(np.random.default_rng(2), 4, 5)
    pipe = vispipe.Pipeline(kept(bands=[2, 1, 0]), "cpu")
    with pytest.raises(vispipe.InputError, match="would pick among those again"):
        pipe(pipe.decode(image))
    assert np.array_equal(
        values(pipe(vispipe.Pipeline(kept(), "cpu").decode(image))), [image[..., ::-1]]
    )
    pipe = vispipe.Pipeline(kept(layout="chw"), "cpu")
    assert np.array_equal(values(pipe(pipe.decode(encode(image, "PNG")))), [image])
    with pytest.raises(vispipe.ConfigError, match='order = "bgr"'):
        vispipe.Pipeline(kept(order="bgr"), "cpu").decode(image)


@pytest.mark.parametrize(("order", "layout"), FORMS)
def test_stacks_and_boxes(build, order, layout):
    stack = noise(np.random.default_rng(1), 4 * 9, 3).reshape(4, 9, 3, 3)
    pipe = build(pixel_config(order=order, layout=layout))
    for place in (np.asarray, build.resident):
        given = place(stored(stack, order, layout))
        assert_same_bits(values(pipe(given)), stack)
        assert_same_bits(values(pipe(given, boxes=[[[1, 2, 3, 7]]] * 4)), stack[:, 2:7, 1:3])
        assert pipe.shapes(given)[0]["shapes"] == {"pixel_values": (1, 9, 3, 3)}


@pytest.mark.parametrize("alpha", ["drop", [200, 100, 0]])
@pytest.mark.parametrize(("order", "layout"), FORMS)
def test_frames_of_clips(build, order, layout, alpha):
    clip = np.random.default_rng(2).integers(0, 256, (6, 11, 13, 4), np.uint8)
    keys = {"kind": "video", "frames": 3, "alpha": alpha}
    expected = on_cpu(pixel_config(GEOMETRY[0], **keys), [clip])
    pipe = build(pixel_config(GEOMETRY[0], order=order, layout=layout, **keys))
    stack = stored(clip, order, layout)
    for given in (stack, build.resident(stack), list(stack), list(map(build.resident, stack))):
        assert_same_bits(values(pipe([given])), expected)
        assert_same_bits(values(pipe(iter([given]))), expected)
    assert_same_bits(values(pipe([source_of(plan_of(pipe), stack)[1]])), expected)


@pytest.mark.parametrize(("order", "layout"), FORMS)
def test_no_pixel_is_copied(order, layout):
    image = np.random.default_rng(3).integers(0, 256, (9, 8, 4), np.uint8)
    pipe = vispipe.Pipeline(pixel_config(order=order, layout=layout), "cpu")
    policy = plan_of(pipe).config.input
    array = stored(image, order, layout)
    workers = pipe._engine.backend.workers
    (view,) = probe([content_of(array, policy)], policy, workers, None).contents
    assert np.shares_memory(view, array)
    # What the tools show of it is RGB, and can be passed again.
    pixels, again = source_of(plan_of(pipe), array)
    assert_same_bits(pixels, image[..., :3])
    assert_same_bits(values(pipe([again]))[0], pixels)


def test_an_array_in_the_other_layout_names_the_key(build):
    last, first = np.zeros((8, 9, 3), np.uint8), np.zeros((3, 8, 9), np.uint8)
    for layout, wrong, right in (("hwc", first, last), ("chw", last, first)):
        pipe = build(pixel_config(order="bgr", layout=layout))
        (*errors, result), _ = outcomes(pipe, [wrong, build.resident(wrong), right])
        assert all('[input] layout = "chw"' in error for error in errors)
        assert result.shape == (8, 9, 3)
    with pytest.raises(vispipe.InputError, match="must be u8"):
        pipe([build.resident(first.astype(np.float32))])


def test_grey_pixels_can_be_refused(build):
    rgb = np.zeros((3, 8, 9), np.uint8)
    pipe = build(pixel_config(grey="refuse", layout="chw"))
    greys = [rgb[0], rgb[:1], build.resident(rgb[:2])]
    greys += [Image.new(mode, (9, 8)) for mode in ("1", "L", "LA", "I;16", "F")]
    others = [rgb, encode(rgb[0], "PNG"), Image.new("P", (9, 8)), vispipe.Planes(rgb[0, :6, :8])]
    results, _ = outcomes(pipe, greys + others)
    assert all("it is grey" in error for error in results[: len(greys)])
    assert all(result.shape[2] == 3 for result in results[len(greys) :])


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ({"layout": "chw"}, {}, "the same layout"),
        ({}, {"layout": "chw"}, "the same layout"),
        ({"bands": [2, 1, 0]}, {"bands": [2, 1, 0]}, "would pick among those again"),
    ],
)
def test_decoded_samples_are_refused_on_every_device(build, first, second, cause):
    image = noise(np.random.default_rng(2), 3, 3)  # its shape suits either layout
    origin = build(kept(**first))
    (given,) = origin.decode([encode(image, "PNG")])
    if build.name == "shim":  # its results are NumPy's, where a GPU's are on the device
        given = build.resident(given)
        decoded.remember([given], plan_of(origin).config.input)
    own = build.resident(stored(image, "rgb", second.get("layout", "hwc")))
    batch = build(kept(**second))([given, own], on_error="skip")
    assert {index: cause in error.cause for index, error in batch.errors.items()} == {0: True}
    assert np.array_equal(values(batch), [image[..., second.get("bands", slice(None))]])
    with pytest.raises(vispipe.InputError, match=cause):
        build(kept(**second))([given, given])
