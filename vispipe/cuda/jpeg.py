"""Launches kernels/jpeg.cu: a fixed number of launches for any batch of plain JPEGs."""

import ctypes
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from vispipe.cuda.driver import Kernel
from vispipe.cuda.records import Record, aligned, blocks_for, declarations
from vispipe.cuda.workspace import Workspace
from vispipe.decode.arrays import DeviceArray
from vispipe.decode.jpeg import Jpeg, Layout
from vispipe.decode.orientation import TURNS
from vispipe.dtypes import U8
from vispipe.views import View

MAX_FILE_BYTES = 1 << 28  # bit positions are 32-bit numbers
# Why the kernels gave an image up; where several apply, the last one listed is reported.
VERDICTS = ("", "out-of-range coefficients", "damaged", "does not synchronise")
_THREADS, _IDCT_THREADS, _COLOUR_ROWS = 256, 128, 4
_TILE_BYTES, _CHUNK_BITS = 4096, 1024
_GROUP_CHUNKS, _LEAD_CHUNKS = 180, 12  # as many as fit five groups in one multiprocessor
# Together these cap the work that a stream which never synchronises can cause.
_MAX_ROUNDS, _REPAIRS = 96, 2
_TABLES_BYTES, _TILE_RECORD_BYTES, _CHUNK_RECORD_BYTES = 18448, 12, 12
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
    **_integers("component_count", "mcus_across", "mcu_blocks", "blocks", "interval", "segments"),
    **_integers("table_pattern", "table_period"),
    **_integers("top", "left", "rows", "columns"),  # the pixels that are needed
    components=(_COMPONENT, 3),
)
_FILE = Record(
    "File",
    data="u64",
    scratch="u64",
    size="u32",
    scan="u32",
    **_integers("tiles", "first_tile", "first_group", "first_idct", "first_colour", "is_rgb"),
    tables=("i32", 9),
    frame=_FRAME,
)
_ARGUMENTS = Record(
    "Decoding",
    **dict.fromkeys(("files", "verdicts", "tables", "tiles", "chunks", "streams"), "u64"),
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
    "OUT_OF_RANGE": 1,
    "DAMAGED": 2,
    "UNSYNCHRONISED": 3,
}
SOURCE = declarations(_CONSTANTS, _FILE, _ARGUMENTS) + '#include "jpeg.cu"\n'
_COUNT, _PREPARE, _UNSTUFF, _PLACE, _DC, _COLOUR = (
    Kernel(SOURCE, f"jpeg_{name}", _THREADS)
    for name in ("count", "prepare", "unstuff", "place", "dc", "colour")
)
_GUESS, _REPAIR, _INDEX = (
    Kernel(SOURCE, f"jpeg_{name}", _GROUP_CHUNKS + _LEAD_CHUNKS)
    for name in ("guess", "repair", "index")
)
_IDCT = Kernel(SOURCE, "jpeg_idct", _IDCT_THREADS)


class Frame(NamedTuple):
    """All that depends on the header and the View, but not on the data."""

    record: bytes
    blocks: int
    idct_blocks: int
    colour_blocks: int
    scratch_bytes: int
    # The upright image. Only the pixels that the View reads exist, so its corner may not.
    corner: int
    shape: tuple[int, int, int]
    strides: tuple[int, int, int]


def _stored_window(view: View, size: tuple[int, int], turn: int) -> list[tuple[int, int]]:
    """The rows and columns of the file's own pixels that the view reads."""
    first, (swap, *flips) = view.chain()[0], TURNS[turn]
    window = []
    for axis, side, flip in zip((first.rows, first.columns), size, flips, strict=True):
        low, high = (axis.origin + end for end in axis.reach())
        window.append((side - high, side - low) if flip else (low, high))
    return window[::-1] if swap else window


def _needed_blocks(low: int, high: int, factor: int, samples: int) -> tuple[int, int]:
    margin = factor == 2  # doubling blends in the neighbours
    first = max(low // factor - margin, 0) // 8
    return first, min((high - 1) // factor + margin, samples - 1) // 8 + 1 - first


@lru_cache(maxsize=256)
def _table_cycle(layout: Layout) -> tuple[int, int]:
    """Whose Huffman tables each block of an MCU uses, two bits each, and when that repeats.

    Where all components share tables, the bits cannot tell one block of an MCU from another, so a
    decoder's state must not either, or it would never synchronise.
    """
    if len({layout.tables[3 * c + 1 : 3 * c + 3] for c in range(3)}) == 1:
        return 0, 1
    owners = [c for c, (h, v) in enumerate(layout.sampling) for _ in range(h * v)]
    return sum(c << 2 * block for block, c in enumerate(owners)), len(owners)


@lru_cache(maxsize=4096)
def frame(layout: Layout, height: int, width: int, turn: int, interval: int, view: View) -> Frame:
    swap, *flips = TURNS[turn]
    size = (width, height) if swap else (height, width)
    (top, bottom), (left, right) = _stored_window(view, size, turn)
    left, right = left // 8 * 8, aligned(right, 8)
    most_across, most_down = (max(factors) for factors in zip(*layout.sampling, strict=True))
    mcus_across = blocks_for(width, 8 * most_across)
    mcus = mcus_across * blocks_for(height, 8 * most_down)

    components, used, mcu_blocks, idct_blocks = [], 0, 0, 0
    for across, down in layout.sampling:
        wide, tall = most_across // across, most_down // down
        samples = blocks_for(width, wide), blocks_for(height, tall)
        y, rows = _needed_blocks(top, bottom, tall, samples[1])
        x, columns = _needed_blocks(left, right, wide, samples[0])
        fields = (across, down, mcu_blocks, wide, tall, *samples, y, x, rows, columns, idct_blocks)
        components.append(_COMPONENT.pack(used, *fields))
        used += 64 * rows * columns
        mcu_blocks += across * down
        idct_blocks += blocks_for(rows * columns, _IDCT_THREADS)

    rows, columns = bottom - top, right - left
    if len(components) == 1:  # grey is read from its plane, as three equal channels
        components += [_COMPONENT.pack(*[0] * 12, idct_blocks)] * 2
        rgb, corner, plane, colour_blocks = 0, -(top // 8 * 8 * columns + left), 0, 0
    else:
        rgb, corner, plane = used, used - (top * columns + left), rows * columns
        colour_blocks = blocks_for(blocks_for(rows, _COLOUR_ROWS) * columns // 8, _THREADS)
    blocks, interval = mcus * mcu_blocks, min(interval or mcus, mcus)
    segments = blocks_for(mcus, interval)
    positions = used + 3 * plane + 4 * segments
    record = _FRAME.pack(
        *(used + 3 * plane, positions, positions + 4 * blocks, rgb),
        *(len(layout.sampling), mcus_across, mcu_blocks, blocks, interval, segments),
        *(*_table_cycle(layout), top, left, rows, columns, b"".join(components)),
    )

    strides = [1, columns] if swap else [columns, 1]
    for axis, flip in enumerate(flips):
        if flip:
            corner += (size[axis] - 1) * strides[axis]
            strides[axis] *= -1
    scratch_bytes = aligned(positions + 6 * blocks)
    upright = corner, (*size, 3), (strides[0], strides[1], plane)
    return Frame(record, blocks, idct_blocks, colour_blocks, scratch_bytes, *upright)


def scratch_bytes(file: Jpeg, frame: Frame) -> int:
    """An upper bound; the records of tiles and chunks add under an eighth to the stream."""
    return frame.scratch_bytes + (len(file.data) * 9 // 8 & -16) + _TABLES_BYTES + 3 * _TILE_BYTES


def decode(
    space: Workspace,
    files: Sequence[Jpeg],
    frames: Sequence[Frame],
    addresses: Sequence[int],
    scratch: int,
) -> tuple[list[DeviceArray], Callable[[], list[int]]]:
    """Queue the decoding of files that are on the device. Also gives a wait for their verdicts."""
    rows, images = [], []
    tiles = groups = idct = colour = 0
    for file, frame, address in zip(files, frames, addresses, strict=True):
        size, scan = len(file.data), file.scan
        own_tiles = (size - (scan & -16)) // _TILE_BYTES + 1
        rows.append(
            _FILE.pack(
                *(address, scratch, size, scan, own_tiles, tiles, groups, idct, colour),
                *(file.is_rgb, *file.tables, frame.record),
            )
        )
        images.append(DeviceArray(scratch + frame.corner, frame.shape, frame.strides, U8))
        scratch += frame.scratch_bytes
        tiles += own_tiles
        groups += (size - scan) // _GROUP_BYTES + 1
        idct += frame.idct_blocks
        colour += frame.colour_blocks

    count = len(rows)
    table = space.put(b"".join([*rows, bytes(4 * count)]), space.inbox)
    verdicts = table + count * _FILE.size
    streams = scratch + count * _TABLES_BYTES
    tile_records = streams + tiles * _TILE_BYTES
    chunks = tile_records + tiles * _TILE_RECORD_BYTES
    argument = _ARGUMENTS.pack(table, verdicts, scratch, tile_records, chunks, streams, count)
    for kernel, blocks in (
        (_COUNT, tiles),
        (_PREPARE, 4 * count),
        (_UNSTUFF, tiles),
        (_GUESS, groups),
        *[(_REPAIR, groups)] * _REPAIRS,
        (_PLACE, count),
        (_INDEX, groups),
        (_DC, 3 * count),
        (_IDCT, idct),
        (_COLOUR, colour),
    ):
        space.launch(kernel, blocks, argument)
    mailbox = space.mailbox.take(4 * count)
    space.driver.copy(mailbox, verdicts, 4 * count, space.stream)
    arrived = space.driver.record(space.stream)

    def wait() -> list[int]:
        arrived.synchronize()
        return memoryview(ctypes.string_at(mailbox, 4 * count)).cast("I").tolist()

    return images, wait
