"""Calls a user's function on a finished batch, and makes a batch of its result."""

import itertools
import threading
from collections.abc import Callable, Mapping
from typing import Any

from vispipe.backends.interface import Backend, Result
from vispipe.base.errors import Error, is_out_of_memory, quoted
from vispipe.inputs import arrays
from vispipe.runtime.batch import Batch, part_of, timings_of, with_outputs
from vispipe.runtime.then.outputs import FunctionOutput, emptied, joined

Function = Callable[[Batch], Any]
LONE_OUTPUT = "output"


class FunctionStep:
    """The last step of a pipeline with a function. One thread at a time is inside the function."""

    def __init__(self, function: Function, backend: Backend) -> None:
        self._function = function
        self._backend = backend
        self._lock = threading.RLock()
        self._empty_outputs: dict[str, Any] = {}  # the first result's, with no entries

    def apply(self, batch: Batch) -> Batch:
        """Return a batch of the same inputs, whose outputs are the function's."""
        if any(_entry_counts(batch)[0]):
            with self._lock, timings_of(batch).span("function"):
                outputs = self._outputs_within_memory(batch)
                if not self._empty_outputs:
                    self._empty_outputs = {name: emptied(x) for name, x in outputs.items()}
        else:  # few models take an empty batch
            outputs = {name: emptied(x) for name, x in self._empty_outputs.items()}
        results: dict[str, Result] = {}
        splits = {}
        for name, output in outputs.items():
            results[name] = FunctionOutput(output, self._backend)
            splits[name] = _splits(batch, name, len(output))
        return with_outputs(batch, results, splits)

    def _outputs_within_memory(self, batch: Batch) -> dict[str, Any]:
        """Call the function on a batch or, if memory does not suffice for that, on its halves."""
        try:
            return _checked(self._function(batch), batch)
        except Exception as error:
            is_divisible = len(batch.indices) > 1 and batch.splits.keys() == batch.keys()
            if not (is_divisible and is_out_of_memory(error)):
                raise
        # The error has gone by here, and with it the arrays that its traceback held.
        count = len(batch.indices)
        halves = [part_of(batch, 0, count // 2), part_of(batch, count // 2, count)]
        parts = [self._outputs_within_memory(x) for x in halves if any(_entry_counts(x)[0])]
        if parts[0].keys() != parts[-1].keys():
            raise Error("the function gave outputs of other names for the two halves of a batch")
        return {name: joined([part[name] for part in parts]) for name in parts[0]}


def _entry_counts(batch: Batch) -> list[list[int]]:
    """Return the ways in which an output may have its entries, as a number for each input.

    It has one for each input, or for each box if there are boxes. Or else it has one for each row
    of the batch's main output, such as a tile.
    """
    by_region = list(map(len, batch.box_indices)) or [1] * len(batch.indices)
    main_splits = batch.splits.get(next(iter(batch), ""))
    if main_splits is None:
        return [by_region]
    return [by_region, [stop - start for start, stop in main_splits]]


def _splits(batch: Batch, name: str, length: int) -> list[tuple[int, int]]:
    """Return (start, stop) of each input's entries, in an output that has so many."""
    ways = _entry_counts(batch)
    for counts in ways:
        if sum(counts) == length:
            return list(itertools.pairwise(itertools.accumulate(counts, initial=0)))
    regions = sum(ways[0])
    rows = sum(ways[-1])
    wanted = f"{regions:,} {'box(es)' if batch.box_indices else 'input(s)'}"
    if rows != regions:
        wanted += f" in {rows:,} rows"
    raise Error(
        f"the function's output {quoted(name)} has {length:,} entries along its first axis, "
        f"but the batch has {wanted}, and each needs one"
    )


def _checked(result: Any, batch: Batch) -> dict[str, Any]:
    """Return a function's result as outputs by name, or raise if it does not suit the batch."""
    outputs = dict(result) if isinstance(result, Mapping) else {LONE_OUTPUT: result}
    if not outputs:
        raise Error("the function gave an empty mapping, and so no output")
    for name, output in outputs.items():
        if not isinstance(name, str):
            raise Error(f"the function's outputs must have texts for names, not {quoted(name)}")
        # A tuple is refused since it usually holds several outputs, which would pass for entries.
        is_array = arrays.is_array(output)
        if not (isinstance(output, list) or (is_array and len(getattr(output, "shape", ())) > 0)):
            kind = "an array with no axis" if is_array else type(output).__name__
            raise Error(
                f"the function's output {quoted(name)} is {kind}; give an array or a list with an "
                "entry for each input or box, or a mapping from names to those"
            )
        _splits(batch, name, len(output))
    return outputs
