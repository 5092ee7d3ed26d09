"""`vispipe run`."""

import json
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import MofNCompleteColumn, Progress

from vispipe.cli import terminal
from vispipe.cli.options import BatchSize, ConfigName, Device, DType, Json
from vispipe.errors import Error
from vispipe.limits import Limits


class OnError(StrEnum):
    SKIP = "skip"
    STOP = "stop"


def run(
    config: ConfigName,
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT...", help="Files and folders.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")],
    device: Device = "auto",
    dtype: DType = None,
    batch_size: BatchSize = 64,
    on_error: Annotated[OnError, typer.Option(help="What a bad input does.")] = OnError.SKIP,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier job.")] = False,
    max_scratch_bytes: Annotated[
        int, typer.Option(min=1, help="GPU memory for decoding and resizing.")
    ] = Limits.max_scratch_bytes,
    as_json: Json = False,
) -> None:
    """Process files into safetensors shards and a manifest.

    Exits with 0 if every input succeeded, 1 if some failed, and 2 if the job could not run.
    """
    from safetensors import SafetensorError

    from vispipe.config import load_standalone
    from vispipe.jobs import inputs as job_inputs
    from vispipe.jobs import run as job
    from vispipe.jobs.shards import MANIFEST, Writer
    from vispipe.pipeline import Pipeline

    loaded = load_standalone(config)
    with Pipeline(loaded, device, dtype, max_scratch_bytes=max_scratch_bytes) as pipe:
        files = job_inputs.find(inputs, loaded.input.kind == "tensor", skip=output)
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        shown = terminal.stderr.is_terminal
        try:
            writer = Writer(output, overwrite)
            with Progress(
                *columns, console=terminal.stderr, transient=True, disable=not shown
            ) as bar:
                advance = partial(bar.advance, bar.add_task("Processing", total=len(files)))
                summary = job.run(
                    pipe, files, writer, batch_size, on_error is OnError.STOP, advance
                )
        except (OSError, SafetensorError) as error:
            raise Error(f"cannot write to {output}: {getattr(error, 'strerror', error)}") from None
    for failure in summary.errors:
        terminal.say(f"failed: {failure}", "red")
    if summary.failed > len(summary.errors):
        terminal.say(f"and {summary.failed - len(summary.errors):,} more: see {output / MANIFEST}")
    if left := len(files) - summary.succeeded - summary.failed:
        terminal.say(f"stopped at the first failure, with {left:,} inputs left")
    terminal.show_timings(summary, terminal.stderr)
    terminal.say(f"Wrote {output / MANIFEST} and {writer.shards:,} shard(s)")
    if as_json:
        print(json.dumps(summary.as_json() | {"output": str(output), "shards": writer.shards}))
    raise typer.Exit(1 if summary.failed else 0)
