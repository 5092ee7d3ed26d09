"""The C++ extension, which the bindings in native/python/ define.

These parameters mean the same throughout:

- `pixels` is one image, u8 [height, width, 3], with any strides.
- `cells` is a Table's, i64 [images, len(COLUMNS)], and `rows` are indices of its table rows.
- `places` on the GPU is i64 [len(rows), 4]: the address of each image's first pixel, and the bytes
  to its next pixel row, column and channel.
- `reserve` takes a size in bytes, and gives the addresses on the host and on the GPU of memory
  that will be uploaded.

An address is trusted, so its memory must be kept alive.
"""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, TypeVar

from vispipe.base.dtypes import Array

_Content = TypeVar("_Content")  # bytes and arrays are read, and anything else is passed over

COLUMNS: list[str]
FILTERS: list[str]
RESIZE_KERNELS: list[tuple[str, int]]
SAMPLE_THREADS: int
SEQUENTIAL_DECODER: GpuDecoder
PROGRESSIVE_DECODER: GpuDecoder
PNG_DECODER: GpuDecoder
WEBP_DECODER: GpuDecoder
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
    LOSSY_WEBP = ...

class GpuDecoder:
    """The host's part of a decoder on the GPU. It takes only table rows of its own Kind."""

    @property
    def kernels(self) -> list[tuple[str, int]]: ...
    @property
    def status_names(self) -> list[str]: ...
    def scratch_bytes(self, cells: Array, rows: Sequence[int]) -> list[int]:
        """Return the bytes of GPU memory that decoding each table row needs."""
    def pack(
        self,
        cells: Array,
        rows: Sequence[int],
        uploads: Sequence[int],
        scratch: int,
        places: Array,
        reserve: Callable[[int], tuple[int, int]],
    ) -> tuple[bytes, list[int], int, int]:
        """Write the decoder's records, and fill `places` with where it will put the images.

        `uploads` has each file's address on the GPU. Return (the kernels' argument, the blocks of
        each kernel, the end of its scratch memory, the host's address of the statuses or zero).
        """

def read_files(names: list[str], most_bytes: int, threads: int) -> list[bytes | None]:
    """Return each file's content, or None if it is empty, too large or cannot simply be read."""

def file_stamps(names: list[str]) -> list[tuple[int, int] | None]:
    """Return each file's size and its `st_mtime_ns`, or None if they cannot simply be had."""

def copy_spans(spans: Array) -> list[bytes]:
    """Return a copy of the bytes of each span. `spans` is i64 [n, 2]: address and length."""

def probe(
    cells: Array,
    contents: list[_Content],
    metadata: int,
    background: int,
    max_pixels: int,
    threads: int,
) -> tuple[list[int], object]:
    """Fill the table rows of common files and of RGB arrays. One with a span needs no content.

    Return (the table rows with no size or a doubtful one, the owner of what the others point to).
    """

def use_libdeflate(addresses: Sequence[int]) -> None:
    """Give the functions of `Libdeflate` in native/formats/png.h. PNGs are read with them."""

def decode_png(file: bytes, background: int) -> Array | None:
    """Return u8 [height, width, 3] in the stored orientation; None for a rare or damaged PNG."""

def use_codecs(libwebp: Sequence[int], libavif: Sequence[int]) -> None:
    """Give the functions of `Libwebp` and `Libavif` in native/codecs/libraries.h."""

def decode_common(
    file: bytes, metadata: int, max_pixels: int, threads: int
) -> tuple[Array, int] | None:
    """Return (u8 [height, width, 1, 3 or 4] as it is stored, the orientation to apply).

    Return None for all but a common and valid WebP, AVIF, GIF or TIFF of at most `max_pixels`.
    """

def resample_in_bands(pixels: Array, views: int, count: int, threads: int) -> list[Array]:
    """Return what `resample` does. The threads share the rows of each resized image."""

def address_of(array: Array) -> int:
    """Return where a contiguous array starts, in a tenth of the time that its `ctypes` takes."""

def describe(cells: Array, row: int, pixels: Array) -> None:
    """Point a table row at its decoded pixels."""

def orientation(exif: bytes | memoryview, xmp: bytes | memoryview) -> int:
    """Return 1 to 8. As in Pillow, XMP counts when EXIF is silent; other damage is ignored."""

def torchvision_orientation(file: bytes) -> int:
    """Return the orientation by which torchvision turns a JPEG or a PNG, and else 1."""

def arrow_bytes(capsule: Any) -> Array:
    """Return u8 [n], a view of an Arrow array of bytes or of fixed lists of them."""

def resample(pixels: Array, views: int, count: int, threads: int = 1) -> list[Array]:
    """Return the resized images, each u8 [height, width, 3].

    `views` is the address of `count` view records.
    """

def write_resized(
    pixels: Array, views: int, count: int, threads: int, is_bgr: bool, tables: Array, target: Array
) -> tuple[float, float]:
    """Do `resample` and then `look_up` with one release of the GIL. Return the seconds of each.

    `tables` is [3, 256], and `target` is [resized images, height, width, 3 or 1] of the same type.
    """

def join_views(cells: Array, own_cells: Array, places: Array, counts: Sequence[int]) -> object:
    """Give each image the views of its crops, and return the owner of their records.

    `counts` [images] has each image's number of crops. `own_cells` are the crops' table rows, and
    `places` is i64 [crops, 3]: each one's top, left, and the address of its `Warp` or zero.
    """

def look_up(pixels: Array, tables: Array, target: Array) -> None:
    """Write each byte's entry in its channel's table to the same position in `target`.

    `pixels` is u8 [..., height, width, 3], and `target` has that shape. Both may have any strides.
    `tables` is [3, 256], of the target's type.
    """

def interpolate(pixels: Array, view: Array, levels: Array, blur: Array, target: Array) -> None:
    """Resize in floats, into `target`, f32 [height, width, 3], which is stored plane by plane.

    `view` is a `FloatView`, i64 [15]. `levels` is f32 [3, 256], the value of each byte in each
    channel. `blur` is a kernel, f32 [height, width], that is applied first.
    """

def warp(pixels: Array, record: Array, target: Array, is_plain: bool = False) -> None:
    """Fill `target`, u8 [height, width, 3], by the `Warp` in `record`, i64 [16].

    `is_plain` makes each pixel alone as a kernel does, for tests.
    """

def use_vectors(wanted: bool) -> bool:
    """Choose the vector code or the portable code, for tests; return whether the first runs."""

def resize_scratch_bytes(cells: Array, rows: Sequence[int], are_lasting: bool) -> list[int]:
    """Return the bytes of GPU memory that resizing each table row needs."""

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
    """Write the resize's records for the images at `places`, and fill `resized`.

    `resized` is i64 [images, most resized images of one, 4], with entries like those of `places`.
    Return (the kernels' argument, the blocks of each kernel) for each level of the views' chains.
    """

def jpeg_index_costs(cells: Array, rows: Sequence[int], costs: Array) -> None:
    """Fill `costs`, i64 [rows, 4], for table rows that are progressive JPEGs.

    Three columns are nanoseconds: for one core to index all of a file's scans, for it to index the
    longest, and for the GPU to index all. The last has the bytes of the host's index.
    """

def index_jpegs(cells: Array, rows: Sequence[int], target: Array, threads: int) -> None:
    """Write the indexes of some progressive JPEGs end to end in `target`, u8 [their bytes]."""

def spans_of(cells: Array, rows: Sequence[int]) -> bytes:
    """Return the address and the length of each table row's host memory, as pairs of i64."""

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
    launcher: int, grids: Sequence[tuple[int, int, int, int]], argument: bytes, stream: int
) -> int:
    """Call cuLaunchKernel for each function, blocks, threads and shared bytes. Return a status."""

def resample_samples(
    cells: Array, row: int, pixels: Array, views: int, count: int, threads: int
) -> list[Array]:
    """Work as `resample` does, on samples [height, width, bands] of a table row's pixel format."""

def describe_samples(cells: Array, row: int, pixels: Array) -> None:
    """Fill in where a table row's samples [height, width, bands] are in the host's memory."""

def sample_needs(cells: Array, rows: Sequence[int], is_on_gpu: bool) -> tuple[list[int], list[int]]:
    """Return each table row's bytes of kept samples: between passes, and in its resized images."""

class ResidentTables:
    """Where on a GPU the filters' tables lie that `pack_passes` has sent there."""

def pack_passes(
    cells: Array,
    rows: Sequence[int],
    places: Array,
    interleaves: bool,
    scratch: int,
    resized: Array,
    reserve: Callable[[int], tuple[int, int]],
    take: Callable[[int], int],
    resident: ResidentTables,
    reserve_table: Callable[[int], tuple[int, int]],
) -> list[tuple[bytes, bool, int]]:
    """Work as `pack_resizes` does, for kept samples. `take` is called once, for all the rows.

    Return each launch's argument, whether its passes are fused, and its blocks.
    """

def decode_tiff_segments(
    file: Any, coding: Array, segments: Array, target: Array, unzstd: int, threads: int
) -> bool:
    """Fill dense [planes, height, width, bands] from strips or tiles. Return whether it could.

    `coding` is i64 [6] and `segments` i64 [n, 5]: see native/samples/tiff_segments.h.
    `unzstd` is the address of ZSTD_decompress, or 0.
    """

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
    """Return u8 [height, width, 3] for the i64 fields of a `Frame` (kernels/video/planes.cuh)."""

def map_tones(
    signal: Array, light: Array, matrix: Array, levels: Array, knee: float, rgb: Array
) -> None:
    """Fill `rgb` (u8) from `signal` (u16), both [height, width, 3].

    `light` is f32 [65536], `matrix` f32 [3, 3] and `levels` u8 [8192]: see native/cpu/tone_map.h.
    """
