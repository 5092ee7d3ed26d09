"""What an image will take to decode and resize, in pixels, from its header alone."""

import math
import re
from dataclasses import replace
from functools import lru_cache

from vispipe.base import _native, dtypes
from vispipe.base.errors import InputError
from vispipe.base.table import Table
from vispipe.base.threads import Workers
from vispipe.base.timings import Timings
from vispipe.decode.probe import native_policy, probe
from vispipe.plan.plan import Plan
from vispipe.server.refusals import Cause, Refusal, of_image

# Any other format, such as an icon, may hold a larger image than its header says.
_STATES_ITS_SIZE = re.compile(
    rb"\xff\xd8|\x89PNG|RIFF....WEBP|GIF8|BM|II[*+]\0|MM\0[*+]|P[1-7]|qoif|....(ftyp|jP  )",
    re.DOTALL,
)
_MAX_GROWTH = 8  # tiles that overlap, in f32, stay below this
_SIZE_BITS = 4
_MAX_ESTIMATE = 1 << 24  # a larger cost is worked out from the exact size


class Costs:
    """A pixel stands for about four bytes. The methods raise a Refusal for a bad image."""

    def __init__(self, plan: Plan, max_pixels: int) -> None:
        policy = plan.config.input
        self._is_own_limit = max_pixels < policy.max_pixels
        self._policy = replace(policy, max_pixels=min(max_pixels, policy.max_pixels))
        self._native_arguments = native_policy(self._policy)
        self._collations = [plan.collation, *plan.collation.branches.values()]
        self._output_weight = dtypes.parse(plan.config.output.dtype).itemsize
        self._workers = Workers(1)
        self._estimate = lru_cache(maxsize=4096)(self._growth_or_infinity)

    def quickly(self, files: list[bytes]) -> list[int] | None:
        """Return the cost of each file, or None unless native code can read all their headers."""
        table = Table(files)
        unprobed, _ = _native.probe(table.cells, files, *self._native_arguments, 1)
        return None if unprobed else self._costs(table)

    def of(self, files: list[bytes]) -> list[int]:
        """Return the cost of each file. An odd format's header may take long to read."""
        table = probe(files, self._policy, self._workers, Timings())
        if table.errors:
            index = min(table.errors)
            raise self._refusal(index, table.errors[index])
        return [
            cost if _STATES_ITS_SIZE.match(file) else max(cost, self._policy.max_pixels)
            for file, cost in zip(files, self._costs(table), strict=True)
        ]

    def _costs(self, table: Table) -> list[int]:
        costs = []
        for index, (height, width) in enumerate(table.size.tolist()):
            # Planning a size takes as long as the rest of a request, so near ones share a plan.
            growth = self._estimate(_rounded_up(height), _rounded_up(width))
            if growth > min(_MAX_ESTIMATE, self._policy.max_pixels):
                growth = self._checked_growth(index, height, width)
            costs.append(height * width + int(growth))
        return costs

    def _growth(self, height: int, width: int) -> int:
        """Return the cost of the images that a resize makes on its way, and of the outputs."""
        total = 0
        for collation in self._collations:
            views = collation.views(height, width)
            if views:
                output = collation.count(views) * math.prod(collation.size or views[0].size)
                total += sum(view.peak_pixels() for view in views) + self._output_weight * output
        return total

    def _growth_or_infinity(self, height: int, width: int) -> float:
        try:
            return self._growth(height, width)
        except InputError:
            return math.inf

    def _checked_growth(self, index: int, height: int, width: int) -> int:
        try:
            growth = self._growth(height, width)
        except InputError as error:
            cause = Cause.TOO_MANY_PIXELS if "max_pixels" in error.cause else Cause.BAD_IMAGE
            raise of_image(cause, index, error.cause) from None
        limit = self._policy.max_pixels
        if growth > max(limit, _MAX_GROWTH * height * width, _MAX_ESTIMATE):
            raise of_image(
                Cause.TOO_MANY_PIXELS,
                index,
                f"its {width}x{height} pixels would grow in the resize to take the memory of "
                f"{growth:,}, above max_pixels = {limit:,}",
            )
        return growth

    def _refusal(self, index: int, error: InputError) -> Refusal:
        if "max_pixels" not in error.cause:
            return of_image(Cause.BAD_IMAGE, index, error.cause)
        owner = "the server's" if self._is_own_limit else "[input]"
        return of_image(Cause.TOO_MANY_PIXELS, index, error.cause.replace("[input]", owner))


def _rounded_up(side: int) -> int:
    """Return a side with only its leading bits, which is at most an eighth more."""
    step = 1 << max(side.bit_length() - _SIZE_BITS, 0)
    return -(-side // step) * step
