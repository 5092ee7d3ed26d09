"""Launches kernels/jpeg.cu: a fixed number of launches for any batch of plain JPEGs."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vispipe.backends.cuda.driver import Kernel
from vispipe.backends.cuda.records import Record, aligned, blocks_for, declarations, lay_end_to_end
from vispipe.backends.cuda.resample import Window
from vispipe.backends.cuda.workspace import Workspace
from vispipe.base.dtypes import Array
from vispipe.decode.jpeg import MAX_SEGMENTS, UNUSUAL
from vispipe.decode.orientation import TURNS
from vispipe.geometry.many import choose, greater, lesser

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
_UNITS = np.array([_TILE_BYTES, _GROUP_BYTES])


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


# For each of a turn's three properties, a bit for each orientation that has it.
_TURN_MASKS = [sum(does[i] << turn for turn, does in TURNS.items()) for i in range(3)]


def pack_frame(
    height: int, width: int, sampling: int, turn: int, window: Window, count: int
) -> tuple[list[bytes], int, int]:
    """All that depends on the frame headers and Views of `count` files, but not on their data.

    `window` is what is needed of the upright image. Gives the records, the 8x8 blocks, and the
    scratch memory less what grows with the file: see `stream_bytes`.
    """
    swap, *flips = (mask >> turn & 1 for mask in _TURN_MASKS)
    flip_y, flip_x = choose(swap, flips[1], flips[0]), choose(swap, flips[0], flips[1])
    top, bottom, left, right = (choose(swap, window[i ^ 2], window[i]) for i in range(4))
    top, rows = choose(flip_y, height - bottom, top), bottom - top
    left, right = choose(flip_x, width - right, left) & -8, choose(flip_x, width - left, right)
    columns = aligned(right, 8) - left

    factors = [(sampling >> 8 * c + 4 & 15, sampling >> 8 * c & 15) for c in range(3)]
    most_across, most_down = (greater(a, greater(b, c)) for a, b, c in zip(*factors, strict=True))
    components: list[Any] = []
    used = idct_blocks = mcu_blocks = 0
    for across, down in factors:  # a grey file's other two components have no blocks
        widening, heightening = most_across // greater(across, 1), most_down // greater(down, 1)
        own_width, x, own_columns = _needed_blocks(left, columns, widening, width)
        own_height, y, own_rows = _needed_blocks(top, rows, heightening, height)
        components += used, across, down, mcu_blocks, widening, heightening, own_width, own_height
        components += y, x, own_rows, own_columns, idct_blocks
        needed = own_rows * own_columns * (across > 0)
        used, mcu_blocks = used + 64 * needed, mcu_blocks + across * down
        idct_blocks = idct_blocks + blocks_for(needed, _IDCT_THREADS)

    # Grey is read from its plane, as three equal channels.
    is_colour = sampling > 0xFF
    plane = rows * columns * is_colour
    colour_blocks = blocks_for(blocks_for(rows, _COLOUR_ROWS) * columns // 8, _THREADS) * is_colour
    corner = choose(is_colour, used - top * columns, -(top & -8) * columns) - left
    corner = corner + flip_y * (height - 1) * columns + flip_x * (width - 1)
    y_stride, x_stride = columns * (1 - 2 * flip_y), 1 - 2 * flip_x

    mcus_across = blocks_for(width, 8 * most_across)
    mcus = mcus_across * blocks_for(height, 8 * most_down)
    blocks, segment_ends = mcus * mcu_blocks, used + 3 * plane
    positions = segment_ends + 4 * mcus
    own = aligned(positions + 6 * blocks)
    fields = [
        *(0, 0, idct_blocks, colour_blocks, own, 0, 0, corner),
        *(choose(swap, x_stride, y_stride), choose(swap, y_stride, x_stride), plane),
        *(segment_ends, positions, positions + 4 * blocks, used),
        *(1 + 2 * is_colour, mcus_across, mcu_blocks, blocks, top, left, rows, columns),
        *components,
    ]
    return _FILE.pack_each(fields, count), blocks, own + _TABLES_BYTES + 3 * _TILE_BYTES


def _needed_blocks(low: int, length: int, factor: int, side: int) -> tuple[int, int, int]:
    """Along one axis of a component: its samples, its first needed block, and how many."""
    samples, margin = blocks_for(side, factor), factor == 2  # doubling blends in the neighbours
    first = greater(low // factor - margin, 0) >> 3
    last = lesser((low + length - 1) // factor + margin, samples - 1) >> 3
    return samples, first, last + 1 - first


def stream_bytes(file_bytes: int) -> int:
    """A bound on the scratch memory for the stream, and the records of its tiles and chunks."""
    return file_bytes + file_bytes // 8


def decode(
    space: Workspace, frames: Sequence[bytes], uploads: Sequence[tuple[int, int]], scratch: int
) -> tuple[Array, int, Callable[[], list[int]]]:
    """Queue the decoding of files on the device, each given by its address and size.

    Gives the images' addresses and strides, the end of the scratch memory that it takes, and a
    function that waits for the verdicts.
    """
    files, count = _FILE.table(frames), len(frames)
    files[:, 5], files[:, 6] = zip(*uploads, strict=True)
    files[:, :2] = files[:, 6:7] // _UNITS + 1
    tiles, groups, idct, colour, used = lay_end_to_end(files[:, :5])
    table = space.put(files.tobytes() + bytes(4 * count), space.inbox)
    verdicts, tables = table + files.nbytes, scratch + used
    streams = tables + count * _TABLES_BYTES
    tile_records = streams + tiles * _TILE_BYTES
    chunks = tile_records + tiles * _TILE_RECORD_BYTES
    argument = _ARGUMENTS.pack(
        table, verdicts, scratch, tables, tile_records, chunks, streams, count
    )
    space.launch(
        argument,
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
    )
    mailbox = space.mailbox.take(4 * count)
    space.driver.copy(mailbox, verdicts, 4 * count, space.stream)
    arrived = space.driver.record(space.stream)

    def wait() -> list[int]:
        arrived.synchronize()
        return memoryview(ctypes.string_at(mailbox, 4 * count)).cast("I").tolist()

    files[:, 7] += files[:, 4] + scratch
    return files[:, 7:11], aligned(chunks + groups * _GROUP_CHUNKS * _CHUNK_RECORD_BYTES), wait
