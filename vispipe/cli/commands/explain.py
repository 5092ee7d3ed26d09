"""`vispipe explain` and `vispipe list`."""

from typing import Annotated

import typer

from vispipe.base import resources
from vispipe.cli import terminal
from vispipe.cli.options.common import ConfigOrModel


def explain(
    config: ConfigOrModel,
    size: Annotated[
        tuple[int, int],
        typer.Option(
            min=1, max=1 << 31, metavar="HEIGHT WIDTH", help="The size of the example image."
        ),
    ] = (480, 640),
    input_dtype: Annotated[
        str, typer.Option(help="The type of the example tensor, or of kept samples.")
    ] = "f32",
    source: Annotated[bool, typer.Option("--source", help="Print the generated code.")] = False,
    device: Annotated[str, typer.Option(help="Whose code to print: cuda or wgpu.")] = "cuda",
) -> None:
    """Show each stage's type and shape, and which stages share a kernel."""
    from vispipe.cli import configs
    from vispipe.plan.plan import Plan
    from vispipe.tools.explain import Explanation

    explanation = Explanation(Plan(configs.load(config)), size, input_dtype)
    terminal.stdout.print(terminal.table(("Stage", "Type", "Shape"), explanation.stages()))
    terminal.stdout.print(terminal.table(("Fused stages", "Kernel"), explanation.kernels()))
    if source:
        print(explanation.source(device))


def list_() -> None:
    """List the presets and the stages."""
    from vispipe.stages import STAGES, StageKind

    presets = [
        (name, path.read_text("utf-8").partition("\n")[0].lstrip("# "))
        for name, path in resources.presets().items()
    ]
    terminal.stdout.print(terminal.table(("Preset", "What it does"), presets))
    stages = [
        (stage.name, ", ".join(stage.keys), stage.doc.partition("\n")[0].replace("`", ""))
        for kind in StageKind
        for stage in STAGES.values()
        if stage.kind is kind
    ]
    terminal.stdout.print(terminal.table(("Stage", "Keys", "What it does"), stages))
