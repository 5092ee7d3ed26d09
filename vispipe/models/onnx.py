"""Runs an .onnx file in ONNX Runtime, which reads a batch where it lies."""

import ctypes
import mmap
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from vispipe.backends.cuda.results import DeviceResult
from vispipe.backends.interface import Result
from vispipe.base import dtypes
from vispipe.base.dtypes import Array, DType
from vispipe.base.errors import ConfigError, DeviceError, quoted
from vispipe.config.model import Config
from vispipe.models.libraries import cause_of, failing_as, require
from vispipe.runtime.batch import Batch, result_of

CUDA = "CUDAExecutionProvider"
_CPU = "CPUExecutionProvider"
_FATAL_ONLY = 4  # a level of ONNX Runtime's log; its errors are also raised
# The name and the number that ONNX has for each of our types.
_TYPES = {
    "f32": ("float", 1),
    "u8": ("uint8", 2),
    "i8": ("int8", 3),
    "u16": ("uint16", 4),
    "i16": ("int16", 5),
    "i32": ("int32", 6),
    "i64": ("int64", 7),
    "bool": ("bool", 9),
    "f16": ("float16", 10),
    "f64": ("double", 11),
    "u32": ("uint32", 12),
    "u64": ("uint64", 13),
    "bf16": ("bfloat16", 16),
}
_BY_NAME = {f"tensor({name})": dtypes.TYPES[ours] for ours, (name, _) in _TYPES.items()}
# How protobuf writes the key "location" of a tensor's `external_data`, and its value's length.
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x80-\xff]?[\x00-\x7f])")


class Graph:
    """A function for `then`, whose outputs are the graph's, on the host.

    `device` is a Pipeline's. `config` is the given one, with the types that the graph takes.
    """

    def __init__(self, path: Path, config: Config, device: str) -> None:
        self._path = path
        self.device = device
        self._gpu = int(device.partition(":")[2]) if device.startswith("cuda") else None
        self._session = _session(path, self._gpu)
        inputs = self._session.get_inputs()
        self._sources = _matched([node.name for node in inputs], config)
        types = {self._sources[node.name]: _type_of(node, "input") for node in inputs}
        self.config = _retyped(config, types)
        self._output_types = {x.name: _type_of(x, "output") for x in self._session.get_outputs()}
        fixed = [x.shape[0] for x in inputs if x.shape and isinstance(x.shape[0], int)]
        self._batch_size = max(fixed, default=0)  # 0 if it takes any

    def __reduce__(self) -> tuple[Any, ...]:
        return Graph, (self._path, self.config, self.device)

    def files(self) -> list[Path]:
        """Return the graph's file, and then those beside it that hold its weights."""
        paths = {self._path.parent / location for location in _locations(self._path)}
        return [self._path, *sorted(path for path in paths if os.path.isfile(path))]

    def __call__(self, batch: Batch) -> dict[str, Array]:
        inputs = {name: result_of(batch, source) for name, source in self._sources.items()}
        size = self._batch_size
        if not size:
            return self._run({name: _readable(x) for name, x in inputs.items()})
        counts = {batch.splits.get(source, [(0, -1)])[-1][1] for source in self._sources.values()}
        if len(counts) > 1 or -1 in counts:
            raise ConfigError(
                "the graph's batch axis is fixed, and its inputs cannot be cut to that size, "
                "since they differ in their first axes; export it with a dynamic one"
            )
        (count,) = counts
        parts = [
            self._run_fixed(inputs, start, min(start + size, count))
            for start in range(0, count, size)
        ]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _run_fixed(self, inputs: Mapping[str, Result], start: int, stop: int) -> dict[str, Array]:
        """Run some rows, which are padded on the host if they are fewer than the graph takes."""
        size = self._batch_size
        rows = {name: result.rows(start, stop) for name, result in inputs.items()}
        if stop - start == size:
            outputs = self._run({name: _readable(x) for name, x in rows.items()})
        else:
            picks = np.arange(size).clip(max=stop - start - 1)
            outputs = self._run({name: x.numpy()[picks] for name, x in rows.items()})
        for name, output in outputs.items():
            if output.shape[:1] != (size,):
                raise ConfigError(f"the graph's output {quoted(name)} has no batch axis")
        return {name: output[: stop - start] for name, output in outputs.items()}

    def _run(self, inputs: Mapping[str, DeviceResult | Array]) -> dict[str, Array]:
        with failing_as("ONNX Runtime cannot run the graph"):
            binding = self._session.io_binding()
            for name, tensor in inputs.items():
                _, type_number = _TYPES[dtypes.NAMES[tensor.dtype]]
                if isinstance(tensor, DeviceResult):
                    place, index, address = "cuda", self._gpu, tensor.address
                else:
                    place, index, address = "cpu", 0, tensor.ctypes.data
                binding.bind_input(name, place, index, type_number, tensor.shape, address)
            for name in self._output_types:
                binding.bind_output(name, "cpu")
            binding.synchronize_inputs()
            self._session.run_with_iobinding(binding)
            binding.synchronize_outputs()
            outputs = zip(self._output_types.items(), binding.get_outputs(), strict=True)
            return {name: _copied(value, dtype) for (name, dtype), value in outputs}


def _readable(result: Result) -> DeviceResult | Array:
    """Return an output once it is ready, since ONNX Runtime works on a stream of its own."""
    if not isinstance(result, DeviceResult):
        return np.ascontiguousarray(result.numpy())
    result.wait()
    return result


def has_cuda() -> bool:
    """Return whether the installed ONNX Runtime was built for CUDA."""
    return CUDA in require("onnxruntime").get_available_providers()


def _locations(path: Path) -> Iterator[str]:
    """Yield each tensor's file. A search finds those in subgraphs too, and needs no parser."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for match in _LOCATION.finditer(data):
            length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(match[1]))
            yield os.fsdecode(data[match.end() : match.end() + length])


def _session(path: Path, gpu: int | None) -> Any:
    """Open a graph on the CPU, or on a GPU. If that GPU cannot be used, it is a DeviceError."""
    runtime = require("onnxruntime")
    if not os.path.isfile(path):
        raise ConfigError("no such file")
    providers: list[Any] = [_CPU]
    if gpu is not None:
        if not has_cuda():
            raise DeviceError(
                "this ONNX Runtime has no CUDA; install onnxruntime-gpu in place of onnxruntime"
            )
        providers.insert(0, (CUDA, {"device_id": gpu}))
    options = runtime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    with warnings.catch_warnings(action="ignore"), failing_as("ONNX Runtime cannot load it"):
        if gpu is not None:
            runtime.preload_dlls()  # it finds CUDA and cuDNN in their wheels
        try:
            session = runtime.InferenceSession(path, options, providers, enable_fallback=False)
        except RuntimeError as error:  # the faults of a file have other classes
            if gpu is None:
                raise
            raise DeviceError(f"ONNX Runtime cannot use the GPU: {cause_of(error)}") from None
    if gpu is not None and CUDA not in session.get_providers():
        raise DeviceError(
            "ONNX Runtime cannot use the GPU; install the CUDA and cuDNN that it was built for"
        )
    return session


def _matched(inputs: list[str], config: Config) -> dict[str, str]:
    """Return the config's output that feeds each of a graph's inputs."""
    outputs = [config.output.name, *config.output.extra]
    if len(inputs) == len(outputs) == 1:
        return {inputs[0]: outputs[0]}
    if not inputs or not set(inputs) <= set(outputs):
        raise ConfigError(
            f"the graph takes {quoted(inputs)}, but the config gives {quoted(outputs)}; "
            "name its outputs as the graph names its inputs"
        )
    return {name: name for name in inputs}


def _type_of(node: Any, role: str) -> DType:
    if node.type not in _BY_NAME:
        raise ConfigError(
            f"its {role} {quoted(node.name)} is a {node.type}, which is not supported"
        )
    return _BY_NAME[node.type]


def _retyped(config: Config, types: Mapping[str, DType]) -> Config:
    """Return a config whose outputs have these types. One with stages follows the main one."""
    extra = dict(config.output.extra)
    for name in types.keys() & extra.keys():
        given = extra[name]
        keys = {"kind": given} if isinstance(given, str) else given
        if "stages" not in keys:
            extra[name] = keys | {"dtype": dtypes.NAMES[types[name]]}
    config = replace(config, output=replace(config.output, extra=extra))
    return config.with_dtype(types.get(config.output.name))


def _copied(value: Any, dtype: DType) -> Array:
    """Return an output on the host as an array. ONNX Runtime itself gives NumPy no bf16."""
    array = np.empty(value.shape(), dtype)
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array
