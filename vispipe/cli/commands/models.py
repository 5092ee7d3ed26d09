"""`vispipe import` and `vispipe verify`."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from vispipe.base.errors import ConfigError, Error, InputError
from vispipe.cli import terminal
from vispipe.cli.options.common import ConfigName, Device, DType, LocalInputs, output_option
from vispipe.cli.options.model import Revision
from vispipe.config.text import to_toml

_SOURCE = "A processor's or timm's JSON file, a model folder, or a Hugging Face model name."


class BackendChoice(StrEnum):
    TORCHVISION = "torchvision"
    PIL = "pil"


class KindChoice(StrEnum):
    IMAGE = "image"
    VIDEO = "video"


BackendOption = Annotated[
    BackendChoice, typer.Option(help="Which of Hugging Face's back ends to equal.")
]


def import_(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=_SOURCE)],
    output: Annotated[
        Path | None, output_option("--output", "-o", help="The file to write; else stdout.")
    ] = None,
    backend: BackendOption = BackendChoice.TORCHVISION,
    kind: Annotated[
        KindChoice, typer.Option(help="Which of its processors to equal.")
    ] = KindChoice.IMAGE,
    revision: Revision = None,
    subfolder: Annotated[str | None, typer.Option(help="Where in the model to look.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file.")] = False,
) -> None:
    """Write the config that equals a model's own preprocessing."""
    from vispipe import importers
    from vispipe.config import reader
    from vispipe.plan.plan import Plan

    config = importers.convert(source, backend.value, {}, (), revision, subfolder, kind.value)
    Plan(reader.load(config, name=source))
    text = f"# Imported from {json.dumps(source)}.\n{to_toml(config)}"
    if output is None:
        print(text, end="")
        return
    try:
        if output.is_file() and output.read_bytes() not in (b"", text.encode()) and not overwrite:
            raise ConfigError(f"{output} already exists; --overwrite replaces it")
        output.write_text(text, "utf-8")
    except OSError as error:
        raise Error(f"cannot write {output}: {error.strerror}") from None
    terminal.say(f"Wrote {output}")


def verify(
    config: ConfigName,
    inputs: LocalInputs,
    against: Annotated[str, typer.Option(metavar="SOURCE", help=_SOURCE)],
    backend: BackendOption = BackendChoice.TORCHVISION,
    device: Device = "auto",
    dtype: DType = None,
) -> None:
    """Compare a config with the installed reference library, on your own images or clips.

    An image is given as a path, and also as a PIL image if that could make a difference.
    Exits with 0 if all outputs are equal, and 1 if any differs or a file cannot be compared.
    """
    from vispipe.base.schema import located
    from vispipe.config.reader import load_standalone
    from vispipe.pipeline import Pipeline, plan_of
    from vispipe.sources import search
    from vispipe.tools import verify as verifier

    with Pipeline(load_standalone(config), device, dtype) as pipe:
        kind = "video" if plan_of(pipe).is_video else "image"
        files = search.find(inputs, kind)
        with located(against):
            reference = verifier.load_reference(against, backend.value, kind)
        equal = 0
        for file in files:
            try:
                lines = list(map(str, verifier.compare(pipe, reference, file)))
            except InputError as error:
                lines = [f"not compared, since both refuse it: {error.cause}"]
            for line in lines:
                print(terminal.plain(f"{file}: {line}"))
            if not lines:
                equal += 1
    what = "clips" if kind == "video" else "images"
    print(f"{equal:,} of {len(files):,} {what} equal the reference in every output")
    raise typer.Exit(0 if equal == len(files) else 1)
