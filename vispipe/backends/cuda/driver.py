"""The lowest layer: memory, streams, launches and foreign arrays, through CuPy.

The tests put a stand-in for `Driver` here, which runs the same kernels on the CPU.
"""

import ctypes
import os
import sys
import tempfile
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

from vispipe.backends.cuda import compiler
from vispipe.backends.cuda.results import Outputs
from vispipe.base.dtypes import NAMES
from vispipe.base.errors import DeviceError, InputError
from vispipe.decode import arrays
from vispipe.decode.arrays import DeviceArray

_MAX_MODULES = 512
FORKED = (
    "CUDA cannot be used in a process that was forked after it started; use the 'spawn' start "
    'method (for a DataLoader, multiprocessing_context="spawn"), or device="cpu"'
)


class Memory(NamedTuple):
    address: int
    size: int
    owner: Any


class Kernel(NamedTuple):
    source: str
    name: str
    threads: int


def installed_cuda() -> int | None:
    """The newest major version of CUDA that the driver runs, or None with no driver."""
    version = ctypes.c_int()
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    return None if library.cuDriverGetVersion(ctypes.byref(version)) else version.value // 1000


def connect(index: int | None) -> "Driver":
    """The driver for one GPU; by default the current one. The error says what would mend it."""
    if (version := installed_cuda()) is None:
        raise DeviceError("no NVIDIA driver was found, so there is no GPU to use")
    if version < 12:
        raise DeviceError(f"the NVIDIA driver supports CUDA {version}; update it to 12 or later")
    remedy = (
        f"it needs the extra [cuda{min(version, 13)}] and only one CuPy, "
        "and `vispipe doctor` gives the command"
    )
    try:
        _ensure_cupy_cache()
        import cupy

        runtime = cupy.cuda.runtime
        compiler.nvrtc_version()
    except Exception as error:  # a broken installation raises all kinds
        raise DeviceError(f"the GPU cannot be used ({error}); {remedy}") from None
    try:
        count = runtime.getDeviceCount()
        if index is not None and index >= count:
            raise DeviceError(f"there is no GPU number {index}; this process sees {count}")
        return _driver(runtime.getDevice() if index is None else index)
    except runtime.CUDARuntimeError as error:
        if "InitializationError" in str(error):
            raise DeviceError(f"{error}; {FORKED}") from None
        hint = (
            remedy if "Insufficient" in str(error) else "check nvidia-smi and CUDA_VISIBLE_DEVICES"
        )
        raise DeviceError(f"the GPU cannot be used ({error}); {hint}") from None


def _ensure_cupy_cache() -> None:
    """CuPy cannot be imported unless it can make its cache folder, which we never use."""
    if "cupy" not in sys.modules and "CUPY_CACHE_DIR" not in os.environ:
        try:
            os.makedirs(os.path.expanduser("~/.cupy/kernel_cache"), exist_ok=True)
        except OSError:
            os.environ["CUPY_CACHE_DIR"] = tempfile.mkdtemp(prefix="cupy-")


@cache
def _driver(index: int) -> "Driver":
    return Driver(index)


class _Handle(NamedTuple):
    """Presents another library's stream to CuPy, and keeps it alive."""

    pointer: int
    owner: Any

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.pointer


class _Active:
    """A class, since a call enters several and a generator costs three times as much."""

    __slots__ = ("before", "driver")

    def __init__(self, driver: "Driver") -> None:
        self.driver = driver

    def __enter__(self) -> None:
        driver = self.driver
        if driver.process != os.getpid():
            raise DeviceError(FORKED)
        self.before = driver.cuda.runtime.getDevice()
        if self.before != driver.index:
            driver.cuda.runtime.setDevice(driver.index)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        driver = self.driver
        if self.before != driver.index:
            driver.cuda.runtime.setDevice(self.before)
        if isinstance(error, driver.faults):
            raise DeviceError(f"cuda:{driver.index}: {error}") from None


class Driver:
    """Streams and events are CuPy's. All methods but `active` must be called within `active`."""

    def __init__(self, index: int) -> None:
        import cupy
        from cuda.bindings import driver

        self.cupy, self.cuda, self._api, self.index = cupy, cupy.cuda, driver, index
        self.process = os.getpid()
        self.arch = int(cupy.cuda.Device(index).compute_capability)
        self._modules: OrderedDict[str, Any] = OrderedDict()
        self._functions: dict[Kernel, Any] = {}
        self._compiling = threading.Lock()
        self.faults = (
            cupy.cuda.runtime.CUDARuntimeError,
            cupy.cuda.driver.CUDADriverError,
            cupy.cuda.memory.OutOfMemoryError,
        )

    def active(self) -> "_Active":
        """Makes this GPU current for a while, and turns CuPy's errors into ours."""
        return _Active(self)

    def push_range(self, name: str) -> None:
        """Starts a range that profilers show."""
        self.cuda.nvtx.RangePush(f"vispipe {name}")

    def pop_range(self) -> None:
        self.cuda.nvtx.RangePop()

    def allocate(self, size: int) -> Memory:
        with self.active():
            memory = self.cuda.Memory(size)  # not from a pool, which would keep it after `close`
        return Memory(memory.ptr, size, memory)

    def allocate_pinned(self, size: int) -> Memory:
        with self.active():
            memory = self.cuda.PinnedMemory(size)
        return Memory(memory.ptr, size, memory)

    def copy(self, target: int, source: int, size: int, stream: Any) -> None:
        runtime = self.cuda.runtime
        runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, stream.ptr)

    def new_stream(self) -> Any:
        return self.cuda.Stream(non_blocking=True)

    def stream(self, given: Any = None) -> Any:
        if given is None:
            return self.cuda.get_current_stream()
        if hasattr(given, "ptr"):
            return given
        pointer = getattr(given, "cuda_stream", given)
        if not isinstance(pointer, int):
            raise DeviceError(f"expected a CuPy or torch stream, not {type(given).__name__}")
        if pointer == 0:
            return self.cuda.Stream.null
        return self.cuda.Stream.from_external(_Handle(pointer, given))

    def record(self, stream: Any, timed: bool = False) -> Any:
        event = self.cuda.Event(disable_timing=not timed)
        event.record(stream)
        return event

    def seconds(self, start: Any, stop: Any) -> float:
        stop.synchronize()
        return float(self.cuda.get_elapsed_time(start, stop)) / 1000

    def launch(self, launches: Iterable[tuple[Kernel, int]], argument: bytes, stream: Any) -> float:
        """Gives the seconds that compiling or loading the kernels took.

        This calls the driver itself, since CuPy's launch takes twice as long.
        """
        pointer, queue, seconds = ctypes.c_char_p(argument), self._api.CUstream(stream.ptr), 0.0
        arguments, launch = ctypes.addressof(pointer), self._api.cuLaunchKernel
        for kernel, blocks in launches:
            if (function := self._functions.get(kernel)) is None:
                start = time.perf_counter()
                function = self.load(kernel)
                seconds += time.perf_counter() - start
            (status,) = launch(function, blocks, 1, 1, kernel.threads, 1, 1, 0, queue, arguments, 0)
            if status:
                raise DeviceError(f"cuda:{self.index}: cannot launch {kernel.name}: {status.name}")
        return seconds

    def load(self, kernel: Kernel) -> Any:
        with self._compiling:
            if kernel.source not in self._modules:
                if len(self._modules) >= _MAX_MODULES:
                    self.cuda.runtime.deviceSynchronize()  # its kernels may still be running
                    self._modules.popitem(last=False)
                    self._functions = {}
                module = self.cuda.Module()
                module.load(compiler.cubin(kernel.source, self.arch))
                self._modules[kernel.source] = module
            function = self._modules[kernel.source].get_function(kernel.name)
            handle = self._functions[kernel] = self._api.CUfunction(function.ptr)
        return handle

    def producers(self, kinds: Iterable[Any]) -> list[Any]:
        """The streams on which the caller may still be writing arrays like these."""
        found = []
        for item in kinds:
            if arrays.is_torch(item):
                found.append(self.stream(sys.modules["torch"].cuda.current_stream(self.index)))
            else:
                found.append(self.stream())
        return found

    def describe(self, item: Any) -> DeviceArray:
        """Reads attributes where it can: a DLPack exchange costs 35 microseconds."""
        if arrays.is_torch(item):
            dtype, address, index = arrays.torch_dtype(item), item.data_ptr(), item.get_device()
            size, strides = dtype.itemsize, item.stride()
            if size > 1:
                strides = tuple([stride * size for stride in strides])
        else:
            if not isinstance(item, self.cupy.ndarray):
                try:
                    item = self.cupy.from_dlpack(item)  # ordered before CuPy's current stream
                except (BufferError, TypeError, ValueError) as error:
                    raise InputError(f"cannot read the array through DLPack: {error}") from None
            dtype, address, strides = item.dtype, item.data.ptr, item.strides
            index = item.data.device_id
            if dtype not in NAMES:
                raise InputError(f"type {dtype} is not supported")
            if any(number % dtype.itemsize for number in (address, *strides)):
                raise InputError("its elements are not aligned in memory")
        if index != self.index and address:
            raise InputError(f"it is on cuda:{index}, but the pipeline runs on cuda:{self.index}")
        return DeviceArray(address, tuple(item.shape), strides, dtype, item)

    def new_outputs(self) -> Outputs:
        return Outputs(self)
