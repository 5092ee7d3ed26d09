"""What is under test: a pipeline and named inputs, of which each is run alone."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from vispipe.base.dtypes import Array
from vispipe.base.errors import ConfigError, InputError
from vispipe.config.model import Output
from vispipe.golden import index, recorded_config
from vispipe.inputs.items import BUFFERS, PATHS, name_of
from vispipe.pipeline import Pipeline, plan_of
from vispipe.tools.drawing.layout import Layout
from vispipe.tools.stills import source_of

_BANDS = 16


@dataclass
class Observation:
    """What running one input gave, up to any `error`."""

    file: str | None = None
    pixels: Array | None = None
    outputs: dict[str, Array] = field(default_factory=dict)
    error: InputError | None = None

    def summaries(self) -> dict[str, str]:
        return {key: index.summarise(array) for key, array in self.outputs.items()}


class Subject:
    def __init__(self, pipe: Pipeline, items: Mapping[str, Any]) -> None:
        self.pipe = pipe
        self.plan = plan_of(pipe)
        self.items = items
        if names := ", ".join(self.plan.passed):
            raise ConfigError(f"a golden set cannot hold per-call tensors: {names}")
        self.recorded_config = recorded_config.describe(self.plan.config)

    def observe(self, name: str) -> Observation:
        item = self.items[name]
        seen = Observation()
        try:
            if isinstance(item, PATHS):
                seen.file = index.file_digest(item)
            elif isinstance(item, BUFFERS):
                seen.file = index.digest(bytes(item))
            seen.pixels = source_of(self.plan, item)[0]
            # In a batch of its own, since padding depends on the neighbours.
            seen.outputs = self.pipe([item]).numpy()
        except InputError as error:
            source = name_of(item, 0) if isinstance(item, PATHS) else name
            seen.error = InputError(error.cause, source)
        return seen

    def device_pixels(self, name: str) -> Array | None:
        """Return what the GPU's decoder gives, if this pipeline uses it.

        That is u8 [height, width, channels] or, for a video, [frames, height, width, channels].
        """
        if self.pipe.device == "cpu" or not self.plan.is_image or self.plan.keeps_samples:
            return None
        output = Output(layout="hwc", dtype="u8")
        config = replace(self.plan.config, calls=[], tensors={}, output=output)
        with Pipeline(config, self.pipe.device) as decoder:
            images = decoder([self.items[name]], on_error="skip").numpy()[output.name]
        if not len(images):
            return None
        return images if self.plan.is_video else images[0]

    @property
    def axes(self) -> tuple[str, ...]:
        """The names of the axes of an input's pixels."""
        item_axes = self.plan.config.input.item_axes
        return ("frame", *item_axes) if self.plan.is_video else item_axes

    def layout(self, seen: Observation) -> Layout:
        assert seen.pixels is not None
        return Layout.of(self.plan, seen.pixels.shape)


def bands(pixels: Array) -> str:
    """Return checksums that tell where an array of any type and shape has changed.

    Its first two axes, which are an image's rows and columns, each give a word. A word has four hex
    digits for each of the _BANDS bands along its axis.
    """
    words = []
    for axis in range(min(pixels.ndim, 2)):
        parts = np.split(pixels, _band_offsets(pixels.shape[axis])[1:-1], axis)
        words.append("".join(f"{zlib.crc32(part.tobytes()) & 0xFFFF:04x}" for part in parts))
    return " ".join(words)


def changed_spans(old: str, pixels: Array) -> list[tuple[int, int]]:
    """Return the first and last row, then column, where the pixels differ from `old` bands."""
    spans = []
    for was, now, length in zip(old.split(), bands(pixels).split(), pixels.shape, strict=False):
        differ = [n for n in range(_BANDS) if was[4 * n : 4 * n + 4] != now[4 * n : 4 * n + 4]]
        offsets = _band_offsets(length)
        if differ:
            spans.append((offsets[differ[0]], offsets[differ[-1] + 1] - 1))
        else:
            spans.append((0, length - 1))
    return spans


def _band_offsets(length: int) -> list[int]:
    return [length * band // _BANDS for band in range(_BANDS + 1)]
