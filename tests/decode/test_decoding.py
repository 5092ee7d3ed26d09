"""Files as people really save them."""

import io

import numpy as np
import pytest
from PIL import Image, ImageOps
from support import (
    assert_same_bits,
    encode,
    jpeg_maker,
    noise,
    on_cpu,
    outcomes,
    pixel_config,
    public_files,
)

import vispipe

PIXELS = noise(np.random.default_rng(0), 9, 14)


def test_public_cases(build):
    paths = [path for path in public_files("cases/*.*") if ".expected" not in path.name]
    results, _ = outcomes(build(pixel_config()), paths)
    for path, result in zip(paths, results, strict=True):
        assert_same_bits(
            result, np.asarray(Image.open(path.with_suffix(".expected.png"))), path.name
        )
    refused, _ = outcomes(build(pixel_config()), public_files("cases/refuse/*"))
    assert {type(result) for result in refused} == {str}


def test_public_files_give_one_answer_as_path_bytes_and_image():
    pipe = vispipe.Pipeline(pixel_config(), "cpu")
    for path in public_files("cases/*.*") + public_files("images/*/*"):
        if path.stat().st_size > 10**5 or ".expected" in path.name:
            continue
        try:
            image = Image.open(path)
        except (OSError, ValueError):
            continue
        with image:
            first, *others = outcomes(pipe, [path, path.read_bytes(), image])[0]
        for other in others:
            assert np.array_equal(other, first), path


def test_public_images_equal_pillow_or_are_refused_by_cause():
    paths = [
        p
        for p in public_files("images/*/*")
        if "photos" not in p.parts and p.stat().st_size < 10**5
    ]
    results, _ = outcomes(vispipe.Pipeline(pixel_config(), "cpu"), paths)
    for path, result in zip(paths, results, strict=True):
        try:
            image = ImageOps.exif_transpose(Image.open(io.BytesIO(path.read_bytes())))
        except OSError:
            assert isinstance(result, str), path
            continue
        if image.mode in ("I", "F"):
            assert "no defined range" in result
        elif image.mode.startswith("I;16"):
            assert_same_bits(result[..., 0], (np.asarray(image) >> 8).astype(np.uint8), path)
        else:
            assert_same_bits(result, np.asarray(image.convert("RGBA"))[..., :3], path)


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF", "JPEG"])
@pytest.mark.parametrize("turn", range(1, 9))
def test_orientation_is_applied_once(kind, turn):
    data = encode(PIXELS, kind, exif=jpeg_maker.exif(turn), lossless=True)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    loaded = Image.open(io.BytesIO(data))
    loaded.load()
    results = on_cpu(pixel_config(), [data, Image.open(io.BytesIO(data)), loaded, upright])
    assert_same_bits(results, np.stack([np.asarray(upright)] * 4))
    stored = np.asarray(Image.open(io.BytesIO(encode(PIXELS, kind, lossless=True))))
    assert_same_bits(on_cpu(pixel_config(orientation=False), [data])[0], stored)


def test_xmp_orientation_counts_when_exif_is_silent(build):
    data = encode(PIXELS, "JPEG", xmp=b'<rdf:Description tiff:Orientation="8"/>')
    results, _ = outcomes(build(pixel_config()), [data, jpeg_maker.turned(data, 1)])
    assert_same_bits(results[0], np.rot90(results[1]))


def test_alpha_on_a_background_is_pillows_paste(build):
    rgba = np.dstack([PIXELS, PIXELS[::-1, :, 0]])
    image, expected = Image.fromarray(rgba), Image.new("RGB", (14, 9), (255, 7, 100))
    expected.paste(image, mask=image)
    items = [encode(rgba, "PNG"), image, rgba, build.resident(rgba)]
    results, _ = outcomes(build(pixel_config(alpha=[255, 7, 100])), items)
    assert_same_bits(np.stack(results), np.stack([np.asarray(expected)] * 4))


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        (encode(np.float32([[0.5]]), "TIFF"), "floating-point samples have no defined range"),
        (Image.new("I", (2, 2), 70_000), "32-bit samples have no defined range"),
        (encode(PIXELS, "EPS"), "not an image in a known format"),
        (
            encode(np.zeros((40, 40), np.uint8), "PNG"),
            "40x40 pixels exceed [input] max_pixels = 1,000",
        ),
        (encode(np.zeros((40, 40), np.uint8), "JPEG"), "40x40 pixels exceed"),
        (encode(PIXELS, "PNG")[:30], "cannot read the PNG header"),
    ],
    ids=range(6),
)
def test_refusals_name_their_cause(item, cause):
    with pytest.raises(vispipe.InputError) as caught:
        on_cpu(pixel_config(max_pixels=1000), [item])
    assert cause in caught.value.cause
