"""Working memory is allocated while batches grow, and then no more."""

import pytest

from vispipe.backends.cuda.driver import Memory
from vispipe.backends.cuda.memory import Arena, MemoryBudget

MB = 1 << 20


@pytest.mark.parametrize("cap", [None, 2048 * MB, 1024 * MB])
@pytest.mark.parametrize("pieces", [[200], [10, 90, 100], [1] * 200])
def test_an_arena_soon_stops_allocating(cap, pieces):
    sizes = []
    budget = MemoryBudget(lambda size: sizes.append(size) or Memory(0, size, None), cap, "", list)
    arena = Arena(budget)
    counts = []
    for _ in range(5):
        for piece in pieces:
            arena.take(piece * MB)
        arena.rewind()
        counts.append(len(sizes))
    assert counts[1:] == [counts[1]] * 4
    assert 200 * MB <= budget.size <= 260 * MB
