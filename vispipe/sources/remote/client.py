"""How URLs are fetched: how many at once, with what timeout, and with which headers."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from vispipe.base.errors import ConfigError

TIMEOUT = 60.0  # seconds of silence; a transfer may take any time, as long as it goes on
MAX_DOWNLOADS = 1024  # each has a thread
_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_SHORTEST_SECRET = 4


@dataclass(frozen=True)
class Client:
    """The settings for URLs. The values of the headers are secrets."""

    downloads: int | None = None  # unless each scheme has its default
    timeout: float = TIMEOUT
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        downloads = self.downloads
        if downloads is not None and downloads not in range(1, MAX_DOWNLOADS + 1):
            raise ConfigError(f"downloads must be a whole number from 1 to {MAX_DOWNLOADS:,}")
        if not (isinstance(self.timeout, int | float) and 0 < self.timeout < 1e9):
            raise ConfigError("timeout must be a positive number of seconds")
        # No message quotes a header, since even a mistyped name may be the secret.
        for number, (name, value) in enumerate(self.headers, 1):
            has_name = isinstance(name, str) and _NAME.fullmatch(name)
            if not (has_name and isinstance(value, str) and value.strip() and value.isprintable()):
                raise ConfigError(
                    f"header {number} needs a name and one line of text, as in 'Name: value'"
                )

    def hidden(self, text: str) -> str:
        """Return a server's message without the headers' values, which it may echo."""
        for _, value in self.headers:
            for secret in (value, *re.split(r"[\s;=,]+", value)):
                if len(secret) >= _SHORTEST_SECRET:
                    text = text.replace(secret, "...")
        return text


DEFAULT_CLIENT = Client()


def parse_headers(lines: Iterable[str]) -> tuple[tuple[str, str], ...]:
    """Return the name and the value in each `Name: value`."""
    parts = (line.partition(":") for line in lines)
    return tuple((name.strip(), value.strip()) for name, _, value in parts)
