"""Decodes a JPEG on the CPU to Pillow's pixels, and tells when data is missing from it.

libjpeg only warns where a scan's data ends too soon, and fills the rest with grey. Pillow drops
such warnings. simplejpeg reports the first, and is faster, so it is tried before Pillow.
"""

import re
import struct
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import simplejpeg  # type: ignore[import-untyped]
from PIL import Image

from vispipe.base.dtypes import Array
from vispipe.base.errors import InputError
from vispipe.config.model import Input
from vispipe.decode.image.pillow import modes, plugins
from vispipe.decode.image.stored import StoredImage
from vispipe.inputs import orientation

matches = re.compile(rb"\xff\xd8\xff").match
MAX_SCANS = 100  # each is a pass over the whole image; encoders write about ten
_MAX_SIDE = 65500
_SOI, _EOI, _SOS, _APP1, _APP14 = 0xD8, 0xD9, 0xDA, 0xE1, 0xEE
_END = b"\xff\xd9"
_INTERVAL = b"\xff\xdd\0\4"  # how the segment that sets a restart interval begins
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")  # all but those that may lie within a scan
_RESTART = re.compile(rb"\xff[\xd0-\xd7]")
_FRAMES = (0xC0, 0xC1, 0xC2, 0xC3, 0xC9, 0xCA)
_SEQUENTIAL = (0xC0, 0xC1)
_PROGRESSIVE = (0xC2, 0xCA)
_ARITHMETIC = (0xC9, 0xCA)
_LOSSLESS = 0xC3
_OTHER_CODINGS = {
    **dict.fromkeys((0xC5, 0xC6, 0xC7, 0xCD, 0xCE, 0xCF, 0xDE), "hierarchical JPEG"),
    0xCB: "lossless JPEG with arithmetic coding",
    0xF7: "JPEG-LS",
}
# For each count of components: simplejpeg's colour space, and Pillow's modes in memory and file.
_COLOURS = {1: ("GRAY", "L", "L"), 3: ("RGB", "RGBX", "RGB"), 4: ("CMYK", "CMYK", "CMYK")}
_DATA_IS_MISSING = re.compile("premature end of data segment|marker 0xd9 instead of RST")
_NOISE = bytes((90 + n * 151) % 255 for n in range(255))  # unlike the zeros that libjpeg pads with


class JpegHeader(NamedTuple):
    """What a JPEG says before its first scan, which starts at `scans_at`."""

    height: int
    width: int
    exif_orientation: int
    coding: int  # the marker of its frame header
    components: bytes  # the identifier of each
    scans_at: int


def open_image(data: bytes, policy: Input) -> StoredImage:
    try:
        head = header(data, orientation.reads_xmp(policy))
    except InputError as error:  # the program may have added a plugin, as for JPEG-LS
        return plugins.open_image(data, policy, failure=error.cause)
    decode = partial(samples, data, head, policy.truncated == "fill")
    return StoredImage("JPEG", head.height, head.width, head.exif_orientation, decode)


def header(data: bytes, reads_xmp: bool = True) -> JpegHeader:
    """Read the header, passing over stray bytes and damaged metadata as libjpeg does."""
    coding = 0
    frame = b""
    exif = xmp = None
    for marker, start, end in _segments(data, 2):
        if marker in _OTHER_CODINGS:
            raise modes.unsupported(_OTHER_CODINGS[marker])
        if marker in _FRAMES and not coding:
            coding = marker
            frame = data[start:end]
        elif marker == _APP1 and exif is None and data.startswith(b"Exif\0\0", start):
            exif = data[start:end]
        elif marker == _APP1 and data.startswith(b"http://ns.adobe.com/xap/1.0/\0", start):
            xmp = data[start:end]
        elif marker == _SOS:
            height, width, components = _frame(frame)
            exif_orientation = orientation.read(exif, xmp if reads_xmp else None)
            return JpegHeader(height, width, exif_orientation, coding, components, start - 4)
    raise _truncated()


def _frame(frame: bytes) -> tuple[int, int, bytes]:
    """Return the height, the width and the components' identifiers."""
    if len(frame) < 6 or len(frame) != 6 + 3 * frame[5]:
        raise InputError("cannot read the JPEG header: its frame header is missing or damaged")
    bits, height, width, count = struct.unpack_from(">BHHB", frame)
    if bits != 8:
        kind = f"{bits}-bit JPEG"
    elif count not in _COLOURS:
        kind = f"JPEG of {count} components"
    elif height == 0:
        kind = "JPEG that gives its height after its pixels"
    elif max(height, width) > _MAX_SIDE:
        kind = f"JPEG with a side above {_MAX_SIDE:,}"
    elif _has_fractional_sampling(frame[7::3]):
        kind = "JPEG whose components' samplings do not divide each other"
    else:
        return height, width, frame[6::3]
    raise modes.unsupported(kind)


def _has_fractional_sampling(samplings: bytes) -> bool:
    """Return whether a component would be enlarged by 3/2 or 4/3, which libjpeg cannot do."""
    horizontal = {sampling >> 4 for sampling in samplings}
    vertical = {sampling & 15 for sampling in samplings}
    for factors in (horizontal, vertical):
        if factors <= {1, 2, 3, 4} and any(max(factors) % factor for factor in factors):
            return True
    return False


def _segments(data: bytes, at: int) -> Iterator[tuple[int, int, int]]:
    """Yield each segment's marker, and its body's start and end, up to the image's end."""
    while match := _MARKER.search(data, at):
        marker = match[0][1]
        if marker in (_SOI, _EOI):
            return
        start = match.end() + 2
        at = start + max(int.from_bytes(data[start - 2 : start]) - 2, 0)
        if at <= len(data):
            yield marker, start, at


def samples(data: bytes, head: JpegHeader, fill: bool) -> Array:
    """Return grey or RGB, u8 [rows, columns, 1 or 3]. With `fill`, missing data is made up."""
    last_scan, is_complete = _find_last_scan(data, head)
    if not is_complete and not fill:
        raise _truncated()
    pixels = None
    if is_complete:  # otherwise libjpeg smooths the image, and its releases differ in how
        pixels = _by_simplejpeg(data, head, fill)
        if pixels is None and (tidy := _tidied(data, head)) != data:
            pixels = _by_simplejpeg(tidy, head, fill)
    if pixels is None:
        pixels = _despite_warnings(data, head, last_scan, fill)
    if len(head.components) < 4:
        return pixels[..., :3]
    # Pillow takes all inks to be inverted, as Adobe writes them.
    inks = Image.frombuffer("CMYK", (head.width, head.height), pixels, "raw", "CMYK;I", 0, 1)
    return np.asarray(inks.convert("RGB"))


def valid_samples(data: bytes, height: int, width: int, turn: int) -> Array | None:
    """Return upright RGB, u8 [height, width, 3], or None after a warning.

    The header is known to be valid, and `turn` is its EXIF orientation. Reading it again would
    hold up the other threads.
    """
    pixels = np.empty((width, height, 3) if turn > 4 else (height, width, 3), np.uint8)
    try:
        simplejpeg.decode_jpeg(data, "RGB", buffer=pixels, strict=True)
    except ValueError:
        return None
    return orientation.upright(pixels, turn)


def _find_last_scan(data: bytes, head: JpegHeader) -> tuple[int, bool]:
    """Return the start of the last scan's data, and whether no scan is missing.

    A file that is cut between scans is valid, but lacks a component or some coefficients' bits.
    """
    is_progressive = head.coding in _PROGRESSIVE
    lacking = dict.fromkeys(head.components, (1 << 64) - 1)  # a bit for each coefficient
    scans = (segment for segment in _segments(data, head.scans_at) if segment[0] == _SOS)
    for count, (_, start, end) in enumerate(scans, 1):
        if count > MAX_SCANS:
            raise InputError(f"the JPEG has more than {MAX_SCANS} scans")
        has_all_components = data[start : start + 1] == bytes([len(lacking)])
        if count == 1 and not is_progressive and has_all_components:
            return end, True  # libjpeg reads no other, so the data need not be searched
        first, last, precision = data[end - 3 : end] if is_progressive else (0, 63, 0)
        if precision & 15 == 0:  # the scan gives the lowest bit of these coefficients
            for component in lacking.keys() & data[start + 1 : end - 3 : 2]:
                lacking[component] &= ~((2 << last) - (1 << first))
    return end, not any(lacking.values())


def _by_simplejpeg(data: bytes, head: JpegHeader, fill: bool) -> Array | None:
    """Return u8 [rows, columns, components], or None after a warning or for a rare sampling."""
    count = len(head.components)
    pixels = np.empty((head.height, head.width, count), np.uint8)
    pixels[-1] = 0  # to tell afterwards whether the last row was written
    try:
        simplejpeg.decode_jpeg(data, _COLOURS[count][0], buffer=pixels, strict=True)
    except ValueError as warning:
        # Only a missing restart interval can hide behind stray bytes at the very end.
        is_harmless = str(warning).endswith("before marker 0xd9") and _INTERVAL not in data
        if is_harmless and pixels[-1].any():  # the last row shows that decoding went on
            return pixels
        if _DATA_IS_MISSING.search(str(warning)) and not fill:
            raise _truncated() from None
        return None
    return pixels


def _tidied(data: bytes, head: JpegHeader) -> bytes:
    """Return the file without the common faults in a header that libjpeg warns of and ignores."""
    parts = [data[:2]]  # stray bytes between the segments are left out
    for marker, start, end in _segments(data, 2):
        parts.append(data[start - 4 : end])
        if marker == _SOS:
            break
    if head.coding in _SEQUENTIAL:  # some phones write zeros for the scan's range of coefficients
        parts[-1] = parts[-1][:-3] + bytes([0, 63, 0])
    return b"".join([*parts, data[end:]])


def _despite_warnings(data: bytes, head: JpegHeader, last_scan: int, fill: bool) -> Array:
    """Return what `_by_pillow` does, having checked without warnings that no scan is cut."""
    following = _MARKER.search(data, last_scan)
    end = following.start() if following else len(data)
    if fill:
        return _by_pillow(data[:end] + _END, head)
    if not following or head.coding in _ARITHMETIC:  # which may leave out its last zeros
        return _by_pillow(data, head)
    # A whole scan ignores what follows it, and a cut one takes that for its own data.
    restart = bytes([0xFF, 0xD0 + len(_RESTART.findall(data, last_scan, end)) % 8])
    lengthened = data[:end].rstrip(b"\xff") + _NOISE + restart + _NOISE + _END
    pixels = _by_pillow(data, head)
    if not np.array_equal(pixels, _by_pillow(lengthened, head)):
        raise _truncated()
    return pixels


def _by_pillow(data: bytes, head: JpegHeader) -> Array:
    """Return u8 [rows, columns, 1, 3 or 4]. RGB may have a fourth byte of padding."""
    _, mode, stored = _COLOURS[len(head.components)]
    try:
        return _in_mode(data, head, mode, stored)
    except InputError:
        if head.coding != _LOSSLESS or not _is_luma_and_chroma(data, head):
            raise
    # libjpeg refuses to convert the colours of a lossless file, since that would lose some.
    if len(head.components) == 4:
        raise modes.unsupported("lossless JPEG in YCCK")
    return _from_ycbcr(_in_mode(data, head, "RGBX", "YCbCr"))


def _in_mode(data: bytes, head: JpegHeader, mode: str, stored: str) -> Array:
    """Return u8 [rows, columns, bands]. Pillow decodes into that array, which spares a copy."""
    pixels = np.zeros((head.height, head.width, len(mode)), np.uint8)
    image = Image.frombuffer(mode, (head.width, head.height), pixels, "raw", mode, 0, 1)
    if stored == "YCbCr":  # Pillow maps no memory in this mode
        image = Image.new(stored, image.size)
    try:
        image.frombytes(data, "jpeg", stored, "")
    except ValueError as error:
        state = "truncated" if "not enough" in str(error) else "damaged"
        raise InputError(f"the JPEG data is {state}") from None
    if not image.readonly:  # Pillow has moved to memory of its own
        pixels = np.asarray(image).reshape(head.height, head.width, -1)
    return pixels


def _is_luma_and_chroma(data: bytes, head: JpegHeader) -> bool:
    """Return whether the header may say YCbCr or YCCK. Only a file of four components must."""
    if len(head.components) < 4:
        return len(head.components) == 3
    segments = _segments(data[: head.scans_at], 2)
    adobe = (data[start:end] for marker, start, end in segments if marker == _APP14)
    return any(body.startswith(b"Adobe") and any(body[11:12]) for body in adobe)


def _from_ycbcr(samples: Array) -> Array:
    """Return RGB for YCbCr, both u8 [rows, columns, 3], in libjpeg's 16-bit fixed point.

    The formulas are JFIF's.
    """
    luma = samples[..., 0]
    blue, red = (samples[..., channel].astype(np.int32) - 128 for channel in (1, 2))
    offsets = 91881 * red, -22554 * blue - 46802 * red, 116130 * blue
    channels = [(luma + ((offset + 32768) >> 16)).clip(0, 255) for offset in offsets]
    return np.stack(channels, axis=2, dtype=np.uint8, casting="unsafe")


def _truncated() -> InputError:
    return InputError("the JPEG data is truncated")
