"""What a pipeline returns."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from vispipe.backends.interface import Result
from vispipe.base.dtypes import Array
from vispipe.base.errors import InputError
from vispipe.base.timings import Timings
from vispipe.config.model import StageCall
from vispipe.plan.framing import cut_by


class Placement(NamedTuple):
    """What it takes to find each image in its output. Tensors have no sizes."""

    geometry: Sequence[StageCall] = ()
    sizes: Sequence[tuple[int, int]] = ()
    corners: Array | None = None  # within the padding

    def of(self, k: int) -> "Placement":
        corners = None if self.corners is None else self.corners[k : k + 1]
        return Placement(self.geometry, self.sizes[k : k + 1], corners)


class Batch(Mapping[str, Any]):
    """The outputs by name: CuPy arrays on CUDA, NumPy arrays on the CPU. They are the caller's.

    `indices` lists the positions of the inputs that succeeded, and `errors` maps those of the
    others to their errors. `splits[name][k]` is (start, stop) for input `indices[k]`'s rows.
    """

    def __init__(
        self,
        results: dict[str, Result],
        splits: dict[str, list[tuple[int, int]]],
        indices: list[int],
        errors: dict[int, InputError],
        timings: Timings,
        placement: Placement | None = None,
    ) -> None:
        self._placement = placement or Placement()
        self._results = results
        self._timings = timings
        self.splits = splits
        self.indices = indices
        self.errors = errors

    def __getitem__(self, name: str) -> Any:
        return self._results[name].array

    def __iter__(self) -> Iterator[str]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def __repr__(self) -> str:
        outputs = ", ".join(f"{name}: {a.dtype}{list(a.shape)}" for name, a in self.items())
        return f"<Batch {outputs}; {len(self.errors)} failed>"

    def numpy(self) -> dict[str, Array]:
        """The outputs on the host."""
        return {name: result.numpy() for name, result in self._results.items()}

    def torch(self) -> dict[str, Any]:
        """The outputs as torch tensors over the same memory, ready on torch's current stream."""
        return {name: result.torch() for name, result in self._results.items()}

    def jax(self) -> dict[str, Any]:
        """The outputs as JAX arrays. On the GPU they share its memory."""
        return {name: result.jax() for name, result in self._results.items()}

    @cached_property
    def _mappings(self) -> Array:
        geometry, sizes, corners = self._placement
        found = [cut_by(geometry, *size).views[0].mapping() for size in sizes]
        mappings = np.array(found or [[(1, 0)] * 2] * len(self.indices), float).reshape(-1, 2, 2)
        if corners is not None:
            mappings[:, :, 1] += corners
        return mappings[:, ::-1]

    @property
    def scales(self) -> Array:
        """For each of `indices`, (x, y) such that output = upright source * scale + offset."""
        return self._mappings[:, :, 0]

    @property
    def offsets(self) -> Array:
        """See `scales`."""
        return self._mappings[:, :, 1]

    @cached_property
    def timings(self) -> dict[str, Any]:
        """`seconds` for each phase, and how many images took each of the decoding `routes`.

        Phases overlap, and those on CPU threads are summed over the threads. Reading this waits
        for the GPU.
        """
        return self._timings.summary()


def placement_of(batch: Batch) -> Placement:
    return batch._placement


def wait_for(batch: Batch) -> None:
    for result in batch._results.values():
        result.wait()


def single_inputs(batch: Batch) -> Iterator[Batch]:
    """A batch for each input that succeeded, over the same memory."""
    for k in range(len(batch.indices)):
        rows = {name: splits[k] for name, splits in batch.splits.items()}
        results = {name: result.rows(*rows[name]) for name, result in batch._results.items()}
        splits = {name: [(0, stop - start)] for name, (start, stop) in rows.items()}
        yield Batch(results, splits, [0], {}, batch._timings, batch._placement.of(k))
