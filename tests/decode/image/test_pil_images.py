"""PIL images that are loaded, edited or closed."""

import io

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps
from support import (
    assert_same_bits,
    encode,
    image_maker,
    jpeg_maker,
    noise,
    on_cpu,
    pillow_pixels,
    pixel_config,
)

import vispipe
from vispipe.config.model import Input
from vispipe.decode.image import pictures
from vispipe.decode.image.pillow import own_pillow, pil_images

PIXELS = noise(np.random.default_rng(0), 10, 14)
KINDS = ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"]


def tagged(image, turn):
    image.getexif()[274] = turn
    return image


def untagged(image):
    image.getexif().pop(274, None)
    return image


EDITS = {
    "set": lambda image: tagged(image, 3),
    "delete": untagged,
    "look": lambda image: (image.getexif(), image)[1],
    "set on a copy": lambda image: tagged(image.copy(), 5),
    "transpose": ImageOps.exif_transpose,
    "transpose in place": lambda image: ImageOps.exif_transpose(image, in_place=True) or image,
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_loaded", [False, True])
def test_an_orientation_that_the_caller_sets_counts(kind, is_loaded):
    data = encode(PIXELS, kind, exif=jpeg_maker.exif(6))
    for name, edit in EDITS.items():
        image, twin = Image.open(io.BytesIO(data)), Image.open(io.BytesIO(data))
        if is_loaded:
            image.load(), twin.load()
        image, twin = edit(image), edit(twin)
        if kind == "TIFF" and getattr(twin, "tile", None):  # Pillow would keep the old size
            twin = tagged(Image.fromarray(PIXELS), twin.getexif().get(274, 1))
        expected = np.asarray(ImageOps.exif_transpose(twin).convert("RGB"))
        height, width, turn = pictures.stored_size(image, Input())
        assert ((width, height) if turn > 4 else (height, width)) == expected.shape[:2], name
        assert_same_bits(on_cpu(pixel_config(), [image])[0], expected, name)


DERIVATIONS = {
    "rotate": lambda image: image.rotate(-90, expand=True),
    "half a turn": lambda image: image.transpose(Image.Transpose.ROTATE_180),
    "crop": lambda image: image.crop((1, 2, 9, 7)),
    "resize": lambda image: image.resize((5, 9)),
    "copy": lambda image: image.copy(),
    "convert": lambda image: image.convert("RGB"),
}
IN_PLACE = {
    "thumbnail": lambda image: image.thumbnail((7, 7)),
    "putalpha": lambda image: image.putalpha(200),
    "paste": lambda image: image.paste((1, 2, 3), (0, 0, 3, 2)),
    "draw": lambda image: ImageDraw.Draw(image).line((0, 0, 5, 5), "red"),
    "putpixel": lambda image: image.putpixel((2, 3), (9, 99, 199)),
}


def assert_taken_as_shown(image, note):
    with vispipe.Pipeline(pixel_config(), "cpu") as pipe:
        (entry,) = pipe.shapes([image])
        (result,) = pipe([image])["pixel_values"]
    assert entry["shapes"]["pixel_values"][1:] == result.shape, note
    assert_same_bits(result, np.asarray(image.convert("RGB")), note)


@pytest.mark.parametrize("kind", KINDS)
def test_a_derived_or_edited_image_is_taken_as_it_shows(kind, tmp_path):
    (path := tmp_path / "photo").write_bytes(encode(PIXELS, kind, exif=jpeg_maker.exif(6)))
    for name, derive in DERIVATIONS.items():
        with Image.open(path) as image:
            derived = derive(image)
        assert_taken_as_shown(derived, name)
        derived.getexif()  # to look at an inherited orientation is not to set it
        assert_taken_as_shown(derived, name)
    for name, edit in IN_PLACE.items():
        with Image.open(path) as image:
            edit(image)
        assert_taken_as_shown(image, name)


@pytest.mark.parametrize(
    ("kind", "names"), [("JPEG", ["thumbnail", "putalpha"]), ("PNG", list(IN_PLACE))]
)
def test_edits_of_an_image_from_memory(kind, names):
    for name in names:
        image = Image.open(io.BytesIO(encode(PIXELS, kind, exif=jpeg_maker.exif(6))))
        IN_PLACE[name](image)
        assert_taken_as_shown(image, name)


@pytest.mark.parametrize("kind", KINDS)
def test_loading_is_no_edit(kind, tmp_path):
    data = encode(PIXELS, kind, exif=jpeg_maker.exif(6))
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    paths = [tmp_path / name for name in ("kept", "deleted", "replaced")]
    images = [Image.open(io.BytesIO(data))]
    for path in paths:
        path.write_bytes(data)
        with Image.open(path) as image:
            images.append(image)
            image.load()
    images[0].load()
    paths[1].unlink()
    paths[2].write_bytes(encode(~PIXELS, kind))
    for result in on_cpu(pixel_config(), images):
        assert_same_bits(result, upright)


def recoloured(data, edit):
    image = Image.open(io.BytesIO(data))
    if edit == "palette":
        image.putpalette(noise(np.random.default_rng(1), 1, 256).tobytes())
    elif edit == "key":
        image.info["transparency"] = int(np.asarray(Image.open(io.BytesIO(data)))[0, 0])
    else:
        del image.info["transparency"]
    return image


@pytest.mark.parametrize("edit", ["palette", "key"])
@pytest.mark.parametrize(
    ("kind", "mode"),
    [(kind, mode) for kind in ("PNG", "TIFF", "PCX", "GIF", "BMP") for mode in "LP"]
    + [(kind, "L") for kind in ("JPEG", "PPM")],
)
def test_an_unloaded_image_with_other_colours_gives_pillows_pixels(kind, mode, edit):
    data = encode(Image.fromarray(PIXELS).convert(mode), kind, exif=jpeg_maker.exif(6))
    if kind == "TIFF":  # Pillow scrambles such a file as it turns it
        data = encode(Image.fromarray(PIXELS).convert(mode), kind)
    shown = recoloured(data, edit).convert("RGBA")
    expected = Image.alpha_composite(Image.new("RGBA", shown.size, "red"), shown).convert("RGB")
    image = recoloured(data, edit)
    assert pil_images.equal_file(image) is None
    for _ in range(2):  # the first call may load it
        assert_same_bits(on_cpu(pixel_config(alpha=[255, 0, 0]), [image])[0], np.asarray(expected))


@pytest.mark.parametrize("mode", ["P", "L"])
def test_only_a_png_that_keeps_its_transparency_equals_its_file(mode):
    data = encode(Image.fromarray(PIXELS).convert(mode), "PNG", transparency=0)
    assert pil_images.equal_file(Image.open(io.BytesIO(data))) == data
    assert pil_images.equal_file(recoloured(data, "no key")) is None


def test_a_16_bit_png_does_not_equal_its_file():
    data = image_maker.png(PIXELS.astype(np.uint16), 16, image_maker.png_chunk(b"sBIT", b"\10" * 3))
    assert pil_images.equal_file(Image.open(io.BytesIO(data))) is None


@pytest.mark.parametrize("kind", [*KINDS, "GIF", "BMP", "PPM", "JPEG2000"])
def test_closed_images(kind, tmp_path):
    (tmp_path / "file").write_bytes(data := encode(PIXELS, kind))
    with Image.open(tmp_path / "file") as left, Image.open(tmp_path / "file") as loaded:
        loaded.load()
    with io.BytesIO(data) as file:
        orphan = Image.open(file)
    closed = [Image.open(io.BytesIO(data)), loaded.copy(), Image.open(io.BytesIO(data))]
    closed[2].load()
    for image in closed:
        image.close()
    keeps_its_bytes = kind in ("WEBP", "AVIF")
    usable = [loaded, *[left, orphan] * keeps_its_bytes]
    for result in on_cpu(pixel_config(), usable):
        assert_same_bits(result, pillow_pixels(data))
    for image in closed[keeps_its_bytes:] + [left, orphan] * (not keeps_its_bytes):
        with pytest.raises(vispipe.InputError, match="the PIL image is closed"):
            on_cpu(pixel_config(), [image])


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "AVIF", "TIFF", "GIF", "MPO"])
def test_an_image_is_not_loaded_until_it_holds_its_frame(kind):
    frames = {"save_all": True, "append_images": [Image.fromarray(~PIXELS)]}
    still, moving = (Image.open(io.BytesIO(encode(PIXELS, kind, **more))) for more in ({}, frames))
    assert not pil_images.is_loaded(still)
    still.load(), moving.load(), moving.seek(1)
    assert (pil_images.is_loaded(still), pil_images.is_loaded(moving)) == (True, False)


def test_the_sizes_of_common_inputs_need_no_plugin(monkeypatch):
    monkeypatch.delattr(own_pillow, "package")
    exif, xmp = jpeg_maker.exif(6), b'<x tiff:Orientation="8"/>'
    for item, turn in [
        *((encode(PIXELS, kind, exif=exif), 6) for kind in ("JPEG", "PNG", "WEBP")),
        *((encode(PIXELS, "WEBP", lossless=lossless), 1) for lossless in (False, True)),
        (encode(PIXELS, "WEBP", xmp=xmp), 8),
        (tagged(Image.fromarray(PIXELS), 7), 7),
    ]:
        assert pictures.stored_size(item, Input()) == (10, 14, turn)
        assert pictures.stored_size(item, Input(orientation=False)) == (10, 14, 1)


def test_a_missing_name_of_the_callers_pillow_is_no_fault_of_the_image(monkeypatch):
    image = Image.fromarray(PIXELS)
    monkeypatch.delattr(image, "_exif")
    with pytest.raises(vispipe.Error, match=f"^Pillow {Image.__version__} lacks '_exif'"):
        on_cpu(pixel_config(), [image], on_error="skip")
