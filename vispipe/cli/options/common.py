"""The arguments and options that commands of every kind take."""

from pathlib import Path
from typing import Annotated, Any

import typer

ConfigName = Annotated[
    str, typer.Argument(metavar="CONFIG", help="A preset's name or a TOML file.")
]
ConfigOrModel = Annotated[
    str,
    typer.Argument(
        metavar="CONFIG", help="A preset's name, a TOML file, or a checkpoint's folder or name."
    ),
]
LocalInputs = Annotated[list[str], typer.Argument(metavar="INPUT...", help="Files and folders.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:N, wgpu or wgpu:N.")]
DType = Annotated[str | None, typer.Option(help="The output type, such as bf16 or f32.")]
Threads = Annotated[
    int | None, typer.Option(min=1, help="CPU threads: as many as the cores that it may use.")
]
ColumnName = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The column of a table's images, if several may be."),
]
Json = Annotated[bool, typer.Option("--json", help="Print one summary object on stdout.")]


def non_empty_path(text: str) -> Path:
    """Refuse what an unset shell variable gives, which Python takes for the current folder."""
    if not text:
        raise typer.BadParameter("the path is empty")
    return Path(text)


def output_option(*flags: str, help: str) -> Any:
    """Return an option that names a file or a folder to write."""
    return typer.Option(*flags, parser=non_empty_path, metavar="PATH", help=help)
