"""A server's limits on one request, and on all of them together."""

from dataclasses import dataclass, replace

from vispipe.backends.limits import seconds, whole_number
from vispipe.base.errors import ConfigError


@dataclass(kw_only=True)
class Limits:
    """docs/cli.md explains each."""

    max_body_bytes: int = 256 << 20
    max_images: int = 256
    max_pixels: int = 210_000_000  # the largest photographs of phones have 200 million
    max_queue: int = 1024
    max_queue_bytes: int = 1 << 30
    max_decoding_pixels: int = 1 << 28
    max_delay: float = 2.0
    timeout: float = 60.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            is_time = isinstance(getattr(Limits, name), float)
            setattr(self, name, seconds(name, value) if is_time else whole_number(name, value))
        if not self.timeout:
            raise ConfigError("timeout must be more than 0 seconds")
        # A larger body would be told to try again, for ever.
        self.max_body_bytes = min(self.max_body_bytes, self.max_queue_bytes)

    def of_one(self, workers: int) -> "Limits":
        """Return one of so many workers' share. Each must still have room for the largest body."""
        return replace(
            self,
            max_queue=max(self.max_queue // workers, 1),
            max_queue_bytes=max(self.max_queue_bytes // workers, self.max_body_bytes),
            max_decoding_pixels=max(self.max_decoding_pixels // workers, 1),
        )
