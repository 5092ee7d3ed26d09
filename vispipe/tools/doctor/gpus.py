"""Asks the NVIDIA driver itself for its GPUs, which must work when CuPy does not."""

import ctypes
import sys
from typing import Any, NamedTuple

from vispipe.base.errors import DeviceError

_STUB_LIBRARY, _NO_DEVICE = 34, 100
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


class Gpu(NamedTuple):
    name: str
    arch: int  # its compute capability, such as 90
    memory: int  # in bytes

    def __str__(self) -> str:
        return f"{self.name} (sm_{self.arch}, {self.memory / 2**30:.0f} GiB)"


def library() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def find() -> list[Gpu]:
    driver = library()

    def call(function: str, *arguments: Any) -> None:
        if status := getattr(driver, function)(*arguments):
            name = ctypes.c_char_p(b"unknown")
            driver.cuGetErrorName(status, ctypes.byref(name))
            raise DeviceError(f"{function} fails with {(name.value or b'').decode()} ({status})")

    def number(function: str, *arguments: int, kind: Any = ctypes.c_int) -> int:
        result = kind()
        call(function, ctypes.byref(result), *arguments)
        return int(result.value)

    def gpu(device: int) -> Gpu:
        name = ctypes.create_string_buffer(256)
        call("cuDeviceGetName", name, len(name), device)
        major = number("cuDeviceGetAttribute", _CAPABILITY_MAJOR, device)
        minor = number("cuDeviceGetAttribute", _CAPABILITY_MINOR, device)
        memory = number("cuDeviceTotalMem_v2", device, kind=ctypes.c_size_t)
        return Gpu(name.value.decode(errors="replace"), 10 * major + minor, memory)

    if driver.cuInit(0) in (_NO_DEVICE, _STUB_LIBRARY):
        return []
    call("cuInit", 0)
    return [gpu(number("cuDeviceGet", index)) for index in range(number("cuDeviceGetCount"))]
