"""The extension as a whole: its stub, when it is loaded, and how it shares the process."""

import ast
import multiprocessing
import re
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
from support import assert_same_bits, encode, noise

import vispipe
from vispipe.backends.cpu.pixels import resample
from vispipe.base import _native
from vispipe.base.table import Table
from vispipe.geometry import records
from vispipe.geometry.views import View
from vispipe.stages.geometry import resized

PIXELS = noise(np.random.default_rng(0), 300, 200)
VIEW = resized(View.whole(300, 200), (100, 100), "bicubic", "pillow-13")
RECORDS, FILES = records.pack([VIEW], 1), [encode(PIXELS, "JPEG")] * 300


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


def stubbed(stub):
    kinds = ast.FunctionDef | ast.ClassDef | ast.AnnAssign
    return [node for node in ast.parse(stub.read_text()).body if isinstance(node, kinds)]


def test_the_stub_says_what_the_extension_has():
    stub = Path(vispipe.__file__).with_name("base") / "_native.pyi"
    functions = [
        value for name, value in vars(_native).items() if hasattr(value, "__nb_signature__")
    ]
    declared = {getattr(node, "name", "") or node.target.id for node in stubbed(stub)}
    assert declared == {name for name in vars(_native) if not name.startswith("__")}
    assert re.findall(r"(\w+) = \.\.\.", stub.read_text()) == [kind.name for kind in _native.Kind]
    built = "".join(f"{function.__nb_signature__[0][0]}: ...\n" for function in functions)
    built = re.sub(r" = \\\d+", "", built)  # nanobind numbers the defaults
    built = re.sub(r"ndarray\[.*?\]", "ndarray", built)  # and spells shapes as Python does not
    assert signatures(stub.read_text()) == signatures(built) != {}


@pytest.mark.parametrize("command", [["-c", "import vispipe"], ["-m", "vispipe", "--help"]])
def test_importing_and_help_do_not_load_it(command):
    done = subprocess.run([sys.executable, "-v", *command], capture_output=True, text=True)
    assert (done.returncode, "vispipe.base.errors" in done.stderr) == (0, True)
    assert "vispipe.base._native" not in done.stderr


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (_native.resample, (PIXELS, *RECORDS[1:])),
        (_native.read_files, ([__file__], 10**6, 1)),
        (_native.probe, (Table(FILES).cells, FILES, True, -1, 10**6, 1)),
        (_native.look_up, (PIXELS, np.zeros((3, 256), np.uint8), np.empty_like(PIXELS))),
    ],
)
def test_other_threads_run_meanwhile(function, arguments):
    may_run, has_run, interval = threading.Event(), threading.Event(), sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so that the interpreter never hands the lock over by itself
    try:
        threading.Thread(target=lambda: may_run.wait() and has_run.set()).start()
        may_run.set()
        assert any((function(*arguments), has_run.is_set())[1] for _ in range(100_000))
    finally:
        sys.setswitchinterval(interval)


def sizes_on_threads():
    table = Table(FILES)
    _native.probe(table.cells, FILES, True, -1, 10**6, 4)
    return table.size.tolist()


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_it_works_after_a_fork():
    expected = resample(PIXELS, VIEW)
    assert sizes_on_threads() == [[300, 200]] * 300  # the parent's threads now exist
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(sizes_on_threads).get(60) == [[300, 200]] * 300
        assert_same_bits(pool.apply(resample, (PIXELS, VIEW)), expected)


def test_a_failed_allocation_is_a_memory_error():
    side = 1 << 24  # the image between the passes is a square of this side
    view = resized(View.whole(side, 2), (1, side), "box", "pillow-11")
    pixels = np.zeros((side, 2, 3), np.uint8)
    with pytest.raises(MemoryError, match=r"(?i)bad.alloc"):
        resample(pixels, view)


class Lent:
    def __init__(self, array, reference):
        self.capsule = _native.to_dlpack(array.ctypes.data, array.shape, 2, 4, 1, 0, reference)

    def __dlpack__(self, **details):
        return self.capsule


@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (2, 3, 4)])
def test_lent_memory_lives_until_its_last_borrower_lets_go(shape):
    owner = np.random.default_rng(0).random(shape, np.float32)
    expected, alive, reference = owner.copy(), weakref.ref(owner), _native.shared_reference(owner)
    untaken, borrowers = Lent(owner, reference), [np.from_dlpack(Lent(owner, reference))]
    del owner, reference, untaken
    assert_same_bits(borrowers[0], expected)
    assert alive() is not None
    (other := threading.Thread(target=borrowers.clear)).start()
    other.join()
    assert alive() is None


def test_only_a_shared_reference_can_own_lent_memory():
    with pytest.raises(ValueError, match="PyCapsule"):
        Lent(PIXELS, PIXELS)
