"""All that touches the wgpu package: adapters, buffers, shaders and their errors."""

import ctypes
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from vispipe.backends.wgpu.kernels import Kernel
from vispipe.base.dtypes import U8, Array
from vispipe.base.errors import DeviceError, out_of_memory

FORKED = (
    "wgpu cannot be used in a process that was forked after it started; use the 'spawn' start "
    'method (for a DataLoader, multiprocessing_context="spawn"), or device="cpu"'
)
NO_ADAPTER = "wgpu finds no adapter; it needs a Vulkan, Metal or DX12 driver"
_KINDS = {"DiscreteGPU": "discrete", "IntegratedGPU": "integrated", "CPU": "software"}
_MAX_SHADERS = 512
_lock = threading.Lock()
_drivers: dict[int, "Driver"] = {}


class Adapter(NamedTuple):
    """A GPU as one graphics interface shows it."""

    name: str
    kind: str
    driver: str
    binding_bytes: int  # the most that a kernel can read or write
    workgroups: int  # the most in one dispatch
    handle: Any

    def __str__(self) -> str:
        return f"{self.name} ({self.kind}, {self.driver})"


def library() -> Any:
    try:
        import wgpu
    except Exception as error:  # a broken installation raises all kinds
        raise DeviceError(f"wgpu cannot be loaded ({error}); install the extra [wgpu]") from None
    return wgpu


@cache
def _enumerated() -> tuple[int, list[Adapter]]:
    """Return this process's number, and its adapters."""
    wgpu = library()
    usable = []
    try:
        from wgpu.backends.wgpu_native.extras import set_instance_extras

        # Mesa's OpenGL would put its LLVM among the global symbols, which crashes torch's import.
        with suppress(RuntimeError):  # the program has started wgpu itself
            set_instance_extras(backends=["Primary"])
        handles = wgpu.gpu.enumerate_adapters_sync()
    except Exception as error:  # its native library is loaded only now
        raise DeviceError(f"wgpu cannot list the adapters: {error}") from None
    for handle in handles:
        info, limits = handle.info, handle.limits
        if info["backend_type"] != "OpenGL":  # it lists the same GPUs again
            adapter = Adapter(
                info["device"],
                _KINDS.get(info["adapter_type"], "other"),
                f"{info['backend_type']} {info['description']}".strip(),
                min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"]),
                limits["max-compute-workgroups-per-dimension"],
                handle,
            )
            usable.append(adapter)
    order = ["discrete", "integrated", "other", "software"]
    return os.getpid(), sorted(usable, key=lambda adapter: order.index(adapter.kind))


def adapters() -> list[Adapter]:
    """Return the adapters in the order of their numbers, which is the strongest kind first."""
    process, usable = _enumerated()
    if process != os.getpid():
        raise DeviceError(FORKED)
    return usable


def connect(index: int) -> "Driver":
    """Return the process's one driver for an adapter, or a new one if that has been lost."""
    with _lock:
        usable = adapters()
        if not usable:
            raise DeviceError(NO_ADAPTER)
        if index >= len(usable):
            raise DeviceError(f"there is no wgpu:{index}; `vispipe doctor` lists the adapters")
        if index not in _drivers or _drivers[index].is_lost:
            _drivers[index] = Driver(f"wgpu:{index}", usable[index])
        return _drivers[index]


def _after_fork() -> None:
    """Keep the devices for ever, since freeing one waits for threads that a child lacks."""
    global _lock
    _lock = threading.Lock()
    for driver in _drivers.values():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(driver))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Driver:
    """An open adapter. Any thread may call its methods, within `errors`."""

    def __init__(self, name: str, adapter: Adapter) -> None:
        self.name = name
        self.adapter = adapter
        self.is_lost = False
        self._wgpu = library()
        self.self_test_result: str | None = None  # once it is known
        self.shader = lru_cache(maxsize=_MAX_SHADERS)(self._compile)
        with self.errors():
            self.device = adapter.handle.request_device_sync()
            entries = [
                {"binding": number, "visibility": "COMPUTE", "buffer": {"type": kind}}
                for number, kind in enumerate(("uniform", "read-only-storage", "storage"))
            ]
            self._bindings = self.device.create_bind_group_layout(entries=entries)
            self._layout = self.device.create_pipeline_layout(bind_group_layouts=[self._bindings])

    @contextmanager
    def errors(self) -> Iterator[None]:
        """Turn wgpu's errors into ours. It tells their kinds apart only in their text."""
        try:
            yield
        except (self._wgpu.GPUError, self._wgpu.GPUPipelineError, RuntimeError) as error:
            cause = " ".join(str(error).rpartition("Caused by:")[2].split())
            if "lost" in cause.lower():
                self.is_lost = True
                cause = f"the device was lost; make a new Pipeline ({cause})"
            elif "memory" in cause.lower():
                cause = f"out of memory; use smaller batches ({cause})"
                raise out_of_memory(f"{self.name}: {cause}") from None
            raise DeviceError(f"{self.name}: {cause}") from None

    def _compile(self, kernel: Kernel) -> Any:
        module = self.device.create_shader_module(code=kernel.source())
        stage = {"module": module, "entry_point": "main"}
        return self.device.create_compute_pipeline(layout=self._layout, compute=stage)

    def allocate(self, size: int) -> Any:
        return self.device.create_buffer(size=size, usage="STORAGE|UNIFORM|COPY_SRC|COPY_DST")

    def allocate_readable(self, size: int) -> Any:
        return self.device.create_buffer(size=size, usage="MAP_READ|COPY_DST")

    def write(self, buffer: Any, address: int, data: Array) -> None:
        """Queue an upload of u8 [n], which are rounded up to whole words."""
        whole = len(data) // 4 * 4
        if whole:
            self.device.queue.write_buffer(buffer, address, data[:whole])
        if whole < len(data):
            self.device.queue.write_buffer(buffer, address + whole, np.resize(data[whole:], 4))

    def read(self, buffer: Any, address: int, into: Array, through: Any) -> None:
        """Download into u8 [n], through a readable buffer."""
        size = len(into) + -len(into) % 4
        self.copy([(buffer, address, through, 0, size)])
        through.map_sync("READ_NOSYNC", 0, size)
        into[:] = np.frombuffer(through.read_mapped(0, size, copy=False), U8, len(into))
        through.unmap()

    def copy(self, copies: Sequence[tuple[Any, int, Any, int, int]]) -> None:
        """Queue copies: each has a buffer and an address, another two, and a size."""
        encoder = self.device.create_command_encoder()
        for copy in copies:
            encoder.copy_buffer_to_buffer(*copy)
        self.device.queue.submit([encoder.finish()])

    def dispatch(self, shader: Any, head: int, source: Any, target: Any, workgroups: int) -> None:
        """Run a kernel to its end. Its arguments are the first `head` bytes of `source`."""
        bound = {"buffer": source, "size": head}, {"buffer": source}, {"buffer": target}
        entries = [
            {"binding": number, "resource": resource} for number, resource in enumerate(bound)
        ]
        group = self.device.create_bind_group(layout=self._bindings, entries=entries)
        encoder = self.device.create_command_encoder()
        work = encoder.begin_compute_pass()
        work.set_pipeline(shader)
        work.set_bind_group(0, group)
        work.dispatch_workgroups(workgroups)
        work.end()
        self.device.queue.submit([encoder.finish()])
        self.device.queue.on_submitted_work_done_sync()
