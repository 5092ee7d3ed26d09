"""The `vispipe` command."""

import logging
import sys

import typer

from vispipe import decode
from vispipe.base.errors import Error, InputError
from vispipe.cli import bench, explain, golden, models, preview, run, setup, stats, terminal

app = typer.Typer(
    help="Turn image files into the tensor that a vision model expects.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(run.run)
app.command()(bench.bench)
app.command()(explain.explain)
app.command("list")(explain.list_)
app.command("import")(models.import_)
app.command()(models.verify)
app.add_typer(golden.app, name="golden", no_args_is_help=True)
for module in (preview, stats, setup):
    app.add_typer(module.app)


def main() -> None:
    decode.owns_process = True
    log = logging.getLogger("vispipe")
    log.handlers, log.propagate = [terminal.Notes()], False
    log.setLevel(logging.INFO)
    try:
        app(prog_name="vispipe")
    except Error as error:
        terminal.say(f"error: {error}", "red")
        sys.exit(1 if isinstance(error, InputError) else 2)
    except MemoryError:
        terminal.say("error: out of memory; try a smaller --batch-size", "red")
        sys.exit(2)
