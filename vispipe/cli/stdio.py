"""Standard streams that cannot end a command halfway, whatever they are connected to."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast


class LenientStream:
    """A text stream that keeps its first failure to write, and then writes to nowhere.

    The command can so finish its files. Typer and rich would each exit with 1 at a broken pipe.
    """

    buffer = None  # typer would write past this class, to the bytes of an ASCII stream

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.failure: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._noting_failure():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._noting_failure():
            self._stream.flush()

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = self.failure or error
            # What is left in the buffer would fail again as Python exits.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def lenient() -> Iterator[LenientStream]:
    """Make stdout and stderr lenient, and yield stdout."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # closed, so a file of ours would get its descriptor
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        # A file's name may be invalid Unicode, or have letters that the terminal's encoding lacks.
        cast(io.TextIOWrapper, stream).reconfigure(errors="backslashreplace")
    stdout = LenientStream(sys.stdout)
    stderr = LenientStream(sys.stderr)
    with redirect_stdout(cast(TextIO, stdout)), redirect_stderr(cast(TextIO, stderr)):
        yield stdout
