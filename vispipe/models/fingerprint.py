"""A digest of a model. Stored jobs hold it, so it must be the same in every release."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from vispipe.inputs import arrays


class Digest:
    """Takes a model's parts in turn. Nothing in it depends on a device or on where files lie."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    def add_json(self, value: Any) -> None:
        self._hash.update(json.dumps(value, sort_keys=True).encode() + b"\n")

    def add_file(self, path: Path) -> None:
        with path.open("rb") as file:
            self.add_json(hashlib.file_digest(file, "sha256").hexdigest())

    def add_array(self, array: Any) -> None:
        """Add a NumPy array or a torch tensor, with its type and its shape."""
        self.add_json([str(array.dtype).removeprefix("torch."), list(array.shape)])
        if arrays.is_torch(array):
            import torch

            dense = array.detach().dequantize() if array.is_quantized else array.detach().to_dense()
            array = dense.cpu().contiguous().flatten().view(torch.uint8).numpy()
        if not array.dtype.hasobject:
            self._hash.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def add_weights(self, module: Any) -> None:
        """Add the parameters and the stored buffers of a torch module."""
        for name, tensor in sorted(module.state_dict().items()):
            # Only training reads batch norm's counter, so a checkpoint may leave it unset.
            if arrays.is_torch(tensor) and not name.endswith("num_batches_tracked"):
                self.add_json(name)
                self.add_array(tensor)

    def text(self) -> str:
        return self._hash.hexdigest()
