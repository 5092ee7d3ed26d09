"""`build` makes a pipeline on each back end in turn: the CPU, the kernels under g++, CUDA, wgpu."""

import functools
import itertools
import logging
import math
import os
import shutil
import signal
import sys
import threading

import numpy as np
import pytest
import typer
from shim import SANITIZE, ShimArray, ShimDriver
from support import on_wgpu

import vispipe
from vispipe.backends.cuda import connection, decoders, memory, scratch, workspace
from vispipe.backends.wgpu import backend as wgpu_backend
from vispipe.backends.wgpu.driver import adapters
from vispipe.cli.app import main
from vispipe.decode.video import demux

pytest_plugins = ["support.garbage", "support.passed", "support.skips", "support.slow"]


@functools.cache
def has_gpu():
    try:
        connection.connect(None)
    except vispipe.DeviceError:
        if os.environ.get("VISPIPE_REQUIRE_GPU"):
            raise
        return False
    return True


def has_real_adapter():
    """Whether wgpu has a GPU, and not only software such as lavapipe."""
    pytest.importorskip("wgpu")
    if not adapters():
        if os.environ.get("CI"):
            pytest.fail("CI may not skip the tests of wgpu, which finds no adapter")
        pytest.skip("needs an adapter")
    return adapters()[0].kind != "software"


class Builder:
    def __init__(self, name):
        self.name, self.pipelines = name, []
        # Whether the kernels run on the CPU, where they are slow.
        self.is_emulated = name == "shim" or (name == "wgpu" and not has_real_adapter())

    def __call__(self, config, **options):
        device = "cuda" if self.name == "shim" else self.name
        self.pipelines.append(vispipe.Pipeline(config, device, **options))
        return self.pipelines[-1]

    def count(self, shim, cpu, cuda):
        """How many cases a property test can afford here."""
        return shim if self.is_emulated else cpu if self.name == "cpu" else cuda

    def resident(self, array):
        """The array, with the same strides and offset, in this back end's own memory."""
        if self.name != "cuda":
            return ShimArray(array) if self.name == "shim" else array
        import cupy

        base = array
        while isinstance(base.base, np.ndarray):
            base = base.base
        memory = cupy.asarray(base.ravel("K").view(np.uint8)).data
        offset = array.ctypes.data - base.ctypes.data if array.size else 0
        return cupy.ndarray(array.shape, array.dtype, memory + offset, array.strides)


def _builder(name, monkeypatch):
    if name == "cuda" and not has_gpu():
        pytest.skip("needs a GPU")
    if name == "shim":
        if not shutil.which("g++"):
            pytest.skip("needs g++")
        shim = ShimDriver()
        monkeypatch.setattr(connection, "connect", lambda index: shim)
    # Small files must not slip past the decoder that is under test.
    monkeypatch.setattr(decoders, "HANDOVER_TIME", math.inf)
    # Nor may simple programs stay on the CPU, where they are quicker.
    monkeypatch.setattr(wgpu_backend, "repays_upload", lambda program: True)
    if SANITIZE:
        _allocate_exactly(monkeypatch)
    builder = Builder(name)
    yield builder
    for pipeline in builder.pipelines:
        pipeline.close()
    if name == "shim":
        shim.synchronize()  # work that nobody has waited for may yet write out of bounds


def _allocate_exactly(monkeypatch):
    """One allocation for each buffer, since a sanitizer sees only the ends of allocations."""

    def take(arena, size):
        arena.blocks.append(arena._allocate(-(-max(size, 1) // 4) * 4))
        return arena.blocks[-1].address

    def choose(self, size):
        self.release()
        memory = self._budget.allocate(size)
        self._blocks.append(scratch._Block(memory, self._driver.new_stream()))
        return self._blocks[-1]

    monkeypatch.setattr(memory.Arena, "take", take)
    monkeypatch.setattr(scratch.Scratch, "_choose", choose)


@pytest.hookimpl(tryfirst=True)  # `-m` reads the marks in this same hook
def pytest_collection_modifyitems(items):
    items[:] = filter(on_wgpu.is_wanted, items)
    for item in items:
        params = item.callspec.params.values() if hasattr(item, "callspec") else ()
        if any(isinstance(value, str) and value == "cuda" for value in params):
            item.add_marker("cuda")


@pytest.fixture(params=["cpu", "shim", "cuda", "wgpu"])
def build(request, monkeypatch):
    yield from _builder(request.param, monkeypatch)


@pytest.fixture(params=["shim", "cuda"])
def kernels(request, monkeypatch):
    """`build`, for tests that compare the kernels with the CPU back end."""
    yield from _builder(request.param, monkeypatch)


@pytest.fixture(params=["shim", "cuda", "wgpu"])
def any_kernels(request, monkeypatch):
    """`kernels`, for the comparisons that need nothing of CUDA's own."""
    yield from _builder(request.param, monkeypatch)


@pytest.fixture(params=["wgpu"])
def portable(request, monkeypatch):
    """`build`, for the tests of the wgpu back end itself."""
    yield from _builder(request.param, monkeypatch)


@pytest.fixture(params=["cuda"])
def gpu(request, monkeypatch):
    """`build`, for what only a real GPU can show."""
    yield from _builder(request.param, monkeypatch)


@pytest.fixture
def launches(kernels, monkeypatch):
    """The kernels launched so far."""
    seen, launch = [], workspace.Workspace.launch

    def spy(space, launches, *details, **options):
        for _, kernels, blocks in launches:
            seen.extend(itertools.compress(kernels, blocks))
        launch(space, launches, *details, **options)

    monkeypatch.setattr(workspace.Workspace, "launch", spy)
    return seen


@pytest.fixture
def without_ipp():
    """Has OpenCV run its own code, since 5.1 hands some warps to Intel's IPP."""
    ipp = pytest.importorskip("cv2").ipp
    used = ipp.useIPP()
    ipp.setUseIPP(False)
    yield
    ipp.setUseIPP(used)


@pytest.fixture
def fed(monkeypatch):
    """The time of each packet that any decoder of video has been given."""
    pytest.importorskip("av")
    packets, frames_of = [], demux.frames_of

    def spy(stream, packet, *rest, **options):
        packets.extend([] if packet is None else [packet.pts])
        return frames_of(stream, packet, *rest, **options)

    monkeypatch.setattr(demux, "frames_of", spy)
    return packets


@pytest.fixture
def interrupt_main():
    """A function that presses Ctrl-C. A shell has its background jobs ignore that signal."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    signal.signal(signal.SIGINT, handler)


_command_of = functools.cache(typer.main.get_command)  # it takes longer than most commands do


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs the command in an empty folder, and gives its exit code, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(typer.main, "get_command", _command_of)
    monkeypatch.setenv("COLUMNS", "200")
    for name in ("handlers", "propagate", "level"):
        log = logging.getLogger("vispipe")
        monkeypatch.setattr(log, name, getattr(log, name))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["vispipe", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return run
