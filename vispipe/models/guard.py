"""Stands between a job and its model, whose code may raise anything and reuse its memory."""

import os
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vispipe.base.errors import Error, is_out_of_memory, out_of_memory
from vispipe.inputs import arrays
from vispipe.models.libraries import cause_of
from vispipe.runtime.batch import Batch
from vispipe.runtime.then.step import Function


class ModelError(Error):
    """A model has raised an exception for a batch."""


@dataclass(frozen=True)
class Guarded:
    """A model whose failures are ModelErrors or a lack of memory, and whose results last."""

    function: Function

    def __call__(self, batch: Batch) -> Any:
        try:
            result = self.function(batch)
            if isinstance(result, Mapping):
                return {name: _copied(output) for name, output in result.items()}
            return _copied(result)
        except (Exception, SystemExit) as error:
            failure = _failure(error)
        raise failure  # by here the traceback has let go of the model's arrays


def _copied(output: Any) -> Any:
    """Return an output's copy, on its device. It is stored while the model has the next batch."""
    if arrays.is_torch(output):
        return output.detach().clone()
    if isinstance(output, list):
        has_arrays = bool(output) and arrays.is_array(output[0])
        return list(map(_copied, output) if has_arrays else output)
    return output.copy() if arrays.is_array(output) and hasattr(output, "copy") else output


def _failure(error: Exception | SystemExit) -> Exception:
    cause = cause_of(error)
    if isinstance(error, Exception) and is_out_of_memory(error):
        is_of_gpu = isinstance(error, Error) or any(x in cause.lower() for x in ("cuda", "gpu"))
        return out_of_memory(cause) if is_of_gpu else MemoryError(cause)
    if isinstance(error, Error):
        return ModelError(cause)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{os.path.basename(frame.filename)}:{frame.lineno}"
    return ModelError(f"the model raised {type(error).__name__} at {place}: {cause}")
