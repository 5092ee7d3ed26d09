"""Decides what the GPU does for images of given kinds and sizes.

A batch's new sizes are planned together, and the answers are kept for later batches.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from vispipe.backends.cuda.jpeg import pack_frame
from vispipe.backends.cuda.resample import pack
from vispipe.base.errors import InputError
from vispipe.decode import jpeg
from vispipe.geometry.many import choose, listed, some
from vispipe.geometry.views import View
from vispipe.plan.plan import Plan

Key = TypeVar("Key", bound=Hashable)
UNUSABLE = "unusable size"
_CACHED = 8192
_TOGETHER = 8  # fewer sizes are quicker one by one than through NumPy


class Work(NamedTuple):
    size: tuple[int, int]  # of the upright image
    is_crop: bool
    scratch_bytes: int
    jobs: bytes  # for the resize
    frame: bytes  # for the JPEG decoder
    blocks: int


class Routing:
    """Each method gives an image's Work, or else why it goes to the CPU, which words any error."""

    def __init__(self, plan: Plan, max_scratch_bytes: int) -> None:
        self.plan, self.limit = plan, max_scratch_bytes
        self._known: dict[Any, Work | str] = {}

    def jpegs(self, signatures: Sequence[jpeg.Signature]) -> list[Work | str]:
        return self._look_up(signatures, _frame_numbers)

    def pixels(self, sizes: Sequence[tuple[int, ...]]) -> list[Work | str]:
        return self._look_up(sizes, lambda size: size)

    def _look_up(
        self, keys: Sequence[Key], numbers: Callable[[Key], tuple[int, ...] | str]
    ) -> list[Work | str]:
        known = self._known
        if len(known) > _CACHED:
            known = self._known = {}  # another thread may still be reading the old one
        if new := {key: numbers(key) for key in keys if key not in known}:
            good = {key: own for key, own in new.items() if not isinstance(own, str)}
            known.update(new | dict(zip(good, self._plan(list(good.values())), strict=True)))  # type: ignore[arg-type]
        return [known[key] for key in keys]

    def _plan(self, images: list[tuple[int, ...]]) -> list[Work | str]:
        count = len(images)
        if count >= _TOGETHER and self.plan.framing.kind != "tiles":
            try:
                return [*self._works(count, *np.array(images).T.copy())]
            except InputError:
                return self._plan(images[: count // 2]) + self._plan(images[count // 2 :])
        found: list[Work | str] = []
        for numbers in images:
            try:
                found += self._works(1, *numbers)
            except InputError:
                found.append(UNUSABLE)
        return found

    def _works(
        self, count: int, height: int, width: int, sampling: int = 0, turn: int = 1
    ) -> list[Work]:
        if some((height * width > self.plan.config.input.max_pixels) | (height * width == 0)):
            raise InputError(UNUSABLE)
        size = choose(turn > 4, width, height), choose(turn > 4, height, width)
        views = self.plan.framing.cut(*size).views
        return works_for(views, count, size, (height, width, sampling, turn))


def _frame_numbers(signature: jpeg.Signature) -> tuple[int, ...] | str:
    _, header, turn = signature
    if isinstance(frame := jpeg.read_frame(header), str):
        return frame
    return frame.height, frame.width, int.from_bytes(frame.sampling, "little"), turn


def works_for(
    views: Sequence[View],
    count: int,
    size: tuple[int, int],
    frame: tuple[int, int, int, int] = (0, 0, 0, 0),
) -> list[Work]:
    """For `count` images. `frame` has a JPEG's stored size, sampling and orientation."""
    jobs, scratch_bytes, window = pack(views, count)
    frames, blocks, for_frame = [b""] * count, 0, 0
    if some(frame[2]):
        frames, blocks, for_frame = pack_frame(*frame, window, count)
    is_crop = len(views) == 1 and not views[0].parent and views[0].is_crop
    numbers = [listed(x, count) for x in (is_crop, scratch_bytes + for_frame)]
    sizes = zip(*(listed(side, count) for side in size), strict=True)
    rows = zip(sizes, *numbers, jobs, frames, listed(blocks, count), strict=True)
    return list(map(Work._make, rows))
