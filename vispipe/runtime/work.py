"""What a caller asks of one batch."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vispipe.base.table import Rois
from vispipe.inputs.items import Content

Tensors = Mapping[str, Any] | None  # the per-call tensors, by name


@dataclass(slots=True)
class Work:
    """Some inputs, and how their outputs are wanted. The sequences have an entry for each input."""

    items: Sequence[Any]  # as they were given, by which errors name them
    contents: Sequence[Content]  # or one array, if it `is_stack`
    rois: Sequence[Rois] | None = None
    masks: Sequence[Content | None] | None = None  # None for a request that has none
    sources: Sequence[Any] | None = None  # for `Batch.sources`, if those are not the items
    is_stack: bool = False  # whether the inputs need no geometry, and lie in one array
    first_position: int = 0  # of the first input, among all of the caller's
    cuts: Sequence[int] = ()  # the inputs at which the caller's further batches begin, if merged

    tensors: Tensors = None
    tensors_by_input: Sequence[Tensors] | None = None  # these make a batch of each input
    out: Mapping[str, Any] | None = None  # buffers for the outputs
    stream: Any = None

    skips_inputs: bool = False  # whether a bad input is left out, or else raises
    skips_rois: bool = False  # whether a bad ROI is left out, or else fails its input
    may_split: bool = False  # whether a new shape starts another batch, or else fails its input
    is_prefetched: bool = False  # whether it is one of a series, and loads beside the caller's work
    max_cpu_time: float = math.inf  # in ns; an image that would take the CPU longer is postponed

    @property
    def batch_sizes(self) -> list[int]:
        offsets = 0, *self.cuts, len(self.items)
        return [stop - start for start, stop in itertools.pairwise(offsets)]


def is_mergeable(work: Work) -> bool:
    """Return whether `merged` can take some work: a plain list, with no ROIs and no masks."""
    return type(work.items) is list and work.rois is None and work.masks is None


def merged(works: Sequence[Work]) -> Work:
    """Return consecutive batches' inputs as one work, which still gives those batches."""
    if len(works) == 1:
        return works[0]
    items = [item for work in works for item in work.items]
    contents = [content for work in works for content in work.contents]
    sources = [source for work in works for source in work.sources or work.items]
    cuts = list(itertools.accumulate(len(work.items) for work in works[:-1]))
    first = works[0].first_position
    return Work(items, contents, sources=sources, first_position=first, cuts=cuts)
