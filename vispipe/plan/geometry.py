"""A config's geometry stages, as one function from an image's size to its views."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from vispipe.base.dtypes import F32, Array
from vispipe.base.errors import ConfigError, InputError
from vispipe.base.schema import convert, located
from vispipe.config.model import StageCall
from vispipe.geometry.views import FLOAT_FILTERS, Pair, Tiles, View
from vispipe.stages.geometry import (
    COUNTING_RULES,
    FLOAT_MATCHES,
    RgbFill,
    channel_order,
    fixed_size,
    grayscale,
    to_float,
)
from vispipe.stages.warps import Warp, warp

# A stage checks its keys when it runs, and it runs only on sizes that the earlier ones accept.
_TRIAL_SIZES = ((1, 1), (512, 512), (4999, 4999), (480, 640), (1001, 333), (5000, 7001))
_TRIAL_FRAMES = 1024


class Geometry:
    """The stages that work on pixels. With `is_apart`, each tile gets a view of its own."""

    def __init__(self, calls: Sequence[StageCall], is_apart: bool = False) -> None:
        self.calls = calls
        self.is_apart = is_apart
        self.name = " + ".join(call.stage.name for call in calls) or "copy"
        orders = [call.arguments["order"] for call in calls if call.stage.function is channel_order]
        self.is_bgr = orders[-1:] == ["bgr"]
        greys = [call for call in calls if call.stage.function is grayscale]
        # It is None where only an input can tell.
        self.channels: int | None = greys[-1].arguments.get("channels", 1) if greys else 3
        # Whether a size depends on how many frames are taken of a clip.
        self.counts_frames = any(map(_counts_frames, calls))
        self.warp: Warp | None = None
        # The f32 value of each level in each channel [3, 256], if 8-bit images end in floats.
        self.levels: Array | None = None
        self.is_in_floats = False
        # Gives the part of a view that the pixels step makes, and the rest.
        self.parted: Callable[[View, int, int], tuple[View, View]] = View.parted
        self._read_pixel_keys()

    def _read_pixel_keys(self) -> None:
        """Read and check the keys whose meaning depends on the pixel format."""
        for call in self.calls:
            if "fill" in call.arguments:
                with located(call.place), located("key 'fill'"):
                    convert(call.arguments["fill"], RgbFill)
            if call.stage.function is warp:
                if call is not self.calls[0]:
                    raise ConfigError(f"{call.place}: it must be the first stage")
                self.warp = Warp(call.arguments)
        for call in self.calls:
            self._follow_floats(call)

    def _follow_floats(self, call: StageCall) -> None:
        """Note where the pixels become floats, and refuse a stage on the wrong side of that."""
        function = call.stage.function
        wants_floats = call.arguments.get("match") in FLOAT_MATCHES
        has_wrong_match = "match" in call.stage.keys and wants_floats != self.is_in_floats
        if function is to_float and not self.is_in_floats:
            self.levels = _levels(**call.arguments)
            self.is_in_floats = True
            if self.channels == 1 and (self.levels != self.levels[0]).any():
                raise ConfigError(f"{call.place}: one channel takes one mean and one std")
        elif function is grayscale and self.is_in_floats:
            raise ConfigError(f"{call.place}: it works on 8-bit pixels, before to_float")
        elif function is to_float or has_wrong_match:
            raise ConfigError(
                f"{call.place}: one to_float must come before a `match` in floats "
                f"({', '.join(FLOAT_MATCHES)}), and no other can follow it"
            )

    def beginning(self, count: int) -> "Geometry":
        """Return the geometry of the first stages, with all tiles left uncut."""
        first = copy.copy(self)
        first.calls = self.calls[:count]
        first.is_apart = False
        return first

    def check(self) -> None:
        """Raise ConfigError for a fault in any stage's keys."""
        for size in _TRIAL_SIZES:
            with suppress(InputError):
                self.views(*size, _TRIAL_FRAMES)

    def views(self, height: int, width: int, frames: int = 1) -> tuple[View, ...]:
        """Return what the stages make of an upright image or `many`, each one of so many frames."""
        return self.tiling(height, width, frames).views

    def tiling(self, height: int, width: int, frames: int = 1) -> Tiles:
        """Return those views, and how they are cut."""
        made: View | Tiles = View.whole(height, width)
        for call in self.calls:
            function = call.stage.function
            try:  # not `located`, since this runs for every new size
                if self.counts_frames and _counts_frames(call):
                    function = partial(function, frames=frames)
                if isinstance(made, View):
                    made = function(made, **call.arguments)
                elif function in (channel_order, to_float):  # these change no pixel
                    views = [function(view, **call.arguments) for view in made.views]
                    made = made._replace(views=tuple(views))
                else:
                    views = [function(view, **call.arguments) for view in made.apart().views]
                    made = made._replace(views=tuple(views), cut=None)
            except ConfigError as error:
                raise ConfigError(f"{call.place}: {error}") from None
        if isinstance(made, View):
            made = Tiles((made,))
        elif self.is_apart:
            made = made.apart()
        if self.channels == 1:
            links = (link for view in made.views for link in view.chain())
            if any(link.channels == "one" and len(set(link.fill)) > 1 for link in links):
                raise ConfigError("after a grayscale to one channel, a `fill` must be one level")
        if self.levels is None:
            return made
        for view in made.views:
            *earlier, last = (link.rows.filter in FLOAT_FILTERS for link in view.chain())
            if any(earlier) or (last and any(view.fill)):
                raise ConfigError("only a crop or a black border can follow a resize in floats")
        return made

    def fixed_size(self) -> Pair | None:
        """Return the resized size, if a stage's keys settle it whatever the image."""
        for done, call in reversed(list(enumerate(self.calls, 1))):
            if size := fixed_size(call.stage.function, call.arguments):
                with suppress(InputError):
                    view = View.whole(*size)
                    for later in self.calls[done:]:
                        view = later.stage.function(view, **later.arguments)
                        if isinstance(view, Tiles):  # quarters, which differ from the whole
                            return None
                    return view.size
        return None


def _counts_frames(call: StageCall) -> bool:
    return call.arguments.get("rule") in COUNTING_RULES


def _levels(scale: float = 1, mean: Any = 0, std: Any = 1) -> Array:
    """Return the f32 value of each u8 level in each channel [3, 256]."""
    with np.errstate(all="ignore"):
        levels = np.arange(256, dtype=F32)[:, None].repeat(3, 1) * np.float32(scale)
        return np.ascontiguousarray(((levels - np.float32(mean)) / np.float32(std)).T)
