"""Writes the only generated CUDA: an expression, as a function of one tile.

Nothing of a config's text gets here. Tensors are numbered, and numbers are written as their bits.
"""

from typing import NamedTuple

from vispipe.cuda.driver import Kernel
from vispipe.cuda.records import Record, declarations
from vispipe.dtypes import BOOL, NAMES, Array, DType
from vispipe.errors import ConfigError
from vispipe.expr import BATCH, CHANNEL, PRIMITIVES, Expr, Fold, Leaf, leaves, nodes

THREADS = 256
LEVELS = 5  # of the reduction tree, in one launch across tiles
_MAX_WIDTH = 4
_MAX_ARGUMENT_BYTES = 4096  # CUDA's limit


class Tiling(NamedTuple):
    """Which axes a thread's tile spans. It depends on no size other than that of a short axis."""

    lane: str | None
    short: str | None
    width: int

    @staticmethod
    def choose(sizes: dict[str, int], reduced: str | None) -> "Tiling":
        axes = [axis for axis in sizes if axis != BATCH]
        candidate = CHANNEL if CHANNEL in axes else axes[-1] if axes else None
        if len(axes) > 1 and candidate and 1 <= sizes[candidate] <= _MAX_WIDTH:
            axes.remove(candidate)
            if candidate != reduced:
                return Tiling(axes[-1], candidate, sizes[candidate])
        return Tiling(axes[-1] if axes else None, None, 1)


class Compiled(NamedTuple):
    kernel: Kernel
    operands: list[Leaf]  # after the target, which is operand 0
    lanes: int
    rank: int
    operand: Record
    arguments: Record


def generate(
    value: Expr, axes: tuple[str, ...], tiling: Tiling, listed: frozenset[Leaf], fold: Fold | None
) -> Compiled:
    operands = [leaf for leaf in leaves(value) if leaf.axes or leaf.value is None]
    lanes = _lanes(value, operands, tiling, fold)
    rank = max(len(set(axes) - {BATCH, tiling.short}), 1)
    operand = Record(
        "Operand",
        address="u64",
        **dict.fromkeys(("row", "lane", "channel", "step"), "i64"),
        strides=("i64", rank),
    )
    arguments = Record(
        "Tiles",
        rows="u64",
        length="i64",  # along the lanes
        reduced_length="i64",
        group="i32",
        lane_dimension="i32",
        extents=("u64", rank),
        operands=(operand, len(operands) + 1),
    )
    if arguments.size > _MAX_ARGUMENT_BYTES:
        raise ConfigError(
            f"a chain of stages reads {len(operands)} tensors, too many for one kernel"
        )
    constants = {"THREADS": THREADS, "LANES": lanes, "WIDTH": tiling.width, "RANK": rank}
    name = "reduce" if fold else "map"
    lines = [
        declarations(constants, arguments) + '#include "cast.cuh"\n#include "tile.cuh"\n',
        f"using Value = {NAMES[value.dtype]};",
        "DEVICE void evaluate(const Tiles& args, const Cursor& at, Value (&tile)[WIDTH][LANES]) {",
        *_body(value, operands, tiling, listed, stores=fold is None),
        "}",
    ]
    if fold:
        lines += [
            f"constexpr bool ALONG_LANES = {int(fold.axis == tiling.lane)};",
            f"constexpr i32 LEVELS = {LEVELS};",
            f"DEVICE Value identity() {{ return {_literal(fold.identity)}; }}",
            f"DEVICE Value combine(Value a, Value b) {{ return {PRIMITIVES[fold.op].cuda.format('a', 'b')}; }}",
        ]
    source = "\n".join([*lines, f'#include "{name}.cu"\n'])
    return Compiled(Kernel(source, name, THREADS), operands, lanes, rank, operand, arguments)


def _lanes(value: Expr, operands: list[Leaf], tiling: Tiling, fold: Fold | None) -> int:
    """Enough for 16-byte accesses to the widest tensor that streams through, if registers allow."""
    if fold and fold.axis != tiling.lane:
        return 4 if tiling.width > 1 else 8
    streamed = [leaf.dtype for leaf in operands if BATCH in leaf.axes and tiling.lane in leaf.axes]
    widest = max(
        dtype.itemsize for dtype in (streamed if fold and streamed else [value.dtype, *streamed])
    )
    lanes = max(16 // widest, 4 if tiling.width > 1 else 8)
    return 2 * lanes if fold and tiling.width == 1 else lanes


def _stored(dtype: DType) -> str:
    return "u8" if dtype == BOOL else NAMES[dtype]  # a caller's bool may hold any byte


def _literal(value: Array) -> str:
    bits = f"u{8 * value.itemsize}({value.view(f'u{value.itemsize}').item():#x}ull)"
    return f"bit_cast<{NAMES[value.dtype]}>({bits})"


def _body(
    value: Expr, operands: list[Leaf], tiling: Tiling, listed: frozenset[Leaf], stores: bool
) -> list[str]:
    loads, steps = {}, []
    names: dict[Expr, str] = {}
    for node in nodes(value):
        args, leaf = [names[arg] for arg in node.args], node.leaf
        if leaf is None:
            cast = f"cast<{NAMES[node.dtype]}>({{0}})"
            text = (cast if node.op == "cast" else PRIMITIVES[node.op].cuda).format(*args)
        elif leaf.value is not None and not leaf.axes:
            text = _literal(leaf.value)
        else:
            number, kind = operands.index(leaf) + 1, _stored(leaf.dtype)
            place = f"place<{str(leaf in listed).lower()}>(args.operands[{number}], at)"
            wide, long = tiling.short in leaf.axes, tiling.lane in leaf.axes
            channel = "c" if wide else "0"
            if node.op == "lookup":
                loads[number] = f"  const Place t{number} = {place};"
                lane = "least(l, at.lanes - 1)" if long else "0"
                text = f"lookup<{kind}>(t{number}, {channel}, {lane}, bit_cast<u8>({args[0]}))"
            else:
                shape = f"[{'WIDTH' if wide else 1}][{'LANES' if long else 1}]"
                loads[number] = f"  {kind} t{number}{shape};\n  load({place}, at.lanes, t{number});"
                text = f"t{number}[{channel}][{'l' if long else 0}]"
        names[node] = f"v{len(names)}"
        steps.append(f"    const {NAMES[node.dtype]} {names[node]} = {text};")
    result = f"canonical({names[value]})" if stores and not value.is_canonical() else names[value]
    return [
        *loads.values(),
        "#pragma unroll",
        "  for (i32 i = 0; i < WIDTH * LANES; i++) {",
        "    const i32 c = i % WIDTH, l = i / WIDTH;",
        *steps,
        f"    tile[c][l] = {result};",
        "  }",
    ]
