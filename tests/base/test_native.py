"""The extension as a whole: its stub, when it is loaded, and how it shares the process."""

import ast
import multiprocessing
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from support import assert_same_bits, noise

import vispipe
from vispipe.backends.cpu.resample import resample
from vispipe.base import _native
from vispipe.geometry.views import View
from vispipe.stages.geometry import resized

PIXELS = noise(np.random.default_rng(0), 300, 200)
VIEW = resized(View.whole(300, 200), (100, 100), "bicubic", "pillow-13")


def signatures(source):
    """Return each function's parameters and result, with any array or tuple as an object."""

    def kind(annotation):
        text = ast.unparse(annotation)
        return text if text in ("None", "bool", "int", "float", "str", "bytes") else "object"

    return {
        node.name: ([(arg.arg, kind(arg.annotation)) for arg in node.args.args], kind(node.returns))
        for node in ast.parse(source).body
        if isinstance(node, ast.FunctionDef)
    }


def test_the_stub_says_what_the_extension_has():
    stub = Path(vispipe.__file__).with_name("base") / "_native.pyi"
    functions = [value for name, value in vars(_native).items() if not name.startswith("__")]
    built = "".join(f"{function.__nb_signature__[0][0]}: ...\n" for function in functions)
    assert signatures(stub.read_text()) == signatures(built) != {}


@pytest.mark.parametrize("command", [["-c", "import vispipe"], ["-m", "vispipe", "--help"]])
def test_importing_and_help_do_not_load_it(command):
    done = subprocess.run([sys.executable, "-v", *command], capture_output=True, text=True)
    assert (done.returncode, "vispipe.base.errors" in done.stderr) == (0, True)
    assert "vispipe.base._native" not in done.stderr


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (_native.resample, (PIXELS, VIEW, np.empty((100, 100, 3), np.uint8))),
        (_native.look_up, (PIXELS, np.zeros((3, 256), np.uint8), np.empty_like(PIXELS))),
    ],
)
def test_other_threads_run_meanwhile(function, arguments):
    may_run, has_run, interval = threading.Event(), threading.Event(), sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so that the interpreter never hands the lock over by itself
    try:
        threading.Thread(target=lambda: may_run.wait() and has_run.set()).start()
        may_run.set()
        assert any(function(*arguments) or has_run.is_set() for _ in range(100_000))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_it_works_after_a_fork():
    expected = resample(PIXELS, VIEW)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_same_bits(pool.apply(resample, (PIXELS, VIEW)), expected)


def test_a_failed_allocation_is_a_memory_error():
    side = 1 << 24  # the image between the passes is a square of this side
    view = resized(View.whole(side, 2), (1, side), "box", "pillow-11")
    pixels = np.zeros((side, 2, 3), np.uint8)
    with pytest.raises(MemoryError, match=r"(?i)bad.alloc"):
        resample(pixels, view)
