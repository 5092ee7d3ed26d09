"""Takes the inputs of a batch from what the caller has given, as `Work`."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from vispipe.base.errors import InputError, attempt
from vispipe.base.table import Rois
from vispipe.inputs import arrays
from vispipe.inputs.columns import Column
from vispipe.inputs.items import Content, are_files, content_of, contents_of, holds_its_items
from vispipe.inputs.masks import masks_of_batch
from vispipe.inputs.rois import RoiArgument
from vispipe.inputs.series import Series
from vispipe.plan.plan import Plan
from vispipe.runtime.snapshots import is_part_of, snapshot
from vispipe.runtime.work import Work


def take_all(plan: Plan, items: Iterable[Any], rois: RoiArgument | None, masks: Any = None) -> Work:
    """Return the work for all of some items."""
    policy = plan.config.input
    if type(items) is not list and not rois and masks is None and _is_plain_stack(plan, items):
        stack: Any = items
        return Work(_StackItems(stack), [stack], is_stack=True)
    if type(items) is list or holds_its_items(items):
        taken = items if type(items) is Column else list(items)
        work = Work(taken, contents_of(taken, policy))
    else:
        intake = Intake(plan, are_borrowed=True)
        work = intake.take(items)
        if intake.failure:
            raise intake.failure
    work.rois = rois.of_batch(len(work.items)) if rois else default_rois(plan, len(work.items))
    if masks is not None:
        work.masks = masks_of_batch(masks, len(work.items))
    return work


def default_rois(plan: Plan, count: int) -> list[Rois] | None:
    """Return the ROIs of inputs that were given none. Some warps take the whole image for a box."""
    warp = plan.collation.geometry.warp
    return [None] * count if warp and warp.follows_boxes else None


def _is_plain_stack(plan: Plan, items: Any) -> bool:
    """Return whether the items are one array, which the program can read as it is."""
    if not arrays.is_array(items) or items.shape[0] == 0:
        return False
    if not plan.takes_stacks_of(items.shape[1:]):
        return False
    dtype = attempt(arrays.dtype_of, items)
    return not isinstance(dtype, InputError) and plan.takes_type(dtype)


class _StackItems(Sequence[Any]):
    """The items of a stack of any library, each of which is made when it is asked for."""

    def __init__(self, stack: Any) -> None:
        self._stack = stack

    def __len__(self) -> int:
        return int(self._stack.shape[0])

    def __getitem__(self, index: Any) -> Any:
        return self._stack[index]


class Intake:
    """Takes the caller's sources one at a time, and reads each before it asks for the next.

    `key` gives a source's input. If the sources `are_borrowed`, their iterator may change one.
    """

    def __init__(
        self,
        plan: Plan,
        are_borrowed: bool,
        key: Callable[[Any], Any] | None = None,
        rois: Series[Rois] | None = None,
        masks: Series[Content] | None = None,
    ) -> None:
        self._plan = plan
        self._are_borrowed = are_borrowed
        self._key = key
        self._rois = rois
        self._masks = masks
        self.count = 0  # of the inputs so far
        self.failure: Exception | None = None  # of the caller's code

    def take(self, chunk: Iterable[Any]) -> Work:
        """Return the work for a chunk's sources, up to any failure of the caller's code."""
        policy = self._plan.config.input
        is_plain = not (self._key or self._rois or self._masks)
        if is_plain and not self._are_borrowed and type(chunk) is not Column:
            chunk = list(chunk)
        # Files in memory need no Python for each.
        if is_plain and type(chunk) is Column:
            work = Work(chunk, contents_of(chunk, policy))
        elif is_plain and policy.kind == "image":
            work = self._take_files(chunk)
        else:
            work = self._take_each(chunk, [])
        if not self._rois:
            work.rois = default_rois(self._plan, len(work.items))
        work.first_position = self.count
        self.count += len(work.items)
        return work

    def _take_files(self, chunk: Iterable[Any]) -> Work:
        """Take the sources as they are while they are files in memory, and then the rest."""
        if type(chunk) is list and are_files(chunk):
            return Work(chunk, chunk.copy())
        files: list[bytes] = []
        rest = iter(chunk)
        try:
            for source in rest:
                if type(source) is not bytes:
                    return self._take_each(itertools.chain([source], rest), files)
                files.append(source)
        except Exception as error:
            self.failure = error
        return Work(files, files.copy())

    def _take_each(self, chunk: Iterable[Any], files_before: list[bytes]) -> Work:
        policy = self._plan.config.input
        key = self._key
        sources: list[object] = list(files_before)
        items: list[object] = list(files_before)
        contents: list[Content] = list(files_before)
        rois: list[Rois] = []
        masks: list[Content] = []
        try:
            for source in chunk:
                item = key(source) if key else source
                content = content_of(item, policy)
                may_change = type(content) is not bytes and not isinstance(content, str)
                if may_change and (self._are_borrowed or not is_part_of(item, source)):
                    content = snapshot(content, policy)
                if self._rois:
                    rois.append(self._rois.take(source))
                if self._masks:
                    masks.append(self._masks.take(source))
                contents.append(content)
                items.append(item)
                sources.append(source)
            for series in (self._rois, self._masks):
                if series and not sources:
                    series.check_end()
        except Exception as error:
            self.failure = error
        return Work(items, contents, rois[: len(items)], masks or None, sources)
