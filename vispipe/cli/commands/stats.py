"""`vispipe stats`."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vispipe.base.errors import ConfigError, Error, InputError
from vispipe.cli import terminal
from vispipe.cli.options.common import ColumnName, ConfigOrModel, Device, Json, output_option
from vispipe.cli.options.job import Dpi, Fps, Step
from vispipe.config.text import inline
from vispipe.sources.documents import DPI

if TYPE_CHECKING:
    from collections.abc import Iterator

    from vispipe.sources.selection import Entry
    from vispipe.tools.statistics.passes import Statistics

_MAX_PERCENTILES = 16
_SHOWN_AT_EACH_END = 8


def stats(
    config: ConfigOrModel,
    inputs: Annotated[
        list[str],
        typer.Argument(metavar="INPUT...", help="Files, folders, PDFs, archives, tables and URLs."),
    ],
    column: ColumnName = None,
    dpi: Dpi = DPI,
    step: Step = None,
    fps: Fps = None,
    axis: Annotated[
        str | None,
        typer.Option(help="Give figures for each place along it: channel, column, ... or none."),
    ] = None,
    after: Annotated[
        int | None, typer.Option(metavar="N", help="Measure after stage number N.")
    ] = None,
    percentiles: Annotated[str, typer.Option(help="From 0 to 100, with commas.")] = "1,50,99",
    output: Annotated[
        Path | None,
        output_option("--output", "-o", help="Write the config with the new normalize stage."),
    ] = None,
    bounds: Annotated[
        Path | None,
        output_option(help="Write the outermost percentiles, for clip, to a .safetensors file."),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace these files.")] = False,
    device: Device = "auto",
    batch_size: Annotated[int, typer.Option(min=1, max=1 << 20, help="Inputs in a batch.")] = 64,
    as_json: Json = False,
) -> None:
    """Measure a data set, and write a normalize stage and clip bounds for it.

    By default it measures what the config's normalize receives or, if it has none, its result.
    Exits with 0 if every input succeeded, 1 if some failed, and 2 if it could not run.
    """
    from vispipe.cli import configs
    from vispipe.sources import entries, kinds
    from vispipe.sources.reading import Request
    from vispipe.tools.statistics import advice
    from vispipe.tools.statistics.passes import gather_statistics
    from vispipe.tools.statistics.point import MeasuringPoint

    wanted = _percentiles(percentiles)
    if bounds and (bounds.suffix.lower() != ".safetensors" or len(wanted) < 2):
        raise ConfigError("--bounds needs a name that ends in .safetensors, and two percentiles")
    for path in filter(None, (output, bounds)):
        _check_target(path, overwrite)
    point = MeasuringPoint(configs.load(config), after, axis)
    # Once, since a list on stdin cannot be read twice.
    request = Request(inputs, column=column, dpi=dpi, step=step, fps=fps)
    input_set = request.find(point.config.input.file_kind)
    left_out = input_set.left_out
    in_archives = kinds.LeftOut()

    def read() -> "Iterator[Entry]":
        in_archives.clear()  # each pass meets the same members
        return entries.entries(input_set.files, input_set.selection._replace(left_out=in_archives))

    with terminal.progress("Measuring", input_set.total) as update:
        statistics = gather_statistics(point, read, wanted, device, batch_size, update)
    terminal.show_failures(statistics.summary)
    left_out.update(in_archives)
    if left_out:
        terminal.say(left_out.sentence())
    if not len(statistics.count):
        raise InputError("no input gave any value to measure")

    stage = advice.normalize_stage(statistics)
    notes = advice.notes(statistics)
    clip = None
    if bounds:
        folder = (output or Path(config)).parent
        clip = advice.clipping(statistics, advice.path_from(folder, bounds))
    if as_json:
        advised = {"normalize": stage, "clip": clip, "notes": notes}
        print(json.dumps(statistics.as_json() | left_out.as_json() | advised))
    else:
        _show_figures(statistics)
        _show_stages(statistics, stage, clip)
    for note in notes:
        terminal.say(f"note: {note}", "yellow")
    if bounds:
        _write(bounds, advice.bounds_file(statistics))
    if output:
        if stage is None:
            raise Error(f"{output} is not written, since there is no stage to put in it")
        text = advice.normalizing_config(
            statistics, stage, output.parent, *configs.read_table(config)
        )
        _write(output, text.encode(errors="backslashreplace"))
    raise typer.Exit(1 if statistics.summary.failed else 0)


def _percentiles(text: str) -> list[float]:
    try:
        numbers = sorted({float(word) for word in text.split(",")})
    except ValueError:
        numbers = []
    if not 0 < len(numbers) <= _MAX_PERCENTILES or not all(0 <= n <= 100 for n in numbers):
        raise ConfigError(
            f"--percentiles takes up to {_MAX_PERCENTILES} numbers from 0 to 100, "
            f"such as 0.1,50,99.9, not {text!r}"
        )
    return numbers


def _check_target(path: Path, overwrite: bool) -> None:
    """Refuse a file that cannot be written, before the long work and not after it."""
    exists = os.path.exists(path)
    folder = os.path.dirname(os.path.realpath(path))
    if not (os.path.isfile(path) if exists else os.path.isdir(folder)):
        raise ConfigError(f"cannot write {path}: it must be a file in a folder that exists")
    with suppress(FileNotFoundError):
        os.lstat(path)  # this raises for a name that is too long
    if exists and not overwrite:
        raise ConfigError(f"{path} already exists; --overwrite replaces it")


def _write(path: Path, content: bytes) -> None:
    """Write a file whole or not at all. A link to it stays, and so do its permissions."""
    target = Path(os.path.realpath(path))
    part = target.with_name(f".{target.name}.part")
    try:
        part.write_bytes(content)
        with suppress(OSError):  # there is no earlier file, or its disk has no permissions
            shutil.copymode(target, part)
        part.replace(target)
    except OSError as error:
        with suppress(OSError):
            part.unlink()
        raise Error(f"cannot write {path}: {error.strerror}") from None
    terminal.say(f"Wrote {path}")


def _show_figures(statistics: "Statistics") -> None:
    point = statistics.point
    succeeded = statistics.summary.succeeded
    columns = {"Mean": statistics.mean, "Std": statistics.std, "Min": statistics.min}
    columns |= {f"{percentile:g}%": values for percentile, values in statistics.percentiles.items()}
    columns |= {"Max": statistics.max}
    groups = len(statistics.count)
    label = "All" if point.axis == "none" else point.axis.capitalize()
    shown = [n for n in range(groups) if min(n, groups - 1 - n) < _SHOWN_AT_EACH_END]
    rows = [[label, *columns]]
    rows += [[str(n), *(f"{column[n]:.7g}" for column in columns.values())] for n in shown]
    # Not a table of the terminal's width, which would fold the numbers.
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
    if len(shown) < groups:
        lines.insert(1 + _SHOWN_AT_EACH_END, "...".rjust(widths[0]))
    print(f"Measured {point}: {statistics.count.sum():,} from {succeeded:,} input(s)\n")
    print(*lines, "", sep="\n")
    if errors := [error for error in statistics.percentile_error if error > 0]:
        print(f"Percentiles are within {max(errors):.3g} of the true ones.\n")


def _show_stages(
    statistics: "Statistics", stage: dict[str, Any] | None, clip: dict[str, Any] | None
) -> None:
    point = statistics.point
    lines = []
    if stage:
        position = f"in place of {point.replaces.place}" if point.replaces else point.position
        lines += [f"To normalize, put this {position}:", f"  {inline(stage)},"]
    if clip:
        position = point.position
        if not point.replaces:
            position += ", ahead of any new normalize"
        lines += ["", f"To clip, put this {position}:", f"  {inline(clip['stage'])},"]
        lines += ["and these under [tensors]:"]
        lines += [f"  {name} = {inline(tensor)}" for name, tensor in clip["tensors"].items()]
    print(*map(terminal.plain, lines), sep="\n")
