"""Finds a GPU's driver, or says what keeps it from being used."""

import ctypes
import os
import sys
import tempfile
from functools import cache

from vispipe.backends.cuda import compiler
from vispipe.backends.cuda.driver import FORKED, Driver, cuda_library
from vispipe.base.errors import DeviceError


def installed_cuda() -> int | None:
    """Return the newest major version of CUDA that the driver runs, or None with no driver."""
    version = ctypes.c_int()
    try:
        library = cuda_library()
    except OSError:
        return None
    status = library.cuDriverGetVersion(ctypes.byref(version))
    return None if status else version.value // 1000


def connect(index: int | None) -> Driver:
    """Return the driver for a GPU, by default the current one, or say what would mend it."""
    version = installed_cuda()
    if version is None:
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
    """Give CuPy a cache folder that it can make. It needs one to be imported; we never use it."""
    if "cupy" not in sys.modules and "CUPY_CACHE_DIR" not in os.environ:
        try:
            os.makedirs(os.path.expanduser("~/.cupy/kernel_cache"), exist_ok=True)
        except OSError:
            os.environ["CUPY_CACHE_DIR"] = tempfile.mkdtemp(prefix="cupy-")


@cache
def _driver(index: int) -> Driver:
    return Driver(index)
