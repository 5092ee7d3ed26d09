"""The geometry of samples that are kept as they are stored: what it takes, and what it refuses."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from vispipe.base import dtypes
from vispipe.base.dtypes import F32, NAMES
from vispipe.base.errors import ConfigError, InputError
from vispipe.base.pixel_format import PixelFormat
from vispipe.base.schema import located
from vispipe.config.model import StageCall
from vispipe.geometry.views import View
from vispipe.plan.geometry import Geometry
from vispipe.stages import geometry, warps

_PILLOW_MATCHES = ("pillow-13", "pillow-11")
_TORCH_MATCHES = ("torch", "torch-aliased", "torch-corners")
_REFUSED: dict[object, str] = {
    warps.warp: "it works on 8-bit RGB; `boxes` work without it",
    geometry.grayscale: "it works on 8-bit RGB; pick a band with [input] bands, or use `dot`",
    geometry.channel_order: "it works on 8-bit RGB; give the order in [input] bands",
}


class SampleGeometry(Geometry):
    """Geometry on any pixel format. `bands` is their number, if the config settles that.

    If any resize is one of torch's, all of the geometry is in f32. Its views hold each `fill` as
    the bits of an f32, which has every value of the other types, and whose NaN then equals itself.
    """

    def __init__(self, calls: Sequence[StageCall], is_apart: bool, bands: int | None) -> None:
        self._fills: list[tuple[str, Any]] = []  # each as it was given, with its stage's place
        self._bands = bands
        super().__init__(calls, is_apart)

    def _read_pixel_keys(self) -> None:
        self.channels = self._bands
        self.parted = _undivided
        calls = []
        for call in self.calls:
            with located(call.place):
                calls.append(call._replace(arguments=self._arguments(call)))
        self.calls = calls

    def _arguments(self, call: StageCall) -> dict[str, Any]:
        """Return a stage's keys as the views need them, or raise ConfigError if it cannot apply."""
        function, keys = call.stage.function, call.stage.keys
        if function in _REFUSED:
            raise ConfigError(f'not with [input] samples = "keep", since {_REFUSED[function]}')
        if function is geometry.to_float:
            if call.arguments:
                raise ConfigError('with [input] samples = "keep" it takes no keys; use `normalize`')
            self.is_in_floats = True
        given: dict[str, Any] = {
            key: keys[key].default for key in ("fill", "filter", "match") if key in keys
        }
        given |= call.arguments
        if "fill" in keys:
            self._fills.append((call.place, given["fill"]))
            given["fill"] = _bits_of(given["fill"])
        if "match" in keys:
            if table := given.get("overview_size"):
                overview = geometry.bound_resize(table, given["filter"], given["match"])
                given["overview_size"] = table | {"match": self._match(overview)}
            given["match"] = self._match(given)
        return given

    def _match(self, keys: dict[str, Any]) -> str:
        """Return the `match` that gives a resize with these keys."""
        match: str = keys["match"]
        is_nearest = keys["filter"].startswith("nearest")
        if is_nearest:  # torch has one nearest filter for all types
            return geometry.NEAREST_MATCHES.get(match, match)
        if match not in _PILLOW_MATCHES + _TORCH_MATCHES:
            raise ConfigError(
                f"key 'match': where samples are kept, {match} has only the nearest filter; "
                f"to blend, use one of {', '.join(_PILLOW_MATCHES + _TORCH_MATCHES)}"
            )
        self.is_in_floats |= match in _TORCH_MATCHES
        return match

    def check_fills(self, pixels: PixelFormat) -> None:
        """Raise InputError unless each border's colour is one that these pixels can have."""
        dtype = F32 if self.is_in_floats else pixels.dtype
        for place, fill in self._fills:
            if isinstance(fill, tuple) and pixels.bands != len(fill):
                raise InputError(f"it has {pixels}, but {place} has a 'fill' of three")
            if dtype != F32 and not dtypes.fits(np.array(fill, float), dtype):
                raise InputError(f"its {NAMES[dtype]} samples cannot hold the 'fill' of {place}")


def _bits_of(fill: Any) -> Any:
    """Return the bits of the nearest f32, for a number or for each of several."""
    if isinstance(fill, tuple):
        return tuple(map(_bits_of, fill))
    if math.inf > abs(fill) >= 2**128 - 2**103:  # from here on, it would round to infinity
        raise ConfigError("key 'fill': it is too large for f32")
    return int(np.float32(fill).view(np.uint32))


def _undivided(view: View, height: int, width: int) -> tuple[View, View]:
    """Stand in for `View.parted`. The pixels step makes all of a view, in floats too."""
    return view, View.whole(*view.size)
