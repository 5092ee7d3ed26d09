"""`vispipe golden`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from vispipe.base.errors import ConfigError, InputError
from vispipe.cli import terminal
from vispipe.cli.options.common import ConfigName, Device, DType, LocalInputs, output_option

app = typer.Typer(help="Pin a config's output on your images, and check it later.")


@app.command()
def record(
    config: ConfigName,
    inputs: LocalInputs,
    output: Annotated[Path, output_option("--output", "-o", help="The folder of the set.")],
    device: Device = "auto",
    dtype: DType = None,
    update: Annotated[bool, typer.Option("--update", help="Replace an earlier set.")] = False,
    digests_only: Annotated[
        bool, typer.Option("--digests-only", help="Store no values: tiny, but with no amounts.")
    ] = False,
) -> None:
    """Record what a config gives for each input, as a golden set to commit."""
    from vispipe.config.reader import load_standalone
    from vispipe.golden import index, locations, store, subject
    from vispipe.pipeline import Pipeline

    if os.path.exists(output / index.INDEX) and not update:
        raise ConfigError(f"{output} already holds a golden set; --update replaces it")
    loaded = load_standalone(config)
    given = locations.InputPaths.of(inputs)
    files = given.files(loaded.input.file_kind)
    origin = locations.origin_of(output, config, dtype, given)
    with Pipeline(loaded, device, dtype) as pipe:
        size = store.record(output, subject.Subject(pipe, files), origin, digests_only)
    terminal.say(f"Recorded {len(files):,} input(s) in {output}: {size / 1000:,.0f} kB")


@app.command()
def check(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder of the set.")],
    inputs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[INPUT]...", help="In place of the recorded files and folders."),
    ] = None,
    config: Annotated[str | None, typer.Option(help="In place of the recorded config.")] = None,
    device: Device = "auto",
    ulps: Annotated[
        int | None, typer.Option(help="Allow this many steps of the output's type.")
    ] = None,
    atol: Annotated[float | None, typer.Option(help="Allow this absolute difference.")] = None,
    report: Annotated[
        Path | None, output_option(help="The HTML page for a failure; else in vispipe-reports/.")
    ] = None,
) -> None:
    """Run the inputs of a golden set again, and say what has changed.

    Exits with 0 if the check passes, 1 if it fails, and 2 if it cannot be made.
    """
    from vispipe.config.reader import load_standalone
    from vispipe.golden import compare, index, locations, subject
    from vispipe.golden import report as reports
    from vispipe.golden.check import CheckResult
    from vispipe.golden.locations import InputPaths
    from vispipe.pipeline import Pipeline

    tolerance = compare.Tolerance(ulps, atol)
    if not os.path.isdir(folder):
        raise ConfigError(f"{folder} is not a folder; `vispipe golden record` makes a set")
    if not os.path.lexists(folder / index.INDEX):
        raise InputError(f"the set is empty: it has no {index.INDEX}", str(folder))
    recorded = index.read(folder / index.INDEX)
    loaded = load_standalone(config or locations.config_of(folder, recorded.origin))
    given = InputPaths.of(inputs) if inputs else locations.inputs_of(folder, recorded.origin)
    files = given.files(loaded.input.file_kind, may_be_gone=True)
    page = report or reports.default_path(Path(), os.path.relpath(folder))
    with Pipeline(loaded, device, recorded.origin.dtype) as pipe:
        outcome = CheckResult(folder, recorded, subject.Subject(pipe, files), tolerance)
        print(*map(terminal.plain, outcome.lines()), sep="\n")
        if outcome.passed:
            if not report:
                reports.discard(page)
            raise typer.Exit(0)
        if not files:
            terminal.say(f"No input is in {given.base}; if they have moved, name them after DIR")
        terminal.say(reports.write(page, outcome))
    terminal.say("If the change is intended, record again with --update")
    raise typer.Exit(1)
