"""Says what an input is. Every entry point asks here, so that they cannot disagree."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from inspect import iscoroutinefunction
from typing import Any

import numpy as np
from PIL import Image

from vispipe.base.dtypes import NAMES, U8
from vispipe.base.errors import ConfigError, InputError, attempt, quoted, shape_text
from vispipe.base.files import read_all
from vispipe.base.schema import bind
from vispipe.config.model import Input, Rate
from vispipe.inputs import arrays, decoded, planes
from vispipe.inputs.arranged import Arranged, frames_of
from vispipe.inputs.array_batches import DescribedArrays, GivenArrays, are_device_images
from vispipe.inputs.arrays import DeviceArray, Tensor
from vispipe.inputs.columns import STORED_KEYS, Column, Files, is_column
from vispipe.inputs.planes import Planes
from vispipe.inputs.video import FrameReference, VideoInput, channel_axis, frames_in, sample_of

PATHS = (str, os.PathLike)
BUFFERS = (bytes, bytearray, memoryview)
# An input as the steps take it. An array of another library stays as it is while it is on a GPU.
Content = (
    bytes
    | str
    | os.PathLike[str]
    | Image.Image
    | np.ndarray
    | DeviceArray
    | Arranged
    | Planes
    | VideoInput
    | FrameReference
    | InputError
)

_DATA_URI = re.compile(r"data:([\w.+-]+/[\w.+-]+)?(;[^;,]*)*,", re.IGNORECASE)
_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
# How JPEG, PNG, GIF, WebP, TIFF, BMP and AVIF or HEIC files begin in base64.
_BASE64 = re.compile(
    r"\s*([/_]9j[/_]|iVBORw0K|R0lGOD|UklGR|SUkq|TU0A|Qk[0-3]|AAAA..Z0eX)[\w+/=\s-]{32,}", re.ASCII
)
_EXPECTED = "a path, bytes, a binary file, a PIL image or an array"
_EXPECTED_CLIP = "a path, bytes, a binary file, an array of frames or a list of images"


class UnusableType(InputError):
    """An object of this type, or an array of this form, can never be an input."""


class OneImagePath(str):
    """A path that a reader has counted as one input. If its file has several pages, it fails."""

    __slots__ = ()


@dataclass(frozen=True, eq=False, slots=True)
class Item:
    """An input from one of vispipe's readers, with its name and the values that were kept of it."""

    name: str  # with no secrets
    content: Any = field(repr=False)  # any input, or else the InputError of reading it
    columns: Mapping[str, Any] = field(default_factory=dict)


def items_of(given: Any, policy: Input) -> Iterable[Any]:
    """Return the inputs in an argument: a lone input is a batch of one.

    An array of numbers with one axis more than an input is a stack, and is returned as it is.
    """
    if policy.kind == "video" and _is_one_clip(given):
        return [given]
    if type(given) is list:
        return given
    if is_column(given):
        return Column(given)
    if isinstance(given, np.ndarray) and given.dtype.kind in "OSUT":  # objects or texts
        return list(np.atleast_1d(given))
    if arrays.is_array(given):
        is_stack = len(getattr(given, "shape", ())) > len(policy.item_axes)
        return given if is_stack else [given]
    if (
        isinstance(given, (*PATHS, *BUFFERS, Image.Image, Planes, Item))
        or _is_stored(given)
        or _is_file(given)
    ):
        return [given]
    if not isinstance(given, Iterable):
        raise InputError(f"expected a sequence of inputs, not {type(given).__name__}")
    return given


def content_of(item: Any, policy: Input) -> Content:
    """Return an input as the steps take it, or the error that says why it is none.

    What the caller may close or reuse is read now. A path is only read later, with its batch.
    """
    if type(item) is bytes and policy.kind == "image":
        return item
    if policy.samples == "keep":
        is_read = isinstance(item, Item)
        return samples_of(item.content) if is_read else samples_of(item, policy)
    if isinstance(item, Item):
        # `order` and `layout` are about the caller's arrays, and a reader's are RGB.
        is_image = policy.kind == "image"
        return image_of(item.content) if is_image else content_of(item.content, policy)
    if policy.kind == "video":
        return attempt(_clip, item, policy)
    return attempt(_given_image, item, policy) if policy.kind == "image" else attempt(_tensor, item)


def image_of(item: Any) -> Content:
    """Return the content of an image, whatever `[input]` says of arrays."""
    return item if type(item) is bytes else attempt(_image, item)


def samples_of(item: Any, policy: Input | None = None) -> Content:
    """Return the content of an image whose samples are kept. The probe checks an array's form.

    Without a policy, a bare array has its bands last and in order.
    """
    if policy and (cause := decoded.conflict(item, policy)):
        return UnusableType(cause)
    content = attempt(_image, item, _array_of_samples)
    if isinstance(content, (Planes, FrameReference)):
        return UnusableType('the frames of a video become RGB, so [input] samples cannot be "keep"')
    if policy and (policy.layout, policy.order) != ("hwc", "rgb") and arrays.is_array(content):
        return Arranged(content, policy.order == "bgr", policy.layout == "chw")
    return content


def contents_of(items: Sequence[Any], policy: Input) -> Sequence[Content]:
    """Return the content of each item. Files in memory need no Python call each."""
    if policy.kind == "image" and type(items) is Column and (files := items.files()):
        return files
    taken = list(items)  # a sequence may make its items anew each time that it is read
    if policy.kind == "image" and are_files(taken):
        return taken
    is_kept = policy.samples == "keep"
    if is_kept and are_device_images(taken) and not decoded.any_conflicts(taken, policy):
        return GivenArrays(taken, policy.order == "bgr", policy.layout == "chw")
    return [content_of(item, policy) for item in taken]


def holds_its_items(items: Any) -> bool:
    """Return whether all the items exist side by side, so that taking one changes no other."""
    # A subclass, such as the list that `decode` gives, counts unless it makes items of its own.
    is_list = getattr(type(items), "__iter__", None) in (list.__iter__, tuple.__iter__)
    return is_list or type(items) is Column or arrays.is_array(items)


# The types in the sequences that make their contents on demand, which looking would set off.
_TYPES_ON_DEMAND: dict[type, set[type]] = {
    Files: {bytes},
    GivenArrays: {Arranged},
    DescribedArrays: {Arranged},
}


def are_files(contents: Sequence[Any]) -> bool:
    """Return whether these are all the bytes of files."""
    return types_in(contents) == {bytes}


def types_in(contents: Sequence[Any]) -> set[type]:
    return _TYPES_ON_DEMAND.get(type(contents)) or set(map(type, contents))


def name_of(item: Any, position: int) -> str:
    """Return what an error calls an input: its file's name, or else its position."""
    if isinstance(item, Item):
        return item.name
    name = item.get("path") if _is_stored(item) else item
    if not isinstance(name, PATHS):
        name = getattr(item, "filename", None)
        if not name and _is_file(item):
            name = getattr(item, "name", None)
        if not isinstance(name, (*PATHS, bytes)) or not name:
            return f"input {position}"
    text = os.fsdecode(name)
    return f"input {position}" if _DATA_URI.match(text) or _BASE64.fullmatch(text) else text


def explained(error: InputError, content: Content) -> InputError:
    """Return a failure with a better cause, if the input was never meant as a path or a file."""
    if isinstance(content, bytes) and _BASE64.fullmatch(content[:64].decode("latin-1")):
        return InputError("these bytes look like base64 text; decode them")
    if isinstance(content, str) and _BASE64.fullmatch(content):
        return InputError('it looks like base64 text; decode it, or put "data:;base64," before it')
    if isinstance(content, str) and _URL.match(content):
        return InputError("it is a URL, and a Pipeline fetches none; pass the bytes or a path")
    return error


def _is_stored(item: Any) -> bool:
    """Return whether this is how the datasets library stores an image."""
    return isinstance(item, Mapping) and ("bytes" in item or "path" in item)


def _check_keys(stored: Mapping[Any, Any]) -> None:
    """Refuse any further key, which its writer may take for an option such as a clip's start."""
    for key in stored:
        if key not in STORED_KEYS:
            raise UnusableType(
                f"unknown key {quoted(key)} in its dict, which may have only 'bytes' and 'path'; "
                "to keep further fields beside an input, give `map` a `key`"
            )


def _is_file(item: Any) -> bool:
    return callable(getattr(item, "read", None))


def _given_image(item: Any, policy: Input) -> Any:
    """Work as `_image` does, with the keys of `[input]` that are about a caller's own pixels."""
    if cause := decoded.conflict(item, policy):
        raise UnusableType(cause)
    is_chw = policy.layout == "chw"
    is_described = (is_chw or policy.order == "bgr") and arrays.is_array(item)
    if is_described and not arrays.on_device(item):
        item = _on_host(item)
    # With fewer axes, it is a file's bytes or plain grey.
    if is_described and len(getattr(item, "shape", ())) not in (1, 2):
        content = Arranged(item, policy.order == "bgr", is_chw)
        if isinstance(item, np.ndarray):
            check_arranged(content)
    else:
        content = _image(item)
    if policy.grey == "refuse" and _is_grey(content):
        raise UnusableType(
            "it is grey, which the source of this config does not turn into RGB ([input] grey = "
            '"refuse"); convert it to RGB, or for one channel begin the transform with Grayscale()'
        )
    return content


def _is_grey(content: Any) -> bool:
    if isinstance(content, Image.Image):
        return content.getbands()[0] in ("1", "L", "I", "F") and content.mode != "LAB"
    if isinstance(content, Planes):
        return False
    shape = getattr(arrays.lead(content), "shape", ())
    axis = 0 if isinstance(content, Arranged) and content.is_chw else 2
    return len(shape) == 2 or (len(shape) == 3 and shape[axis] < 3)


def _image(item: Any, take_array: Callable[[Any], Any] | None = None) -> Any:
    if arrays.is_array(item):
        return (take_array or _image_array)(item)
    if isinstance(item, str) and _DATA_URI.match(item):
        return _from_data_uri(item)
    if isinstance(item, (*PATHS, Image.Image, Arranged, InputError)):
        return item
    if isinstance(item, Planes):
        is_resident = arrays.on_device(item) or type(arrays.lead(item)) is DeviceArray
        return item if is_resident else item.mapped(planes.on_host)
    if isinstance(item, BUFFERS):
        return bytes(item)
    if isinstance(item, FrameReference):
        return item
    if _is_stored(item):
        _check_keys(item)
        return _image(item.get("path") if item.get("bytes") is None else item["bytes"])
    if hasattr(item, "as_py"):  # one value of a pyarrow column
        return _image(item.as_py())
    if _is_file(item) and not iscoroutinefunction(item.read):
        return _from_file(item)
    raise UnusableType(f"expected {_EXPECTED}, not {type(item).__name__}")


def _image_array(array: Any) -> Any:
    # The probe checks an array on a GPU, once a back end has described it.
    if arrays.on_device(array) and len(getattr(array, "shape", ())) != 1:
        return array
    array = _on_host(array)
    check_image_array(array)
    return array.tobytes() if array.ndim == 1 else array


def _array_of_samples(array: Any) -> Any:
    has_one_axis = len(getattr(array, "shape", ())) == 1
    if arrays.on_device(array) and not has_one_axis:
        return array
    array = _on_host(array)
    return array.tobytes() if array.ndim == 1 and array.dtype == U8 else array


def check_image_array(array: Tensor) -> None:
    """Raise UnusableType unless an array is u8, and holds an image's pixels or its file.

    Pixels are [rows, columns] or [rows, columns, 1 to 4], and a file is [bytes].
    """
    dtype, shape = array.dtype, array.shape
    if dtype != U8:
        raise UnusableType(
            f"an image array must be u8, not {NAMES[dtype]}; "
            'for other types use [input] samples = "keep", or kind = "tensor"'
        )
    if len(shape) not in (1, 2) and (len(shape) != 3 or shape[2] not in (1, 2, 3, 4)):
        raise UnusableType(
            f"an image array is rows x columns x 1 to 4 channels, not {shape_text(shape)}; "
            'for channels first use [input] layout = "chw", '
            "and give a stack of grey images as a list"
        )


def check_arranged(arranged: Arranged) -> None:
    """Work as `check_image_array` does. The array is on the host, or a back end has seen it."""
    shape = arranged.parts[0].shape
    if arranged.is_chw and len(shape) > 2 and (len(shape) > 3 or shape[0] not in (1, 2, 3, 4)):
        raise UnusableType(
            'with [input] layout = "chw", an image array is 1 to 4 channels x rows x columns, '
            f"not {shape_text(shape)}"
        )
    check_image_array(arranged.channels_last())


def _from_data_uri(uri: str) -> bytes:
    from urllib.request import DataHandler, Request  # it is slow to import

    try:
        return bytes(DataHandler().data_open(Request(uri)).read())
    except ValueError as error:
        raise InputError(f"the data: URI is damaged: {error}") from None


def _from_file(file: Any) -> bytes:
    """Read a file object from its start, as Pillow does, since it may just have been written."""
    try:
        if not isinstance(file.read(0), bytes):
            raise UnusableType("the file is open as text; open it with the mode 'rb'")
        if hasattr(file, "seekable") and file.seekable():
            file.seek(0)
        return read_all(file)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each kind of stream has its own
        raise InputError(f"the file object cannot be read: {str(error) or repr(error)}") from None


def _is_one_clip(given: Any) -> bool:
    """Return whether an argument is the decoded frames of one clip, and not several clips."""
    if isinstance(given, list | tuple):
        if isinstance(given, VideoInput):
            return True
        return len(given) > 0 and all(map(_is_frame, given))
    if isinstance(given, Mapping):
        return "frames" in given
    return arrays.is_array(given) and len(getattr(given, "shape", ())) == 4


def _is_frame(item: Any) -> bool:
    is_array = arrays.is_array(item) and len(getattr(item, "shape", ())) in (2, 3)
    return is_array or isinstance(item, Image.Image | Planes)


def _clip(item: Any, policy: Input) -> VideoInput:
    if isinstance(item, VideoInput):
        return item
    if isinstance(item, InputError):
        raise item
    if isinstance(item, Mapping) and "frames" in item:
        try:
            return _decoded(policy, **bind(_decoded, item))
        except ConfigError as error:
            raise InputError(str(error)) from None
    if isinstance(item, list | tuple) or len(getattr(item, "shape", ())) > 1:
        return _decoded(policy, frames=item)
    try:
        file = _image(item)
    except UnusableType:
        file = None
    if not isinstance(file, (*PATHS, bytes)):
        raise UnusableType(f"expected {_EXPECTED_CLIP}, not {type(item).__name__}")
    return VideoInput("file", [file])


def _decoded(
    policy: Input, *, frames: Any, fps: Rate | None = None, duration: Rate | None = None
) -> VideoInput:
    """Return a clip of decoded frames. Of a list, only those that are taken are looked at."""
    is_list = isinstance(frames, list | tuple)
    if not is_list:
        if not (arrays.is_array(frames) and hasattr(frames, "shape")):
            raise UnusableType(f"expected {_EXPECTED_CLIP}, not {type(frames).__name__}")
        if not arrays.on_device(frames):
            frames = _on_host(frames)
        if channel_axis(frames.shape) is None:
            raise UnusableType(
                "a clip's array is frames x rows x columns x 1 to 4 channels, or has its channels "
                f"second; this one is {shape_text(frames.shape)}"
            )
    total = len(frames) if is_list else frames.shape[0]
    if not total:
        raise InputError("it has no frames")
    sample = sample_of(policy, total, fps, duration)
    if not is_list:
        check_image_array(frames_in(arrays.placeholder_of(frames), sample.indices[:1])[0])
        if policy.order == "rgb":
            return VideoInput("stack", [frames], sample)
        stack = Arranged(frames, is_bgr=True)
        if arrays.on_device(stack):
            return VideoInput("stack", [stack], sample)
        return VideoInput("images", frames_of(stack, sample.indices), sample)
    taken = set(sample.indices.tolist())
    images = {index: attempt(_given_image, frames[index], policy) for index in taken}
    return VideoInput("images", [images[index] for index in sample.indices.tolist()], sample)


def _tensor(item: Any) -> Any:
    if isinstance(item, (*PATHS, InputError)) or (arrays.is_array(item) and arrays.on_device(item)):
        return item
    if not arrays.is_array(item) and not hasattr(item, "__array__"):
        raise UnusableType(f"expected an array or a tensor file's path, not {type(item).__name__}")
    return _on_host(item)


def _on_host(array: Any) -> Any:
    try:
        return arrays.to_host(array)
    except InputError as error:
        raise UnusableType(error.cause) from None
