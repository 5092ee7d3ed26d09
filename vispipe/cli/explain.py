"""`vispipe explain` and `vispipe list`."""

from typing import Annotated

import typer

from vispipe import config as configs
from vispipe import dtypes, resources
from vispipe.cli import terminal
from vispipe.cli.options import ConfigName
from vispipe.cuda.execute import kernels_of
from vispipe.expr import Expr, load, nodes
from vispipe.plan import Plan
from vispipe.program import Multiply, Step
from vispipe.shapes import Shapes
from vispipe.stages import STAGES, Kind


def _shape(shapes: Shapes, x: Expr) -> str:
    sizes = shapes.sizes(x).items()
    return ", ".join(axis if size is None else f"{axis} {size}" for axis, size in sizes)


def _describe(step: Step | Multiply) -> str:
    if isinstance(step, Multiply):
        return "a tiled matrix product"
    operations = [node.op for node in nodes(step.value) if node.op != "load"]
    lookups = operations.count("lookup")
    work = f"{lookups} table lookup(s) and {len(operations) - lookups} operation(s) an element"
    return f"{work}, reduced along {step.reduce.axis}" if step.reduce else work


def explain(
    config: ConfigName,
    size: Annotated[
        tuple[int, int],
        typer.Option(min=1, metavar="HEIGHT WIDTH", help="The size of the example image."),
    ] = (480, 640),
    input_dtype: Annotated[str, typer.Option(help="The type of the example tensor.")] = "f32",
    source: Annotated[bool, typer.Option("--source", help="Print the generated CUDA.")] = False,
) -> None:
    """Show each stage's type and shape, and which stages share a kernel."""
    plan = Plan(configs.load(config))
    dtype = dtypes.U8 if plan.is_image else dtypes.parse(input_dtype)
    trace = plan.trace(dtype, {})
    program, shape = trace.finish(plan.framing.is_stacked), plan.shape
    if plan.is_image:
        shape = (None, *plan.framing.facts([plan.cut(*size)]).size, 3)
    shapes = program.shapes((program.source, shape))

    rows, geometry = [], plan.framing.geometry
    for number, value in enumerate(trace.values):
        name, own = plan.config.calls[number - 1].place if number else "input", shapes
        if plan.is_image and number <= len(geometry):
            pixels = max(
                view.size for view in plan.framing.resample(*size, geometry[:number]).views
            )
            own = Shapes({program.source: (None, *pixels, 3)}, program.source)
        rows.append((name, dtypes.NAMES[value.dtype], _shape(own, value)))
    result, main = load(program.output), f"output {plan.config.output.name!r}"
    rows.append((main, dtypes.NAMES[result.dtype], _shape(shapes, result)))
    rows += [(f"output {name!r}", "", kind) for name, kind in plan.config.output.extra.items()]
    terminal.stdout.print(terminal.table(("Stage", "Type", "Shape"), rows))

    kernels = [(plan.framing.name, "resampling of 8-bit pixels")] * bool(geometry)
    kernels += [(step.name, _describe(step)) for step in program.steps]
    terminal.stdout.print(terminal.table(("Fused stages", "Kernel"), kernels))
    if source:
        for name, kernel in kernels_of(program, shapes):
            print(f"// {name}\n{kernel.source}")


def list_() -> None:
    """List the presets and the stages."""
    presets = [
        (name, path.read_text("utf-8").partition("\n")[0].lstrip("# "))
        for name, path in resources.presets().items()
    ]
    terminal.stdout.print(terminal.table(("Preset", "What it does"), presets))
    stages = [
        (stage.name, ", ".join(stage.keys), stage.doc.partition("\n")[0].replace("`", ""))
        for kind in Kind
        for stage in STAGES.values()
        if stage.kind is kind
    ]
    terminal.stdout.print(terminal.table(("Stage", "Keys", "What it does"), stages))
