"""Checks the cells of MPEG-TS, and tells segments that were joined from cells that were lost.

A cell is a transport packet of 188 bytes. A packet, here as in FFmpeg, is a coded picture.
"""

from typing import IO, NamedTuple

import numpy as np

from vispipe.base.dtypes import Array
from vispipe.base.errors import InputError
from vispipe.base.threads import checkpoint

_SYNC = 0x47  # how a cell begins
_CELLS = 1 << 13  # how many are read at once
# A cell has 188 bytes, and may come with a time before it or a code after it.
_LAYOUTS = ((188, 0), (192, 4), (204, 0))
_PROGRAM_TABLE = 0  # the number of its stream
_NONE = -1  # the counter before a stream's first cell


class Structure(NamedTuple):
    """What a container's own parts tell about its video stream."""

    joins: list[int]  # the offsets at which further segments begin
    is_open_ended: bool  # whether nothing shows that its last packet is whole
    damage: InputError | None = None
    valid_bytes: int = 0  # if it has damage, those of the file that come before that


class _Cells(NamedTuple):
    """The cells of one stream in a part of the file, after the last one of the parts before."""

    offsets: Array  # i64 [cells], in the file
    counters: Array  # i64 [cells]: the continuity counters, of four bits
    steps: Array  # i64 [cells]: from the counter before

    def followed_by(self, offsets: Array, counters: Array) -> "_Cells":
        """Return this one's last cell, and then those with these offsets and counters [n]."""
        counters = np.append(self.counters[-1], counters)
        steps = np.where(counters[:-1] == _NONE, 1, np.diff(counters) % 16)
        return _Cells(
            np.append(self.offsets[-1], offsets), counters, np.append(self.steps[-1], steps)
        )


def walk(file: IO[bytes], size: int, stream_id: int) -> tuple[int, Structure]:
    """Return where the cells end or stop making sense, and what they tell about the stream."""
    start, length, lead = _layout(file)
    joins: list[int] = []
    is_open_ended = False
    video = tables = _Cells(np.array([-1]), np.array([_NONE]), np.array([1]))
    for at in range(start, size - (size - start) % length, _CELLS * length):
        checkpoint()
        file.seek(at)
        data = np.frombuffer(file.read(_CELLS * length), np.uint8)
        cells = data[: len(data) // length * length].reshape(-1, length)[:, lead : lead + 188]
        offsets = at + length * np.arange(len(cells))
        sync, high, low, control, extra, flags = cells[:, :6].T.astype(int)
        is_bad = (sync != _SYNC) | (high >= 0x80)
        has_payload = control & 0x10 > 0
        has_adaptation = control & 0x20 > 0  # a field of `extra` bytes, which begins with `flags`
        ids = np.where(has_payload, (high & 31) << 8 | low, -1)
        is_table = ids == _PROGRAM_TABLE
        is_video = ids == stream_id
        tables = tables.followed_by(offsets[is_table], control[is_table] % 16)
        video = video.followed_by(offsets[is_video], control[is_video] % 16)

        # The stream's cells count up, unless one is repeated, announces a jump or begins a segment.
        begins_packet = is_video & (high & 0x40 > 0)
        may_jump = (has_adaptation & (extra > 0) & (flags >= 0x80))[is_video]
        segment_offsets = np.where(begins_packet[is_video], _segment_offsets(video, tables), -1)
        is_join = (video.steps[1:] != 1) & ~may_jump & (segment_offsets >= 0)
        is_bad[is_video] |= (video.steps[1:] > 1) & ~may_jump & ~is_join
        joins += segment_offsets[is_join].tolist()

        # A cell that begins a packet has a start code after its own header.
        packet_starts = np.flatnonzero(begins_packet)
        header_bytes = np.where(has_adaptation, 5 + extra, 4)[packet_starts, None].clip(max=185)
        start_codes = cells[packet_starts[:, None], header_bytes + np.arange(3)]
        is_bad[packet_starts] |= (start_codes != (0, 0, 1)).any(axis=1)
        if is_bad.any():
            return int(offsets[is_bad.argmax()]), Structure(joins, True)
        if is_video.any():  # a packet's last cell is padded, unless it fits by chance
            is_open_ended = not has_adaptation[is_video][-1]
    return size + (start - size) % length, Structure(joins, is_open_ended)


def _segment_offsets(video: _Cells, tables: _Cells) -> Array:
    """Return i64 [new video cells]: the offset of the segment that each may begin, or -1.

    A segment has a table before its first cell. The table's counter jumps too, or both are at 0.
    """
    latest = np.searchsorted(tables.offsets, video.offsets[1:]) - 1
    are_zero = (tables.counters[latest] == 0) & (video.counters[1:] == 0)
    is_anew = (tables.steps[latest] != 1) | are_zero
    is_between = tables.offsets[latest] > video.offsets[:-1]
    return np.where(is_anew & is_between, tables.offsets[latest], -1)


def _layout(file: IO[bytes]) -> tuple[int, int, int]:
    """Return the offset of the first whole cell, the length of each, and the bytes that lead it."""
    file.seek(0)
    head = file.read(9 * 204)
    for start in range(204):  # a recording may begin within a cell
        for length, lead in _LAYOUTS:
            if set(head[start + lead :: length]) == {_SYNC}:
                return start, length, lead
    return 0, *_LAYOUTS[0]
