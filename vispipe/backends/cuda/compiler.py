"""Compiles CUDA source with NVRTC, which needs no GPU, and keeps the results on disk."""

import hashlib
import logging
import os
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from vispipe.base.errors import DeviceError
from vispipe.base.resources import KERNELS, cache_folder

_log = logging.getLogger("vispipe")
# The numeric contract. CuPy's own compile step would add -ftz=true after these.
OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")
_MAX_CACHED_FILES = 2048
OLDEST_ARCHITECTURE = 61  # the resize needs its instruction dp4a


@cache
def headers() -> dict[str, str]:
    paths = sorted(KERNELS.rglob("*.cu*"))
    return {path.relative_to(KERNELS).as_posix(): path.read_text("utf-8") for path in paths}


@cache
def nvrtc_version() -> tuple[int, int]:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except Exception as error:  # a missing library surfaces as several kinds
        raise DeviceError(f"NVRTC, the CUDA compiler, cannot be loaded ({error})") from None
    return major, minor


def architectures() -> list[int]:
    """Return the compute capabilities that this NVRTC knows, such as 90."""
    from cuda.bindings import nvrtc

    return [int(arch) for arch in nvrtc.nvrtcGetSupportedArchs()[1]]


def target_for(arch: int) -> str:
    """Return what to compile for a GPU: its machine code, or else PTX for the driver to finish."""
    if arch < OLDEST_ARCHITECTURE:
        raise DeviceError(
            f"this GPU (sm_{arch}) is too old; the kernels need sm_{OLDEST_ARCHITECTURE} or later"
        )
    known = architectures()
    major, minor = nvrtc_version()
    if arch < min(known):
        raise DeviceError(
            f"NVRTC {major}.{minor} cannot compile for this GPU (sm_{arch}); it needs the extra "
            "[cuda12] in place of [cuda13], and `vispipe doctor` gives the command"
        )
    return f"sm_{arch}" if arch in known else f"compute_{max(n for n in known if n < arch)}"


def compiled(source: str, target: str) -> bytes:
    """Return the code for a target such as "sm_90", from the cache if it is there."""
    identity = repr((nvrtc_version(), OPTIONS, target, headers(), source))
    path = cache_folder() / f"{hashlib.sha256(identity.encode()).hexdigest()}.cubin"
    try:
        stored = path.read_bytes()
    except OSError:
        stored = b""
    # A digest leads the file, since the driver may crash on a damaged image.
    if stored[:32] == hashlib.sha256(stored[32:]).digest():
        return stored[32:]
    code = compile_source(source, target)
    try:
        _publish(path, hashlib.sha256(code).digest() + code)
    except OSError as error:
        _log.info("compiled kernels are not cached: %s", error)
    return code


def _publish(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".part", delete=False) as file:
        file.write(content)
    os.replace(file.name, path)
    files = list(path.parent.glob("*.cubin"))
    if len(files) > _MAX_CACHED_FILES:
        for old in sorted(files, key=os.path.getmtime)[: len(files) // 2]:
            old.unlink(missing_ok=True)


def compile_source(source: str, target: str) -> bytes:
    from cuda.bindings import nvrtc

    def checked(status: Any, *values: Any) -> Any:
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise DeviceError(f"NVRTC failed: {status.name}")
        return values[0] if values else None

    names = [name.encode() for name in headers()]
    texts = [text.encode() for text in headers().values()]
    program = checked(
        *nvrtc.nvrtcCreateProgram(source.encode(), b"vispipe", len(names), texts, names)
    )
    try:
        options = [option.encode() for option in (*OPTIONS, f"--gpu-architecture={target}")]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(checked(*nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            text = log.decode(errors="replace").strip("\0\n")
            raise DeviceError(f"NVRTC cannot compile for {target}: {text}")
        form = "CUBIN" if target.startswith("sm") else "PTX"
        code = bytearray(checked(*getattr(nvrtc, f"nvrtcGet{form}Size")(program)))
        checked(*getattr(nvrtc, f"nvrtcGet{form}")(program, code))
        return bytes(code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
