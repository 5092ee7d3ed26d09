"""Which files a decoder on the GPU leaves to the CPU, by their predicted times."""

import itertools

import numpy as np
import pytest

from vispipe.backends.cuda.decoders import HANDOVER_TIME, Capacity, Png
from vispipe.base.table import Table

MS = 1_000_000


def declined(times, threads, free_gpu_time=0):
    """Return the rows that go to the CPU, given each one's time on the GPU and on the CPU."""
    table = Table([None] * len(times))
    table.gpu_time[:], table.cpu_time[:] = np.transpose(times)
    return set(Png.declines(table, list(range(len(times))), Capacity(threads, free_gpu_time)))


@pytest.mark.parametrize(
    ("times", "threads", "expected"),
    [
        ([(2 * MS, 30 * MS)], 16, set()),
        ([(12 * MS, 3 * MS)], 16, {0}),
        ([(12 * MS, 3 * MS)] * 16, 16, set(range(16))),
        ([(12 * MS, 3 * MS)] * 16, 1, set()),
        ([(12 * MS, 3 * MS)] * 256, 16, set()),
        ([(40 * MS, 10 * MS)] + [(12 * MS, 3 * MS)] * 255, 16, {0}),
    ],
)
def test_the_gpu_takes_what_repays_its_longest_file(times, threads, expected):
    assert declined(times, threads) == expected


def test_the_gpu_takes_more_while_the_cpu_is_behind():
    times = [(3 * time * MS, time * MS) for time in (100, 20, 8, 4, 2, 1)]
    assert declined(times, 16) == {0, 1, 2, 3, 4, 5}
    assert declined(times, 16, free_gpu_time=25 * MS) == {0, 1}


def test_no_other_split_takes_less_time_in_all():
    def total(times, on_cpu, threads):
        gpu = [time + HANDOVER_TIME for row, (time, _) in enumerate(times) if row not in on_cpu]
        cpu = [times[row][1] for row in on_cpu]
        return max([0, *gpu]) + max([sum(cpu) / threads, *cpu]) + HANDOVER_TIME * len(cpu)

    rng = np.random.default_rng(0)
    for _ in range(200):
        count, threads = rng.integers(1, 7, 2).tolist()
        times = (10 ** rng.uniform(4, 7, (count, 2))).astype(int).tolist()
        splits = (itertools.combinations(range(count), size) for size in range(count + 1))
        best = min(total(times, split, threads) for split in itertools.chain(*splits))
        assert total(times, declined(times, threads), threads) == pytest.approx(best)
