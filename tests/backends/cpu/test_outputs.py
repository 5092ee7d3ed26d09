"""An output's memory is used again only when nothing can still read it."""

import numpy as np
import pytest

import vispipe

BLACK, WHITE = ([np.full((8, 8, 3), level, np.uint8)] * 16 for level in (0, 255))


@pytest.mark.parametrize(
    "keep",
    [
        lambda batch: batch["pixel_values"],
        lambda batch: batch["pixel_values"][3, 1].T,
        lambda batch: batch["pixel_values"].view(np.uint16).data,
        lambda batch: np.from_dlpack(batch["pixel_values"].view(np.uint16)),
    ],
)
def test_a_view_keeps_its_values(keep):
    with vispipe.Pipeline("clip", "cpu") as pipe:
        kept = keep(pipe(BLACK))
        before = np.array(kept)
        for _ in range(3):
            pipe(WHITE)
        assert np.array_equal(kept, before)


def test_one_freed_block_is_kept_until_the_pipeline_closes():
    with vispipe.Pipeline("clip", "cpu") as pipe:
        first, second, last = (pipe(BLACK)["pixel_values"] for _ in range(3))
        address = second.ctypes.data
        del first, second
        assert pipe.stats()["output_bytes"] == last.nbytes
        assert pipe(WHITE)["pixel_values"].ctypes.data == address
    del last
    assert pipe.stats()["output_bytes"] == 0
