"""OpenCV's filters and conversions on one thread of the CPU, beside cv2 without IPP."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.measure import Row, cpu_seconds, require
from vispipe.backends.cpu.pixels import resample
from vispipe.geometry.views import View
from vispipe.inputs import planes
from vispipe.stages.geometry import grayscale, resize

_FLAGS = {"nearest": 0, "bilinear": 1, "bicubic": 2, "area": 3, "lanczos": 4}
_RESIZES = [
    ((1080, 1920), (224, 224)),
    ((1080, 1920), (540, 960)),
    ((1080, 1920), (360, 640)),
    ((375, 500), (640, 640)),
]


def opencv(photos: Path) -> Iterator[Row]:
    """Each step is timed alone, from 8-bit pixels to 8-bit pixels, as cv2's call is."""
    import cv2

    cv2.setNumThreads(1)
    cv2.ipp.setUseIPP(False)
    photo = Image.open(min(photos.glob("*.jpg"))).convert("RGB")
    for filter, flag in _FLAGS.items():
        for source, size in _RESIZES:
            image = np.array(photo.resize(source[::-1]))
            view = resize(View.whole(*source), size=size, filter=filter, match="opencv")
            peer = partial(cv2.resize, image, size[::-1], interpolation=flag)
            sizes = " to ".join(f"{width}x{height}" for height, width in (source, size))
            yield _row(f"{filter}, {sizes}", partial(resample, image, view), peer)
    image = np.array(photo.resize((1920, 1080)))
    view = resize(grayscale(View.whole(1080, 1920), match="opencv"), size=224, match="opencv")
    yield _row(
        "grey and bilinear, 1920x1080 to 224x224",
        partial(resample, image, view),
        lambda: cv2.resize(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), (224, 224)),
    )
    data = cv2.cvtColor(image, cv2.COLOR_RGB2YUV_YUYV)
    peer = partial(cv2.cvtColor, data, cv2.COLOR_YUV2RGB_YUYV)
    frame = planes.Planes(data, "yuyv", match="opencv")
    yield _row("YUYV, 1920x1080", partial(planes.rgb, frame), peer)


def _row(measure: str, step: Callable[[], Any], peer: Callable[[], Any]) -> Row:
    require((step() == np.atleast_3d(peer())).all(), measure)
    pairs = [(cpu_seconds(step), cpu_seconds(peer)) for _ in range(9)]
    ours, theirs = 1e3 * np.median(pairs, axis=0)
    return Row(measure, "ms", ours, "cv2", theirs)
