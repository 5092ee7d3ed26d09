"""Opens the back end that a device's name asks for.

Each is imported only when it is chosen, since a short process spends much of its time on imports.
"""

import logging

from vispipe.backends.cuda import connection, driver
from vispipe.backends.interface import Backend
from vispipe.backends.limits import Limits
from vispipe.base.errors import DeviceError, unknown

_log = logging.getLogger("vispipe")


def choose(device: str, limits: Limits) -> Backend:
    """Return the back end for a name such as "auto" or "cuda:1"."""
    kind, _, number = device.partition(":")
    if device == "cpu":
        return _cpu(limits)
    is_numbered = kind in ("cuda", "wgpu") and number.isdecimal() and len(number) < 10
    if device not in ("auto", "cuda", "wgpu") and not is_numbered:
        raise unknown("device", device, ("auto", "cpu", "cuda", "cuda:N", "wgpu", "wgpu:N"))
    if kind == "wgpu":
        return _wgpu(int(number or 0), limits)
    try:
        backend = _cuda(int(number) if number else None, limits)
    except DeviceError as error:
        if device != "auto":
            raise
        level = logging.WARNING if connection.installed_cuda() else logging.INFO
        _log.log(level, "running on the CPU: %s", error)
        return _cpu(limits)
    _log.info("running on %s", backend.name)
    return backend


def after_fork(name: str, limits: Limits) -> Backend:
    """Return a child process's own back end in place of its parent's, which only the CPU allows."""
    if name.startswith("wgpu"):
        from vispipe.backends.wgpu.driver import FORKED

        raise DeviceError(FORKED)
    if name != "cpu":
        raise DeviceError(driver.FORKED)
    return _cpu(limits)


def _cpu(limits: Limits) -> Backend:
    from vispipe.backends.cpu.backend import HostBackend

    return HostBackend(limits)


def _cuda(index: int | None, limits: Limits) -> Backend:
    gpu = connection.connect(index)
    from vispipe.backends.cuda.backend import CudaBackend

    return CudaBackend(gpu, limits)


def _wgpu(index: int, limits: Limits) -> Backend:
    from vispipe.backends.wgpu.backend import WgpuBackend

    return WgpuBackend(index, limits)
