"""Finds a JPEG's frame header and orientation, which is all that the host needs to plan for it.

This runs for every image on the way to the GPU. The rest of the header is read on the device.
"""

import struct
from functools import lru_cache
from typing import NamedTuple

from vispipe.decode import orientation

MAX_SEGMENTS = 4096  # a header of 256 MB, if they are full
_MAX_SIDE = 65500  # libjpeg's
_MAX_BLOCKS_IN_MCU = 10
_pair = struct.Struct(">HH").unpack_from
_SOS, _APP1 = 0xFFDA, 0xFFE1
_CODINGS = {
    **dict.fromkeys((0xFFC0, 0xFFC1), "sequential"),
    0xFFC2: "progressive",
    0xFFC3: "lossless",
    **dict.fromkeys((0xFFC9, 0xFFCA), "arithmetic"),
}
_SKIPPED = frozenset((0xFFC4, 0xFFDB, 0xFFDD, 0xFFFE, *range(0xFFE0, 0xFFF0))) - {_APP1}
UNUSUAL = "unusual header"

# The coding, the frame header's bytes and the orientation. Files of one size often share it.
Signature = tuple[str, bytes, int]


class Frame(NamedTuple):
    height: int
    width: int
    sampling: bytes  # for each component, its blocks across an MCU << 4, and those down it


def signature(data: bytes, oriented: bool, to_scan: bool = False) -> Signature | str:
    """Or why there is none. Unless `to_scan`, metadata after the frame header is not seen."""
    if not data.startswith(b"\xff\xd8"):
        return "not JPEG"
    coding, frame, exif, xmp, end = "", b"", None, None, 2
    try:
        for _ in range(MAX_SEGMENTS):
            marker, length = _pair(data, end)
            end += 2 + length
            if marker in _SKIPPED:
                continue
            start = end + 2 - length
            if marker in _CODINGS and not coding:
                coding, frame = _CODINGS[marker], data[start:end]
                if not to_scan:
                    break
            elif marker == _APP1:
                if exif is None and data.startswith(b"Exif\0\0", start, end):
                    exif = memoryview(data)[start:end]
                elif data.startswith(b"http://ns.adobe.com/xap/1.0/\0", start, end):
                    xmp = memoryview(data)[start:end]
            elif marker == _SOS and coding:
                break
            else:
                return UNUSUAL
        else:
            return UNUSUAL
    except struct.error:
        return UNUSUAL
    return coding, frame, orientation.read(exif, xmp) if oriented and (exif or xmp) else 1


def frame_and_turn(data: bytes, oriented: bool) -> tuple[Frame, int] | None:
    """For the CPU, which reads the whole header. None leaves the file to Pillow's own plugins."""
    found = signature(data, oriented, to_scan=True)
    if isinstance(found, str) or isinstance(frame := read_frame(found[1]), str):
        return None
    return frame, found[2]


def read_frame(header: bytes) -> Frame | str:
    """Or why this is not an 8-bit grey or colour frame that libjpeg takes."""
    if len(header) < 6:
        return UNUSUAL
    if header[0] != 8:
        return "not 8-bit"
    (height, width), sampling = _pair(header, 1), _sampling(header[5:])
    if isinstance(sampling, str):
        return sampling
    is_usable = 0 < height <= _MAX_SIDE and 0 < width <= _MAX_SIDE
    return Frame(height, width, sampling) if is_usable else UNUSUAL


@lru_cache(maxsize=64)
def _sampling(components: bytes) -> bytes | str:
    count = components[0]
    if count not in (1, 3) or len(components) != 1 + 3 * count:
        return "CMYK" if count == 4 else UNUSUAL
    sampling = tuple((byte >> 4, byte & 15) for byte in components[2::3])
    if len(set(components[1::3])) < count or not all(
        1 <= n <= 4 for pair in sampling for n in pair
    ):
        return UNUSUAL
    if count == 1:
        return b"\x11"  # a lone component is never interleaved
    across, down = map(max, *sampling)
    too_many = sum(h * v for h, v in sampling) > _MAX_BLOCKS_IN_MCU
    is_uneven = any(across % h or down % v for h, v in sampling)
    return UNUSUAL if too_many or is_uneven else components[2::3]
