"""The probe step: reads a batch's files, and fills its table from their headers alone.

Native code does the common inputs all at once, and names the rows that it leaves to Python.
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
from vispipe.base.files import read_file
from vispipe.base.table import Table, columns
from vispipe.base.threads import Workers
from vispipe.base.timings import Timings
from vispipe.config.model import Input
from vispipe.decode.image import alpha, pictures, png
from vispipe.decode.image.pillow import pil_images, pil_memory
from vispipe.decode.video.clips import Clip
from vispipe.inputs import orientation, planes
from vispipe.inputs.arrays import DeviceArray, Tensor
from vispipe.inputs.columns import Files
from vispipe.inputs.items import (
    PATHS,
    Content,
    UnusableType,
    are_files,
    check_image_array,
    explained,
)
from vispipe.inputs.planes import Planes
from vispipe.inputs.stacks import ClipFrames

# A larger file that is not a JPEG is read again when it is decoded, so that a batch of them is
# never in memory at once.
KEPT_FILE_BYTES = 16 << 20
_DESCRIBED = columns("kind", "channel_stride")


@dataclass
class _LargeFile(os.PathLike[str]):
    """A file whose header has been read, and whose bytes have been let go."""

    path: str
    size: tuple[int, int]

    def __fspath__(self) -> str:
        return self.path


def probe(
    given: Sequence[Content] | ClipFrames, policy: Input, workers: Workers, timings: Timings
) -> Table:
    """Return a table with each image's kind and upright size, or its error."""
    if isinstance(given, ClipFrames):
        return given.repeated(probe(given.distinct, policy, workers, timings))
    contents = given
    if not are_files(given) and set(map(type, given)) != {DeviceArray}:
        contents = [_in_place(own, policy) for own in _read(given, policy, workers, timings)]
        _turn_loaded_images(contents, policy, workers)
    # The cells will point into these very objects, which a sequence may make anew each time.
    objects = [] if type(contents) is Files else list(contents)
    table = Table(objects or contents)
    devices = {}
    if type(contents) is Files:
        table.span[:] = contents.spans()
    most = min(policy.max_pixels, 1 << 62)
    metadata = orientation.counted(policy)
    left, details = _native.probe(
        table.cells, objects, metadata, png.background(policy), most, workers.count
    )
    table.held.append(details)
    for row in left and _beside_device_rgb(table, left, policy):
        content = contents[row]
        if isinstance(size := attempt(_upright_size, content, policy), InputError):
            table.errors[row], table.size[row] = explained(size, given[row]), 0
        elif isinstance(content, DeviceArray) and (strides := _rgb_strides(content, policy)):
            devices[row] = Kind.DEVICE_PIXELS.value, *size, content.address, *strides
        else:
            table.size[row] = size
            if isinstance(content, Planes):
                table.kind[row] = Kind.PLANES.value
    if devices:
        table.cells[list(devices), _DESCRIBED] = list(devices.values())
    return table


def _beside_device_rgb(table: Table, rows: list[int], policy: Input) -> list[int]:
    """Describe the valid RGB arrays on a GPU all at once, and return the other rows."""
    kind, most, side = Kind.DEVICE_PIXELS.value, policy.max_pixels, pictures.MAX_SOURCE_SIDE
    found = {
        row: (kind, height, width, own.address, *own.strides)
        for row in rows
        if type(own := table.contents[row]) is DeviceArray and own.shape[2:] == (3,)
        for height, width, _ in [own.shape]
        if own.dtype == U8 and 0 < height * width <= most and height <= side and width <= side
    }
    if found:
        table.cells[list(found), _DESCRIBED] = list(found.values())
    return [row for row in rows if row not in found]


def _read(
    given: Sequence[Content], policy: Input, workers: Workers, timings: Timings
) -> Sequence[Content]:
    """Return the inputs with each path replaced by its file's bytes, or by its error."""
    paths = {row: os.fspath(own) for row, own in enumerate(given) if isinstance(own, PATHS)}
    if not paths:
        return given
    with timings.span("read"):
        found = _native.read_files(list(paths.values()), KEPT_FILE_BYTES, workers.count)
        read: dict[int, Content] = {r: x for r, x in zip(paths, found, strict=True) if x}
        left = [row for row in paths if row not in read]
        rest = workers.map(partial(attempt, _read_one, policy), [paths[row] for row in left])
    read.update(zip(left, rest, strict=True))
    return [read.get(row, own) for row, own in enumerate(given)]


def _read_one(policy: Input, path: str) -> Content:
    """Read a file that is large, or say what is wrong with it."""
    data = read_file(path)
    if len(data) <= KEPT_FILE_BYTES or data.startswith(b"\xff\xd8"):
        return data
    return _LargeFile(path, _upright_size(data, policy))


def _in_place(content: Content, policy: Input) -> Content:
    """Return an input's upright RGB pixels if they can be had without work, and else the input."""
    if isinstance(content, Image.Image) and pil_images.is_as_shown(content, policy):
        has_alpha = content.mode == "RGBA" or "transparency" in content.info
        is_blended = has_alpha and alpha.blend_for(policy, "PIL image") is not None
        # A TIFF's tags may change what the bytes mean.
        is_plain = not is_blended and not hasattr(content, "tag_v2")
        if is_plain and (pixels := pil_memory.lent(content)) is not None:
            content = pixels
    if isinstance(content, np.ndarray) and content.shape[2:] != (3,):
        return content if _is_blended(content, policy) else alpha.as_rgb(content, policy)
    return content


def _turn_loaded_images(contents: list[Content], policy: Input, workers: Workers) -> None:
    """Replace each loaded PIL image that has an orientation by its pixels.

    To learn whether it is turned may take as long as to decode it, so that is done only once.
    """
    rows = [
        row
        for row, own in enumerate(contents)
        if isinstance(own, Image.Image)
        and pil_images.is_loaded(own)
        and not pil_images.is_as_shown(own, policy)
    ]
    if rows:
        decoded = workers.map(lambda row: attempt(pictures.decode, contents[row], policy), rows)
        for row, pixels in zip(rows, decoded, strict=True):
            contents[row] = pixels


def _is_blended(image: Tensor, policy: Input) -> bool:
    """Return whether an array has alpha that the config lays on a background."""
    return image.shape[2:] in ((2,), (4,)) and alpha.blend_for(policy, "array") is not None


def _rgb_strides(image: DeviceArray, policy: Input) -> tuple[int, ...] | None:
    """Return the strides that repeat grey and drop alpha, if that is all that it takes."""
    if _is_blended(image, policy):
        return None
    return image.strides if image.shape[2:] in ((3,), (4,)) else (*image.strides[:2], 0)


def _upright_size(content: Content, policy: Input) -> tuple[int, int]:
    if isinstance(content, DeviceArray | np.ndarray):
        check_image_array(content)
        if len(content.shape) == 1:
            raise UnusableType("a file's bytes in a DLPack array on the GPU must have a `shape`")
        height, width, turn = content.shape[0], content.shape[1], 1
    elif isinstance(content, Planes):
        (height, width), turn = planes.stored_size(content), planes.turn_of(content)
    elif isinstance(content, bytes | Image.Image):
        height, width, turn = pictures.stored_size(content, policy)
    elif isinstance(content, InputError):
        raise content.named(None)
    else:
        assert isinstance(content, _LargeFile | Clip)  # a clip stands for its undecoded frames
        return content.size
    pictures.check_size(height, width, policy)
    return (width, height) if turn > 4 else (height, width)
