"""Checks a container's own lengths, since FFmpeg passes over most cuts and gaps in silence."""

import math
import os
import struct
import zlib
from collections.abc import Callable
from typing import IO, Any

from vispipe.base.threads import checkpoint
from vispipe.decode.video import transport
from vispipe.decode.video.demux import BARE_STREAMS, container_of, damaged
from vispipe.decode.video.transport import Structure

_SEGMENT, _CLUSTER, _BLOCK = 0x18538067, 0x1F43B675, 0xA3
# Matroska's elements at the top, in a segment and in a cluster, and the two that go anywhere.
_ELEMENTS = {
    *(0x1A45DFA3, _SEGMENT),
    *(0x114D9B74, 0x1549A966, 0x1654AE6B, _CLUSTER, 0x1C53BB6B, 0x1941A469, 0x1043A770, 0x1254C367),
    *(0xE7, 0xA7, 0xAB, _BLOCK, 0xA0, 0xAF, 0x5854),
    *(0xEC, 0xBF),
}
_WALKED_BY_PACKET = ("matroska", "flv", "live_flv", "mpeg", "ogg", "mxf", "ivf", "gif", "apng")
_UNKNOWN_LENGTHS = (0, 0xFFFFFFFF)
_ASF_OBJECT = 24  # bytes in an object's name and length
_ASF_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_ASF_PACKET = b"\x82\0\0"
_ASF_ENDS = (b"\x90\x08\0\x33", b"$E")  # an index, or the end of a stream
_MXF_KEY = bytes.fromhex("060e2b34")
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def check(file: IO[bytes], stream: Any) -> Structure:
    """Return a video stream's structure, with damage unless its file holds all it announces."""
    position = file.tell()
    size = file.seek(0, os.SEEK_END)
    container = container_of(stream)
    end = size
    structure = Structure([], is_open_ended=container in BARE_STREAMS)
    if container == "mpegts":
        end, structure = transport.walk(file, size, stream.id)
    elif container in _WALKS:
        end = _WALKS[container](file, size, stream)
    # A length that leads past the end may itself be the damage, and it is the last thing read.
    reached = file.tell() if container in _WALKED_BY_PACKET else size
    file.seek(position)
    if end == size:
        return structure
    damage = damaged(f"its container is broken at byte {end:,}")
    if end > size:
        damage = damaged(f"it has {size:,} bytes, and its container says at least {end:,}")
    return structure._replace(damage=damage, valid_bytes=min(end, reached))


def is_checked(container: str) -> bool:
    """Return whether `check` sees a cut in a container. In others, only decoding can."""
    return container == "mpegts" or container in _WALKS


def _read(file: IO[bytes], at: int, count: int) -> bytes:
    checkpoint()
    file.seek(at)
    return file.read(count)


# Each of these returns where the container's parts end, or where they stop making sense.


def _mp4_boxes(file: IO[bytes], size: int, stream: Any) -> int:
    at = 0
    is_fragmented = False
    while at < size:
        head = _read(file, at, 16)
        length = int.from_bytes(head[:4])
        name = head[4:8]
        if length == 1:  # a length of 64 bits follows
            length = int.from_bytes(head[8:])
        is_fragmented |= name == b"moof"
        if length == 0 and name in (b"moov", b"mdat"):  # it takes the rest
            return size
        if name not in (b"moov", b"moof", b"mdat") and not 8 <= length <= size - at:
            return at if is_fragmented else size  # phones add trailers of their own
        if length < 8:
            break
        at += length
    return at


def _matroska_elements(file: IO[bytes], size: int, stream: Any) -> int:
    at = 0
    end = size
    announced = size  # the furthest that a segment or a cluster says it goes
    tracks = set[int]()
    while at < min(end, size):
        head = _read(file, at, 18).ljust(18, b"\x80")
        name_bytes = 9 - head[0].bit_length()
        name = int.from_bytes(head[:name_bytes])
        length_bytes = 9 - head[name_bytes].bit_length()
        if name == _BLOCK:
            tracks.add(head[1 + length_bytes])
        if name not in _ELEMENTS or length_bytes > 8 or len(tracks) > len(stream.container.streams):
            return at
        unknown = (1 << 7 * length_bytes) - 1
        length = int.from_bytes(head[name_bytes : name_bytes + length_bytes]) & unknown
        at += name_bytes + length_bytes
        if name not in (_SEGMENT, _CLUSTER):
            at += length
        elif length != unknown:  # a live recording does not know these two lengths
            if name == _SEGMENT:
                end = at + length
            elif at + length > size >= announced:
                return at + length
            announced = max(announced, at + length)
    return max(at, announced)


def _avi_chunks(file: IO[bytes], size: int, stream: Any) -> int:
    at = 0
    while at < size and (head := _read(file, at, 8)).startswith(b"RIFF"):
        length = int.from_bytes(head[4:], "little")
        if length in _UNKNOWN_LENGTHS:
            return _piped_avi_chunks(file, at + 12, size)
        at += 8 + length
    return max(at, size)


def _piped_avi_chunks(file: IO[bytes], at: int, size: int) -> int:
    """Walk an AVI whose writer could not go back to fill in the lengths of its lists."""
    while at < size:
        head = _read(file, at, 8)
        if not head[:4].replace(b" ", b"").isalnum():
            return at
        length = 4 if head[:4] in (b"RIFF", b"LIST") else int.from_bytes(head[4:], "little")
        at += 8 + length
        if at < size:
            at += length % 2  # a chunk is padded to an even length
    return at


def _flv_tags(file: IO[bytes], size: int, stream: Any) -> int:
    at = int.from_bytes(_read(file, 5, 4)) + 4
    while at < size:
        head = _read(file, at, 4)
        if head[0] & 31 not in (8, 9, 18):  # audio, video and script data
            break
        at += 11 + int.from_bytes(head[1:]) + 4
    return at


def _mpeg_packs(file: IO[bytes], size: int, stream: Any) -> int:
    """Walk MPEG-PS from its first pack. That of a Video CD lies in sectors, and is not walked."""
    lead = _read(file, 0, 1 << 16)
    at = lead.find(b"\0\0\1\xba")
    if at < 0 or lead.startswith(b"RIFF"):
        return size
    while at < size:
        head = _read(file, at, 14).ljust(14, b"\0")
        if head.startswith(b"\0\0\0"):  # a sector is padded, up to the next pack
            padding = _read(file, at, 4096)
            rest = padding.lstrip(b"\0")
            if not rest.startswith(b"\1\xba"):
                is_padded_to_the_end = not rest and at + len(padding) == size
                return size if is_padded_to_the_end else at
            at += len(padding) - len(rest) - 2
        elif not head.startswith(b"\0\0\1") or head[3] < 0xB9:
            return at
        elif head[3] == 0xB9:  # the end of a program, which another may follow
            at += 4
            if _read(file, at, 2) != b"\0\0":
                return size
        elif head[3] == 0xBA:
            is_mpeg2 = head[4] & 0x40
            at += (14 + head[13] % 8) if is_mpeg2 else 12
        else:
            at += 6 + int.from_bytes(head[4:6])
    return at


def _asf_packets(file: IO[bytes], size: int, stream: Any) -> int:
    """Walk the data packets of ASF, which all have one length."""
    data = int.from_bytes(_read(file, 16, 8), "little")
    header = _read(file, 0, min(data, 1 << 20))
    properties_at = header.find(_ASF_PROPERTIES)
    if properties_at < 0 or data > size:
        return max(data, size)
    properties = header[properties_at + _ASF_OBJECT :][:80].ljust(80, b"\0")
    count, flags, length = map(int, struct.unpack_from("<32xQ24xII", properties))
    is_live = flags & 1
    start = data + 50
    if not length:
        return properties_at
    # A live recording states no count.
    end = size if is_live else start + count * length
    if _read(file, start, 3) != _ASF_PACKET:  # its packets have no marks to walk by
        return max(end, size)
    for at in range(start, min(end, size), length):
        head = _read(file, at, 4)
        if not head.startswith(_ASF_PACKET):
            return size if is_live and head.startswith(_ASF_ENDS) else at
        if at + length > size:
            return at + length
    return max(end, size)


def _ogg_pages(file: IO[bytes], size: int, stream: Any) -> int:
    """Walk Ogg, whose pages have checksums and numbers. FFmpeg would skip a page that is wrong."""
    at = 0
    next_numbers = dict[bytes, int]()  # for each stream that has not ended
    while at < size:
        head = _read(file, at, 27 + 255).ljust(27, b"\0")
        if not head.startswith(b"OggS"):
            return at if next_numbers else size
        length = 27 + head[26] + sum(head[27 : 27 + head[26]])
        if at + length > size:
            return at + length
        page = _read(file, at, length)
        serial = head[14:18]
        number = int.from_bytes(head[18:22], "little")
        # Its CRC is zlib's with the bits of every byte reversed, and with no inversions.
        plain = (page[:22] + bytes(4) + page[26:]).translate(_REVERSED_BITS)
        checksum = (zlib.crc32(plain, 0xFFFFFFFF) ^ 0xFFFFFFFF).to_bytes(4)
        if checksum.translate(_REVERSED_BITS) != head[22:26]:
            return at
        # A recording of a live stream has the headers' pages, and then some much later ones.
        expected = next_numbers.pop(serial, 0)
        if expected and expected != number:
            return at
        if not head[5] & 4:  # it is not its stream's last page
            has_data = any(head[6:14]) or expected
            next_numbers[serial] = number + 1 if has_data else 0
        at += length
    if next_numbers:  # at least the header of a last page is missing
        return at + 27
    return at


def _mxf_triplets(file: IO[bytes], size: int, stream: Any) -> int:
    """Walk the keys, lengths and values of MXF, whose header may say where its footer is."""
    at = first = max(_read(file, 0, 1 << 16).find(_MXF_KEY), 0)
    footer = 0
    while at < size:
        head = _read(file, at, 64).ljust(64, b"\0")
        if not head.startswith(_MXF_KEY):
            return at if at <= footer or not footer else size
        # In BER, the first byte is a short length, or counts the bytes of a long one.
        count = head[16] - 0x80 if head[16] >= 0x80 else 0
        length = int.from_bytes(head[17 : 17 + count]) if count else head[16]
        if at == first:
            footer = int.from_bytes(head[41 + count : 49 + count])
        at += 17 + count + length
    return max(at, footer + 1)


def _nut_index(file: IO[bytes], size: int, stream: Any) -> int:
    """Look for the index with which NUT ends, since its frames have no marks to walk by."""
    length = int.from_bytes(_read(file, size - 12, 8))
    has_index = length <= size and _read(file, size - length, 2) == b"NX"
    return size if has_index else size + 12


def _ivf_frames(file: IO[bytes], size: int, stream: Any) -> int:
    at = 32
    while at < size:
        at += 12 + int.from_bytes(_read(file, at, 4), "little")
    return at


def _y4m_frames(file: IO[bytes], size: int, stream: Any) -> int:
    components = stream.codec_context.format.components
    length = sum(part.height * part.width * math.ceil(part.bits / 8) for part in components)
    at = _read(file, 0, 4096).find(b"\n") + 1
    while at < size and (head := _read(file, at, 256)).startswith(b"FRAME"):
        at += head.find(b"\n") + 1 + length
    return at


def _gif_blocks(file: IO[bytes], size: int, stream: Any) -> int:
    def palette_bytes(flags: bytes) -> int:
        return 6 << flags[0] % 8 if flags >= b"\x80" else 0

    at = 13 + palette_bytes(_read(file, 10, 1))
    while at < size and (head := _read(file, at, 10))[0] in b"!,":
        at += 2 if head.startswith(b"!") else 11 + palette_bytes(head[9:])
        while (length := _read(file, at, 1)) not in (b"", b"\0"):
            at += 1 + length[0]
        at += 1
    return size if _read(file, at, 1) == b";" else at


def _png_chunks(file: IO[bytes], size: int, stream: Any) -> int:
    at = 8
    while at < size and (head := _read(file, at, 8))[4:].isalpha():
        at += 12 + int.from_bytes(head[:4])
        if head[4:] == b"IEND":
            return max(at, size)
    if at == size:  # IEND is missing
        return at + 12
    return at


def _dv_frames(file: IO[bytes], size: int, stream: Any) -> int:
    # A frame is a whole number of sequences.
    return size + -size % 12_000


_WALKS: dict[str, Callable[[IO[bytes], int, Any], int]] = {
    "mov": _mp4_boxes,
    "matroska": _matroska_elements,
    "avi": _avi_chunks,
    "flv": _flv_tags,
    "live_flv": _flv_tags,
    "mpeg": _mpeg_packs,
    "asf": _asf_packets,
    "ogg": _ogg_pages,
    "mxf": _mxf_triplets,
    "nut": _nut_index,
    "ivf": _ivf_frames,
    "yuv4mpegpipe": _y4m_frames,
    "gif": _gif_blocks,
    "apng": _png_chunks,
    "dv": _dv_frames,
}
