"""Makes one batch of several that were loaded apart, so that a function is called once for all."""

import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from vispipe.backends.interface import Backend
from vispipe.base.timings import Timings
from vispipe.runtime.batch import Batch, placement_of, result_of, timings_of
from vispipe.runtime.to_source.placement import JoinedPlacement

# A batch, and the positions that its inputs are to have.
Part = tuple[Batch, list[int]]


def alike(parts: Iterable[Part]) -> list[list[Part]]:
    """Return the parts in groups, within which all outputs have rows of one type and shape."""
    groups: dict[Hashable, list[Part]] = {}
    for part in parts:
        batch, _ = part
        results: dict[str, Any] = {name: result_of(batch, name) for name in batch}
        key = tuple((name, x.dtype, x.shape[1:]) for name, x in results.items())
        groups.setdefault(key, []).append(part)
    return list(groups.values())


def joined(parts: Sequence[Part], backend: Backend, stream: Any) -> Batch:
    """Return a batch of the good inputs of alike parts. Call it within the back end's `active`."""
    batches = [batch for batch, _ in parts]
    first = batches[0]
    if len(batches) == 1:
        results = {name: result_of(first, name) for name in first}
        splits = first.splits
        timings = timings_of(first)
        placement = placement_of(first)
    else:
        results = {
            name: backend.joined([result_of(batch, name) for batch in batches], stream)
            for name in first
        }
        splits = {name: _splits(batch.splits[name] for batch in batches) for name in first}
        timings = Timings.of_all(map(timings_of, batches))
        placed = [(x, len(batch.indices)) for batch in batches if (x := placement_of(batch))]
        placement = JoinedPlacement(placed) if placed else None
    indices = [position for _, positions in parts for position in positions]
    sources = [source for batch in batches for source in batch.sources]
    return Batch(results, splits, indices, sources.copy, {}, timings, placement, {})


def _splits(of_parts: Iterable[list[tuple[int, int]]]) -> list[tuple[int, int]]:
    counts = [stop - start for splits in of_parts for start, stop in splits]
    return list(itertools.pairwise(itertools.accumulate(counts, initial=0)))
