"""An accelerated processor reads every image as its reference does, not as a Pipeline would."""

import base64
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile
from support import encode, noise, public_files

transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

from support.stand_ins import (  # noqa: E402
    PT,
    accelerate,
    assert_agree,
    assert_same,
    logged,
    natively,
    opened,
)

pytestmark = natively
RGB = noise(np.random.default_rng(0), 40, 56)
# Every level under every alpha.
RGBA = np.uint8(np.dstack([*[np.indices((256, 256))[0]] * 3, np.indices((256, 256))[1]]))
JPEG, PNG = encode(RGB, "JPEG"), encode(RGB, "PNG")
TURN = Image.Exif()
TURN[274] = 6
PICTURE = Image.fromarray(RGB)


def with_late_chunk(kind, body):
    chunk = struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
    return PNG[:-12] + chunk + PNG[-12:]


AS_BYTES = {
    "turned": encode(RGB, "JPEG", exif=TURN),
    "grey": encode(RGB[..., 0], "JPEG"),
    "progressive": encode(RGB, "JPEG", progressive=True),
    "trailer": JPEG + bytes(99),
    "mpo": encode(RGB, "MPO", save_all=True, append_images=[PICTURE.rotate(9)]),
    "png": PNG,
    "late text": with_late_chunk(b"tEXt", b"date\0today"),
    "palette": encode(PICTURE.convert("P"), "PNG"),
    "alpha": encode(RGBA, "PNG"),
    "grey alpha": encode(RGBA[..., 2:], "PNG"),
    "webp": encode(RGB, "WEBP"),
    "webp alpha": encode(RGBA, "WEBP", lossless=True),
}
BY_PILLOW = {
    "cmyk": encode(PICTURE.convert("CMYK"), "JPEG"),
    "deep": encode(RGB[..., 0].astype(np.uint16) * 2, "PNG"),
    "keyed": encode(RGB // 128, "PNG", transparency=(0, 0, 0)),
    "late key": with_late_chunk(b"tRNS", struct.pack(">3H", *RGB[0, 0])),
    "gif": encode(PICTURE, "GIF", transparency=0),
    "tiff": encode(RGB, "TIFF", exif=TURN),
    "ppm": b"P6 8 8 1000 " + (np.arange(192) * 5).astype(">u2").tobytes(),
}


@pytest.fixture
def pair(build):
    """Without a resize, which would hide a difference in a few pixels."""
    reference = transformers.CLIPImageProcessor(do_resize=False, do_center_crop=False)
    return accelerate(build, reference), reference


def test_files_opened_and_loaded(pair, caplog):
    fast, reference = pair
    for name, data in (AS_BYTES | BY_PILLOW).items():
        image = opened(data)
        assert_same(fast(image, **PT), reference(opened(data), **PT), name)
        assert (image._im is None) == (name in AS_BYTES), name
        image.load()
        assert_agree(fast, reference, image, **PT)
    assert not logged(caplog)


def test_images_that_were_told_to_load_otherwise(pair, caplog):
    def draft():
        (image := opened(JPEG)).draft("RGB", (20, 20))
        return image

    def second(kind):
        image = opened(encode(RGB, kind, save_all=True, append_images=[PICTURE.rotate(9)]))
        image.seek(1)
        return image

    def drawn_on():
        (image := opened(JPEG)).putpixel((3, 3), (1, 2, 3))
        return image

    for make in (draft, drawn_on, *(lambda k=k: second(k) for k in ("MPO", "PNG", "WEBP"))):
        assert_same(*(processor(make(), **PT) for processor in pair))
    assert not logged(caplog)


def test_arrays_and_tensors(pair, caplog):
    planar, mixed = torch.from_numpy(RGB).permute(2, 0, 1), [RGB, opened(JPEG).copy()]
    for images in (RGB, planar, planar.numpy(), planar.expand(4, -1, -1, -1), RGB[None], mixed):
        assert_agree(*pair, images, **PT)
    assert_agree(*pair, RGB, input_data_format="channels_last", **PT)
    assert not logged(caplog)
    for images in (RGB[:3, :3], RGB[:3], RGB[..., :1], RGB / 255, RGB.astype(np.int32)):
        assert_agree(*pair, images, do_normalize=False, **PT)
    assert_agree(*pair, RGBA, do_normalize=False, input_data_format="channels_last", **PT)


def test_without_conversion_to_rgb(pair, caplog):
    for processor in pair:
        processor.do_convert_rgb = processor.do_normalize = False
    for name in ("grey", "palette", "alpha"):
        assert_same_outcome(pair, lambda name=name: opened(AS_BYTES[name]), name)
    assert logged(caplog)


def test_paths(pair, tmp_path, caplog):
    for name in ("turned", "grey", "progressive", "png", "alpha"):
        (tmp_path / name).write_bytes(AS_BYTES[name])
        assert_agree(*pair, [str(tmp_path / name)], **PT)
    assert_agree(*pair, base64.b64encode(JPEG).decode(), **PT)
    assert not logged(caplog)


@pytest.mark.parametrize("name", ["CLIPImageProcessorPil", "Gemma3ImageProcessor"])
def test_paths_where_the_sizes_are_looked_at(build, name, tmp_path, caplog):
    reference = getattr(transformers, name)()
    (tmp_path / "a").write_bytes(JPEG)
    (tmp_path / "b").write_bytes(PNG)
    paths = [str(tmp_path / "a"), str(tmp_path / "b")]
    assert_agree(accelerate(build, reference), reference, paths, **PT)
    assert not logged(caplog)


def outcome(processor, make):
    try:
        return processor(make(), **PT)
    except Exception as error:
        return type(error)


def assert_same_outcome(pair, make, note):
    assert_same(*(outcome(processor, make) for processor in pair), note)


@pytest.mark.parametrize("is_lenient", [False, True])
def test_cut_and_damaged_files(pair, tmp_path, monkeypatch, is_lenient):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", is_lenient)
    rng, path = np.random.default_rng(1), tmp_path / "file"
    files = [JPEG[:-2], JPEG[:-200] + JPEG[-2:], PNG[:-12], with_late_chunk(b"zTXt", b"k\0\1")]
    for whole in (JPEG, AS_BYTES["progressive"], PNG, AS_BYTES["webp"]):
        for at in rng.integers(len(whole) // 2, len(whole), 8):
            files += [whole[:at], whole[:at] + rng.bytes(2) + whole[at + 2 :]]
    for number, data in enumerate(files):
        assert_same_outcome(pair, lambda data=data: opened(data), number)
        if data.startswith(JPEG[:200]):  # torchvision's decoder crashes on some of the others
            path.write_bytes(data)
            assert_same_outcome(pair, lambda: str(path), number)


def test_closed_images(pair):
    def closed():
        with io.BytesIO(JPEG) as file:
            return Image.open(file)

    assert outcome(pair[1], closed) is ValueError
    assert_same_outcome(pair, closed, "closed")


@pytest.mark.filterwarnings("ignore")
def test_files_that_trip_up_loaders(pair):
    for path in public_files("cases/**/*.*"):
        if path.stat().st_size < 50_000:
            assert_same_outcome(pair, lambda path=path: opened(path.read_bytes()), path)
