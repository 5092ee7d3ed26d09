"""The probe step for samples that are kept: each image's size and pixel format, from its header."""

import itertools
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from vispipe.base import _native
from vispipe.base._native import Kind
from vispipe.base.errors import InputError, attempt
from vispipe.base.pixel_format import SAMPLE_TYPES
from vispipe.base.table import Table, columns
from vispipe.base.threads import Workers, checkpoint
from vispipe.base.timings import Timings
from vispipe.config.model import Input
from vispipe.decode.image.pictures import check_size
from vispipe.decode.samples.arrays import image_shape
from vispipe.decode.samples.images import Opened, opened
from vispipe.inputs.arranged import Arranged
from vispipe.inputs.array_batches import DescribedArrays
from vispipe.inputs.arrays import DeviceArray
from vispipe.inputs.items import PATHS, Content, explained

_COLUMNS = np.r_[columns("kind", "channel_stride"), columns("sample_type", "picks")]
_ON_DEVICE, _FILE, _OTHER = Kind.DEVICE_PIXELS.value, Kind.OTHER_FILE.value, Kind.OTHER.value
_NOWHERE = 0, 0, 0, 0  # the place of samples that have yet to be read or uploaded
_ARRAYS = (np.ndarray, DeviceArray, Arranged)
_QUICK_HEADER_SECONDS = 0.002  # a local file's takes 0.5 ms
_PAUSE_SECONDS = 0.02  # for which busy cores may keep a thread waiting


def probe(given: Sequence[Content], policy: Input, workers: Workers, timings: Timings) -> Table:
    """Return a table in which each file or PIL image is `Opened`, and each array is as it was."""
    if isinstance(given, DescribedArrays):
        with suppress(InputError):  # those at fault are then found one by one
            return _probe_together(given, policy)
    contents: list[Any] = list(given)
    table = Table(contents)
    table.keeps_samples = True
    unopened = [row for row, content in enumerate(contents) if not isinstance(content, _ARRAYS)]
    if unopened:
        with timings.span("read"):
            headers = _open_all([given[row] for row in unopened], policy, workers)
        for row, header in zip(unopened, headers, strict=True):
            contents[row] = header

    describer = _Describer(policy, table)
    described = {}
    for row, content in enumerate(contents):
        try:
            if isinstance(content, _ARRAYS):
                described[row] = describer.of_array(content)
            else:
                kind = _FILE if isinstance(given[row], (bytes, *PATHS)) else _OTHER
                image = opened(content, policy)
                described[row] = kind, *image.size, *_NOWHERE, *describer.format_of(image)
        except InputError as error:
            table.errors[row] = error.named(None)
    if described:
        table.cells[np.ix_(list(described), _COLUMNS)] = list(described.values())
    return table


def _probe_together(given: DescribedArrays, policy: Input) -> Table:
    """Return the table of arrays with one number of bands. Raise InputError if any may fail."""
    is_chw = given.given.is_chw
    # The bounds on a shape hold for all if they hold at each corner of the box around them.
    extremes = zip(
        given.shapes.min(axis=0).tolist(), given.shapes.max(axis=0).tolist(), strict=True
    )
    corners = [image_shape(shape, is_chw) for shape in set(itertools.product(*extremes))]
    for height, width, bands in corners:
        check_size(height, width, policy)
        if bands != corners[0][2]:
            raise InputError("the arrays differ in their number of bands")
    axes = [1, 2, 0] if is_chw else [0, 1, 2]
    table = Table(given)
    table.keeps_samples = True
    table.cells[:, _COLUMNS] = _Describer(policy, table).of_array(given[0])
    table.size[:] = given.shapes[:, axes[:2]]
    table.place[:, 0] = given.addresses
    table.place[:, 1:] = given.strides[:, axes]
    return table


def _open_all(
    contents: list[Content], policy: Input, workers: Workers
) -> list[Opened | InputError]:
    """Open TIFF files on this thread while that is quick or the workers are busy, and then on them.

    tifffile parses in Python, so threads only contend for the GIL unless the disk is slow. On
    the workers, headers would also wait for the batch before, and then leave the cores idle.
    """
    headers: list[Opened | InputError] = []
    allowance = _PAUSE_SECONDS
    for content in contents:
        checkpoint()
        start = time.perf_counter()
        header = _attempt_to_open(policy, content)
        headers.append(header)
        is_tiff = isinstance(header, Opened) and header.stored.format == "TIFF"
        if not workers.are_all_busy:
            allowance += _QUICK_HEADER_SECONDS - (time.perf_counter() - start)
        if not is_tiff or allowance < 0:
            break
    return headers + workers.map(partial(_attempt_to_open, policy), contents[len(headers) :])


def _attempt_to_open(policy: Input, content: Content) -> Opened | InputError:
    outcome = attempt(opened, content, policy)
    return explained(outcome, content) if isinstance(outcome, InputError) else outcome


class _Describer:
    """Gives the `_COLUMNS` of a table's rows. Arrays of one pixel format are opened only once."""

    def __init__(self, policy: Input, table: Table) -> None:
        self._policy = policy
        self._held = table.held
        self._formats: dict[object, tuple[int, ...]] = {}

    def format_of(self, image: Opened) -> tuple[int, ...]:
        self._held.append(image.picks)
        dtype, bands = image.pixels
        return SAMPLE_TYPES.index(dtype), bands, _native.address_of(image.picks)

    def of_array(self, content: Any) -> tuple[int, ...]:
        array = content
        is_bgr = is_chw = is_picked = False
        if type(content) is Arranged:
            (array,) = content.parts
            is_bgr, is_chw, is_picked = content.is_bgr, content.is_chw, content.is_picked
        height, width, bands = image_shape(array.shape, is_chw, is_picked)
        check_size(height, width, self._policy)
        key = array.dtype, bands, is_bgr, is_picked
        if not (pixel_format := self._formats.get(key)):
            pixel_format = self._formats[key] = self.format_of(opened(content, self._policy))
        if type(array) is not DeviceArray:
            return _OTHER, height, width, *_NOWHERE, *pixel_format
        strides = array.strides
        if len(strides) == 2:
            strides = (*strides, 0)
        elif is_chw:
            strides = strides[1], strides[2], strides[0]
        return _ON_DEVICE, height, width, array.address, *strides, *pixel_format
