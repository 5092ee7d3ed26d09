"""What a pipeline returns."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from vispipe.backends.interface import Result
from vispipe.base.dtypes import Array
from vispipe.base.errors import Error, InputError, shape_text
from vispipe.base.timings import Timings
from vispipe.config.model import Input
from vispipe.geometry.batch_layout import BatchLayout, Sample
from vispipe.inputs import arrays, decoded
from vispipe.runtime.to_source.boxes import boxes_to_source
from vispipe.runtime.to_source.maps import maps_to_source
from vispipe.runtime.to_source.placement import JoinedPlacement, Pictures, Placement

# Callers use these two freely, so `object` would make them cast.
SourceItem: TypeAlias = Any  # an item as the caller gave it
LibraryArray: TypeAlias = Any  # an array of NumPy, or of CuPy, torch or JAX, which are optional


class Batch(Mapping[str, Any]):
    """The outputs by name: CuPy arrays on CUDA, NumPy arrays on the CPU. They are the caller's.

    `indices` lists the positions of the inputs that succeeded, and `errors` maps those of the
    others to their errors. `splits[name][k]` is (start, stop) for input `indices[k]`'s rows,
    unless the output is of the batch as a whole. `box_errors[position][number]` is the error of a
    box or a transform that was skipped.
    """

    def __init__(
        self,
        results: dict[str, Result],
        splits: dict[str, list[tuple[int, int]]],
        indices: list[int],
        sources: Callable[[], list[SourceItem]],
        errors: dict[int, InputError],
        timings: Timings,
        placement: Placement | JoinedPlacement | None,
        box_errors: dict[int, dict[int, InputError]],
    ) -> None:
        self._placement = placement
        self._results = results
        self._timings = timings
        self.splits = splits
        self.indices = indices
        self._sources = sources
        self.errors = errors
        self.box_errors = box_errors

    def __getitem__(self, name: str) -> Any:
        return self._results[name].array

    def __iter__(self) -> Iterator[str]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def __repr__(self) -> str:
        outputs = ", ".join(f"{name}: {_described(output)}" for name, output in self.items())
        return f"<Batch {outputs}; {len(self.errors)} failed>"

    @cached_property
    def sources(self) -> list[SourceItem]:
        """For each of `indices`, the item as it was given."""
        return self._sources()

    @property
    def clips(self) -> list[Sample]:
        """For each clip in `indices`: the frames that were taken, their times and its rate."""
        return self._placement.samples() if self._placement else []

    @property
    def box_indices(self) -> list[list[int]]:
        """For each of `indices`, the numbers of its boxes or transforms that have rows."""
        return self._placement.roi_numbers() if self._placement else []

    def numpy(self) -> dict[str, Array]:
        """Return the outputs on the host."""
        return {name: result.numpy() for name, result in self._results.items()}

    def torch(self) -> dict[str, Any]:
        """Return the outputs as torch tensors over the same memory, ready on torch's stream."""
        return {name: result.torch() for name, result in self._results.items()}

    def jax(self) -> dict[str, Any]:
        """Return the outputs as JAX arrays. On the GPU they share its memory."""
        return {name: result.jax() for name, result in self._results.items()}

    @cached_property
    def _matrices(self) -> Array:
        """The matrix from each region's upright source to its output [regions, 3, 3]."""
        if self._placement is None:
            return np.tile(np.eye(3), (len(self.indices), 1, 1))
        return self._placement.region_matrices()

    @property
    def _upright_matrices(self) -> Array:
        """The same matrices [regions, 3, 3], provided that they only scale and shift."""
        if self._matrices[:, [0, 1, 2, 2], [1, 0, 0, 1]].any():
            raise Error("no scales and offsets describe a turn or a warp; use `to_source`")
        return self._matrices / self._matrices[:, 2:, 2:]

    @property
    def scales(self) -> Array:
        """For each of `indices`, (x, y) such that output = upright source * scale + offset [n, 2].

        With boxes or transforms there is one for each of those.
        """
        return self._upright_matrices[:, [0, 1], [0, 1]]

    @property
    def offsets(self) -> Array:
        """The (x, y) offset that goes with each of `scales` [n, 2]."""
        return self._upright_matrices[:, :2, 2]

    def to_source(self, points: Any) -> Array:
        """Return where points of the outputs lie in the upright sources, as (x, y) on the host.

        `points` is [n, ..., 2]. It has an entry for each of `scales`, or else one for each tile or
        frame of the output.
        """
        given = arrays.to_host(points).astype(float)
        matrices = self._matrices
        counts = {len(matrices)}
        if self._placement and given.shape[:1] != (len(matrices),):
            matrices = self._placement.pictures().matrices
            counts.add(len(matrices))
        if given.ndim < 2 or (len(given), given.shape[-1]) != (len(matrices), 2):
            wanted = " or ".join(shape_text((count, "...", 2)) for count in sorted(counts))
            raise InputError(f"shape {shape_text(given.shape)} is not {wanted}", "points")
        flat = given.reshape(len(matrices), math.prod(given.shape[1:-1]), 2)
        with np.errstate(all="ignore"):  # a point may lie on a perspective's horizon
            mapped = np.insert(flat, 2, 1, axis=2) @ np.linalg.inv(matrices).mT
            return np.asarray(mapped[..., :2] / mapped[..., 2:]).reshape(given.shape)

    def boxes_to_source(self, boxes: Any) -> list[LibraryArray]:
        """Return each image's boxes [n, 4] in its upright pixels, clipped to it.

        `boxes` has n x 4 numbers for each row of the output, as x0, y0, x1, y1 in the row's pixels.
        An image gets those of all its rows, in order, and on the device where they are.
        """
        return boxes_to_source(self._pictures(), boxes)

    def maps_to_source(self, maps: Any, fill: float | None = None) -> list[LibraryArray]:
        """Return a map [C x] height x width for each image, given rows x [C x] H x W.

        A map covers its whole row, at any resolution. Floats are resized bilinearly and averaged
        where rows overlap, and integers are taken from the nearest cell. What the model did not see
        is `fill`, by default 0 for floats and 255 for integers.
        """
        return maps_to_source(self._pictures(), maps, fill)

    def _pictures(self) -> Pictures:
        if self._placement is None:
            raise Error('only images and clips have a source to go back to, not kind = "tensor"')
        return self._placement.pictures()

    @cached_property
    def timings(self) -> dict[str, Any]:
        """`seconds` for each phase, and how many images took each of the decoding `routes`.

        Phases overlap, and those on CPU threads are summed over the threads. Reading this waits
        for the GPU.
        """
        return self._timings.summary()


def _described(output: Any) -> str:
    if isinstance(output, list):
        return f"list[{len(output)}]"
    return f"{output.dtype}{list(output.shape)}"


class Decoded(list[LibraryArray]):
    """The images that succeeded: CuPy arrays on CUDA, and else NumPy arrays.

    `indices` and `errors` are as in a Batch.
    """

    def __init__(
        self,
        results: list[Result],
        policy: Input,
        indices: list[int],
        errors: dict[int, InputError],
    ) -> None:
        self._results = results
        self._policy = policy
        super().__init__(self._arranged([result.array for result in results]))
        self.indices = indices
        self.errors = errors

    def numpy(self) -> list[Array]:
        """Return the images on the host."""
        return self._arranged([result.numpy() for result in self._results])

    def torch(self) -> list[LibraryArray]:
        """Return the images as torch tensors over the same memory, ready on torch's stream."""
        return self._arranged([result.torch() for result in self._results])

    def jax(self) -> list[LibraryArray]:
        """Return the images as JAX arrays. On the GPU they share its memory."""
        return self._arranged([result.jax() for result in self._results])

    def _arranged(self, images: list[LibraryArray]) -> list[LibraryArray]:
        """Return images [rows, columns, channels] in the layout that the config's arrays have."""
        if self._policy.layout == "chw":
            images = [image.swapaxes(1, 2).swapaxes(0, 1) for image in images]
        decoded.remember(images, self._policy)
        return images


def layout_of(batch: Batch) -> BatchLayout | None:
    """Return where a whole batch's images lie, unless its inputs are tensors."""
    return batch._placement.layout if isinstance(batch._placement, Placement) else None


def placement_of(batch: Batch) -> Placement | JoinedPlacement | None:
    """Return where a batch's inputs lie in its outputs, so that another batch can have them."""
    return batch._placement


def result_of(batch: Batch, name: str) -> Result:
    """Return one of a batch's outputs, so that another batch can have it."""
    return batch._results[name]


def timings_of(batch: Batch) -> Timings:
    """Return the spans of a batch, to which more can be added."""
    return batch._timings


def forget_sources(batch: Batch) -> None:
    """Let go of a batch's inputs, which it would else keep in memory."""
    batch._sources = list


def with_outputs(
    batch: Batch, results: dict[str, Result], splits: dict[str, list[tuple[int, int]]]
) -> Batch:
    """Return a batch of the same inputs with other outputs."""
    kind = Batch if results else _WithoutOutputs
    return kind(
        results,
        splits,
        batch.indices,
        batch._sources,
        batch.errors,
        batch._timings,
        batch._placement,
        batch.box_errors,
    )


def part_of(batch: Batch, start: int, stop: int) -> Batch:
    """Return a batch of the inputs `indices[start:stop]`, over the same memory."""
    results = {}
    splits = {}
    for name, result in batch._results.items():
        spans = batch.splits[name][start:stop]
        first_row = spans[0][0]
        results[name] = result.rows(first_row, spans[-1][1])
        splits[name] = [(begin - first_row, end - first_row) for begin, end in spans]
    indices = batch.indices[start:stop]
    placement = batch._placement.part(start, stop) if batch._placement else None
    box_errors = {index: batch.box_errors[index] for index in indices if index in batch.box_errors}

    def sources() -> list[SourceItem]:
        return batch.sources[start:stop]

    return Batch(results, splits, indices, sources, {}, batch._timings, placement, box_errors)


class _WithoutOutputs(Batch):
    """A batch with nothing for a function that has never run, and whose outputs are so unknown.

    Any name gives an empty array, so that a first batch of bad files does not stop a loop.
    """

    def __getitem__(self, name: str) -> Any:
        return np.empty(0, np.float32)

    def __contains__(self, name: object) -> bool:
        return False

    def numpy(self) -> dict[str, Array]:
        return defaultdict(lambda: self[""])

    def torch(self) -> dict[str, Any]:
        return defaultdict(lambda: arrays.to_torch(self[""]))

    def jax(self) -> dict[str, Any]:
        return self.numpy()


class _Single(Batch):
    """One input's part of a batch. Its members are made when they are read, and few ever are."""

    def __init__(self, whole: Batch, number: int, source: SourceItem) -> None:
        self._whole = whole
        self._number = number  # among the inputs that succeeded
        self._source = source
        self._timings = whole._timings

    def _sliced_results(self) -> dict[str, Result]:
        results = self._whole._results
        splits = self._whole.splits
        return results | {name: results[name].rows(*splits[name][self._number]) for name in splits}

    _results = cached_property(_sliced_results)

    @cached_property
    def _placement(self) -> Placement | JoinedPlacement | None:  # type: ignore[override]
        placement = self._whole._placement
        return placement.part(self._number, self._number + 1) if placement else None

    @cached_property
    def splits(self) -> dict[str, list[tuple[int, int]]]:  # type: ignore[override]
        spans = {name: splits[self._number] for name, splits in self._whole.splits.items()}
        return {name: [(0, stop - start)] for name, (start, stop) in spans.items()}

    @cached_property
    def indices(self) -> list[int]:  # type: ignore[override]
        return [0]

    @cached_property
    def errors(self) -> dict[int, InputError]:  # type: ignore[override]
        return {}

    @cached_property
    def box_errors(self) -> dict[int, dict[int, InputError]]:  # type: ignore[override]
        return {}

    @cached_property
    def sources(self) -> list[SourceItem]:
        return [self._source]


def single_inputs(batch: Batch, are_awaited: bool = False) -> Sequence[Batch]:
    """Wait for a batch, and return one for each input that succeeded, over the same memory."""
    for result in batch._results.values():
        result.wait()
    if batch.indices == [0] and not batch.errors:
        return [batch]
    # A result must not keep its neighbours' inputs in memory.
    whole = Batch(batch._results, batch.splits, [], list, {}, batch._timings, batch._placement, {})
    singles = [_Single(whole, number, source) for number, source in enumerate(batch.sources)]
    # This is quicker here than on a thread that has just woken. For results that nobody awaits,
    # so many new objects at once would set off the garbage collector.
    if are_awaited:
        for single in singles:
            single._results = single._sliced_results()
    return singles
