"""Writes a job's output folder: safetensors shards, the manifest, and the format's version."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from vispipe.dtypes import Array
from vispipe.errors import ConfigError

FORMAT_VERSION = 1
MANIFEST, JOB = "manifest.jsonl", "job.json"
_SHARDS = "shard-*.safetensors"


class Writer:
    """A shard is whole on disk before the manifest names it."""

    def __init__(self, folder: Path, overwrite: bool) -> None:
        self.folder, self.shards = folder, 0
        folder.mkdir(parents=True, exist_ok=True)
        earlier = [path for name in (MANIFEST, JOB, _SHARDS) for path in folder.glob(name)]
        if earlier and not overwrite:
            raise ConfigError(f"{folder} already holds a job's output; --overwrite replaces it")
        for path in earlier:
            path.unlink()
        (folder / MANIFEST).touch(exist_ok=False)
        (folder / JOB).write_text(json.dumps({"format_version": FORMAT_VERSION}) + "\n")

    def shard(self, tensors: dict[str, Array]) -> str:
        name = _SHARDS.replace("*", f"{self.shards:06}")
        partial = self.folder / f".{name}.part"
        # safetensors would save a strided array with wrong values, and no error.
        dense = {key: np.ascontiguousarray(tensor) for key, tensor in tensors.items()}
        try:
            save_file(dense, partial, {"vispipe_format_version": str(FORMAT_VERSION)})
            shutil.copymode(self.folder / MANIFEST, partial)  # it would be private to this user
            partial.replace(self.folder / name)
        finally:
            partial.unlink(missing_ok=True)
        self.shards += 1
        return name

    def record(self, lines: Iterable[dict[str, Any]]) -> None:
        with open(self.folder / MANIFEST, "a", encoding="ascii") as manifest:
            manifest.write("".join(json.dumps(line) + "\n" for line in lines))
