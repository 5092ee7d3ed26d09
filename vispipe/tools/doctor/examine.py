"""The checks, in order. A later one runs only where those that it builds on have passed."""

import importlib.util
import os
import platform
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from vispipe.base.errors import DeviceError
from vispipe.base.resources import cache_folder
from vispipe.decode.image.codecs import BORROWED, Borrowed
from vispipe.tools.doctor import gpus
from vispipe.tools.doctor.findings import Finding, Status, command, failure_of, pip
from vispipe.tools.doctor.toolkit import Toolkit, installed

_PACKAGES = {
    "numpy": "numpy",
    "ml-dtypes": "ml_dtypes",
    "msgspec": "msgspec",
    "pillow": "PIL.Image",
    "simplejpeg": "simplejpeg",
    "deflate": "deflate",
}
_CODECS = {
    "JPEG": "jpg",
    "PNG": "zlib",
    "WebP": "webp",
    "AVIF": "avif",
    "TIFF": "libtiff",
    "JPEG 2000": "jpg_2000",
}
_OLDEST_FOR_CUDA_13 = 75
_NO_GPU = Finding("card", "ok", "none, so the CPU is used")


def examine() -> Iterator[Finding]:
    packages = _guarded("packages", _packages)
    yield packages
    if packages.status != "ok":
        return
    yield _guarded("codecs", _codecs)
    yield _guarded("HEIC", _heic)
    for borrowed in BORROWED:
        yield _guarded(borrowed.library, _borrowed, borrowed)
    for name, checks in (("GPU", _devices), ("wgpu", _adapters)):
        try:
            yield from checks()
        except Exception as error:  # as in _guarded
            yield _failed(name, error)


def _guarded(name: str, check: Callable[..., Finding], *arguments: Any) -> Finding:
    try:
        return check(*arguments)
    except Exception as error:  # a broken installation raises all kinds
        return _failed(name, error)


def _failed(name: str, error: Exception) -> Finding:
    return Finding(name, "problem", f"{type(error).__name__}: {error}")


def _packages() -> Finding:
    versions = installed()
    if failure_of(f"import {', '.join(_PACKAGES.values())}"):
        for name, module in _PACKAGES.items():
            if failure := failure_of(f"import {module}"):
                fix = pip("install", "--force-reinstall", "--no-deps", name)
                return Finding("packages", "problem", f"{name} cannot be loaded: {failure}", fix)
    names = [name for name in ("vispipe", *_PACKAGES) if name in versions]
    listed = ", ".join(f"{name} {versions[name]}" for name in names)
    return Finding("packages", "ok", f"Python {platform.python_version()}, {listed}")


def _codecs() -> Finding:
    from PIL import features

    missing = [name for name, feature in _CODECS.items() if not features.check(feature)]
    # The GPU's decoder equals libjpeg-turbo, and not the original libjpeg.
    if "JPEG" not in missing and not features.check("libjpeg_turbo"):
        missing.append("libjpeg-turbo")
    if not missing:
        return Finding("codecs", "ok", ", ".join(_CODECS))
    fix = pip("install", "--force-reinstall", "--only-binary", ":all:", "pillow")
    status: Status = "problem" if {"JPEG", "PNG"} & set(missing) else "note"
    return Finding("codecs", status, f"this Pillow lacks {', '.join(missing)}", fix)


def _heic() -> Finding:
    if not importlib.util.find_spec("pillow_heif"):
        return Finding("HEIC", "note", "HEIC files need pillow-heif", pip("install", "pillow-heif"))
    if failure := failure_of("import pillow_heif; pillow_heif.libheif_version()"):
        fix = pip("install", "--force-reinstall", "--no-deps", "pillow-heif")
        return Finding("HEIC", "note", f"pillow-heif cannot be loaded: {failure}", fix)
    return Finding("HEIC", "ok", f"pillow-heif {installed().get('pillow-heif', '')}".strip())


def _borrowed(borrowed: Borrowed) -> Finding:
    """Say whether another wheel exports the C functions that vispipe calls directly."""
    if borrowed.extra and not importlib.util.find_spec(borrowed.module.partition(".")[0]):
        detail = f"{borrowed.package} is not installed; only the extra [{borrowed.extra}] needs it"
        return Finding(borrowed.library, "ok", detail)
    if all(borrowed.addresses()):
        detail = f"found in {borrowed.package}; without it {borrowed.if_missing}"
        return Finding(borrowed.library, "ok", detail)
    detail = f"not found in {borrowed.package}, so {borrowed.if_missing}"
    return Finding(borrowed.library, "note", detail)


def _devices() -> Iterator[Finding]:
    from vispipe.backends.cuda import connection
    from vispipe.tools.doctor import self_test

    cuda = connection.installed_cuda() or 0
    gpu, visible_gpus = _gpus() if cuda else (_NO_GPU, [])
    findings = [_driver(cuda, bool(visible_gpus)), gpu]
    if all(finding.status != "problem" for finding in findings):
        findings += _toolkit(cuda, visible_gpus)
    yield from findings
    yield _guarded("cache", _cache, bool(visible_gpus))
    yield _guarded("self-test", self_test.on_cpu)
    if all(finding.status != "problem" for finding in findings):
        for index in range(len(visible_gpus)):
            yield _guarded("self-test", self_test.on_gpu, f"cuda:{index}")


def _adapters() -> Iterator[Finding]:
    from vispipe.tools.doctor import adapters

    return adapters.examine()


def _driver(cuda: int, is_needed: bool) -> Finding:
    if is_needed and cuda < 12:
        return Finding("driver", "problem", f"it supports CUDA {cuda}; update it to 525 or later")
    return Finding("driver", "ok", f"supports CUDA {cuda}" if cuda else "no NVIDIA driver")


def _toolkit(cuda: int, visible_gpus: list[gpus.Gpu]) -> list[Finding]:
    newest_of_each = [12 if gpu.arch < _OLDEST_FOR_CUDA_13 else cuda for gpu in visible_gpus]
    newest = min(newest_of_each, default=None)
    toolkit = Toolkit(newest)
    cupy = _guarded("CuPy", toolkit.cupy)
    return [cupy, _guarded("NVRTC", toolkit.nvrtc, cupy.status == "ok")]


def _gpus() -> tuple[Finding, list[gpus.Gpu]]:
    try:
        visible_gpus = gpus.find()
    except DeviceError as error:
        advice = "if the driver was just updated, restart the machine"
        return Finding("card", "problem", f"{error}; see what nvidia-smi says, and {advice}"), []
    if visible_gpus:
        return Finding("card", "ok", ", ".join(map(str, visible_gpus))), visible_gpus
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        fix = "set CUDA_VISIBLE_DEVICES=" if os.name == "nt" else "unset CUDA_VISIBLE_DEVICES"
        return Finding("card", "note", f"CUDA_VISIBLE_DEVICES={visible!r} shows none", fix), []
    return _NO_GPU, []


def _cache(is_needed: bool) -> Finding:
    folder = cache_folder()
    if not (cause := _unwritable(folder)):
        return Finding("cache", "ok", f"{folder}, with {len(list(folder.glob('*.cubin')))} kernels")
    homes = os.path.expanduser("~/.cache"), os.path.join(sys.prefix, "cache"), tempfile.gettempdir()
    fix = None
    for home in homes:
        other = Path(home, "vispipe")
        if not _unwritable(other):
            setting = f"VISPIPE_CACHE_DIR={other.absolute()}"
            fix = command("set" if os.name == "nt" else "export", setting)
            break
    detail = f"cannot write to {folder} ({cause}), so every process would compile its GPU kernels"
    return Finding("cache", "problem" if is_needed else "note", detail, fix)


def _unwritable(folder: Path) -> str | None:
    """Return why no file can be made in the folder, if so. Nothing is left behind."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    try:
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"full?")
    except OSError as error:
        return error.strerror or str(error)
    return None
