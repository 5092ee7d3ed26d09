"""The `clip` preset's work in plain Pillow and NumPy, in a process for each core."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

_MEAN, _STD = np.float32([0.4815, 0.4578, 0.4082]), np.float32([0.2686, 0.2613, 0.2758])
Source = Callable[[], Image.Image]
_sources: list[Source] = []


def _process(index: int) -> None:
    """The sources are inherited and the result is dropped, so the peer pays for no transfer."""
    image = _sources[index]()
    width, height = (int(224 * side / min(image.size)) for side in image.size)
    left, top = (width - 224) // 2, (height - 224) // 2
    image = image.resize((width, height), Image.Resampling.BICUBIC)
    planes = np.asarray(image.crop((left, top, left + 224, top + 224))).transpose(2, 0, 1)
    (planes.astype(np.float32, order="C") / 255 - _MEAN[:, None, None]) / _STD[:, None, None]


@contextmanager
def processes(sources: list[Source]) -> Iterator[tuple[int, Callable[[], Any]]]:
    """Give the number of processes, and a function that takes them through all the images."""
    _sources[:], count = sources, len(os.sched_getaffinity(0))
    with multiprocessing.get_context("fork").Pool(count) as pool:
        yield count, partial(pool.map, _process, range(len(sources)), chunksize=2)
