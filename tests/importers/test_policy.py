"""An imported pipeline treats orientation and alpha as its source does."""

import io
import json
import pickle
import struct
import tomllib

import numpy as np
import pytest
from PIL import Image, ImageOps
from support import (
    assert_same_bits,
    encode,
    image_maker,
    jpeg_maker,
    noise,
    outcomes,
    pixel_config,
    values,
)
from support.image_maker import png_chunk

import vispipe
from vispipe import importers
from vispipe.importers import policy
from vispipe.importers.huggingface.processors import PROCESSORS

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Palette images")

RNG = np.random.default_rng(0)
PIXELS = noise(RNG, 24, 40)
RGBA = np.dstack([PIXELS, noise(RNG, 24, 40)[..., 0]])
PALETTE = Image.fromarray(PIXELS).quantize(8)
EXIF, XMP = jpeg_maker.exif(6), b'<x tiff:Orientation="8"/>'
SMALL = {"size": {"height": 32, "width": 32}, "crop_size": {"height": 32, "width": 32}}


def inserted(data, at, part):
    return data[:at] + part + data[at:]


def gif_with_margin():
    data = encode(PALETTE, "GIF", background=5)
    data = data[:6] + struct.pack("<HH", 45, 30) + data[10:]
    return data.replace(b",\0\0\0\0", b",\3\0\2\0", 1)


JPEG, PNG = encode(PIXELS, "JPEG", exif=EXIF), encode(PIXELS, "PNG")
LONG_TAG = b"Exif\0\0MM\0*" + struct.pack(">IHHHIII", 8, 1, 274, 4, 1, 6, 0)
TAGGED = {
    "JPEG": JPEG,
    "progressive JPEG": encode(PIXELS, "JPEG", exif=jpeg_maker.exif(7, ">"), progressive=True),
    "CMYK JPEG": encode(Image.fromarray(PIXELS).convert("CMYK"), "JPEG", exif=EXIF),
    "JPEG with XMP": encode(PIXELS, "JPEG", xmp=XMP),
    "JPEG with XMP first": inserted(
        JPEG, 2, jpeg_maker.segment(0xE1, b"http://ns.adobe.com/xap/1.0/\0<x/>")
    ),
    "JPEG with a long tag": encode(PIXELS, "JPEG", exif=LONG_TAG),
    "PNG": encode(PIXELS, "PNG", exif=EXIF),
    "PNG with late EXIF": inserted(PNG, -12, png_chunk(b"eXIf", EXIF[6:])),
    "PNG with XMP": inserted(PNG, 33, png_chunk(b"iTXt", b"XML:com.adobe.xmp" + bytes(5) + XMP)),
    "WebP": encode(PIXELS, "WEBP", exif=EXIF),
    "WebP with XMP": encode(PIXELS, "WEBP", xmp=XMP),
}
TRANSPARENT = {
    "RGBA": encode(RGBA, "PNG"),
    "LA": encode(RGBA[..., 2:].copy(), "PNG"),
    "RGBA WebP": encode(RGBA, "WEBP"),
    "palette": encode(PALETTE, "PNG", transparency=3),
    "palette with alpha": encode(PALETTE, "PNG", transparency=bytes([0, 90, 255, 200])),
    "grey key": encode(PIXELS[..., 0].copy(), "PNG", transparency=0),
    "colour key": image_maker.png(
        PIXELS, 8, png_chunk(b"tRNS", PIXELS[12, 20].astype(">u2").tobytes())
    ),
    "GIF": encode(PALETTE, "GIF", transparency=3, background=5),
    "GIF with a margin": gif_with_margin(),
}
# torchvision reads neither.
OTHERS = {kind: encode(PIXELS, kind, exif=EXIF) for kind in ("TIFF", "AVIF")}
FILES = TAGGED | TRANSPARENT | OTHERS


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def opened(name):
    return Image.open(io.BytesIO(FILES[name]))


def assert_equal(pipe, processor, make, note):
    theirs = processor(images=[make()], return_tensors="pt")["pixel_values"]
    assert_same_bits(values(pipe([make()])), theirs.numpy(), note)


@pytest.mark.parametrize("way", ["live", "saved", "TOML"])
@pytest.mark.parametrize("backend", ["torchvision", "pil"])
@pytest.mark.parametrize("family", ["CLIP", "ViT"])
def test_the_same_input_gives_the_same_bits(transformers, cli, tmp_path, family, backend, way):
    processor = getattr(transformers, f"{family}ImageProcessor{'Pil' * (backend == 'pil')}")(
        **SMALL
    )
    processor.save_pretrained(tmp_path / "model")
    if way == "TOML":
        assert cli("import", "model", "--backend", backend, "-o", "model.toml")[0] == 0
        pipe = pickle.loads(pickle.dumps(vispipe.Pipeline(tmp_path / "model.toml", "cpu", "f32")))
    else:
        source = processor if way == "live" else tmp_path / "model"
        pipe = vispipe.Pipeline.from_pretrained(source, "cpu", "f32", backend=backend)
    path = tmp_path / "image"
    for name, data in FILES.items():
        path.write_bytes(data)
        if backend == "pil" or name not in OTHERS:
            assert_equal(pipe, processor, lambda: str(path), f"the path of {name}")
        if family == "CLIP" or opened(name).mode == "RGB":  # ViT converts nothing
            assert_equal(pipe, processor, lambda name=name: opened(name), name)
            assert_equal(pipe, processor, lambda name=name: opened(name).copy(), f"loaded {name}")


@pytest.mark.parametrize("name", ["CLIPImageProcessor", "CLIPImageProcessorPil"])
def test_every_level_of_an_array_under_every_alpha(transformers, name):
    levels, covers = np.mgrid[:256, :256].astype(np.uint8)
    array = np.dstack([levels, levels, levels, covers])
    processor = getattr(transformers, name)(do_resize=False, do_center_crop=False)
    pipe = vispipe.Pipeline.from_pretrained(processor, "cpu", "f32")
    assert_equal(pipe, processor, lambda: array, "array")
    assert_equal(pipe, processor, lambda: Image.fromarray(array), "PIL image")


def test_inkling_2_has_a_checkerboard(transformers, tmp_path):
    processor = transformers.Inkling2ImageProcessor()
    processor.save_pretrained(tmp_path)
    for source in processor, tmp_path:
        pipe = vispipe.Pipeline.from_pretrained(source, "cpu", "f32")
        for make in lambda: RGBA, lambda: opened("LA"), lambda: opened("palette"):
            assert_equal(pipe, processor, make, source)


def test_a_keyword_turns_the_conversion_on(transformers, tmp_path):
    transformers.ViTImageProcessor(**SMALL).save_pretrained(tmp_path)
    converting = transformers.ViTImageProcessor(**SMALL, do_convert_rgb=True)
    for source in transformers.ViTImageProcessor(**SMALL), tmp_path:
        pipe = vispipe.Pipeline.from_pretrained(source, "cpu", "f32", do_convert_rgb=True)
        assert_equal(pipe, converting, lambda: opened("RGBA"), source)


def test_the_classes_that_convert_nothing_are_listed(transformers):
    def converts(name):
        return getattr(getattr(transformers, f"{name}ImageProcessor")(), "do_convert_rgb", None)

    assert {name for name in PROCESSORS if not converts(name)} == policy.UNCONVERTED


def test_jpeg_and_png_stay_on_the_gpus_decoders(kernels):
    torch, tv_io = pytest.importorskip("torch"), pytest.importorskip("torchvision.io")
    files = [data for name, data in FILES.items() if name.startswith(("JPEG", "PNG"))]
    pipe = kernels(pixel_config(orientation="torchvision", alpha="torchvision"))
    results, routes = outcomes(pipe, [*files, FILES["RGBA"]])
    assert set(routes) == {"gpu: JPEG", "gpu: PNG"}
    assert_same_bits(results.pop(), PIXELS)
    for result, data in zip(results, files, strict=True):
        theirs = tv_io.decode_image(torch.tensor(list(data), dtype=torch.uint8), "RGB", True)
        assert_same_bits(result, theirs.permute(1, 2, 0).numpy())


def test_torchcodecs_word_reads_any_exif_and_no_xmp():
    with vispipe.Pipeline(pixel_config(orientation="torchcodec"), "cpu") as pipe:
        results, _ = outcomes(pipe, list(TAGGED.values()))
    for name, result in zip(TAGGED, results, strict=True):
        image = opened(name) if name.endswith("XMP") else ImageOps.exif_transpose(opened(name))
        assert_same_bits(result, np.asarray(image.convert("RGB")), name)


def test_the_word_of_older_releases_lays_only_a_pil_images_alpha_on_white():
    items = [FILES["RGBA"], FILES["colour key"], opened("colour key"), opened("RGBA")]
    with vispipe.Pipeline(pixel_config(alpha="white-unless-file"), "cpu") as pipe:
        results = values(pipe(items))
    laid = Image.alpha_composite(Image.new("RGBA", (40, 24), "white"), opened("RGBA"))
    assert_same_bits(results, np.stack([PIXELS] * 3 + [np.asarray(laid)[..., :3]]))


def test_a_transform_is_given_what_pillow_opens(tmp_path):
    timm = pytest.importorskip("timm")
    settings = {"input_size": [3, 32, 32], "crop_pct": 0.875, "interpolation": "bicubic"}
    transform = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=settings))
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": settings}))
    for source in transform, tmp_path:
        pipe = vispipe.Pipeline.from_pretrained(source, "cpu", "f32")
        for name, data in FILES.items():
            theirs = transform(opened(name).convert("RGB")).numpy()
            for ours in values(pipe([data, opened(name), opened(name).convert("RGB")])):
                assert_same_bits(ours, theirs, name)


def test_what_open_clip_resizes_before_converting_is_refused():
    transform = pytest.importorskip("open_clip").image_transform(32, is_train=False)
    pipe = vispipe.Pipeline.from_pretrained(transform, "cpu", "f32")
    for image in opened("JPEG"), opened("JPEG").convert("L"), opened("JPEG").convert("RGBA"):
        assert_same_bits(values(pipe([image]))[0], transform(image).numpy(), image.mode)
    for name in "RGBA", "palette", "CMYK JPEG":
        theirs = transform(opened(name).convert("RGB")).numpy()
        assert_same_bits(values(pipe([FILES[name]]))[0], theirs, name)
        with pytest.raises(vispipe.InputError, match=r'pass image.convert\("RGB"\)'):
            pipe([opened(name)])


def test_a_video_processor_turns_no_pil_frame(transformers):
    processor = transformers.VideoMAEVideoProcessor(**SMALL)
    theirs = processor([[opened("JPEG")] * 2], return_tensors="pt")["pixel_values"]
    pipe = vispipe.Pipeline.from_pretrained(processor, "cpu", "f32")
    assert_same_bits(values(pipe([[opened("JPEG")] * 2])), theirs.numpy())


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "clip.json"
    path.write_text(json.dumps({"image_processor_type": "CLIPImageProcessor", **SMALL}))
    return path


def test_input_is_merged_over_the_imported_table(saved):
    keys = {"orientation": True, "max_pixels": 1100}
    pipe = vispipe.Pipeline.from_pretrained(saved, "cpu", input=keys)
    turned, laid = pipe.decode([FILES["WebP"], Image.new("RGBA", (2, 2))])
    assert (turned.shape, laid.min()) == ((40, 24, 3), 255)
    with pytest.raises(vispipe.InputError, match="max_pixels = 1,100"):
        pipe([Image.new("RGB", (40, 40))])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"max_pixels": 9}, r"is a key of \[input\], so pass input=\{'max_pixels': ...\}"),
        ({"input": "drop"}, "input must be a mapping"),
        ({"input": {"orientaton": True}}, "did you mean 'orientation'"),
        ({"input": {"orientation": "yes"}}, "expected true, false, or one of files"),
        ({"input": {"alpha": "white"}}, r"expected a colour such as \[255, 255, 255\], or one of"),
    ],
)
def test_mistakes_in_input_are_named(saved, keywords, message):
    with pytest.raises(vispipe.ConfigError, match=message):
        vispipe.Pipeline.from_pretrained(saved, "cpu", **keywords)


def test_verify_sees_another_policy(transformers, cli, tmp_path, saved):
    names = {"a.jpg": "JPEG", "b.webp": "WebP", "c.png": "RGBA", "d.tif": "TIFF", "e.gif": "GIF"}
    for file, name in names.items():
        (tmp_path / file).write_bytes(FILES[name])
    assert cli("import", saved, "-o", "own.toml")[0] == 0
    text = (tmp_path / "own.toml").read_text()
    assert tomllib.loads(text) == importers.convert(saved)
    assert cli("verify", "own.toml", *names, "--against", saved, "--device", "cpu")[0] == 0
    (tmp_path / "plain.toml").write_text(text.partition("[input]")[0])
    code, out, _ = cli("verify", "plain.toml", *names, "--against", saved, "--device", "cpu")
    causes = {line[:1]: line.partition("likely cause: ")[2] for line in out.splitlines()[:-1]}
    assert (code, {file: cause.partition(":")[0] for file, cause in causes.items()}) == (
        1,
        dict.fromkeys("ac", "decoding, only as a PIL image") | dict.fromkeys("be", "decoding"),
    )
