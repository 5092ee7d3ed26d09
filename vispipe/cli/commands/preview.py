"""`vispipe preview`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from vispipe.base.errors import ConfigError, Error
from vispipe.cli import terminal
from vispipe.cli.options.common import ConfigOrModel, Device, DType, LocalInputs, output_option


def preview(
    config: ConfigOrModel,
    inputs: LocalInputs,
    output: Annotated[Path, output_option("--output", "-o", help="The PNG file to write.")],
    limit: Annotated[int, typer.Option(min=1, help="Show at most this many inputs.")] = 8,
    device: Device = "cpu",
    dtype: DType = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a file that is not a preview.")
    ] = False,
) -> None:
    """Draw each input as it is after every stage, on one contact sheet.

    Exits with 0 if every input that it shows succeeded, and 1 if some failed.
    """
    from vispipe.cli.configs import load_standalone
    from vispipe.sources import search
    from vispipe.tools.preview import contact_sheet

    if output.suffix.lower() != ".png":
        raise ConfigError(f"{output}: a preview is a PNG file, so end its name in .png")
    if not overwrite and not contact_sheet.is_replaceable(output):
        raise ConfigError(f"{output} exists and is not a preview; --overwrite replaces it")
    loaded = load_standalone(config).with_dtype(dtype)
    candidates = search.find(inputs, loaded.input.file_kind)
    # The last preview may lie among the inputs.
    output_names = {os.path.abspath(output), os.path.realpath(output)}
    files = [file for file in candidates if os.path.abspath(file) not in output_names]
    if not files:
        raise ConfigError(f"{output} cannot be both the input and the output")
    result = contact_sheet.preview(loaded, files, limit, device)
    for failure in result.errors:
        terminal.say(f"failed: {failure}", "red")
    try:
        contact_sheet.save(result.image, output)
    except OSError as error:
        raise Error(f"cannot write {output}: {error.strerror or error}") from None
    terminal.say(f"Wrote {output}, with {result.shown:,} of {len(files):,} inputs")
    raise typer.Exit(1 if result.errors else 0)
