"""Gives a pipeline's outputs the form that a processor's have, which is learned from examples."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from vispipe.base.dtypes import DType
from vispipe.inputs import arrays
from vispipe.integrations.images import Unmatched
from vispipe.runtime.batch import Batch

_LISTS = (list, tuple)
# What a config with stacked tiles is asked for besides, to tell tiles from padding.
TILING = {"_count": "count"}


class Ours:
    """A batch's outputs as tensors, and how many images each of the call's samples has."""

    def __init__(self, batch: Batch, lengths: Sequence[int]) -> None:
        self.tensors = batch.torch()
        self.splits = dict(batch.splits)
        self.lengths = lengths
        # The number of output rows, or of stacked tiles, that each image has.
        self.counts = [stop - start for start, stop in next(iter(self.splits.values()))]
        if "_count" in self.tensors:
            self.counts = self.tensors.pop("_count").tolist()

    def unevenness(self) -> set[str]:
        """Return which of "images" and "samples" differ in their numbers of output rows.

        Where neither does, different groupings give the same result.
        """
        totals = {sum(self.counts[start:stop]) for start, stop in self._samples()}
        kinds = {"images": set(self.counts), "samples": totals}
        return {kind for kind, counts in kinds.items() if len(counts) > 1}

    def _samples(self) -> Iterator[tuple[int, int]]:
        """Yield the start and stop of each sample among the images."""
        return itertools.pairwise([0, *itertools.accumulate(self.lengths)])

    def whole(self, name: str) -> Any:
        return self.tensors[name]

    def rows(self, name: str) -> list[torch.Tensor]:
        """Split an output [output rows, ...] into a tensor [its rows, ...] for each image."""
        return [self.tensors[name][start:stop] for start, stop in self.splits[name]]

    def entries(self, name: str) -> list[torch.Tensor]:
        """Split an output [images, ...] into a tensor [...] for each image."""
        return list(self.tensors[name])

    def tiles(self, name: str) -> list[torch.Tensor]:
        """Split an output [images, pad_to, ...] into each image's [tiles, ...], less padding."""
        return [
            padded[:count] for padded, count in zip(self.tensors[name], self.counts, strict=True)
        ]

    def by_image(self, parts: list[torch.Tensor]) -> list[torch.Tensor]:
        """Return the images' tensors as they are."""
        return parts

    def by_sample(self, parts: list[torch.Tensor]) -> list[torch.Tensor]:
        """Concatenate the images' tensors [n, ...] into one for each sample, even an empty one."""
        return [torch.cat([parts[0][:0], *parts[start:stop]]) for start, stop in self._samples()]

    def padded(self, parts: list[torch.Tensor]) -> torch.Tensor:
        """Stack what `by_sample` gives into [samples, longest, ...], padded with zeros."""
        totals = {sum(map(len, parts[start:stop])) for start, stop in self._samples()}
        if len(totals) == 1:
            return _joined(parts).unflatten(0, (len(self.lengths), -1))
        return torch.nn.utils.rnn.pad_sequence(self.by_sample(parts), batch_first=True)

    def padded_mask(self, parts: list[torch.Tensor]) -> torch.Tensor:
        """Return masks of tiles as `padded` does, but the padding has one tile (Mllama)."""
        mask = self.padded(parts).clone()
        mask[..., 0] = 1
        return mask


def _joined(parts: list[torch.Tensor]) -> torch.Tensor:
    """Concatenate slices [n, ...] of one tensor. If nothing lies between them, give a view."""
    first = parts[0]
    is_gapless = all(part.is_contiguous() for part in parts) and all(
        before.storage_offset() + before.numel() == after.storage_offset()
        for before, after in itertools.pairwise(parts)
    )
    if not is_gapless:
        return torch.cat(parts)
    return first.as_strided((sum(map(torch.numel, parts)),), (1,)).view(-1, *first.shape[1:])


Grouping = Callable[[Ours, str], Any]


def _groupings() -> Iterator[Grouping]:
    """Yield the ways in which processors group an output, the plainest first."""
    yield Ours.whole
    yield lambda ours, name: ours.tensors[name][None]
    joins = Ours.by_image, Ours.by_sample, Ours.padded, Ours.padded_mask
    for parts, join in itertools.product((Ours.rows, Ours.entries, Ours.tiles), joins):
        yield lambda ours, name, parts=parts, join=join: join(ours, parts(ours, name))  # type: ignore[misc]


class OutputForm(NamedTuple):
    """How a processor returns one output."""

    name: str
    grouping: Grouping
    containers: tuple[Any, ...]  # the types of the lists and tuples around it, from the outside in
    leaf: type  # a tensor, an array or a number
    dtype: Any  # as torch names it

    def of(self, ours: Ours) -> Any:
        """Return our output in the processor's grouping, containers and type."""

        def wrap(value: Any, depth: int) -> Any:
            if depth < len(self.containers):
                return self.containers[depth]([wrap(part, depth + 1) for part in value])
            if self.leaf is torch.Tensor:
                return value.to(self.dtype)
            array = arrays.to_host(value.to(self.dtype))
            return array if self.leaf is np.ndarray else self.leaf(array.item())

        if self.leaf is not torch.Tensor:  # one download, and not one for each part
            ours.tensors[self.name] = ours.tensors[self.name].cpu()
        return wrap(self.grouping(ours, self.name), 0)


class Fixed(NamedTuple):
    """An output that does not depend on the images: an empty list, or a list of one text."""

    name: str
    texts: tuple[str, ...]

    def of(self, ours: Ours) -> list[str]:
        return list(self.texts)


def _innermost(value: Any) -> tuple[tuple[type, ...], Any]:
    """Return the types of the lists and tuples around a value's first element, and that element."""
    containers = []
    while isinstance(value, _LISTS) and value:
        containers.append(type(value))
        value = next((part for part in value if not isinstance(part, _LISTS) or part), None)
    return tuple(containers), value


def dtype_of(output: Any) -> DType:
    """Return the type of the numbers in a processor's output."""
    return arrays.to_host(_innermost(output)[1]).dtype


def learn(
    ours: list[Ours], theirs: list[Mapping[str, Any]], inputs: str
) -> dict[str, OutputForm | Fixed]:
    """Return the form of each output in a processor's results, from ours for the same calls.

    `inputs` is what a message calls the test inputs: "images" or "clips".
    """
    forms = {}
    for name in dict.fromkeys(itertools.chain(*theirs)):
        their_outputs = [result.get(name) for result in theirs]
        form = _form(name, list(zip(ours, their_outputs, strict=True)))
        if form is None:
            raise Unmatched(f"on test {inputs}, its {name} differs from what vispipe makes")
        forms[name] = form
    return forms


def _form(name: str, examples: list[tuple[Ours, Any]]) -> OutputForm | Fixed | None:
    """Return the form in which our output equals the processor's in every example, if any does.

    Both may lack it in the same examples, where the processor's is then None.
    """
    examples = [
        (ours, theirs) for ours, theirs in examples if name in ours.tensors or theirs is not None
    ]
    if not examples:
        return None
    first = examples[0][1]
    if type(first) is list and list(map(type, first)) in ([], [str]):
        is_fixed = all(type(theirs) is list and theirs == first for _, theirs in examples)
        if is_fixed and not any(name in ours.tensors for ours, _ in examples):
            return Fixed(name, tuple(first))
    containers, leaf = _innermost(first)
    # Torch takes no array with reversed channels.
    sample = leaf.copy() if isinstance(leaf, np.ndarray) else leaf
    for grouping in _groupings():
        try:
            form = OutputForm(name, grouping, containers, type(leaf), torch.as_tensor(sample).dtype)
            if all(is_same(form.of(ours), theirs) for ours, theirs in examples):
                return form
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
            continue  # the output cannot be grouped so
    return None


def is_same(ours: Any, theirs: Any) -> bool:
    if type(ours) is not type(theirs):
        return False
    if isinstance(ours, _LISTS):
        return len(ours) == len(theirs) and all(map(is_same, ours, theirs))
    ours, theirs = arrays.to_host(ours), arrays.to_host(theirs)
    if ours.dtype != theirs.dtype or ours.shape != theirs.shape:
        return False
    bits = f"u{ours.itemsize}"
    return np.array_equal(ours.view(bits), theirs.view(bits))


def changed(value: Any, change: Callable[[Any], Any]) -> Any:
    """Return a processor's result with a change made to each tensor and array in it."""
    if isinstance(value, Mapping) and not dataclasses.is_dataclass(value):  # not a clip's metadata
        return type(value)({name: changed(output, change) for name, output in value.items()})  # type: ignore[call-arg]
    if isinstance(value, _LISTS):
        return type(value)([changed(part, change) for part in value])
    return change(value) if isinstance(value, torch.Tensor | np.ndarray) else value
