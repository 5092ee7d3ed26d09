"""The `vispipe` command."""

import io
import logging
import os
import sys
import traceback
from typing import Annotated, Any

import typer

from vispipe.base.errors import Error, InputError
from vispipe.cli import stdio, terminal
from vispipe.cli.commands import (
    bench,
    explain,
    golden,
    infer,
    models,
    preview,
    run,
    serve,
    setup,
    stats,
)

_BUG = 70  # EX_SOFTWARE
_BROKEN_PIPE = 141  # as shells report SIGPIPE
# Typer does not export this class, which is click's in some releases and its own in others.
_UsageError: Any = typer.BadParameter.__base__

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(run.run)
app.command()(infer.infer)
app.command()(serve.serve)
app.command()(bench.bench)
app.command()(explain.explain)
app.command("list")(explain.list_)
app.command("import")(models.import_)
app.command()(models.verify)
app.add_typer(golden.app, name="golden", no_args_is_help=True)
# The help lists groups last, so the commands that follow `golden` are in a nameless group.
_last_commands = typer.Typer()
for command in (preview.preview, stats.stats, setup.doctor, setup.schema):
    _last_commands.command()(command)
app.add_typer(_last_commands)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print("vispipe", version("vispipe"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Turn image files into the tensor that a vision model expects."""


def main() -> None:
    """Run the command that the arguments name, and exit with its code."""
    terminal.take_over(logging.INFO)
    with stdio.lenient() as stdout:
        code = _run_command()
        stdout.flush()
        if isinstance(stdout.failure, BrokenPipeError):
            code = code if code > 1 else _BROKEN_PIPE
        elif stdout.failure:
            code = _fail(f"cannot write to stdout: {stdout.failure.strerror}")
    sys.exit(code)


def _run_command() -> int:
    """Run the command and return its exit code, which is 1 only for a fault of the inputs."""
    try:
        return app(prog_name="vispipe", standalone_mode=False) or 0
    except _UsageError as error:
        usage = io.StringIO()
        error.show(usage)
        for line in usage.getvalue().splitlines():
            terminal.say(line)
        return 2
    except Error as error:
        return _fail(error, 1 if isinstance(error, InputError) else 2)
    except MemoryError:
        return _fail("out of memory; try a smaller --batch-size")
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else error)
    except Exception as error:
        cause = error.__cause__ if isinstance(error, typer.Abort) else error  # it wraps EOFError
        frame = traceback.extract_tb((cause or error).__traceback__)[-1]
        location = f"{os.path.basename(frame.filename)}:{frame.lineno}"
        return _fail(f"a bug in vispipe, at {location}: {cause!r}", _BUG)


def _fail(message: object, code: int = 2) -> int:
    terminal.say(f"error: {message}", "red")
    return code
