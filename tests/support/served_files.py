"""Files of the kinds that clients send to vLLM, for its plugin's tests and for its scenario."""

import io
import struct
import zlib

import numpy as np
from PIL import Image


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def _exif(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return exif.tobytes()


def _with_last_chunk(png, kind, body):
    chunk = struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
    return png[:-12] + chunk + png[-12:]


_RGBA = Image.fromarray(np.random.default_rng(0).integers(0, 256, (45, 70, 4), np.uint8))
_RGB = _RGBA.convert("RGB")
_DEEP = Image.fromarray(np.asarray(_RGB)[..., 0].astype(np.uint16) * 3)
_MORE_FRAMES = {"save_all": True, "append_images": [_RGB.rotate(180)]}
_JPEG, _PNG = saved(_RGB, "JPEG"), saved(_RGB, "PNG")

# vispipe decodes these.
PLAIN = {
    **{f"JPEG turned by {n}": saved(_RGB, "JPEG", exif=_exif(n)) for n in range(10)},
    **{f"PNG in {m}": saved(_RGBA.convert(m), "PNG") for m in ("RGB", "RGBA", "L", "LA")},
    "PNG with a palette": saved(_RGB.convert("P"), "PNG"),
    "turned PNG with alpha": saved(_RGBA, "PNG", exif=_exif(6)),
    "turned grey JPEG": saved(_RGB.convert("L"), "JPEG", exif=_exif(7)),
    "progressive JPEG": saved(_RGB, "JPEG", progressive=True, dpi=(300, 300)),
    "JPEG turned by XMP": saved(_RGB, "JPEG", xmp=b'<a tiff:Orientation="8"/>'),
    "MPO": saved(_RGB, "MPO", **_MORE_FRAMES),
    "turned WebP": saved(_RGB, "WEBP", exif=_exif(5)),
    "WebP with alpha": saved(_RGBA, "WEBP", lossless=True),
}
# These are left to vLLM's own decoder.
OTHER = {
    "CMYK JPEG": saved(_RGB.convert("CMYK"), "JPEG", exif=_exif(6)),
    "JPEG with damaged EXIF": saved(_RGB, "JPEG", exif=b"Exif\0\0no TIFF header"),
    "JPEG that vLLM turns twice": saved(_RGB, "JPEG", xmp=b'<a tiff:Orientation="66"/>'),
    "PNG of 16 bits": saved(_DEEP, "PNG"),
    "PNG of 1 bit": saved(_RGB.convert("1"), "PNG"),
    "PNG with a transparent index": saved(_RGB.convert("P"), "PNG", transparency=60),
    "PNG with a transparent colour": saved(_RGB, "PNG", transparency=_RGB.getpixel((0, 0))),
    "PNG turned after its pixels": _with_last_chunk(_PNG, b"eXIf", _exif(6)[6:]),
    "PNG with text after its pixels": _with_last_chunk(_PNG, b"tEXt", b"a\0b"),
    **{f"animated {kind}": saved(_RGB, kind, **_MORE_FRAMES) for kind in ("GIF", "PNG", "WEBP")},
    "turned TIFF": saved(_RGB, "TIFF", exif=_exif(6)),
    "BMP": saved(_RGB, "BMP"),
}
# vispipe refuses these, and vLLM refuses most.
DAMAGED = {
    "no image": b"<html>Not found</html>",
    "cut JPEG": _JPEG[:-700],
    "cut JPEG with an end": PLAIN["JPEG turned by 6"][:-700] + b"\xff\xd9",
    "JPEG with a bad table": _JPEG.replace(b"\xff\xc4\0\x1f\0\0", b"\xff\xc4\0\x1f\0\xff"),
    "cut PNG": _PNG[:-700],
    "PNG with bad pixels": _PNG[:43] + b"\xff" * 9 + _PNG[52:],
    "turned PNG with bad pixels": (
        PLAIN["turned PNG with alpha"].replace(b"IDATx\x9c", b"IDATx\x9d")
    ),
    "cut WebP": PLAIN["turned WebP"][:-700],
}
