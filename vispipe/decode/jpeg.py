"""Reads the header of a plain JPEG: one scan, sequential, Huffman-coded, 8-bit, grey or colour.

This runs for every image on the way to the GPU, so it notes where the tables are and leaves their
content to the device. It accepts nothing that libjpeg would refuse or read another way.
"""

import struct
from functools import lru_cache
from typing import NamedTuple

from vispipe.decode import orientation

_MAX_SIDE = 65500  # libjpeg's
_MAX_BLOCKS_IN_MCU = 10
_segment = struct.Struct(">HH").unpack_from
_DQT, _DHT, _DRI, _SOS, _COM = 0xFFDB, 0xFFC4, 0xFFDD, 0xFFDA, 0xFFFE
_APP0, _APP1, _APP14, _APP15 = 0xFFE0, 0xFFE1, 0xFFEE, 0xFFEF
_SEQUENTIAL = (0xFFC0, 0xFFC1)
_OTHER_CODINGS = {
    0xFFC2: "progressive",
    0xFFC3: "lossless",
    **dict.fromkeys((0xFFC9, 0xFFCA, 0xFFCB, 0xFFCC), "arithmetic"),
}
_ODD = "unusual header"


class Layout(NamedTuple):
    """What the frame and scan headers say of the components."""

    sampling: tuple[tuple[int, int], ...]  # (across, down)
    tables: tuple[int, ...]  # for each of three components: quantiser, DC and AC table
    named_rgb: bool


class Jpeg(NamedTuple):
    data: bytes
    height: int
    width: int
    orientation: int
    layout: Layout
    is_rgb: bool
    restart_interval: int
    scan: int  # where the entropy-coded data starts
    tables: list[int]  # where each of layout.tables starts

    @property
    def upright_size(self) -> tuple[int, int]:
        return (self.width, self.height) if self.orientation > 4 else (self.height, self.width)


def parse(data: bytes, oriented: bool) -> Jpeg | str:
    """The header, or why this is no plain JPEG."""
    if not data.startswith(b"\xff\xd8"):
        return "not JPEG"
    try:
        return _parse(data, oriented)
    except (struct.error, IndexError, KeyError):  # cut short, or a table is missing
        return _ODD


def _parse(data: bytes, oriented: bool) -> Jpeg | str:
    tables: dict[int, int] = {}  # Huffman tables by their selector byte, quantisers from 256 on
    frame = exif = xmp = adobe = None
    jfif, interval, end = False, 0, 2
    while True:
        marker, length = _segment(data, end)
        at, end = end + 4, end + 2 + length
        if length < 2:
            return _ODD
        if marker == _DHT:
            while at < end:
                symbols = sum(data[at + 1 : at + 17])
                if data[at] & 0xEC or symbols > 256:
                    return _ODD
                tables[data[at]] = at + 1
                at += 17 + symbols
        elif marker == _DQT:
            while at < end:
                if data[at] & 0xEC:
                    return _ODD
                tables[256 + (data[at] & 3)] = at
                at += 129 if data[at] & 16 else 65
        elif marker == _SOS:
            break
        elif marker in _SEQUENTIAL and frame is None:
            frame = data[at:end]
        elif marker == _APP0:
            jfif = jfif or (length >= 16 and data.startswith(b"JFIF\0", at))
        elif marker == _APP1:
            if exif is None and data.startswith(b"Exif\0\0", at, end):
                exif = memoryview(data)[at:end]
            elif data.startswith(b"http://ns.adobe.com/xap/1.0/\0", at, end):
                xmp = memoryview(data)[at:end]
        elif marker == _APP14:
            if length >= 14 and data.startswith(b"Adobe", at):
                adobe = data[at + 11]
        elif marker == _DRI and length == 4:
            interval = data[at] << 8 | data[at + 1]
        elif not (_APP0 <= marker <= _APP15 or marker == _COM):
            return _OTHER_CODINGS.get(marker, _ODD)
        if at > end:
            return _ODD
    if frame is None or end >= len(data):
        return _ODD
    if frame[0] != 8:
        return "not 8-bit"
    height, width = _segment(frame, 1)
    layout = _layout(frame[5:], data[at:end])
    if isinstance(layout, str):
        return layout
    if not (0 < height <= _MAX_SIDE and 0 < width <= _MAX_SIDE):
        return _ODD
    turn = orientation.read(exif, xmp) if oriented and (exif or xmp) else 1
    is_rgb = not jfif and (layout.named_rgb if adobe is None else adobe == 0)
    offsets = [tables[selector] for selector in layout.tables]
    return Jpeg(data, height, width, turn, layout, is_rgb, interval, end, offsets)


@lru_cache(maxsize=256)
def _layout(frame: bytes, scan: bytes) -> Layout | str:
    count = frame[0]
    if count not in (1, 3):
        return "CMYK" if count == 4 else _ODD
    if scan[0] < count:
        return "several scans"
    names = frame[1::3]
    if (
        (len(frame), len(scan), scan[0]) != (1 + 3 * count, 4 + 2 * count, count)
        or scan[1:-3:2] != names
        or len(set(names)) < count
        or scan[-3:] != b"\0\x3f\0"
    ):
        return _ODD
    sampling = tuple((byte >> 4, byte & 15) for byte in frame[2::3])
    if not all(1 <= factor <= 4 for pair in sampling for factor in pair):
        return _ODD
    if count == 1:
        sampling = ((1, 1),)  # a lone component is never interleaved
    across, down = (max(factors) for factors in zip(*sampling, strict=True))
    if sum(h * v for h, v in sampling) > _MAX_BLOCKS_IN_MCU or any(
        across % h or down % v for h, v in sampling
    ):
        return _ODD
    tables: list[int] = []
    for quantiser, huffman in zip(frame[3::3], scan[2:-3:2], strict=True):
        tables += [256 + quantiser, huffman >> 4, 16 + (huffman & 15)]
    return Layout(sampling, tuple(tables * (3 // count)), names == b"RGB")
