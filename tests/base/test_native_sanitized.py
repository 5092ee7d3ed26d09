"""Runs the extension's random tests again, on a build with AddressSanitizer and UBSan."""

import fcntl
import os
import subprocess
import sys

import pytest
from support import ROOT

PARSERS = [
    "decode/image/test_common.py",
    "decode/image/test_lossy_webp.py",
    "decode/samples/test_tiff_segments.py",
    "decode/video/test_packets.py",
    "decode/test_probe.py",
]
OTHERS = [
    "backends/cpu/test_bands.py",
    "backends/cpu/test_native_look_up.py",
    "backends/cpu/test_native_resample.py",
    "stages/test_sample_geometry.py",
]
# The tests for each target of CMakeLists.txt. The first has the code that reads untrusted bytes.
FILES = {"sanitized_parsers": PARSERS, "sanitized_all": PARSERS + OTHERS}
# Importing these libraries is too slow here, and the other back ends have checks of their own.
SELECTION = "not (torchvision or opencv_library or torchs or shim or cuda or wgpu)"
# The sanitized module takes the ordinary one's place before anything imports that.
CHILD = """
import importlib.machinery, importlib.util, sys
import pytest, vispipe.base
spec = importlib.machinery.PathFinder.find_spec("vispipe.base._native", [sys.argv[1]])
vispipe.base._native = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(vispipe.base._native)
sys.exit(pytest.main(sys.argv[2:]))
"""


def cmake(*arguments):
    tools = os.environ | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    subprocess.run(["cmake", *arguments], check=True, env=tools)


def build_folder():
    """Return where `make` last built the extension, so that its objects need no second build."""
    version = f"{sys.version_info.major}{sys.version_info.minor}"
    logs = ROOT.glob(f"build/*[-.]cp*{version}-*/.ninja_log")
    if latest := max(logs, key=os.path.getmtime, default=None):
        return latest.parent
    folder = ROOT / "build" / f"sanitized-{version}"
    options = [f"-DVISPIPE_OUTPUT={folder}", f"-DPython_EXECUTABLE={sys.executable}"]
    cmake("-S", ROOT, "-B", folder, "-GNinja", "-DCMAKE_CXX_COMPILER=g++", *options)
    return folder


@pytest.mark.skipif(sys.platform != "linux", reason="preloads libasan")
@pytest.mark.parametrize("target", FILES)
def test_under_sanitizers(target):
    for module in ("nanobind", "av", "tifffile"):
        pytest.importorskip(module)
    library = subprocess.check_output(["g++", "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(library):
        pytest.skip("needs libasan")
    folder = build_folder()
    with open(folder / "tests.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # another worker may be building the other target
        cmake("--build", folder, "--target", target)
    assert b"__asan_report_load" in (folder / target / "_native.so").read_bytes()
    settings = os.environ | {
        "LD_PRELOAD": f"{library} libstdc++.so.6",
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
        "PYTHONMALLOC": "malloc",  # so that even a short `bytes` has guarded ends
    }
    command = [sys.executable, "-c", CHILD, folder / target, "-qs", "-k", SELECTION]
    command += [ROOT / "tests" / name for name in FILES[target]]
    done = subprocess.run(command, cwd=ROOT, env=settings, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[:4000]
