"""Printing. Users' text is never read as markup, nor passed to the terminal as control codes."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from vispipe import decode
from vispipe.base.errors import shortened
from vispipe.base.redaction import redacted_text

if TYPE_CHECKING:
    from vispipe.jobs.summary import Summary

stdout = Console(markup=False, highlight=False, emoji=False)
stderr = Console(markup=False, highlight=False, emoji=False, stderr=True)
_PHASES = "read decode resize compile upload kernel function download write"
_ORDER = {phase: rank for rank, phase in enumerate(_PHASES.split())}


def plain(text: object) -> str:
    """Return text with its secrets redacted and its unprintable characters escaped."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in redacted_text(str(text)))


def say(text: object, style: str = "") -> None:
    """Print one line on stderr, without its middle if it is very long."""
    stderr.print(shortened(plain(text)), style=style, soft_wrap=True)


class Notes(logging.Handler):
    """Shows what the library logs, such as why it chose the CPU."""

    _last = ""

    def emit(self, record: logging.LogRecord) -> None:
        # A command may compile one config several times.
        if (message := record.getMessage()) != self._last:
            say(message, "yellow" if record.levelno >= logging.WARNING else "dim")
        self._last = message


def take_over(level: int) -> None:
    """Have this process show the library's log from a level on, and no codec's own messages."""
    decode.owns_process = True
    log = logging.getLogger("vispipe")
    log.handlers = [Notes()]
    log.propagate = False
    log.setLevel(level)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], numbers: int = 0) -> Table:
    """Return a table whose last `numbers` columns are aligned right."""
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for position, header in enumerate(headers):
        is_number = position >= len(headers) - numbers
        result.add_column(header, justify="right" if is_number else "left", overflow="fold")
    for row in rows:
        result.add_row(*map(plain, row))
    return result


@contextmanager
def progress(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Show a bar if stderr is a terminal, and give a function that takes the count so far."""
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=stderr, transient=True, disable=not stderr.is_terminal) as bar:
        task = bar.add_task(label, total=total)
        yield lambda count: bar.update(task, completed=count)


def show_failures(summary: "Summary", hint: str = "") -> None:
    """Print the first failures, and the number of the others with a `hint` where they are."""
    for error in summary.errors:
        say(f"failed: {error}", "red")
    if more := summary.failed - len(summary.errors):
        say(f"and {more:,} more{hint}")


def show_timings(summary: "Summary", console: Console) -> None:
    phases = sorted(summary.seconds, key=lambda phase: _ORDER.get(phase.split(":")[0], -1))
    processed = max(summary.inputs - summary.resumed, 1)
    to_ms_each = 1000 / processed
    rows = []
    for phase in phases:
        seconds = summary.seconds[phase]
        rows.append((phase, f"{seconds:.3f}", f"{seconds * to_ms_each:.3f}"))
    if rows:
        console.print(table(("Phase", "Seconds", "ms an image"), rows, numbers=2))
    lines = [
        f"{summary.succeeded:,} done and {summary.failed:,} failed in {summary.elapsed:.2f} s "
        f"on {summary.device}: {summary.rate:,.0f} images a second",
    ]
    if summary.resumed:
        lines.append(f"Resumed: an earlier run had done {summary.resumed:,} of them")
    if rows:
        lines.append(
            f"Bottleneck: {summary.bottleneck} (phases overlap, and threads' times are summed)"
        )
    if summary.device != "cpu" and summary.routes:
        lines.append("Routes: " + ", ".join(f"{n:,} {r}" for r, n in summary.routes.most_common()))
    console.print("\n".join(lines), soft_wrap=True)
