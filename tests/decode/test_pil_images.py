"""PIL images that are loaded, edited or closed."""

import io

import jpeg_maker
import numpy as np
import pytest
from PIL import Image, ImageOps
from support import assert_same_bits, encode, noise, on_cpu, pillow_pixels, pixel_config

import vispipe
from vispipe.config.model import Input
from vispipe.decode import own_pillow, pil_images, pillow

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
    "crop": lambda image: image.crop((1, 2, 9, 7)),
    "convert": lambda image: image.convert("L"),
    "set on a copy": lambda image: tagged(image.copy(), 5),
    "transpose": ImageOps.exif_transpose,
    "transpose in place": lambda image: ImageOps.exif_transpose(image, in_place=True) or image,
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_loaded", [False, True])
def test_an_image_is_turned_as_its_getexif_says(kind, is_loaded):
    data = encode(PIXELS, kind, exif=jpeg_maker.exif(6))
    for name, edit in EDITS.items():
        image, twin = Image.open(io.BytesIO(data)), Image.open(io.BytesIO(data))
        if is_loaded:
            image.load(), twin.load()
        image, twin = edit(image), edit(twin)
        if kind == "TIFF" and getattr(twin, "tile", None):  # Pillow would keep the old size
            twin = tagged(Image.fromarray(PIXELS), twin.getexif().get(274, 1))
        expected = np.asarray(ImageOps.exif_transpose(twin).convert("RGB"))
        height, width, turn = pillow.stored_size(image, Input())
        assert ((width, height) if turn > 4 else (height, width)) == expected.shape[:2], name
        assert_same_bits(on_cpu(pixel_config(), [image])[0], expected, name)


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
        assert pillow.stored_size(item, Input()) == (10, 14, turn)
        assert pillow.stored_size(item, Input(orientation=False)) == (10, 14, 1)


def test_a_missing_name_of_the_callers_pillow_is_no_fault_of_the_image(monkeypatch):
    image = Image.fromarray(PIXELS)
    monkeypatch.delattr(image, "_exif")
    with pytest.raises(vispipe.Error, match=f"^Pillow {Image.__version__} lacks '_exif'"):
        on_cpu(pixel_config(), [image], on_error="skip")
