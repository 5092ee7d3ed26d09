"""What a user's function gives for a batch: arrays of any library, or lists."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from vispipe.backends.interface import Backend
from vispipe.inputs import arrays


class FunctionOutput(NamedTuple):
    """One output of a function, with its entries along the first axis. It is a `Result`."""

    array: Any  # or a list
    backend: Backend

    def numpy(self) -> Any:
        return _converted(self.array, _to_numpy)

    def torch(self) -> Any:
        return _converted(self.array, _to_torch)

    def jax(self) -> Any:
        return _converted(self.array, _to_jax)

    def rows(self, start: int, stop: int) -> "FunctionOutput":
        return FunctionOutput(self.array[start:stop], self.backend)

    def wait(self) -> None:
        """Wait for this thread's work on the arrays, so that any thread may read them."""
        of_each_library = {type(x): x for x in _arrays_in(self.array) if arrays.on_device(x)}
        with self.backend.active():
            for array in of_each_library.values():
                _, wait = self.backend.hand_over(array)
                wait()


def joined(parts: Sequence[Any]) -> Any:
    """Return the entries of several lists, or of several arrays of one library, as a new one."""
    first = parts[0]
    if isinstance(first, list):
        return [entry for part in parts for entry in part]
    if arrays.is_torch(first):
        return sys.modules["torch"].cat(list(parts))
    if hasattr(first, "__array_namespace__"):
        return first.__array_namespace__().concat(parts)
    return np.concatenate(parts)  # NumPy hands this on to CuPy


def emptied(output: Any) -> Any:
    """Return an output of the same kind with no entries, which keeps none of its memory alive."""
    return joined([output[:0].detach() if arrays.is_torch(output) else output[:0]])


def _arrays_in(value: Any) -> Iterator[Any]:
    if isinstance(value, list | dict):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _arrays_in(member)
    elif arrays.is_array(value):
        yield value


def _converted(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Return a value with each array of numbers converted, also within lists and dicts."""
    if isinstance(value, list):
        return [_converted(member, convert) for member in value]
    if isinstance(value, dict):
        return {key: _converted(member, convert) for key, member in value.items()}
    has_texts = isinstance(value, np.ndarray) and value.dtype.kind in "OSUT"
    return convert(value) if arrays.is_array(value) and not has_texts else value


def _to_numpy(array: Any) -> Any:
    return array if isinstance(array, np.ndarray) else arrays.to_host(array)


def _to_torch(array: Any) -> Any:
    import torch

    if isinstance(array, np.ndarray):
        return arrays.to_torch(np.require(array, requirements=["C", "W"]))
    return array if arrays.is_torch(array) else torch.from_dlpack(array)


def _to_jax(array: Any) -> Any:
    import jax

    return array if isinstance(array, jax.Array) else jax.numpy.asarray(_to_numpy(array))
