"""Checks a container's own lengths, since FFmpeg passes over most cuts and gaps in silence."""

import os
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from vispipe.decode.demux import container_of, damaged

_SEGMENT, _CLUSTER, _BLOCK = 0x18538067, 0x1F43B675, 0xA3
# Matroska's elements at the top, in a segment and in a cluster, and the two that go anywhere.
_ELEMENTS = {
    *(0x1A45DFA3, _SEGMENT),
    *(0x114D9B74, 0x1549A966, 0x1654AE6B, _CLUSTER, 0x1C53BB6B, 0x1941A469, 0x1043A770, 0x1254C367),
    *(0xE7, 0xA7, 0xAB, _BLOCK, 0xA0, 0xAF, 0x5854),
    *(0xEC, 0xBF),
}
_SYNC, _CELLS = 0x47, 1 << 13  # how a cell of MPEG-TS begins, and how many are read at once


def check(file: IO[bytes], stream: Any) -> None:
    """Raise InputError unless the file of a video stream holds all that it announces."""
    place, size = file.tell(), file.seek(0, os.SEEK_END)
    end = _WALKS[container_of(stream)](file, size, stream)
    file.seek(place)
    if end > size:
        raise damaged(f"it has {size:,} bytes, and its container says at least {end:,}")
    if end < size:
        raise damaged(f"its container is broken at byte {end:,}")


def _read(file: IO[bytes], at: int, count: int) -> bytes:
    file.seek(at)
    return file.read(count)


# Each of these returns where the container's parts end, or where they stop making sense.


def _boxes(file: IO[bytes], size: int, stream: Any) -> int:
    at, is_fragmented = 0, False
    while at < size:
        head = _read(file, at, 16)
        length, name = int.from_bytes(head[:4]), head[4:8]
        length = int.from_bytes(head[8:]) if length == 1 else length
        is_fragmented |= name == b"moof"
        if length == 0 and name == b"mdat":  # it takes the rest
            return size
        if name not in (b"moov", b"moof", b"mdat") and not 8 <= length <= size - at:
            return at if is_fragmented else size  # phones add trailers of their own
        if length < 8:
            break
        at += length
    return at


def _elements(file: IO[bytes], size: int, stream: Any) -> int:
    at, end, tracks = 0, size, set[int]()
    while at < end:
        head = _read(file, at, 18).ljust(18, b"\x80")
        name_bytes = 9 - head[0].bit_length()
        name, length_bytes = int.from_bytes(head[:name_bytes]), 9 - head[name_bytes].bit_length()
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
            if at + length > size:
                return at + length
            end = at + length if name == _SEGMENT else end
    return max(at, size)


def _chunks(file: IO[bytes], size: int, stream: Any) -> int:
    at = 0
    while at < size and (head := _read(file, at, 8)).startswith(b"RIFF"):
        at += 8 + int.from_bytes(head[4:], "little")
    return max(at, size)


def _tags(file: IO[bytes], size: int, stream: Any) -> int:
    at = int.from_bytes(_read(file, 5, 4)) + 4
    while at < size and (head := _read(file, at, 4))[0] & 31 in (8, 9, 18):
        at += 11 + int.from_bytes(head[1:]) + 4
    return at


def _cells(file: IO[bytes], size: int, stream: Any) -> int:
    # A cell of MPEG-TS has 188 bytes, and may come with a time before it or a code after it.
    for length, lead in ((188, 0), (192, 4), (204, 0)):
        if set(_read(file, 0, 8 * length)[lead::length]) == {_SYNC}:
            break
    counter = None
    for at in range(0, size - size % length, _CELLS * length):
        data = np.frombuffer(_read(file, at, _CELLS * length), np.uint8)
        cells = data[: len(data) // length * length].reshape(-1, length)[:, lead : lead + 188]
        sync, high, low, control, extra, flags = cells[:, :6].T.astype(int)
        is_bad = (sync != _SYNC) | (high >= 0x80)
        # The stream's cells count up in four bits, unless one is repeated or announces a jump.
        own = np.flatnonzero(((high & 31) << 8 | low == stream.id) & (control & 0x10 > 0))
        if len(own):
            steps = np.diff(control[own], prepend=control[own[0]] if counter is None else counter)
            may_jump = (control & 0x20 > 0) & (extra > 0) & (flags >= 0x80)
            is_bad[own] |= (steps % 16 > 1) & ~may_jump[own]
            counter = control[own[-1]]
        # One that begins a packet of the stream has a start code after its own header.
        firsts = own[high[own] & 0x40 > 0]
        skips = np.where(control & 0x20, 5 + extra, 4)[firsts, None].clip(max=185)
        is_bad[firsts] |= (cells[firsts[:, None], skips + np.arange(3)] != (0, 0, 1)).any(axis=1)
        if is_bad.any():
            return at + int(is_bad.argmax()) * length
    return size + -size % length


_WALKS: dict[str, Callable[[IO[bytes], int, Any], int]] = {
    "mov": _boxes,
    "matroska": _elements,
    "avi": _chunks,
    "flv": _tags,
    "mpegts": _cells,
}
