"""The blocks in which all of a pipeline's batches decode and resize.

One block serves all quick work, in turn. A slow decoder leaves most of the GPU idle, so it runs on
its block's own stream, and other work meanwhile takes another block.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from vispipe.backends.cuda.driver import Driver, Event, Memory
from vispipe.backends.cuda.memory import MemoryBudget
from vispipe.backends.cuda.workspace import Workspace

_MAX_BLOCKS = 8  # enough for two slow decoders in each of three batches, and for quick work
_SIZE = attrgetter("memory.size")


@dataclass(slots=True, eq=False)
class _Block:
    """Some scratch memory, and the last work that it was given."""

    memory: Memory
    stream: Any
    free: Event | None = None
    is_slow: bool = False

    def is_held_up(self) -> bool:
        return self.is_slow and self.free is not None and not self.free.is_done()


class Scratch:
    """Blocks of `limit` bytes in all. A lock orders the threads, and events the streams."""

    def __init__(self, driver: Driver, budget: MemoryBudget, limit: int) -> None:
        self._driver = driver
        self._budget = budget
        self.limit = limit
        self._blocks: list[_Block] = []  # the one that was leased last comes last
        self._user: tuple[Workspace, Any] | None = None  # with the stream that it came from
        self._lock = threading.Lock()

    @contextmanager
    def lease(self, size: int) -> Iterator[int]:
        """Give a block's address, for work that is queued within, after `wait_for_block`."""
        with self._lock:
            block = self._choose(max(size, 1))
            self._blocks.remove(block)
            self._blocks.append(block)
            try:
                yield block.memory.address
            finally:
                if self._user:
                    space, stream = self._user
                    self._user = None
                    block.free = space.mark()
                    space.return_to(stream)

    def wait_for_block(self, space: Workspace, is_slow: bool) -> None:
        """Put a workspace's further work behind the last that the leased block was given."""
        block = self._blocks[-1]
        stream = space.stream
        if is_slow:
            space.move_to(block.stream)
        if block.free:
            space.wait_for(block.free)
        self._user = space, stream
        block.is_slow = is_slow

    def release(self, keep: Sequence[_Block] = ()) -> None:
        for block in self._blocks:
            if block.free and block not in keep:
                block.free.synchronize()
        self._blocks = list(keep)

    def _choose(self, size: int) -> _Block:
        """Return the smallest block that is large enough and not held up, or else a new one."""
        held = [block for block in self._blocks if block.is_held_up()]
        fitting = [block for block in self._blocks if block.memory.size >= size]
        if ready := [block for block in fitting if block not in held]:
            return min(ready, key=_SIZE)
        free_bytes = self.limit - sum(block.memory.size for block in held)
        # A further block only saves time, so it must not take the last of the GPU's memory.
        if held and (
            len(held) >= _MAX_BLOCKS or size > min(free_bytes, self._driver.free_bytes() // 4)
        ):
            if fitting:
                return fitting[0]
            held = []
            free_bytes = self.limit
        # Freeing waits for the whole GPU, so only one block is replaced if that leaves enough.
        others = sorted((x for x in self._blocks if x not in held), key=_SIZE)[1:]
        other_bytes = sum(block.memory.size for block in others)
        if size <= free_bytes - other_bytes and size <= self._driver.free_bytes() // 4:
            held += others
            free_bytes -= other_bytes
        self.release(keep=held)
        memory = self._budget.allocate(size, max(min(size // 4, free_bytes - size), 0))
        self._blocks.append(_Block(memory, self._driver.new_stream()))
        return self._blocks[-1]
