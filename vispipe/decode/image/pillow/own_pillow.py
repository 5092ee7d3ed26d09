"""A second copy of Pillow's Python modules, over the same compiled code, for vispipe alone.

Pillow keeps its limits, its tolerance of truncated files and its list of formats in module
globals, and reports odd metadata through the process-wide warnings filter. A library may neither
change those nor let its results depend on them. In this copy they are ours.

Every name that vispipe replaces, or reads although it is private, goes through `require`.
"""

import contextlib
import importlib.util
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cache
from types import SimpleNamespace
from typing import Any

import PIL

from vispipe.base.errors import Error
from vispipe.inputs import orientation

_PACKAGE = "_vispipe_pillow"
_EXTENSIONS = ("_imaging", "_imagingcms", "_avif", "_webp")
_importing = threading.Lock()
SizeCheck = Callable[[int, int], None]
_size_check = ContextVar[SizeCheck]("size_check")


@cache
def package() -> Any:
    """Return the copy of `PIL`, with `Image` and the plugins imported."""
    with _importing:  # a cache alone would let several threads import at once
        return _package()


def require(owner: Any, name: str) -> Any:
    """Return an attribute of Pillow's. Its absence is the installation's fault, not an input's."""
    try:
        return getattr(owner, name)
    except AttributeError:
        raise Error(
            f"Pillow {PIL.__version__} lacks {name!r}, which vispipe needs; "
            "upgrade vispipe, or install an older Pillow"
        ) from None


@contextlib.contextmanager
def checking(check: SizeCheck) -> Iterator[None]:
    """Have plugins pass `check` a height and width that they find, before they allocate for it."""
    token = _size_check.set(check)
    try:
        yield
    finally:
        _size_check.reset(token)


@cache
def _package() -> Any:
    copy = _import_again()
    # Only this hook sees the size of a frame or an icon inside a file before it is allocated.
    require(copy.Image, "_decompression_bomb_check")
    copy.Image._decompression_bomb_check = _check_size
    copy.Image.Exif = _orientation_only(require(copy.Image, "Exif"))
    require(copy.TiffImagePlugin, "warnings")  # which stands for all the modules that warn
    for module in vars(copy).values():
        if getattr(module, "__package__", None) == _PACKAGE and hasattr(module, "warnings"):
            module.warnings = SimpleNamespace(warn=lambda *message, **options: None)
    logging.getLogger(_PACKAGE).setLevel(logging.CRITICAL)
    return copy


def _import_again() -> Any:
    spec = importlib.util.spec_from_file_location(_PACKAGE, PIL.__file__)
    assert spec and spec.loader
    copy = sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(copy)
    for name in _EXTENSIONS:
        with contextlib.suppress(ImportError):  # Pillow can be built without a codec
            sys.modules[f"{_PACKAGE}.{name}"] = importlib.import_module(f"PIL.{name}")
    importlib.import_module(f"{_PACKAGE}.Image").init()
    return copy


def _check_size(size: tuple[int, int], **options: Any) -> None:
    width, height = size
    _size_check.get()(max(height, 1), max(width, 1))


def _orientation_only(exif: Any) -> Any:
    """Return an `Exif` class that reads only the orientation.

    Some plugins parse all of the EXIF as they open a file, and fail on damage in it.
    """
    require(exif, "load")

    class Exif(exif):  # type: ignore[misc]
        def load(self, data: bytes) -> None:
            self[orientation.TAG] = orientation.read(data, None)

    return Exif
