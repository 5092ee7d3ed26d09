"""Puts a shader together from the files in kernels/wgsl/ and a few declarations."""

import math
from functools import cache
from typing import NamedTuple

import ml_dtypes
import numpy as np

from vispipe.base import dtypes
from vispipe.base.dtypes import NAMES, TYPES, Array, DType
from vispipe.base.resources import KERNELS

THREADS = 128  # the most that WebGPU promises everywhere
# Drivers stop a thread that runs for long, and lavapipe silently ends its loops after 65,535 steps.
MAX_TERMS = 4096
_SHARED = ("bits", "number", "single", "launch")


class Kernel(NamedTuple):
    """A shader, whose arguments are words with these names."""

    files: tuple[str, ...]
    fields: tuple[str, ...]
    dtype: DType  # of its target
    generated: str = ""

    @property
    def arguments(self) -> tuple[str, ...]:
        return "first_thread", "count", *self.fields

    def own_text(self) -> str:
        """Return all that is not in a file."""
        fields = ", ".join(f"{name}: u32" for name in self.arguments)
        target = format_name(self.dtype)
        return f"struct Args {{ {fields} }}\nconst TARGET = {target};\n{self.generated}\n"

    def source(self) -> str:
        texts = [files()[name] for name in (*_SHARED, *self.files)]
        return "\n".join([_declarations(), *texts, self.own_text()])


@cache
def files() -> dict[str, str]:
    return {path.stem: path.read_text("utf-8") for path in sorted(KERNELS.glob("wgsl/*.wgsl"))}


def format_name(dtype: DType) -> str:
    return NAMES[dtype].upper()


def literal(value: Array) -> str:
    high, low = divmod(value.view(f"u{value.itemsize}").item(), 1 << 32)
    return f"Bits({low:#x}, {high:#x})"


@cache
def _declarations() -> str:
    lines = [f"const THREADS = {THREADS};"]
    for dtype in TYPES.values():
        low, high = dtypes.limits(dtype)
        fraction = 0
        edges = [high, high, 0]  # the greatest finite value, what overflow gives, and NaN
        if dtypes.is_float(dtype):
            has_infinity = np.isinf(np.array(math.inf).astype(dtype))
            fraction = ml_dtypes.finfo(dtype).nmant
            edges = [high, math.inf if has_infinity else high, math.nan]
        bits = ", ".join(literal(np.array(edge, dtype)) for edge in edges)
        is_signed = "true" if low < 0 else "false"
        record = f"Format({8 * dtype.itemsize}, {fraction}, {is_signed}, {bits})"
        lines.append(f"const {format_name(dtype)} = {record};")
    return "\n".join(lines)
