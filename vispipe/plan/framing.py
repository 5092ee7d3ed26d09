"""How a plan's images become the rows of a batch: as they are, padded, or in tiles or patches."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vispipe.base.errors import ConfigError, InputError, shape_text, unknown
from vispipe.config.extras import EXTRAS, Facts
from vispipe.config.model import Config, StageCall
from vispipe.geometry.many import largest, some
from vispipe.geometry.views import Cut, Tiles, View
from vispipe.stages import Kind, geometry, layout, tiles

# If the geometry gives all of these one size, it gives every image that size.
_PROBES = ((1, 1), (512, 512), (4999, 4999), (480, 640), (1001, 333), (5000, 7001))
_FRAMING = (layout.pad, layout.patches, tiles.tiles, tiles.strips)


def cut_by(calls: Sequence[StageCall], height: int, width: int) -> Cut:
    """What these geometry stages make of an image."""
    view: View | Tiles = View.whole(height, width)
    for call in calls:
        try:  # not `located`, since this runs for every new size
            if isinstance(view, View):
                view = call.stage.function(view, **call.arguments)
            elif call.stage.function is not geometry.channel_order:
                raise ConfigError("geometry cannot follow tiles")
        except ConfigError as error:
            raise ConfigError(f"{call.place}: {error}") from None
    return Cut((height, width), (view,) if isinstance(view, View) else view.sheets)


class Framing:
    def __init__(self, config: Config) -> None:
        self.config, self.limit = config, config.input.max_pixels
        calls = [call for call in config.calls if call.stage.kind is Kind.GEOMETRY]
        orders = [c.arguments["order"] for c in calls if c.stage.function is geometry.channel_order]
        self.geometry, self.is_bgr = calls, orders[-1:] == ["bgr"]
        self.name = " + ".join(call.stage.name for call in calls) or "copy"
        framing = [call for call in config.calls if call.stage.function in _FRAMING]
        self._check_order(framing)
        # The one stage, if any, that lets images of different sizes share a batch.
        self.kind = framing[0].stage.name.replace("strips", "tiles") if framing else ""
        self.keys: dict[str, Any] = framing[0].arguments if framing else {}
        self.fixed = geometry.pair(self.keys["size"]) if "size" in self.keys else None
        self.merge: int = self.keys.get("merge", 1)
        # Squares of this many patches a side come together in the output.
        self.group = self.merge if self.keys.get("order") == "merged" else 1
        self.is_stacked = bool(self.keys.get("stack") or self.keys.get("pad_to"))
        self.depends_on_batch = bool(self.keys.get("stack")) or (
            self.kind == "pad" and not self.fixed
        )
        self._check_extras()
        self.size = self._fixed_size()

    def _check_order(self, framing: list[StageCall]) -> None:
        calls = self.config.calls
        for call in self.geometry + framing:
            if self.config.input.kind != "image":
                raise ConfigError(f'{call.place}: it works on images, not on kind = "tensor"')
        for call, before in zip(self.geometry, calls, strict=False):
            if before is not call:
                raise ConfigError(
                    f"{call.place}: it works on 8-bit pixels; move it before {before.place}"
                )
            if call.start or (call.save and call is not self.geometry[-1]):
                raise ConfigError(
                    f"{call.place}: geometry takes no 'from', and only its last stage takes 'save'"
                )
        if len(framing) > 1:
            raise ConfigError(f"{framing[1].place}: it cannot be combined with {framing[0].place}")
        for call in framing:
            # These would see one patch at a time, or add in an order that depends on the batch.
            is_patches = call.stage.function is layout.patches
            others = calls[: calls.index(call)] if is_patches else calls
            if is_patches or call.arguments.get("align") == "center":
                for other in others:
                    if other.stage.kind is Kind.AXES and other.arguments.get("axis") != "channel":
                        raise ConfigError(f"{call.place}: it cannot be combined with {other.place}")

    def _check_extras(self) -> None:
        output = self.config.output
        for name, kind in output.extra.items():
            if kind not in EXTRAS:
                raise ConfigError(f"[output]: key 'extra': {unknown('kind', kind, EXTRAS)}")
            has = ["", self.kind, f"stacked {self.kind}" * self.is_stacked]
            if EXTRAS[kind].needs not in has or self.config.input.kind != "image":
                raise ConfigError(f"[output]: {kind!r} needs {EXTRAS[kind].needs or 'images'}")
            if name in (output.name, "__metadata__"):
                raise ConfigError(f"[output]: key 'extra': the name {name!r} is taken")

    def _fixed_size(self) -> tuple[int, int] | None:
        """The size of every row of every batch, if there is one."""
        sizes = set()
        for probe in _PROBES:
            try:
                sizes.add(cut_by(self.geometry, *probe).views[0].size)
            except InputError:
                continue
        size = self.fixed or (sizes.pop() if len(sizes) == 1 and not self.kind else None)
        if size and size[0] * size[1] > self.limit:
            raise ConfigError(
                f"it makes {size[1]}x{size[0]} pixels, above [input] max_pixels = {self.limit:,}"
            )
        return size

    def cut(self, height: int, width: int) -> Cut:
        """What becomes of an upright image of this size. Raises InputError if it cannot be used."""
        cut = cut_by(self.geometry, height, width)
        if (peak := max([largest(view.peak_pixels()) for view in cut.views])) > self.limit:
            raise InputError(
                f"its {width}x{height} pixels would grow to {peak:,} in the resize, "
                f"above [input] max_pixels = {self.limit:,}"
            )
        if self.fixed:
            self._check_fit(cut.views[0].size, self.fixed)
        return cut

    def _check_fit(self, size: tuple[int, int], fixed: tuple[int, int]) -> None:
        if self.kind == "pad" and some((size[0] > fixed[0]) | (size[1] > fixed[1])):
            raise InputError(f"it is {shape_text(size)}, larger than pad's {shape_text(fixed)}")
        if self.kind == "patches":
            unit, count = fixed[0] * self.merge, size[0] * size[1] // fixed[0] ** 2
            if some(size[0] % unit + size[1] % unit):
                raise InputError(
                    f"it is {shape_text(size)}, but its sides must be multiples of {unit}"
                )
            if some(count > self.keys.get("pad_to", count)):
                raise InputError(
                    f"it has {count} patches, more than pad_to = {self.keys['pad_to']}"
                )

    def _padded(self, size: tuple[int, int]) -> tuple[int, int]:
        """The size of a batch whose greatest height and width these are."""
        multiple = self.keys.get("multiple", 1)
        height, width = (side + -side % multiple for side in size)
        if height * width > self.limit:
            raise InputError(
                f"padding gives {width}x{height} pixels, above max_pixels = {self.limit:,}"
            )
        return height, width

    def misfits(self, sizes: Mapping[int, tuple[int, int]], anew: bool) -> dict[int, InputError]:
        """The images that would make a batch's padding too large, given those before them.

        Each is then left out, or with `anew` starts another batch.
        """
        found, greatest = {}, (0, 0)
        for index, (height, width) in sizes.items():
            try:
                greatest = self._padded((max(greatest[0], height), max(greatest[1], width)))
            except InputError as error:
                found[index] = InputError(error.cause)
                greatest = (height, width) if anew else greatest
        return found

    def facts(self, cuts: Sequence[Cut]) -> Facts:
        lengths = np.array([cut.views[0].size for cut in cuts], np.int64).reshape(-1, 2)
        size = self.size or geometry.pair(lengths.max(axis=0, initial=0).tolist())
        counts, grids, corners = np.ones(len(cuts), np.int64), lengths, lengths[:0]
        if self.kind == "pad":
            size = self.size or self._padded(size)
            corners = (size - lengths) // 2 * (self.keys.get("align") == "center")
        elif self.kind:
            areas = [sum(view.size[0] * view.size[1] for view in cut.views) for cut in cuts]
            counts, grids = np.array(areas, np.int64) // (size[0] * size[1]), lengths // size
        room = self.keys.get("pad_to", int(counts.max(initial=1))) if self.is_stacked else 0
        return Facts(cuts, counts, room, grids, self.merge, size, corners, lengths)
