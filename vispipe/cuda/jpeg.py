"""Launches kernels/jpeg.cu: a fixed number of launches for any batch of plain JPEGs."""

import ctypes
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from vispipe.cuda.driver import Kernel
from vispipe.cuda.records import Record, aligned, blocks_for, declarations, lay_end_to_end, table_of
from vispipe.cuda.workspace import Workspace
from vispipe.decode.jpeg import MAX_SEGMENTS, UNUSUAL, Frame, Sampling
from vispipe.decode.orientation import TURNS
from vispipe.dtypes import Array

MAX_FILE_BYTES = 1 << 27  # bit positions are 32-bit numbers, with room to spare
# Why the kernels gave an image up; where several apply, the last one listed is reported.
_VERDICTS = {
    "DECODED": "",
    "OUT_OF_RANGE": "out-of-range coefficients",
    "DAMAGED": "damaged",
    "UNSYNCHRONISED": "does not synchronise",
    "SEVERAL_SCANS": "several scans",
    "UNUSUAL": UNUSUAL,
}
VERDICTS = list(_VERDICTS.values())
_THREADS, _IDCT_THREADS, _COLOUR_ROWS = 256, 128, 4
_TILE_BYTES, _CHUNK_BITS = 4096, 1024
_GROUP_CHUNKS, _LEAD_CHUNKS = 180, 12  # as many as fit five groups in one multiprocessor
# Together these cap the work that a stream which never synchronises can cause.
_MAX_ROUNDS, _REPAIRS = 96, 2
_TABLES_BYTES, _TILE_RECORD_BYTES, _CHUNK_RECORD_BYTES = 24560, 12, 12
_GROUP_BYTES = _GROUP_CHUNKS * _CHUNK_BITS // 8


def _integers(*names: str) -> dict[str, str]:
    return dict.fromkeys(names, "i32")


_COMPONENT = Record(
    "Component",
    plane="i64",  # offsets count from the file's scratch memory
    **_integers("across", "down", "first_in_mcu"),  # its blocks in an MCU
    **_integers("widening", "heightening", "width", "height"),  # its samples against the image's
    **_integers("top", "left", "rows", "columns", "first_idct"),  # the blocks that are needed
)
_FRAME = Record(
    "Frame",
    **dict.fromkeys(("segment_ends", "positions", "dc_values", "rgb"), "i64"),
    **_integers("component_count", "mcus_across", "mcu_blocks", "blocks"),
    **_integers("top", "left", "rows", "columns"),  # the pixels that are needed
    components=(_COMPONENT, 3),
)
# A packed frame holds sizes in the first five fields; a batch turns them into positions.
_FILE = Record(
    "File",
    **dict.fromkeys(("first_tile", "first_group", "first_idct", "first_colour", "scratch"), "i64"),
    data="i64",
    size="u32",
    # For the host: the upright image, whose corner may lie outside the part that is decoded.
    corner="i64",
    strides=("i64", 3),
    frame=_FRAME,
)
_ARGUMENTS = Record(
    "Decoding",
    **dict.fromkeys(
        ("files", "verdicts", "scratch", "tables", "tiles", "chunks", "streams"), "u64"
    ),
    count="i32",
)
_CONSTANTS = {
    "THREADS": _THREADS,
    "IDCT_THREADS": _IDCT_THREADS,
    "COLOUR_ROWS": _COLOUR_ROWS,
    "TILE_BYTES": _TILE_BYTES,
    "CHUNK_BITS": _CHUNK_BITS,
    "GROUP_CHUNKS": _GROUP_CHUNKS,
    "LEAD_CHUNKS": _LEAD_CHUNKS,
    "MAX_ROUNDS": _MAX_ROUNDS,
    "TABLES_BYTES": _TABLES_BYTES,
    "TILE_RECORD_BYTES": _TILE_RECORD_BYTES,
    "CHUNK_RECORD_BYTES": _CHUNK_RECORD_BYTES,
    "MAX_SEGMENTS": MAX_SEGMENTS,
} | {name: code for code, name in enumerate(_VERDICTS)}
SOURCE = declarations(_CONSTANTS, _FILE, _ARGUMENTS) + '#include "jpeg.cu"\n'
_HEADER, _COUNT, _MEASURE, _UNSTUFF, _PLACE, _DC, _COLOUR = (
    Kernel(SOURCE, f"jpeg_{name}", _THREADS)
    for name in ("header", "count", "measure", "unstuff", "place", "dc", "colour")
)
_GUESS, _REPAIR, _INDEX = (
    Kernel(SOURCE, f"jpeg_{name}", _GROUP_CHUNKS + _LEAD_CHUNKS)
    for name in ("guess", "repair", "index")
)
IDCT = Kernel(SOURCE, "jpeg_idct", _IDCT_THREADS)


class PackedFrame(NamedTuple):
    """All that depends on the frame header and the View, but not on the data."""

    record: bytes
    blocks: int
    scratch_bytes: int  # less what grows with the file: see `stream_bytes`


@lru_cache(maxsize=64)
def _mcu(sampling: Sampling) -> tuple[Sequence[tuple[int, ...]], int, int, int]:
    """The first five fields of each Component; and an MCU's blocks, width and height."""
    most_across, most_down = map(max, (1, 1), *sampling)
    components, blocks = [], 0
    for across, down in sampling:
        components.append((across, down, blocks, most_across // across, most_down // down))
        blocks += across * down
    return components, blocks, 8 * most_across, 8 * most_down


def _needed_blocks(low: int, high: int, factor: int, side: int) -> tuple[int, int, int]:
    """Along one axis of a component: its samples, its first needed block, and how many."""
    samples, margin = -(-side // factor), factor == 2  # doubling blends in the neighbours
    first, last = low // factor - margin, (high - 1) // factor + margin
    first, last = (first if first > 0 else 0) >> 3, (last if last < samples else samples - 1) >> 3
    return samples, first, last + 1 - first


def pack_frame(frame: Frame, turn: int, window: tuple[int, int, int, int]) -> PackedFrame:
    """`window` is the top, bottom, left and right of what is needed of the upright image."""
    height, width, sampling = frame
    swap, *flips = TURNS[turn]
    size = (width, height) if swap else (height, width)
    top, bottom, left, right = window
    if flips[0]:
        top, bottom = size[0] - bottom, size[0] - top
    if flips[1]:
        left, right = size[1] - right, size[1] - left
    if swap:
        top, bottom, left, right = left, right, top, bottom
    left, right = left & -8, (right + 7) & -8
    layout, mcu_blocks, mcu_width, mcu_height = _mcu(sampling)
    mcus_across = -(-width // mcu_width)
    mcus = mcus_across * -(-height // mcu_height)

    components, used, idct_blocks = [], 0, 0
    for fields in layout:
        across, x, columns = _needed_blocks(left, right, fields[3], width)
        down, y, rows = _needed_blocks(top, bottom, fields[4], height)
        components.append(
            _COMPONENT.pack(used, *fields, across, down, y, x, rows, columns, idct_blocks)
        )
        used += 64 * rows * columns
        idct_blocks += -(-rows * columns // _IDCT_THREADS)

    rows, columns = bottom - top, right - left
    if len(components) == 1:  # grey is read from its plane, as three equal channels
        components += [_COMPONENT.pack(*[0] * 12, idct_blocks)] * 2
        rgb, corner, plane, colour_blocks = 0, -(top // 8 * 8 * columns + left), 0, 0
    else:
        rgb, corner, plane = used, used - (top * columns + left), rows * columns
        colour_blocks = blocks_for(blocks_for(rows, _COLOUR_ROWS) * columns // 8, _THREADS)
    blocks, positions = mcus * mcu_blocks, used + 3 * plane + 4 * mcus
    record = _FRAME.pack(
        *(used + 3 * plane, positions, positions + 4 * blocks, rgb),
        *(len(sampling), mcus_across, mcu_blocks, blocks),
        *(top, left, rows, columns, b"".join(components)),
    )

    strides = [1, columns] if swap else [columns, 1]
    for axis, flip in enumerate(flips):
        if flip:
            corner += (size[axis] - 1) * strides[axis]
            strides[axis] *= -1
    own = aligned(positions + 6 * blocks)
    record = _FILE.pack(
        0, 0, idct_blocks, colour_blocks, own, 0, 0, corner, *strides, plane, record
    )
    return PackedFrame(record, blocks, own + _TABLES_BYTES + 3 * _TILE_BYTES)


def stream_bytes(file_bytes: int) -> int:
    """A bound on the scratch memory for the stream, and the records of its tiles and chunks."""
    return file_bytes + file_bytes // 8


def decode(
    space: Workspace,
    frames: Sequence[bytes],
    addresses: Sequence[int],
    sizes: Sequence[int],
    scratch: int,
) -> tuple[Array, Callable[[], list[int]]]:
    """Queue the decoding of files on the device.

    Gives the images' addresses and strides, and a function that waits for their verdicts.
    """
    files, count = table_of(frames), len(frames)
    files[:, 5], files[:, 6] = addresses, sizes
    files[:, :2] = files[:, 6:7] // np.array([_TILE_BYTES, _GROUP_BYTES]) + 1
    tiles, groups, idct, colour, used = lay_end_to_end(files[:, :5])
    table = space.put(files.tobytes() + bytes(4 * count), space.inbox)
    verdicts, tables = table + files.nbytes, scratch + used
    streams = tables + count * _TABLES_BYTES
    tile_records = streams + tiles * _TILE_BYTES
    chunks = tile_records + tiles * _TILE_RECORD_BYTES
    argument = _ARGUMENTS.pack(
        table, verdicts, scratch, tables, tile_records, chunks, streams, count
    )
    for kernel, blocks in (
        (_HEADER, 3 * count),
        (_COUNT, tiles),
        (_MEASURE, count),
        (_UNSTUFF, tiles),
        (_GUESS, groups),
        *[(_REPAIR, groups)] * _REPAIRS,
        (_PLACE, count),
        (_INDEX, groups),
        (_DC, 3 * count),
        (IDCT, idct),
        (_COLOUR, colour),
    ):
        space.launch(kernel, blocks, argument)
    mailbox = space.mailbox.take(4 * count)
    space.driver.copy(mailbox, verdicts, 4 * count, space.stream)
    arrived = space.driver.record(space.stream)

    def wait() -> list[int]:
        arrived.synchronize()
        return memoryview(ctypes.string_at(mailbox, 4 * count)).cast("I").tolist()

    files[:, 7] += files[:, 4] + scratch
    return files[:, 7:11], wait
