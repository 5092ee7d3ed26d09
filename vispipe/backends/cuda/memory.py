"""A pipeline's working memory: counted against its caps, and handed out from reusable blocks."""

import threading
import weakref
from collections.abc import Callable

from vispipe.backends.cuda.driver import Memory
from vispipe.base.errors import DeviceError, out_of_memory

_IDLE_BYTES = 1 << 30  # a larger block is freed once batches stop needing it


class _Claim:
    """Keeps a block alive, and counted."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory


class MemoryBudget:
    """Device or pinned memory under a cap. `reclaim` frees what no batch is using."""

    def __init__(
        self,
        allocate: Callable[[int], Memory],
        cap: int | None,
        name: str,
        reclaim: Callable[[], None],
    ) -> None:
        self._allocate = allocate
        self._cap = cap
        self._name = name  # of the limit, for messages
        self._reclaim = reclaim
        self._claims: weakref.WeakSet[_Claim] = weakref.WeakSet()
        self._lock = threading.RLock()

    @property
    def size(self) -> int:
        with self._lock:
            return sum(claim.memory.size for claim in self._claims)

    def allocate(self, size: int, spare: int = 0, expected: int = 0) -> Memory:
        """Return a block of at least `size` bytes.

        If the cap leaves plenty, it also has the bytes that are `expected` to be needed soon,
        and some to `spare`.
        """
        with self._lock:
            if self._cap is not None:
                if self.size + size > self._cap:
                    self._reclaim()
                free_bytes = self._cap - self.size - size
                if free_bytes < 0:
                    raise out_of_memory(
                        f"out of memory: {size:,} more bytes would exceed {self._name} = "
                        f"{self._cap:,}; raise it, or use smaller batches"
                    )
                if expected > free_bytes // 4:  # others may need that memory more
                    spare += expected
                    expected = 0
                spare = min(spare, free_bytes // 16)
            try:
                memory = self._allocate(size + expected + spare)
            except DeviceError:
                self._reclaim()
                memory = self._allocate(size)
            claim = _Claim(memory)
            self._claims.add(claim)
            return Memory(memory.address, memory.size, claim)


class Arena:
    """Hands out memory by moving a mark. After a few batches it is one block that never changes."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._allocate = budget.allocate
        self.blocks: list[Memory] = []  # the latest piece came from the last
        self._mark = 0  # the bytes that are in use in the last block
        self._wanted = 0  # the least size of the next block
        self.taken = 0  # the bytes handed out since the last rewind

    def take(self, size: int) -> int:
        """Return the address of so many bytes, which is a multiple of 256."""
        size = (size + 255) & -256 if size else 256
        self.taken += size
        if not self.blocks or self._mark + size > self.blocks[-1].size:
            if self._mark == 0:
                self.blocks.clear()
            # Batches vary, and allocating is slow: pinned memory takes a millisecond a megabyte.
            wanted = max(size, self._wanted)
            headroom = min(wanted // 4, 64 << 20) + (1 << 20)
            self.blocks.append(self._allocate(size, headroom, wanted - size))
            self._mark = self._wanted = 0
        self._mark += size
        return self.blocks[-1].address + self._mark - size

    def free(self) -> None:
        self.blocks.clear()

    def rewind(self) -> None:
        """Take everything back. The GPU must have finished with it."""
        blocks = self.blocks
        is_little_used = 0 < 2 * self.taken <= _IDLE_BYTES
        if len(blocks) > 1 or (blocks and blocks[0].size > _IDLE_BYTES and is_little_used):
            self.blocks = []
            self._wanted = self.taken
        self._mark = self.taken = 0
