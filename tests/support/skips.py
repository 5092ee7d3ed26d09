"""Ends a run with why tests were skipped and how to run them. In CI, a missing library fails."""

import os
import re
import tomllib
from collections import Counter, defaultdict
from pathlib import Path

import pytest

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
# Of several extras with one package, the last is the one that the tests use.
EXTRAS = {
    re.match(r"[\w-]+", requirement)[0].replace("-", "_"): extra
    for extra, requirements in PROJECT["optional-dependencies"].items()
    for requirement in requirements
}
# The package that brings a module, where that has another name.
PACKAGES = {
    "cv2": "opencv_python_headless",
    "aiohttp": "s3fs",
    "fsspec": "s3fs",
    "pyarrow": "ray",
    "imagecodecs": "tifffile",
    "open_clip": "open_clip_torch",
    "huggingface_hub": "transformers",
}
REMEDIES = {
    "needs more time": "make test-all",
    "needs a GPU": "run make test on a machine with an NVIDIA GPU",
    "needs NVRTC": "make test EXTRAS=cuda12, which needs no GPU",
    "needs NVDEC": "make test EXTRAS=nvdec, where the driver has its video libraries",
    "needs JAX on the GPU": "install jax[cuda12] or jax[cuda13]",
    "needs ONNX Runtime for CUDA": "install onnxruntime-gpu in place of onnxruntime",
    "needs an adapter": "install a Vulkan driver, such as Debian's mesa-vulkan-drivers",
    "needs g++": "install g++",
    "needs libasan": "install the libasan of your g++",
    "needs libtiff": "use Linux, and Pillow from a wheel",
    "needs a newer transformers": "install transformers>=5.27",
    "needs a newer torchvision": "install torchvision>=0.27, which has Lanczos for tensors",
    "needs OpenCV 5": "install opencv-python-headless>=5",
    "needs AVX2": "use an x86 processor that has it, since torch rounds otherwise without",
    "needs AVX-512": "use a processor that has it, since torch's blur rounds otherwise without",
    "needs Pillow 13": "install pillow==13.*",
    "needs public images": "set VISPIPE_TEST_DATA to their folder",
    "needs the Hugging Face Hub": "connect to it, or point HF_ENDPOINT at a mirror",
    "needs a network namespace": "install unshare and ip, and run as root",
}


def missing_library(report):
    """Return the module for want of which a test or a file was skipped, if that was why."""
    if not report.skipped or hasattr(report, "wasxfail"):
        return None
    # Ray is only looked for, since it may be imported only inside a network namespace.
    match = re.match(r"Skipped: (?:could not import '(\w+)|needs (ray)$)", report.longrepr[2])
    return match and (match[1] or match[2])


def explanation(report):
    """Return the reason for a skip and, if it is known, how to run the test."""
    if module := missing_library(report):
        extra = EXTRAS.get(PACKAGES.get(module, module))
        return f"needs {module}: " + (f"make test EXTRAS={extra}" if extra else "install it")
    reason = report.longrepr[2].removeprefix("Skipped: ")
    if re.fullmatch(r"no \S*\*\S* in .*", reason):  # each test names the files that it wants
        reason = "needs public images"
    need = reason.partition(":")[0]
    return f"{need}: {REMEDIES[need]}" if need in REMEDIES else reason


def strict_in_ci(report):
    if os.environ.get("CI") and missing_library(report):
        cause = report.longrepr[2].removeprefix("Skipped: ")
        report.longrepr = f"CI may not skip what {explanation(report)} ({cause})"
        report.outcome = "failed"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return strict_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return strict_in_ci((yield))


def pytest_terminal_summary(terminalreporter):
    counts = defaultdict(Counter)
    for report in terminalreporter.stats.get("skipped", ()):
        counts[explanation(report)]["whole file(s)" if report.when == "collect" else "test(s)"] += 1
    if counts:
        terminalreporter.section("what was skipped, and how to run it")
    for reason, units in sorted(counts.items(), key=lambda item: (-item[1].total(), item[0])):
        amount = " and ".join(f"{count:,} {unit}" for unit, count in sorted(units.items()))
        terminalreporter.line(f"{amount}: {reason}")
