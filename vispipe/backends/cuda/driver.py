"""The lowest layer: memory, streams, launches and foreign arrays, through CuPy.

The tests put a stand-in for `Driver` here, which runs the same kernels on the CPU.
"""

import ctypes
import math
import os
import sys
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from vispipe.backends.cuda import compiler
from vispipe.base import _native
from vispipe.base.dtypes import NAMES, DType
from vispipe.base.errors import DeviceError, InputError, out_of_memory
from vispipe.inputs import arrays
from vispipe.inputs.arrays import DeviceArray

_MAX_MODULES = 512
_PER_THREAD_STREAM = 2  # CUDA's handle for each thread's own default stream
_RELAXED_CAPTURE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
FORKED = (
    "CUDA cannot be used in a process that was forked after it started; use the 'spawn' start "
    'method (for a DataLoader, multiprocessing_context="spawn"), or device="cpu"'
)


class Memory(NamedTuple):
    """A block on the GPU or in pinned memory, which is freed with its `owner`."""

    address: int
    size: int
    owner: Any


class Kernel(NamedTuple):
    """A function in some CUDA source, and the threads in each of its blocks."""

    source: str
    name: str
    threads: int
    shared_bytes: int = 0  # the dynamic shared memory of a block


class Launch(NamedTuple):
    """Kernels that take the same argument, each with its number of blocks, which may be none."""

    argument: bytes
    kernels: Sequence[Kernel]
    blocks: Sequence[int]


def device_error(fault: BaseException, index: int) -> DeviceError:
    """Return our error for one of CuPy's."""
    # The pool raises a MemoryError; the runtime and the driver report the status 2.
    is_full = isinstance(fault, MemoryError) or getattr(fault, "status", None) == 2
    make = out_of_memory if is_full else DeviceError
    return make(f"cuda:{index}: {fault}")


def no_cuda_in(library: str) -> DeviceError:
    """Return the error for a library that was built without CUDA, and so cannot take a result."""
    return DeviceError(
        f"the result is on the GPU, but this {library} has no CUDA; install its CUDA build, "
        'use `numpy()`, or give the pipeline device="cpu"'
    )


def cuda_library(kind: type[ctypes.CDLL] = ctypes.CDLL) -> Any:
    return kind("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


class _Handle(NamedTuple):
    """Presents another library's stream to CuPy, and keeps it alive."""

    pointer: int
    owner: Any

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.pointer


def _stream_class(driver: "Driver") -> Any:
    base: Any = driver.cuda.Stream

    class Stream(base):  # type: ignore[misc]
        """Any thread may drop it, and destroying it outside `active` opens a context on GPU 0."""

        def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
            if not is_finalizing():
                _free(driver, super().__del__)

    return Stream


class _Owner:
    """Keeps one of CuPy's blocks, and frees it within `active`, whichever thread drops it.

    Outside that, freeing would break a graph that any thread is capturing.
    """

    def __init__(self, driver: "Driver", block: Any) -> None:
        # The finalizer holds the block, or else the collector would free it before its owner.
        weakref.finalize(self, _free, driver, [block].clear).atexit = False


def _free(driver: "Driver", release: Callable[[], None]) -> None:
    """Release something of CuPy's within `active`. A forked child must leave it to its parent."""
    if driver.process == os.getpid():
        with driver.active():
            release()


class _CupyEvent(Protocol):
    """What is used of `cupy.cuda.Event`."""

    ptr: int
    done: bool

    def record(self, stream: Any) -> None: ...
    def synchronize(self) -> None: ...


class Event:
    """A point in a stream. CuPy's events are reused, since making one costs more than its use."""

    __slots__ = ("_event", "_spare", "ptr")

    def __init__(self, event: _CupyEvent, spare: list[_CupyEvent]) -> None:
        self._event = event
        self._spare = spare
        self.ptr = event.ptr

    def __del__(self) -> None:
        self._spare.append(self._event)

    def synchronize(self) -> None:
        self._event.synchronize()

    def is_done(self) -> bool:
        return bool(self._event.done)


class _CaptureModes(threading.local):
    """The modes that a thread had before each `Driver.active` that it is within."""

    def __init__(self) -> None:
        self.earlier: list[ctypes.c_int] = []


class Driver:
    """One GPU. Streams are CuPy's. Other methods are called within `active`, which may nest."""

    dlpack_device = 2

    def __init__(self, index: int) -> None:
        import cupy
        from cuda.bindings import driver

        self.cupy = cupy
        self.cuda = cupy.cuda
        self._api = driver
        self.index = index
        self.process = os.getpid()
        self._target = compiler.target_for(int(cupy.cuda.Device(index).compute_capability))
        self.multiprocessors = self._attribute("MULTIPROCESSOR_COUNT")
        self.max_shared_bytes = self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self._modules: OrderedDict[str, Any] = OrderedDict()
        self._functions: dict[Kernel, int] = {}
        # Holding all events keeps the collector from destroying one that is on its way back.
        self._events: list[_CupyEvent] = []
        self._spare_events: list[_CupyEvent] = []
        self._own_stream = _stream_class(self)
        self._compiled: dict[str, bytes] = {}  # what has yet to be loaded
        self._compiling = threading.Lock()
        self._faults = (
            cupy.cuda.runtime.CUDARuntimeError,
            cupy.cuda.driver.CUDADriverError,
            cupy.cuda.memory.OutOfMemoryError,
        )
        # Native code calls these two, so that a batch frees the GIL only once.
        self.copy_function, self._launch_function = (
            int(ctypes.cast(getattr(cuda_library(), name), ctypes.c_void_p).value or 0)
            for name in ("cuMemcpyAsync", "cuLaunchKernel")
        )
        status, context = driver.cuDevicePrimaryCtxRetain(driver.cuDeviceGet(index)[1])
        self.check(status, "open the GPU")
        self.context = int(context)
        self._handle = ctypes.c_void_p(self.context)
        # These three never wait, so they keep the GIL, which is slow to win back.
        locked = cuda_library(ctypes.PyDLL)
        self._push = locked.cuCtxPushCurrent_v2
        self._pop = locked.cuCtxPopCurrent_v2
        self._swap_capture_mode = locked.cuThreadExchangeStreamCaptureMode
        self._capture_modes = _CaptureModes()
        self._try_a_kernel()

    def _attribute(self, name: str) -> int:
        api = self._api
        attribute = getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        status, value = api.cuDeviceGetAttribute(attribute, api.cuDeviceGet(self.index)[1])
        self.check(status, "ask the GPU for its sizes")
        return int(value)

    def _try_a_kernel(self) -> None:
        """Fail now if NVRTC and the driver do not suit the GPU, so that "auto" takes the CPU."""
        try:
            with self.active():
                self.load(Kernel('extern "C" __global__ void nothing() {}', "nothing", 1))
        except DeviceError as error:
            raise DeviceError(
                f"a kernel cannot be compiled and loaded for {self._target} ({error}); "
                "upgrade the package nvidia-cuda-nvrtc, or the driver"
            ) from None

    def active(self) -> AbstractContextManager[None]:
        """Make this GPU current for a while, and turn CuPy's errors into ours."""
        return self

    def __enter__(self) -> None:
        if self.process != os.getpid():
            raise DeviceError(FORKED)
        # Setting the device and then setting it back would open a context on the earlier one.
        self.check(self._push(self._handle), "use the GPU")
        # Otherwise an allocation or a wait here would break a graph that another thread captures.
        mode = ctypes.c_int(_RELAXED_CAPTURE)
        self._swap_capture_mode(ctypes.byref(mode))
        self._capture_modes.earlier.append(mode)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._swap_capture_mode(ctypes.byref(self._capture_modes.earlier.pop()))
        self._pop(None)
        if isinstance(error, self._faults):
            raise device_error(error, self.index) from None

    def check(self, status: int, action: str) -> None:
        """Raise DeviceError unless the driver's status is success."""
        if status:
            name = self._api.CUresult(status).name
            raise DeviceError(f"cuda:{self.index}: cannot {action}: {name}")

    def push_range(self, name: str) -> None:
        """Start a range that profilers show."""
        self.cuda.nvtx.RangePush(f"vispipe {name}")

    def pop_range(self) -> None:
        self.cuda.nvtx.RangePop()

    def allocate(self, size: int) -> Memory:
        with self.active():
            memory = self.cuda.Memory(size)  # not from a pool, which would keep it after `close`
        return Memory(memory.ptr, size, _Owner(self, memory))

    def free_bytes(self) -> int:
        return int(self.cuda.runtime.memGetInfo()[0])

    def allocate_pinned(self, size: int) -> Memory:
        with self.active():
            memory = self.cuda.PinnedMemory(size)
        return Memory(memory.ptr, size, _Owner(self, memory))

    def copy(self, target: int, source: int, size: int, stream: Any) -> None:
        runtime = self.cuda.runtime
        runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, stream.ptr)

    def new_stream(self, is_urgent: bool = False) -> Any:
        # Streams of one priority may share a hardware queue, and then one holds up the other.
        return self._own_stream(non_blocking=True, priority=-1 if is_urgent else 0)

    def stream(self, given: Any = None) -> Any:
        """Return CuPy's form of a stream, by default the current one. Any thread may use it."""
        if given is None:
            given = self.cuda.get_current_stream()
        is_cupy = hasattr(given, "ptr")
        pointer = given.ptr if is_cupy else getattr(given, "cuda_stream", given)
        if not isinstance(pointer, int):
            raise DeviceError(f"expected a CuPy or torch stream, not {type(given).__name__}")
        # The per-thread handle names another stream on each thread. CUDA orders the legacy default
        # stream with all of those, in both directions, so it stands in for them.
        if pointer in (0, _PER_THREAD_STREAM):
            return self.cuda.Stream.null
        return given if is_cupy else self.cuda.Stream.from_external(_Handle(pointer, given))

    def stream_of(self, array: Any) -> Any:
        """Return the stream on which the caller may still be writing an array."""
        return self.torch_stream() if arrays.is_torch(array) else self.stream()

    def torch_stream(self) -> Any:
        """Return torch's current stream. This may be called outside `active`."""
        if self.process != os.getpid():
            raise DeviceError(FORKED)
        torch = sys.modules["torch"]
        if torch.version.cuda is None:
            raise no_cuda_in(f"torch {torch.__version__}")
        # This is what Triton calls. The public `current_stream` takes many times as long.
        return self.stream(torch._C._cuda_getCurrentRawStream(self.index))

    def record(self, stream: Any) -> Event:
        try:
            event = self._spare_events.pop()
        except IndexError:
            event = self.cuda.Event()
            self._events.append(event)
        event.record(stream)
        return Event(event, self._spare_events)

    def seconds(self, start: Event, stop: Event) -> float:
        """Return the time between two events, from any thread."""
        with self.active():
            stop.synchronize()
            return float(self.cuda.get_elapsed_time(start, stop)) / 1000

    def synchronize(self) -> None:
        self.cuda.runtime.deviceSynchronize()

    def launch(self, launch: Launch, stream: Any) -> float:
        """Queue some kernels, and return the seconds that compiling or loading them took."""
        grids = []
        seconds = 0.0
        for kernel, blocks in zip(launch.kernels, launch.blocks, strict=True):
            if blocks:
                function = self._functions.get(kernel)
                if function is None:
                    start = time.perf_counter()
                    function = self.load(kernel)
                    seconds += time.perf_counter() - start
                grids.append((function, blocks, kernel.threads, kernel.shared_bytes))
        status = _native.launch(self._launch_function, grids, launch.argument, stream.ptr)
        self.check(status, "launch a kernel")
        return seconds

    def compile(self, source: str) -> None:
        """Make a source ready for `load`. Several threads may do so at once."""
        if source not in self._modules:
            self._compiled[source] = compiler.compiled(source, self._target)

    def load(self, kernel: Kernel) -> int:
        """Return a kernel's handle, compiling its source if need be."""
        with self._compiling:
            code = self._compiled.pop(kernel.source, None)
            if kernel.source not in self._modules:
                if len(self._modules) >= _MAX_MODULES:
                    self.synchronize()  # its kernels may still be running
                    self._modules.popitem(last=False)
                    self._functions = {}
                module = self.cuda.Module()
                module.load(code or compiler.compiled(kernel.source, self._target))
                self._modules[kernel.source] = module
            function = int(self._modules[kernel.source].get_function(kernel.name).ptr)
            if kernel.shared_bytes:
                attributes = self._api.CUfunction_attribute
                limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                (status,) = self._api.cuFuncSetAttribute(function, limit, kernel.shared_bytes)
                self.check(status, "give a kernel its shared memory")
            self._functions[kernel] = function
        return function

    def describe(self, item: Any) -> DeviceArray:
        """Return where an array lies. Attributes are read if possible, since DLPack takes 35 us."""
        if arrays.is_torch(item):
            dtype = arrays.torch_dtype(item)
            address = item.data_ptr()
            index = item.get_device()
            size = dtype.itemsize
            strides = item.stride()
            if size > 1:
                strides = tuple([stride * size for stride in strides])
        else:
            if not isinstance(item, self.cupy.ndarray):
                try:
                    item = self.cupy.from_dlpack(item)  # ordered before CuPy's current stream
                except (BufferError, TypeError, ValueError) as error:
                    raise InputError(f"cannot read the array through DLPack: {error}") from None
            dtype = item.dtype
            address = item.data.ptr
            strides = item.strides
            index = item.data.device_id
            if dtype not in NAMES:
                raise InputError(f"type {dtype} is not supported")
            if any(number % dtype.itemsize for number in (address, *strides)):
                raise InputError("its elements are not aligned in memory")
        if index != self.index and address:
            raise InputError(f"it is on cuda:{index}, but the pipeline runs on cuda:{self.index}")
        return DeviceArray(address, tuple(item.shape), strides, dtype, item)

    def new_pool(self) -> Any:
        """Return one of CuPy's memory pools, for a pipeline alone."""

        def allocate(size: int) -> Any:
            block = self.cuda.Memory(size)  # the pool expects CuPy's own errors
            memory = self.cuda.UnownedMemory(block.ptr, size, _Owner(self, block), self.index)
            return self.cuda.MemoryPointer(memory, 0)

        return self.cuda.MemoryPool(allocate)

    def array(self, address: int, shape: tuple[int, ...], dtype: DType, owner: Any) -> Any:
        """Return a CuPy array over dense memory."""
        size = dtype.itemsize * math.prod(shape)
        memory = self.cuda.UnownedMemory(address, size, owner, self.index)
        return self.cupy.ndarray(shape, dtype, self.cuda.MemoryPointer(memory, 0))

    def download(self, target: int, source: int, size: int) -> None:
        """Copy finished work to the host, and not behind later batches or other threads."""
        self.copy(target, source, size, self.cuda.Stream.ptds)
        self.cuda.Stream.ptds.synchronize()
