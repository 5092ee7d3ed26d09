"""Runs the extension's random tests again, on a build with AddressSanitizer and UBSan."""

import os
import subprocess
import sys

import pytest
from support import ROOT

FILES = [
    "backends/cpu/test_bands.py",
    "backends/cpu/test_native_look_up.py",
    "backends/cpu/test_native_resample.py",
    "decode/image/test_common.py",
    "decode/samples/test_tiff_segments.py",
    "decode/video/test_packets.py",
    "decode/test_probe.py",
    "stages/test_sample_geometry.py",
]
# Importing these libraries is too slow here, and the other back ends have checks of their own.
SELECTION = "not (torchvision or opencv_library or torchs or shim or cuda or wgpu)"
BUILD = ROOT / "build" / f"sanitized-{sys.implementation.cache_tag}"
# The sanitized module takes the ordinary one's place before anything imports that.
CHILD = """
import importlib.machinery, importlib.util, sys
import pytest, vispipe.base
spec = importlib.machinery.PathFinder.find_spec("vispipe.base._native", [sys.argv[1]])
vispipe.base._native = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(vispipe.base._native)
sys.exit(pytest.main(sys.argv[2:]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="preloads libasan")
def test_under_sanitizers():
    pytest.importorskip("nanobind")
    library = subprocess.check_output(["g++", "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(library):
        pytest.skip("needs libasan")
    tools = os.environ | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    options = ["-DVISPIPE_SANITIZE=ON", f"-DVISPIPE_OUTPUT={BUILD}", "-DCMAKE_BUILD_TYPE=Debug"]
    options += [f"-DPython_EXECUTABLE={sys.executable}", "-DCMAKE_CXX_COMPILER=g++", "-GNinja"]
    subprocess.run(["cmake", "-S", ROOT, "-B", BUILD, *options], check=True, env=tools)
    subprocess.run(["cmake", "--build", BUILD], check=True, env=tools)
    settings = os.environ | {
        "LD_PRELOAD": f"{library} libstdc++.so.6",
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
        "PYTHONMALLOC": "malloc",  # so that even a short `bytes` has guarded ends
    }
    command = [sys.executable, "-c", CHILD, BUILD, "-qs", "-k", SELECTION]
    command += [ROOT / "tests" / name for name in FILES]
    done = subprocess.run(command, cwd=ROOT, env=settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[:4000]
