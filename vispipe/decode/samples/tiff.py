"""Reads a TIFF of any number of bands. tifffile parses its tags, and decodes its rarer codings."""

import itertools
import json
import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from vispipe.base import _native
from vispipe.base.dtypes import BOOL, I64, U8, Array, DType
from vispipe.base.errors import InputError
from vispipe.base.pixel_format import MAX_BANDS
from vispipe.base.threads import checkpoint, spare_threads
from vispipe.config.model import Input
from vispipe.decode.image import png  # noqa: F401 (it gives native code the inflater)
from vispipe.decode.image.codecs import LIBZSTD
from vispipe.decode.image.other_formats.tiff import CAMERA_RAW, YCBCR, stated_orientation
from vispipe.decode.image.pillow import modes
from vispipe.decode.image.stored import decoding
from vispipe.decode.samples.stored import File, StoredSamples, span_of, stream_of
from vispipe.inputs import orientation

_SUB_IMAGES = 330  # a tag
_ZSTD = 50000  # a compression
_SPARE_SEGMENT_BYTES = 1 << 26
_MAX_GAP_BYTES = 1 << 16
_MAX_PAGES = 1 << 16
_SAVE_AS_BANDS = "save it with its bands as samples, such as by tifffile's planarconfig"


class _Page(NamedTuple):
    """A page of a file that has been closed."""

    tags: Any  # tifffile's TiffPage
    decode: Callable[..., Any]  # its decoder of one strip or tile


def open_samples(file: File, policy: Input) -> StoredSamples:
    try:
        import tifffile
    except ImportError:
        raise InputError(
            'with [input] samples = "keep", TIFF needs tifffile; install the extra [tiff]'
        ) from None
    with decoding("TIFF"), stream_of(file) as stream, tifffile.TiffFile(stream, name="") as tiff:
        pages = _like_pages(tiff)
        first = pages[0]
        axis = _axis_of_pages(tiff, pages, policy)
        for page in pages:
            _check(page)
        stated = stated_orientation(first.tags.valueof)
        # To make a decoder, tifffile may read the file.
        closed = [_Page(page, page.decode) for page in pages]
    separate, _, height, width, interleaved = first.shaped
    shape = height, width, separate * interleaved
    read = partial(_read_page, file, closed[0])
    if axis:
        shape = (height, width, len(pages)) if axis == "bands" else (len(pages), height, width)
        read = partial(_read_pages, file, closed, axis == "bands")
    turn = orientation.of_file(b"", "TIFF", stated, policy)
    return StoredSamples(
        "TIFF", *shape, _type_of(first), read, turn, separate > 1 or axis == "bands"
    )


def _like_pages(tiff: Any) -> list[Any]:
    """Return the first page and, if that has one band, the later ones of its size and type."""
    if not tiff.pages:
        raise InputError("cannot read the TIFF header: it has no page, or is truncated")
    first = tiff.pages.first
    if first.photometric in CAMERA_RAW or (first.is_reduced and _SUB_IMAGES in first.tags):
        raise modes.unsupported("camera raw")
    pages = [first]
    if first.samplesperpixel == 1:
        for page in itertools.islice(tiff.pages, 1, _MAX_PAGES):
            page = page.aspage()
            if (page.shaped, page.dtype) == (first.shaped, first.dtype) and not page.is_mask:
                pages.append(page)
    return pages


def _axis_of_pages(tiff: Any, pages: list[Any], policy: Input) -> str | None:
    """Return whether the pages are "bands" or "rows", or None if the first is the whole image."""
    first = pages[0]
    count = len(pages)
    if first.samplesperpixel > 1:
        return None
    # ImageJ, OME and tifffile say what they have written.
    lengths = re.findall(r'(?:\bSize[CZT]="|\n(?:channels|slices|frames)=)(\d+)', first.description)
    channels = re.search(r'(?:\bSizeC="|\nchannels=)(\d+)', first.description)
    axes = None
    if first.shaped_description and first.shaped_description.startswith("{"):
        described = json.loads(first.shaped_description)
        lengths = described["shape"][:-2] if count > 1 or "truncated" in described else []
        axes = described.get("axes", "")
    stacked = [length for length in map(int, lengths) if length > 1]
    if stacked and stacked != [count]:
        sizes = " x ".join(map(str, stacked))
        raise InputError(
            f"the TIFF describes a stack of {sizes} planes, and has {count:,} page(s); "
            f"{_SAVE_AS_BANDS}"
        )
    if count == 1:
        return None
    is_named = (channels and int(channels[1]) == count) or axes in ("CYX", "SYX")
    if is_named or policy.layout == "chw":
        return "bands"
    # Unless it is told more, tifffile writes any array of three axes as pages along the first.
    if axes == "" and stacked:
        height, width = first.shaped[2:4]
        if 2 * count <= min(height, width):
            return "bands"
        if 2 * width <= min(count, height):
            return "rows"
    raise InputError(
        f"the TIFF has {count:,} pages of one size, and does not say whether those are bands; "
        f'if they are, set [input] layout = "chw", or {_SAVE_AS_BANDS}'
    )


def _check(page: Any) -> None:
    """Raise InputError for a page whose samples cannot be read rightly, or within the limits."""
    separate, depth, height, width, interleaved = page.shaped
    if page.dtype is None:
        raise modes.unsupported(f"TIFF with samples of {page.bitspersample} bits in this format")
    if depth > 1:
        raise InputError(f"the TIFF is a volume of {depth:,} slices; {_SAVE_AS_BANDS}")
    if separate > MAX_BANDS:
        raise InputError(f"it has {separate:,} bands; the limit is {MAX_BANDS:,}")
    rows, columns = _segment_size(page)
    if min(rows, columns) <= 0:
        raise InputError("cannot read the TIFF header: its strips or tiles are empty")
    # Each tile is decoded whole.
    spare_pixels = _SPARE_SEGMENT_BYTES // (interleaved * page.dtype.itemsize)
    if max(rows, height) * max(columns, width) > 4 * height * width + spare_pixels:
        raise InputError("the TIFF's tiles are far larger than its image")
    count = separate * -(-height // rows) * -(-width // columns)
    if min(len(page.dataoffsets), len(page.databytecounts)) < count:
        raise InputError("cannot read the TIFF header: it lacks some of its strips or tiles")


def _segment_size(page: Any) -> tuple[int, int]:
    """Return the height and the width of a page's strips or tiles."""
    if page.is_tiled:
        return page.tilelength, page.tilewidth
    return min(page.rowsperstrip, page.imagelength), page.imagewidth


def _read_page(file: File, page: _Page, wanted: Sequence[int]) -> Array:
    """Return [rows, columns, bands]: those that are wanted of a planar page, or else all."""
    is_planar = page.tags.shaped[0] > 1
    planes = wanted if is_planar else [0]
    samples = _new_planes(page, len(planes))
    _decode_planes(file, page, planes, samples)
    return samples[..., 0].transpose(1, 2, 0) if is_planar else np.asarray(samples[0])


def _read_pages(file: File, pages: list[_Page], are_bands: bool, wanted: Sequence[int]) -> Array:
    """Return [rows, columns, bands]. Each page is a band, of which some are wanted, or a row."""
    chosen = [pages[band] for band in wanted] if are_bands else pages
    samples = _new_planes(pages[0], len(chosen))
    for page, target in zip(chosen, samples, strict=True):
        _decode_planes(file, page, [0], target[None])
    return samples[..., 0].transpose(1, 2, 0) if are_bands else samples[..., 0]


def _new_planes(page: _Page, count: int) -> Array:
    """Return memory for [planes, rows, columns, interleaved bands]."""
    return np.empty((count, *page.tags.shaped[2:]), _type_of(page.tags))


def _type_of(page: Any) -> DType:
    dtype: DType = page.dtype
    return U8 if dtype == BOOL else dtype


def _decode_planes(file: File, page: _Page, planes: Sequence[int], target: Array) -> None:
    """Fill [planes, rows, columns, interleaved bands], and read only those parts of the file."""
    tags = page.tags
    rows, columns = _segment_size(tags)
    down, across = -(-target.shape[1] // rows), -(-target.shape[2] // columns)
    places, tops, lefts = np.indices((len(planes), down, across)).reshape(3, -1)
    numbers = (np.take(planes, places) * down + tops) * across + lefts
    offsets = np.array(tags.dataoffsets, I64)[numbers]
    lengths = np.array(tags.databytecounts, I64)[numbers]
    # This is `Segment` in native/samples/tiff_segments.h.
    segments = np.column_stack([offsets, lengths, places, tops * rows, lefts * columns])
    present = np.flatnonzero((offsets > 0) & (lengths > 0))
    if len(present) < len(segments):  # GDAL leaves out those that have no data
        target[...] = tags.nodata
    present = present[np.argsort(offsets[present], kind="stable")]
    # Other bands' tiles may lie between these, and are passed over.
    gaps = offsets[present[1:]] - (offsets + lengths)[present[:-1]]
    for group in np.split(present, np.flatnonzero(gaps > _MAX_GAP_BYTES) + 1):
        checkpoint()
        if len(group):
            _decode_segments(file, page, segments[group], numbers[group], target)


@cache
def _unzstd() -> int:
    """Return the address of the function that tifffile itself would call, or else 0."""
    return LIBZSTD.addresses()[0]


def _decode_segments(
    file: File, page: _Page, segments: Array, numbers: Array, target: Array
) -> None:
    """Decode segments [n, 5] that lie close together, given their `numbers` [n] in the page."""
    tags = page.tags
    rows, columns = _segment_size(tags)
    offsets, lengths = segments[:, 0], segments[:, 1]
    start, stop = int(offsets[0]), int((offsets + lengths).max())
    data = span_of(file, start, stop)
    offsets -= start
    np.minimum(lengths, len(data) - offsets, out=lengths)  # some writers overstate the last

    is_plain = tags.bitspersample == 8 * target.itemsize and tags.fillorder == 1
    if is_plain and tags.photometric != YCBCR:
        is_big_endian = tags.parent.byteorder == ">"
        coding = [tags.compression, tags.predictor, is_big_endian, tags.is_tiled, rows, columns]
        shared = np.array(coding, I64)
        unzstd = _unzstd() if tags.compression == _ZSTD else 0
        if _native.decode_tiff_segments(data, shared, segments, target, unzstd, spare_threads()):
            return
    if len(data) != stop - start:
        raise InputError("the TIFF data is truncated")
    tables = {"jpegtables": tags.jpegtables, "jpegheader": tags.jpegheader}
    for number, (offset, length, plane, top, left) in zip(
        numbers.tolist(), segments.tolist(), strict=True
    ):
        checkpoint()
        segment, _, _ = page.decode(bytes(data[offset : offset + length]), number, **tables)
        part = target[plane, top : top + rows, left : left + columns]
        shown = segment[0, : len(part), : part.shape[1]]
        if shown.shape != part.shape:
            raise InputError("the TIFF data is truncated")
        part[...] = shown
