"""The probe step: reads a batch's files, and fills its table from their headers alone.

Native code does the common inputs all at once, and names the table rows that it leaves to Python.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import Image

from vispipe.base import _native
from vispipe.base._native import Kind
from vispipe.base.dtypes import U8
from vispipe.base.errors import InputError, attempt
from vispipe.base.files import KEPT_FILE_BYTES, read_file
from vispipe.base.table import Table, columns
from vispipe.base.threads import Workers
from vispipe.base.timings import Timings
from vispipe.config.model import Input
from vispipe.decode import tiff_pages
from vispipe.decode.image import alpha, pictures, png
from vispipe.decode.image.pillow import pil_images, pil_memory
from vispipe.decode.samples import probe as samples
from vispipe.decode.video.clips import Clip
from vispipe.inputs import orientation, planes
from vispipe.inputs.arranged import Arranged
from vispipe.inputs.arrays import DeviceArray, Tensor
from vispipe.inputs.columns import Files
from vispipe.inputs.items import (
    PATHS,
    Content,
    OneImagePath,
    UnusableType,
    are_files,
    check_arranged,
    check_image_array,
    explained,
)
from vispipe.inputs.planes import Planes
from vispipe.inputs.stacks import ClipFrames

_DESCRIBED = columns("kind", "channel_stride")
_TIFF_STARTS = b"IM"


@dataclass
class _LargeFile(os.PathLike[str]):
    """A file whose header has been read, and whose bytes have been let go."""

    path: str
    size: tuple[int, int]

    def __fspath__(self) -> str:
        return self.path


def native_policy(policy: Input) -> tuple[int, int, int]:
    """Return the arguments through which the native probe follows `[input]`."""
    return orientation.counted(policy), png.background(policy), min(policy.max_pixels, 1 << 62)


def probe(
    given: Sequence[Content] | ClipFrames, policy: Input, workers: Workers, timings: Timings
) -> Table:
    """Return a table with each image's kind and upright size, or its error."""
    if isinstance(given, ClipFrames):
        return given.repeated(probe(given.distinct, policy, workers, timings))
    if policy.samples == "keep":
        return samples.probe(given, policy, workers, timings)
    contents = given
    if not are_files(given) and set(map(type, given)) != {DeviceArray}:
        loaded = _read(given, policy, workers, timings)
        contents = [_in_place(content, policy) for content in loaded]
        _turn_loaded_images(contents, policy, workers)
    # The cells will point into these very objects, which a sequence may make anew each time.
    objects = [] if type(contents) is Files else list(contents)
    table = Table(objects or contents)
    if type(contents) is Files:
        table.span[:] = contents.spans()
    unprobed, details = _native.probe(table.cells, objects, *native_policy(policy), workers.count)
    table.held.append(details)
    if unprobed:
        unprobed = _describe_device_rgb(table, unprobed, policy)
    device_cells = {}
    for row in unprobed:
        content = contents[row]
        size = attempt(_upright_size, content, policy)
        if isinstance(size, InputError):
            table.errors[row] = explained(size, given[row])
            table.size[row] = 0
        elif isinstance(content, DeviceArray) and (strides := _rgb_strides(content, policy)):
            device_cells[row] = Kind.DEVICE_PIXELS.value, *size, content.address, *strides
        else:
            table.size[row] = size
            if isinstance(content, Planes):
                table.kind[row] = Kind.PLANES.value
    if device_cells:
        table.cells[list(device_cells), _DESCRIBED] = list(device_cells.values())
    return table


def _describe_device_rgb(table: Table, rows: list[int], policy: Input) -> list[int]:
    """Describe the valid RGB arrays on a GPU all at once, and return the other table rows."""
    kind = Kind.DEVICE_PIXELS.value
    max_pixels = policy.max_pixels
    max_side = pictures.MAX_SOURCE_SIDE
    cells = {}
    for row in rows:
        array = table.contents[row]
        if type(array) is not DeviceArray or array.shape[2:] != (3,) or array.dtype != U8:
            continue
        height, width, _ = array.shape
        if 0 < height * width <= max_pixels and height <= max_side and width <= max_side:
            cells[row] = (kind, height, width, array.address, *array.strides)
    if cells:
        table.cells[list(cells), _DESCRIBED] = list(cells.values())
    return [row for row in rows if row not in cells]


def _read(
    given: Sequence[Content], policy: Input, workers: Workers, timings: Timings
) -> Sequence[Content]:
    """Return the inputs with each path replaced by its file's bytes, or by its error."""
    paths = {row: os.fspath(item) for row, item in enumerate(given) if isinstance(item, PATHS)}
    if not paths:
        return given
    with timings.span("read"):
        files = _native.read_files(list(paths.values()), KEPT_FILE_BYTES, workers.count)
        read: dict[int, Content] = {
            row: attempt(_of_tiff, policy, paths[row], data) if data[0] in _TIFF_STARTS else data
            for row, data in zip(paths, files, strict=True)
            if data
        }
        unread = [row for row in paths if row not in read]
        rest = workers.map(partial(attempt, _read_one, policy), [paths[row] for row in unread])
    read.update(zip(unread, rest, strict=True))
    return [read.get(row, item) for row, item in enumerate(given)]


def _read_one(policy: Input, path: str) -> Content:
    """Read a file that is large, or say what is wrong with it."""
    data = read_file(path)
    image = _of_tiff(policy, path, data)
    if image is not data or len(data) <= KEPT_FILE_BYTES or data.startswith(b"\xff\xd8"):
        return image
    return _LargeFile(path, _upright_size(data, policy))


def _of_tiff(policy: Input, path: str, data: bytes) -> bytes:
    """Return a file's bytes or, if it is a TIFF that must be one image, those of its only page."""
    if type(path) is not OneImagePath or not data.startswith(tiff_pages.SIGNATURES):
        return data
    tiff = tiff_pages.Tiff(lambda start, length: data[start : start + length], len(data))
    try:
        return tiff.only_page(keeps_bands=False) or data
    except InputError:
        _upright_size(data, policy)  # a camera's raw file has a better cause than its previews
        raise


def _in_place(content: Content, policy: Input) -> Content:
    """Return an input's upright RGB pixels if they can be had without work, and else the input."""
    if isinstance(content, Image.Image) and pil_images.is_as_shown(content, policy):
        has_alpha = content.mode == "RGBA" or "transparency" in content.info
        is_blended = has_alpha and alpha.blend_for(policy, "PIL image") is not None
        # A TIFF's tags may change what the bytes mean.
        is_plain = not is_blended and not hasattr(content, "tag_v2")
        if is_plain and (pixels := pil_memory.lent(content)) is not None:
            content = pixels
    if isinstance(content, Arranged):
        if error := attempt(check_arranged, content):
            return error
        if not _is_blended(content.channels_last(), policy):
            content = content.in_rgb()
    if isinstance(content, np.ndarray) and content.shape[2:] != (3,):
        return content if _is_blended(content, policy) else alpha.as_rgb(content, policy)
    return content


def _turn_loaded_images(contents: list[Content], policy: Input, workers: Workers) -> None:
    """Replace each loaded PIL image that has an orientation by its pixels.

    To learn whether it is turned may take as long as to decode it, so that is done only once.
    """
    rows = [
        row
        for row, content in enumerate(contents)
        if isinstance(content, Image.Image)
        and pil_images.is_loaded(content)
        and not pil_images.is_as_shown(content, policy)
    ]
    if rows:
        decoded = workers.map(lambda row: attempt(pictures.decode, contents[row], policy), rows)
        for row, pixels in zip(rows, decoded, strict=True):
            contents[row] = pixels


def _is_blended(image: Tensor, policy: Input) -> bool:
    """Return whether an array has alpha that the config lays on a background."""
    return image.shape[2:] in ((2,), (4,)) and alpha.blend_for(policy, "array") is not None


def _rgb_strides(image: DeviceArray, policy: Input) -> tuple[int, ...] | None:
    """Return the strides that show an array as RGB, or None if its alpha must be blended."""
    if _is_blended(image, policy):
        return None
    if image.shape[2:] in ((3,), (4,)):
        return image.strides
    return (*image.strides[:2], 0)  # this repeats grey


def _upright_size(content: Content, policy: Input) -> tuple[int, int]:
    if isinstance(content, Arranged):
        content = content.channels_last()
    if isinstance(content, DeviceArray | np.ndarray):
        check_image_array(content)
        if len(content.shape) == 1:
            raise UnusableType("a file's bytes in a DLPack array on the GPU must have a `shape`")
        height, width = content.shape[:2]
        exif_orientation = 1
    elif isinstance(content, Planes):
        height, width = planes.stored_size(content)
        exif_orientation = planes.turn_of(content)
    elif isinstance(content, bytes | Image.Image):
        height, width, exif_orientation = pictures.stored_size(content, policy)
    elif isinstance(content, InputError):
        raise content.named(None)
    else:
        assert isinstance(content, _LargeFile | Clip)  # a clip stands for its undecoded frames
        return content.size
    pictures.check_size(height, width, policy)
    return (width, height) if exif_orientation > 4 else (height, width)
