"""The C++ extension, which the bindings in native/ define. Images are rows x columns x 3.

`cells` are those of a Table. An address is trusted, so its memory must be kept alive.
"""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

from vispipe.base.dtypes import Array

COLUMNS: list[str]
FILTERS: list[str]
RESIZE_KERNELS: list[tuple[str, int]]
SEQUENTIAL_DECODER: GpuDecoder
PROGRESSIVE_DECODER: GpuDecoder
PNG_DECODER: GpuDecoder
# The traits of a video packet, which native/formats/packets.h explains.
PACKET_BROKEN: int
PACKET_DISPENSABLE: int
PACKET_FRESH: int
PACKET_PARAMETERS: int
PACKET_UNUSUAL: int
PACKET_FRAMELESS: int
PACKET_PACKED: int
PACKET_LEADING: int
PACKET_LAYER: int

class Kind(Enum):
    _value_: int
    OTHER = ...
    DEVICE_PIXELS = ...
    HOST_PIXELS = ...
    OTHER_FILE = ...
    PNG = ...
    SEQUENTIAL_JPEG = ...
    PROGRESSIVE_JPEG = ...
    LOSSLESS_JPEG = ...
    UNUSUAL_JPEG = ...
    CMYK_JPEG = ...
    DEEP_JPEG = ...
    SHORT_JPEG = ...
    LONG_JPEG = ...
    ARITHMETIC_JPEG = ...
    SEVERAL_SCANS_JPEG = ...
    INCOMPLETE_JPEG = ...
    PLANES = ...

class GpuDecoder:
    """The host's part of a decoder on the GPU. It takes only rows of its own Kind."""

    @property
    def kernels(self) -> list[tuple[str, int]]: ...
    @property
    def status_names(self) -> list[str]: ...
    def scratch_bytes(self, cells: Array, rows: Sequence[int]) -> list[int]: ...
    def pack(
        self,
        cells: Array,
        rows: Sequence[int],
        uploads: Sequence[int],
        scratch: int,
        places: Array,
        reserve: Callable[[int], tuple[int, int]],
    ) -> tuple[bytes, list[int], int, int]:
        """Write the decoder's records and `places`.

        Return the argument and blocks of its kernels, the end of its scratch memory, and the
        host's address of the statuses, or zero.
        """

def read_files(names: list[str], most_bytes: int, threads: int) -> list[bytes | None]:
    """Return each file's content, or None if it is empty, too large or cannot simply be read."""

def copy_spans(spans: Array) -> list[bytes]:
    """Return the bytes at each address and length."""

def probe(
    cells: Array,
    contents: list[Any],
    metadata: int,
    background: int,
    max_pixels: int,
    threads: int,
) -> tuple[list[int], object]:
    """Fill the rows of common files and of RGB arrays. A row with a span needs no content.

    Return the rows with no size or a doubtful one, and the owner of what the others point to.
    """

def use_libdeflate(addresses: Sequence[int]) -> None:
    """Give the functions of `Libdeflate` in native/formats/png.h. PNGs are read with them."""

def decode_png(file: bytes, background: int) -> Array | None:
    """Return a common PNG's RGB as it is stored, and None for a rare or a damaged one."""

def address_of(array: Array) -> int:
    """Return where a contiguous array starts, in a tenth of the time that its `ctypes` takes."""

def describe(cells: Array, row: int, pixels: Array) -> None:
    """Point a row at its decoded pixels."""

def orientation(exif: bytes | memoryview, xmp: bytes | memoryview) -> int:
    """Return 1 to 8. As in Pillow, XMP counts when EXIF is silent; other damage is ignored."""

def torchvision_orientation(file: bytes) -> int:
    """Return the orientation by which torchvision turns a JPEG or a PNG, and else 1."""

def arrow_bytes(capsule: Any) -> Array:
    """Return the values of an Arrow array of bytes, or of fixed lists of them, with no copy."""

def resample(pixels: Array, views: int, count: int, threads: int = 1) -> list[Array]:
    """Return the resized images that the view records at an address make of some pixels."""

def write_resized(
    pixels: Array, views: int, count: int, threads: int, is_bgr: bool, tables: Array, target: Array
) -> tuple[float, float]:
    """Do `resample` and then `look_up` with one release of the lock. Return the seconds of each."""

def join_views(cells: Array, own_cells: Array, places: Array, counts: Sequence[int]) -> object:
    """Give each image the views of so many crops, and return the owner of their records."""

def look_up(pixels: Array, tables: Array, target: Array) -> None:
    """Write each byte's entry in its channel's table (3 x 256) to the same place in `target`.

    Both arrays may have any strides, and further axes before the rows.
    """

def interpolate(pixels: Array, view: Array, levels: Array, blur: Array, target: Array) -> None:
    """Fill the f32 planes of `target` with what a `FloatView` makes of the levels' values."""

def warp(pixels: Array, record: Array, target: Array, is_plain: bool = False) -> None:
    """Fill the 8-bit `target` with what a `Warp` makes of some pixels.

    `is_plain` makes each pixel alone as a kernel does, for tests.
    """

def use_vectors(wanted: bool) -> bool:
    """Choose the vector code or the portable code, for tests; return whether the first runs."""

def resize_scratch_bytes(cells: Array, rows: Sequence[int], are_lasting: bool) -> list[int]:
    """Return what the GPU's resize needs for each row."""

def pack_resizes(
    cells: Array,
    rows: Sequence[int],
    places: Array,
    are_lasting: bool,
    scratch: int,
    resized: Array,
    reserve: Callable[[int], tuple[int, int]],
    take: Callable[[int], int],
) -> list[tuple[bytes, list[int]]]:
    """Write the resize's records and `resized`. Return the argument and blocks for each level."""

def spans_of(cells: Array, rows: Sequence[int]) -> bytes:
    """Return the address and the length of each row's memory on the host, as pairs of int64."""

def lay_out(spans: bytes, start: int) -> list[int]:
    """Return the addresses of spans that are laid end to end from `start`, and then their end."""

def upload(
    spans: bytes,
    start: int,
    size: int,
    staged: int,
    target: int,
    copy: int,
    stream: int,
    threads: int,
) -> int:
    """Gather a part of that layout and queue it through cuMemcpyAsync. Return its status."""

def launch(
    launcher: int, grids: Sequence[tuple[int, int, int]], argument: bytes, stream: int
) -> int:
    """Call cuLaunchKernel for each function, blocks and threads. Return its status."""

def shared_reference(owner: Any) -> Any:
    """Return a capsule that keeps an object alive, as do the arrays that are lent with it."""

def to_dlpack(
    address: int,
    shape: Sequence[int],
    type_code: int,
    item_bytes: int,
    device_type: int,
    device: int,
    owner: Any,
) -> Any:
    """Return a DLPack capsule of a dense array, whose `owner` is a `shared_reference`."""

def inspect_packet(packet: Any, codec: str, prefix: int) -> tuple[int, bytes]:
    """Return a video packet's traits, and the bytes with which it sets the pictures' format.

    `prefix` is the size of the length before each NAL unit, or zero if start codes divide them.
    """

def planes_to_rgb(record: Array) -> Array:
    """Return the RGB of the planes that a `Frame` of kernels/video/planes.cuh describes."""

def map_tones(
    signal: Array, light: Array, matrix: Array, levels: Array, knee: float, rgb: Array
) -> None:
    """Fill `rgb` (u8) from `signal` (u16), both [rows, columns, 3]. See native/cpu/tone_map.h."""
