"""What to do about a failure that is the network's or the machine's, and so transient."""

from collections.abc import Iterator
from typing import NamedTuple

from vispipe.base.errors import Error, InputError

RETRIES = 5
FIRST_PAUSE = 0.5  # seconds
LONGEST_PAUSE = 30.0


class UnavailableError(Error):
    """A transient error has outlasted the retries, so the work cannot go on."""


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
        return InputError(error.cause)
