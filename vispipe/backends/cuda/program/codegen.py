"""Writes the only generated CUDA: an expression, as a function of one tile.

Nothing of a config's text gets here. Tensors are numbered, and numbers are written as their bits.
"""

from typing import NamedTuple

from vispipe.backends.cuda.driver import Kernel
from vispipe.backends.cuda.records import Record, declarations
from vispipe.base.dtypes import BOOL, NAMES, Array, DType
from vispipe.base.errors import ConfigError
from vispipe.expr.graph import BATCH, CHANNEL, Expr, Fold, Leaf, Length, leaves, nodes
from vispipe.expr.large_tables import LARGE_TABLE

MAX_SLICE = 512  # the steps of a reduction that one thread combines
SIDE = 16  # a transposing block's threads along either axis
_WIDTH = 4
_THREADS = 256
_SECOND_AXIS_THREADS = 1024  # enough for one launch to reduce a line of 16,384
_LARGE_TABLE_THREADS = 512  # a multiprocessor has the memory for only one such block
_MAX_STAGED_BYTES = 32 << 10
_MAX_ARGUMENT_BYTES = 4096  # CUDA's limit
SPELLINGS = {
    "cast": "cast<{type}>({0})",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "abs": "fabsf({0})",
    "sqrt": "sqrtf({0})",
    "floor": "floorf({0})",
    "ceil": "ceilf({0})",
    "rint": "nearest({0})",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "where": "choose({0}, {1}, {2})",
    "min": "lesser({0}, {1})",
    "max": "greater({0}, {1})",
    "pow2": "bit_cast<f32>(bit_cast<u32>({0} + 8388735.0f) << 23)",
    "exponent": "f32((bit_cast<i32>({0}) >> 23) - 127)",
    "mantissa": "bit_cast<f32>((bit_cast<i32>({0}) & 0x7FFFFF) | 0x3F800000)",
}


class Tiling(NamedTuple):
    """Which axes a thread's tile spans. It depends on no size other than that of a short axis."""

    lane: str | None
    runs: str | None  # a short axis, the reduced one, a transposed target's last, or else `lane`
    width: int
    short: bool = False
    transposes: bool = False

    @staticmethod
    def choose(sizes: dict[str, int], reduced: str | None) -> "Tiling":
        axes = [axis for axis in sizes if axis != BATCH]
        candidate = axes[-1] if axes else None  # for the short axis
        if CHANNEL in axes:
            candidate = CHANNEL
        if len(axes) > 1 and candidate and 1 <= sizes[candidate] <= _WIDTH:
            axes.remove(candidate)
            if not reduced and sizes[candidate] > 1:
                return Tiling(axes[-1], candidate, sizes[candidate], short=True)
        lane = axes[-1] if axes else None
        return Tiling(lane, reduced or lane, _WIDTH)


class Compiled(NamedTuple):
    """A generated kernel, and the records of its argument."""

    kernel: Kernel
    tiling: Tiling
    operands: list[Leaf]  # after the target, which is operand 0
    lanes: int
    rank: int
    operand: Record  # it starts with the address
    arguments: Record  # they end with the operands


def generate(value: Expr, axes: tuple[str, ...], tiling: Tiling, fold: Fold | None) -> Compiled:
    """Return the kernel that evaluates an expression over some axes, and reduces it by `fold`."""
    operands = [leaf for leaf in leaves(value) if leaf.axes or leaf.value is None]
    lanes = _lanes(value, operands, tiling, fold)
    rank = max(len(set(axes) - {BATCH, tiling.runs if tiling.short else None}), 1)
    operand = Record(
        "Operand",
        address="u64",
        is_table="i32",
        **dict.fromkeys(("row", "lane", "run", "step"), "i64"),
        strides=("i64", rank),
    )
    arguments = Record(
        "Tiles",
        rows="u64",
        length="i64",  # along the lanes
        spread="i64",  # the lanes from one run to the next, if they share an axis
        steps="i64",  # the length along the runs, of a reduction or a transposition
        group="i32",
        slices="i32",
        lanes_second="i32",
        extents=("u32", rank),
        reciprocals=("u64", rank),
        operands=(operand, len(operands) + 1),
    )
    if arguments.size > _MAX_ARGUMENT_BYTES:
        raise ConfigError(
            f"a chain of stages reads {len(operands)} tensors, too many for one kernel"
        )
    name = "reduce" if fold else "transpose" if tiling.transposes else "map"
    threads = _reducing_threads(value, tiling, fold) if fold else _THREADS
    offsets, shared_bytes = _place_large_tables(value) if name == "map" else ({}, 0)
    if offsets:
        name = "map_large_tables"
        threads = _LARGE_TABLE_THREADS
    constants = {"THREADS": threads, "LANES": lanes, "WIDTH": tiling.width, "RANK": rank}
    constants |= {"CHANNELS": tiling.short, "MAX_SLICE": MAX_SLICE, "SIDE": SIDE}
    constants["LARGE_TABLE_BYTES"] = shared_bytes
    constants["READS_ONCE"] = bool(fold and fold.axis != tiling.lane)
    constants["ANY_NAN"] = not (fold or value.is_canonical())
    lines = [
        declarations(constants, arguments)
        + '#include "common/cast.cuh"\n#include "expr/tile.cuh"\n',
        f"using Value = {NAMES[value.dtype]};",
        "DEVICE void evaluate(const Tiles& args, const Cursor& at, Value (&tile)[WIDTH][LANES]) {",
        *_body(value, operands, tiling, offsets, can_stage=name == "map"),
        "}",
    ]
    if offsets:
        lines.append("DEVICE void stage_large_tables(const Tiles& args) {")
        for table, offset in offsets.items():
            source = f"args.operands[{operands.index(table) + 1}]"
            lines.append(f"  stage_large<{_stored(table.dtype)}>({source}, {offset});")
        lines.append("}")
    if fold:
        combine = SPELLINGS[fold.op].format("a", "b")
        lines += [
            f"constexpr bool ALONG_LANES = {int(fold.axis == tiling.lane)};",
            f"DEVICE Value identity() {{ return {_literal(fold.identity)}; }}",
            f"DEVICE Value combine(Value a, Value b) {{ return {combine}; }}",
        ]
    source = "\n".join([*lines, f'#include "expr/{name}.cu"\n'])
    kernel = Kernel(source, name, threads, shared_bytes)
    return Compiled(kernel, tiling, operands, lanes, rank, operand, arguments)


def _reducing_threads(value: Expr, tiling: Tiling, fold: Fold) -> int:
    is_second_axis = value.leaf and isinstance(value.leaf.recipe, Fold)
    return _SECOND_AXIS_THREADS if is_second_axis and fold.axis == tiling.lane else _THREADS


def _place_large_tables(value: Expr) -> tuple[dict[Leaf, int], int]:
    """Return the offset in shared memory of each table of 16-bit values, and all their bytes."""
    offsets = {}
    size = 0
    for node in nodes(value):
        if node.op == "lookup" and node.leaf and node.args[0].dtype.itemsize == 2:
            offsets[node.leaf] = size
            size += LARGE_TABLE * node.dtype.itemsize
    return offsets, size


def _lanes(value: Expr, operands: list[Leaf], tiling: Tiling, fold: Fold | None) -> int:
    """Return enough lanes for 16-byte accesses to the widest tensor that streams through."""
    streamed = [leaf.dtype for leaf in operands if BATCH in leaf.axes and tiling.lane in leaf.axes]
    if not (fold and streamed):
        streamed.append(value.dtype)
    return min(max(16 // max(dtype.itemsize for dtype in streamed), 4), 8)


def _stored(dtype: DType) -> str:
    return "u8" if dtype == BOOL else NAMES[dtype]  # a caller's bool may hold any byte


def _literal(value: Array) -> str:
    bits = f"u{8 * value.itemsize}({value.view(f'u{value.itemsize}').item():#x}ull)"
    return f"bit_cast<{NAMES[value.dtype]}>({bits})"


def _body(
    value: Expr, operands: list[Leaf], tiling: Tiling, offsets: dict[Leaf, int], can_stage: bool
) -> list[str]:
    """Return the lines of `evaluate`: each operand's load, and then a loop over the tile.

    The large tables in `offsets` are in shared memory already.
    """
    loads: dict[int, str] = {}
    steps = []
    staged = 0  # the bytes of look-up tables in shared memory
    names: dict[Expr, str] = {}
    runs: dict[Expr, str] = {}  # each load's run, and its lane in that
    for node in nodes(value):
        args = [names[arg] for arg in node.args]
        leaf = node.leaf
        if leaf is None:
            text = SPELLINGS[node.op].format(*args, type=NAMES[node.dtype])
        elif leaf.value is not None and not leaf.axes:
            text = _literal(leaf.value)
        elif isinstance(leaf.recipe, Length) and not leaf.axes:  # it comes in place of an address
            text = f"bit_cast<f64>(args.operands[{operands.index(leaf) + 1}].address)"
        elif leaf in offsets:
            text = f"large_table<{_stored(leaf.dtype)}>({offsets[leaf]})[bit_cast<u16>({args[0]})]"
        else:
            number = operands.index(leaf) + 1
            kind = _stored(leaf.dtype)
            is_input = BATCH in leaf.axes and leaf.recipe is None
            place = f"{'place_of_input' if is_input else 'place'}(args.operands[{number}], at)"
            wide = tiling.runs in leaf.axes
            long = tiling.lane in leaf.axes
            channel = "c" if wide else "0"
            if node.op == "lookup":
                level = f"bit_cast<u{8 * node.args[0].dtype.itemsize}>({args[0]})"
                size = 256 * tiling.width * leaf.dtype.itemsize
                table_axes = leaf.axes[:-1]
                is_uniform = not table_axes or (tiling.short and table_axes == (tiling.runs,))
                if can_stage and is_uniform and staged + size <= _MAX_STAGED_BYTES:
                    staged += size
                    loads[number] = (
                        f"  __shared__ {kind} t{number}[{'WIDTH' if wide else 1}][256];\n"
                        f"  stage(args.operands[{number}], t{number});"
                    )
                    text = f"entry(t{number}[{channel}], {runs[node.args[0]]})"
                else:
                    loads[number] = f"  const Place t{number} = {place};"
                    lane = "l < at.lanes[c] ? l : 0" if long else "0"
                    run = "at.lanes[c] ? c : 0" if wide else "0"
                    text = f"lookup<{kind}>(t{number}, {run}, {lane}, {level})"
            else:
                shape = f"[{'WIDTH' if wide else 1}][{'LANES' if long else 1}]"
                loads[number] = f"  {kind} t{number}{shape};\n  load({place}, at, t{number});"
                lane = "l" if long else "0"
                text = f"t{number}[{channel}][{lane}]"
                runs[node] = f"t{number}[{channel}], {lane}"
        names[node] = f"v{len(names)}"
        steps.append(f"    const {NAMES[node.dtype]} {names[node]} = {text};")
    barrier = ["  __syncthreads();"] if staged else []
    return [
        *loads.values(),
        *barrier,
        "#pragma unroll",
        "  for (i32 i = 0; i < WIDTH * LANES; i++) {",
        "    const i32 c = i % WIDTH, l = i / WIDTH;",
        *steps,
        f"    tile[c][l] = {names[value]};",
        "  }",
    ]
