"""A pipeline's limits on memory and on waiting requests."""

from dataclasses import dataclass

from vispipe.base.errors import ConfigError

# Calls that work on the GPU at once. More would only hold memory while they wait for each other.
CONCURRENT_CALLS = 4


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_scratch_bytes: int = 2 << 30
    max_device_bytes: int | None = None
    max_pinned_bytes: int = 2 << 30
    max_batch_size: int = 64
    max_wait: float = 0.002
    max_queue: int = 1024

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and (value < 0 or (value == 0 and name != "max_wait")):
                raise ConfigError(f"{name} must be positive, not {value}")

    @property
    def scratch_bytes(self) -> int:
        """Each call may upload as much again, and needs room for its results."""
        share = (self.max_device_bytes or 0) // (2 * CONCURRENT_CALLS)
        return min(self.max_scratch_bytes, share or self.max_scratch_bytes)

    @property
    def staging_bytes(self) -> int:
        """More than this is uploaded in waves."""
        return max(min(self.max_pinned_bytes // (2 * CONCURRENT_CALLS), 256 << 20), 4096)
