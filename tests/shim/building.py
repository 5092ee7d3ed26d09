"""Compiles kernels with g++, and keeps the libraries for later runs."""

import ctypes
import fcntl
import hashlib
import os
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from vispipe.backends.cuda import compiler
from vispipe.base.resources import KERNELS

HEADER = Path(__file__).with_name("cuda.h")
FIBERS = HEADER.with_name("fibers.cpp")
BUILDS = Path(tempfile.gettempdir()) / f"vispipe-shim-{os.getuid()}"
# With this set, and libasan preloaded, any access outside an allocation stops the process.
SANITIZE = bool(os.environ.get("VISPIPE_SANITIZE"))
COMMON_FLAGS = ["-std=c++17", "-ffp-contract=off", "-fno-strict-aliasing", "-shared", "-fPIC", "-w"]
COMMON_FLAGS += ["-fcf-protection=none"]  # a shadow stack would forbid jumps between fibers
# A misaligned vector access faults on a GPU, so it must here.
FLAGS = [*COMMON_FLAGS, "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
FLAGS += ["-fsanitize=address,bounds,shift-exponent,integer-divide-by-zero"] * SANITIZE
FLAGS += ["--param=asan-stack=0"] * SANITIZE  # it cannot follow fibers
FLAGS += ["-fno-gnu-unique", "-fno-semantic-interposition", "-fvisibility-inlines-hidden"]
# The process has the C library already. Reading it would be most of the linker's work.
FLAGS += ["-nostdlib", "-fno-exceptions", "-fno-threadsafe-statics", "-pipe"]


def expanded(source):
    return re.sub('#include "(.+)"', lambda match: expanded(compiler.headers()[match[1]]), source)


def compiled(arguments, suffix, depends_on, text=""):
    """Return the file that g++ makes, which is kept for later runs. `text` is its input."""
    key = hashlib.sha256(repr((arguments, depends_on, text)).encode()).hexdigest()
    path = BUILDS / f"{key}{suffix}"
    if path.exists():
        return path
    BUILDS.mkdir(exist_ok=True)
    with open(path.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # another worker may be making it
        if not path.exists():
            unfinished = path.with_suffix(".part")
            command = ["g++", *arguments, "-o", unfinished]
            environment = {"PATH": os.environ["PATH"]}
            subprocess.run(command, input=text.encode(), check=True, env=environment)
            unfinished.replace(path)
    return path


@cache
def fibers():
    """Load what all kernels call. It is never sanitized, as the sanitizer knows of one stack."""
    sources = HEADER.read_text(), FIBERS.read_text()
    path = compiled([*COMMON_FLAGS, "-O3", "-march=native", FIBERS], ".so", sources)
    return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)


def build(source):
    """Fixed kernels run often and are optimised; generated ones are many and compile quickly."""
    fibers()
    flags = [*FLAGS, "-O0" if "tile.cuh" in source else "-O1"]
    # Parsing the C library's headers would be most of the work for a generated kernel.
    header = compiled([*flags, "-x", "c++-header", HEADER], ".h.gch", HEADER.read_text())
    flags += ["-include", header.with_suffix(""), f"-I{KERNELS}", "-x", "c++", "-", "-lgcc"]
    whole = expanded(source)
    names = re.findall(r"^KERNEL\(.+?\) (\w+)", whole, re.MULTILINE)
    text = source + "".join(f"SHIM_EXPORT({name})\n" for name in names)
    return ctypes.CDLL(str(compiled(flags, ".so", whole, text)))
