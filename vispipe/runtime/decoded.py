"""What `Pipeline.decode` returns."""

from typing import Any

from vispipe.backends.interface import Result
from vispipe.base.dtypes import Array
from vispipe.base.errors import InputError


class Decoded(list[Any]):
    """The images that succeeded: CuPy arrays on CUDA, and else NumPy arrays.

    `indices` and `errors` are as in a Batch.
    """

    def __init__(
        self, results: list[Result], indices: list[int], errors: dict[int, InputError]
    ) -> None:
        super().__init__(result.array for result in results)
        self._results, self.indices, self.errors = results, indices, errors

    def numpy(self) -> list[Array]:
        """Return the images on the host."""
        return [result.numpy() for result in self._results]

    def torch(self) -> list[Any]:
        """Return the images as torch tensors over the same memory, ready on torch's stream."""
        return [result.torch() for result in self._results]

    def jax(self) -> list[Any]:
        """Return the images as JAX arrays. On the GPU they share its memory."""
        return [result.jax() for result in self._results]
