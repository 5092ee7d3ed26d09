"""Gives the image that vLLM's loader would give for a file, with as little decoding as it can."""

import hashlib
import pickle
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from vispipe.base.dtypes import Array
from vispipe.base.errors import InputError
from vispipe.config.model import Input
from vispipe.decode.image import pictures
from vispipe.decode.image.pillow import pil_images
from vispipe.inputs import orientation
from vispipe.integrations.vllm.lazy_images import LazyImage

Key = tuple[bytes, tuple[int, int, int]]  # a file's digest, and the colour behind its alpha
_MODES = ("RGB", "L", "P", "LA", "RGBA")
_GRID = np.arange(6, dtype=np.uint8).reshape(2, 3)  # each orientation makes another array of it
_STILL_WEBP = {"timestamp": 0, "duration": 0}  # what Pillow adds to the metadata as it loads one
_MAX_RECORD_BYTES = 64 << 20
_OVERHEAD_BYTES = 1024  # of a record, beside its metadata


class Reference(NamedTuple):
    """The steps of vLLM's loader, with a request's options."""

    load: Callable[[bytes], tuple[Image.Image, bool]]  # the image, and whether it was converted
    turn: Callable[[Image.Image], Image.Image]  # it gives its argument back if the EXIF is damaged
    convert: Callable[[Image.Image], Image.Image]  # it gives its argument back if that is RGB
    background: tuple[int, int, int]


class Loaded(NamedTuple):
    """An upright RGB image. vLLM's cache key depends on whether it was converted to that mode."""

    image: Image.Image
    is_converted: bool
    key: Key


class _Record(NamedTuple):
    """What a file decoded to, and how to ask whether vLLM still has its tensors."""

    size: tuple[int, int]
    info: bytes  # pickled, so that no two images share it and its size is known
    is_converted: bool
    is_cached: Callable[[], bool]

    @property
    def bytes(self) -> int:
        return _OVERHEAD_BYTES + len(self.info)


class _Preview(NamedTuple):
    """What a file will decode to, by its header."""

    size: tuple[int, int]
    info: dict[Any, Any]
    is_converted: bool
    turn: int


class Loader:
    """Loads files, and keeps a record of those that vLLM has cached."""

    def __init__(self, max_bytes: int = _MAX_RECORD_BYTES) -> None:
        self._lock = threading.Lock()
        self._records: dict[Key, _Record] = {}  # in order of use
        self._free_bytes = max_bytes

    def load(self, data: bytes, opened: Image.Image, reference: Reference) -> Loaded:
        """Return a file's image. `opened` is that file as Pillow has opened it.

        A cached file is not decoded. A new one is begun at once, since vLLM has one thread for the
        processors of all requests, which should not wait for a decoder.
        """
        key = hashlib.sha256(data).digest(), reference.background
        record = self._records.get(key)
        if record is not None and record.is_cached():
            decode = partial(_decode_again, data, opened, reference)
            image = LazyImage(record.size, pickle.loads(record.info), decode)
            return Loaded(image, record.is_converted, key)
        if (preview := _preview(data, opened, reference)) is None:
            return Loaded(*reference.load(data), key)
        image = LazyImage(preview.size, preview.info, partial(_decode, data, preview, reference))
        image.start()
        return Loaded(image, preview.is_converted, key)

    def record(self, loaded: Loaded, is_cached: Callable[[], bool]) -> None:
        """Note an image that vLLM is caching. This waits for its decoder, and raises its error."""
        image = loaded.image
        size = image.size  # before the metadata, which may change as the decoding ends
        record = _Record(size, pickle.dumps(image.info), loaded.is_converted, is_cached)
        with self._lock:
            self._forget(loaded.key)
            self._records[loaded.key] = record
            self._free_bytes -= record.bytes
            while self._free_bytes < 0:
                self._forget(next(iter(self._records)))

    def _forget(self, key: Key) -> None:
        if record := self._records.pop(key, None):
            self._free_bytes += record.bytes


def _preview(data: bytes, opened: Any, reference: Reference) -> _Preview | None:
    """Return what a file will decode to, or None if vispipe might decode it otherwise than vLLM.

    vLLM's own steps are run on six pixels that have the file's mode and metadata.
    """
    if opened.mode not in _MODES or "transparency" in opened.info:
        return None
    try:
        if not pil_images.equal_file(opened) or _may_have_late_metadata(data, opened):
            return None
    except InputError:
        return None
    sample = Image.fromarray(_GRID)
    sample.info = opened.info | (_STILL_WEBP if opened.format == "WEBP" else {})
    turned = reference.turn(sample)
    # vLLM turns an image once more before its processor, and that step is left out for a lazy one.
    if turned is sample or reference.turn(turned.copy()) != turned:
        return None
    turn = next(
        turn
        for turn in orientation.TURNS
        if np.array_equal(orientation.upright(_GRID, turn), np.asarray(turned))
    )
    stored = Image.new(opened.mode, turned.size)
    stored.info = turned.info
    converted = reference.convert(stored)
    size = opened.size if turned.size == sample.size else opened.size[::-1]
    return _Preview(size, converted.info, converted is not stored, turn)


def _may_have_late_metadata(data: bytes, opened: Any) -> bool:
    """Return whether loading may find more metadata: a frame's time, or a PNG's last chunks."""
    if opened.format == "WEBP":
        return data.startswith(b"VP8X", 12) and bool(data[20] & 2)  # an animation of one frame
    if opened.format != "PNG":
        return False
    return any(data.find(kind, opened.tile[0].offset) >= 0 for kind in (b"tEXt", b"eXIf"))


def _decode(data: bytes, preview: _Preview, reference: Reference) -> Array | Image.Image:
    """Return u8 [height, width, 3]. A file that vispipe refuses is left to vLLM's loader."""
    try:
        pixels = pictures.decode(data, Input(orientation=False, alpha=reference.background))
    except InputError:
        pixels = None
    if pixels is None:  # outside the handler, so that vLLM's error stands alone
        return reference.load(data)[0]
    return orientation.upright(pixels, preview.turn)


def _decode_again(data: bytes, opened: Any, reference: Reference) -> Array | Image.Image:
    """Decode a file that was thought to be cached, as when a request gives it other options."""
    if (preview := _preview(data, opened, reference)) is None:
        return reference.load(data)[0]
    return _decode(data, preview, reference)
