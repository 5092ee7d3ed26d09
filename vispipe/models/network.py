"""A torch model in evaluation mode, on the device of the pixels that it is given."""

import copy
import inspect
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vispipe.base.dtypes import DType
from vispipe.inputs import arrays
from vispipe.models.classes import Classes
from vispipe.runtime.batch import Batch


class Network:
    """A model of transformers or timm. The module that it is made from is never changed.

    `dtype` casts its floats. `settings` is the checkpoint's config.json, if it has one.
    """

    def __init__(
        self, module: Any, classes: Classes, dtype: DType | None = None, settings: Any = None
    ) -> None:
        self.module = _copied(module, dtype=dtype)
        self.classes = classes
        self.settings = settings
        self._device: Any = None  # not known until the first batch

    @property
    def dtype(self) -> DType:
        """The type of the pixels that it takes."""
        weights = next(x for x in self.module.parameters() if x.is_floating_point())
        return arrays.torch_dtype(weights)

    @contextmanager
    def running(self, batch: Batch) -> Iterator[dict[str, Any]]:
        """Yield a batch's tensors, with `module` on their device and no gradients kept."""
        import torch

        tensors = batch.torch()
        device = next(iter(tensors.values())).device
        if device != self._device:
            self.module = _copied(self.module, device)
            self._device = device
        # Results of `inference_mode` could not be used to train another model.
        with torch.no_grad():
            yield tensors

    def __getstate__(self) -> dict[str, Any]:
        """The process that unpickles it may have another GPU, or none."""
        return vars(self) | {"module": _copied(self.module, "cpu"), "_device": None}


def is_of_timm(module: Any) -> bool:
    return isinstance(getattr(module, "pretrained_cfg", None), dict)


def takes_images(model_class: type) -> bool:
    """Return whether a class of transformers, or one that it derives from, takes pixels."""
    forwards = [kind.forward for kind in model_class.__mro__ if hasattr(kind, "forward")]
    return any("pixel_values" in inspect.signature(forward).parameters for forward in forwards)


def _copied(module: Any, device: Any = None, dtype: DType | None = None) -> Any:
    """Return a copy in evaluation mode. It shares each tensor whose device and type stay."""
    import torch

    float_type = None if dtype is None else getattr(torch, dtype.name)
    replacements = {}
    for tensor in itertools.chain(module.parameters(), module.buffers()):
        with torch.no_grad():
            new = tensor.to(device=device, dtype=float_type if tensor.is_floating_point() else None)
        if new is not tensor and isinstance(tensor, torch.nn.Parameter):
            new = torch.nn.Parameter(new, requires_grad=False)
        replacements[id(tensor)] = new
    return copy.deepcopy(module, replacements).eval()
