"""An image for warming up and timing, when the user gives none."""

import io

import numpy as np
from PIL import Image


def synthetic_jpeg() -> bytes:
    """Return a JPEG of smooth shapes with grain, which compress about as well as a photograph."""
    rng = np.random.default_rng(0)
    shapes = Image.fromarray(rng.integers(20, 236, (24, 32, 3), np.uint8)).resize((640, 480))
    grain = rng.normal(0, 5, (480, 640, 1))
    pixels = np.clip(np.asarray(shapes) + grain, 0, 255).astype(np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=90)
    return buffer.getvalue()
