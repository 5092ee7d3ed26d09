"""Writes the only generated WGSL: an expression, as a function of an element's index.

A config's names never get here: axes and tensors are numbered, and numbers are written as bits.
"""

from typing import NamedTuple

from vispipe.backends.wgpu.kernels import Kernel, format_name, literal
from vispipe.base import dtypes
from vispipe.base.dtypes import BOOL, F32, F64, NAMES, DType
from vispipe.base.errors import DeviceError
from vispipe.expr.graph import BATCH, Expr, Fold, Leaf, leaves, nodes

GROUP = 16  # the neighbours that one thread of a reduction combines
# `f` is the format of the first argument.
SPELLINGS = {
    "neg": "{0} ^ sign_bit({f})",
    "abs": "{0} & ~sign_bit({f})",
    "floor": "whole({0}, {f}, DOWNWARDS)",
    "ceil": "whole({0}, {f}, UPWARDS)",
    "rint": "whole({0}, {f}, NEAREST)",
    "lt": "truth(is_less({0}, {1}, {f}))",
    "le": "truth(is_less({0}, {1}, {f}) | is_equal({0}, {1}, {f}))",
    "eq": "truth(is_equal({0}, {1}, {f}))",
    "ne": "truth(!is_equal({0}, {1}, {f}))",
    "where": "select({2}, {1}, {0}.x != 0)",
    "min": "select({1}, {0}, is_less({0}, {1}, {f}) | is_nan({0}, {f}))",
    "max": "select({1}, {0}, is_less({1}, {0}, {f}) | is_nan({0}, {f}))",
}
ARITHMETIC = {
    F32: {
        "add": "add_f32({0}, {1})",
        "sub": "add_f32({0}, {1} ^ sign_bit(F32))",
        "mul": "mul_f32({0}, {1})",
        "div": "div_f32({0}, {1})",
        "sqrt": "sqrt_f32({0})",
        "pow2": "add_f32({0}, Bits(0x4B00007F, 0)) << Bits(23)",  # 2^23 + 127
        "exponent": "to_float(from_integer(Bits(u32((i32({0}.x) >> 23) - 127), 0), I32), F32)",
        "mantissa": "Bits(({0}.x & 0x7FFFFF) | 0x3F800000, 0)",
    },
    F64: {
        "add": "add_f64({0}, {1})",
        "sub": "add_f64({0}, {1} ^ sign_bit(F64))",
        "mul": "mul_f64({0}, {1})",
    },
}


class Generated(NamedTuple):
    """A kernel, and the tensors that it reads.

    Its arguments are the target's `extent_N` along each axis, and for each tensor the address of
    `records_N` and the `pitch_N` from one row's to the next. A record is an address and strides.
    """

    kernel: Kernel
    operands: list[Leaf]
    cost: int  # the operations for one element of the target


def generate(value: Expr, axes: tuple[str, ...], fold: Fold | None) -> Generated:
    operands = [leaf for leaf in leaves(value) if leaf.axes or leaf.value is None]
    fields = [f"extent_{number}" for number in range(len(axes))]
    for number in range(len(operands)):
        fields += [f"records_{number}", f"pitch_{number}"]
    lines = ["fn evaluate(index: u32, step: u32) -> Bits {", "  var rest = index;"]
    for number, axis in reversed(list(enumerate(axes))):
        index = "step" if fold and axis == fold.axis else f"rest % args.extent_{number}"
        lines.append(f"  let at{number} = {index}; rest /= args.extent_{number};")
    names: dict[Expr, str] = {}
    for node in nodes(value):
        args = [names[arg] for arg in node.args]
        if node.leaf is None:
            text = _spelling(node.op, node.args[0].dtype, node.dtype, *args)
        elif node.leaf.value is not None and not node.leaf.axes:
            text = literal(node.leaf.value)
        else:
            text = _load(node.leaf, operands.index(node.leaf), axes, *args)
        names[node] = f"v{len(names)}"
        lines.append(f"  let {names[node]} = {text};")
    lines += [f"  return {names[value]};", "}"]
    if fold:
        combined = _spelling(fold.op, value.dtype, value.dtype, "a", "b")
        lines.append(f"fn combine(a: Bits, b: Bits) -> Bits {{ return {combined}; }}")
        lines.append(f"const GROUP = {GROUP}u;")
        fields += ["inner", "groups", "length"]
    files = ("reduce",) if fold else ("map",)
    kernel = Kernel(files, tuple(fields), value.dtype, "\n".join(lines))
    return Generated(kernel, operands, len(names) * (GROUP if fold else 1))


def _spelling(op: str, given: DType, made: DType, *args: str) -> str:
    if op == "cast":
        number = f"from_{_family(given)}({args[0]}, {format_name(given)})"
        if made == BOOL:
            return f"to_bool({number})"
        return f"to_{_family(made)}({number}, {format_name(made)})"
    if not (text := SPELLINGS.get(op) or ARITHMETIC.get(given, {}).get(op)):
        raise DeviceError(f"the wgpu back end has no {op!r} for {NAMES[given]}")
    return text.format(*args, f=format_name(given))


def _family(dtype: DType) -> str:
    return "float" if dtypes.is_float(dtype) else "integer"


def _load(leaf: Leaf, number: int, axes: tuple[str, ...], level: str = "") -> str:
    """Return the text that reads a tensor. The last axis of a table is that of the `level`."""
    record = f"args.records_{number}"
    if BATCH in leaf.axes:
        record += f" + at{axes.index(BATCH)} * args.pitch_{number}"
    indices = [f"at{axes.index(axis)}" if axis in axes else f"{level}.x" for axis in leaf.axes]
    steps = [f" + {at} * word({record} + {4 * i})" for i, at in enumerate(indices, 1)]
    kind = "bool" if leaf.dtype == BOOL else 8 * leaf.dtype.itemsize
    return f"load_{kind}(word({record}){''.join(steps)})"
