"""What to do about a failure that is the network's or the machine's, and so transient."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any, NamedTuple

from vispipe.base.errors import Error, InputError, ResourceError

RETRIES = 5
FIRST_PAUSE = 0.5  # seconds
LONGEST_PAUSE = 30.0


class UnavailableError(Error):
    """A transient error has outlasted the retries, so the work cannot go on."""


class GivenUpError(InputError):
    """An input counts as bad, since a transient error has outlasted the retries."""


class RetryPolicy(NamedTuple):
    """How often to try again, and whether an input that still fails then counts as bad."""

    retries: int = RETRIES
    skips: bool = False

    def pauses(self) -> Iterator[float]:
        """Yield the seconds to wait before each retry."""
        pause = FIRST_PAUSE
        for _ in range(self.retries):
            yield pause
            pause = min(2 * pause, LONGEST_PAUSE)

    def give_up(self, name: str, error: InputError) -> InputError:
        """Return the failure to record for an input whose retries are spent, or end the work."""
        if not self.skips:
            raise UnavailableError(f"{name}: {error.cause}")
        return GivenUpError(error.cause)

    def resumed(
        self, read: Callable[[int, str | None], Generator[Any, None, None]]
    ) -> Generator[Any, None, None]:
        """Yield a reading's entries. After a transient error, a new one goes on after the last.

        `read` takes the number of entries that were given so far, and the name of the last.
        """
        given = 0
        last = None
        pauses = None
        while True:
            with closing(read(given, last)) as reading:
                for entry in reading:
                    if isinstance(entry.content, ResourceError):
                        pauses = pauses or self.pauses()
                        if (pause := next(pauses, None)) is not None:
                            break
                        entry = entry.replace(content=self.give_up(entry.name, entry.content))
                    yield entry
                    given += 1
                    last = entry.name
                    pauses = None
                else:
                    return
            time.sleep(pause)
