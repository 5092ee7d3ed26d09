"""Images in every memory layout that decoders and users bring."""

import numpy as np

from support import scattered


def any_layout(rng, height, width):
    """Return random pixels, perhaps turned or flipped, whose memory ends where they do."""
    is_turned = rng.random() < 0.4
    rows, columns = (width, height) if is_turned else (height, width)
    steps = {
        "rgb": (3 * columns, 3, 1),
        "rgbx": (4 * columns, 4, 1),
        "padded": (3 * columns + 5, 3, 1),
        "grey": (columns, 1, 0),
        "grey with alpha": (2 * columns, 2, 0),
        "planar": (columns, 1, rows * columns),
        "one row": (0, 3, 1),
        "one column": (3, 0, 1),
    }
    strides = steps[rng.choice([*steps, "rgb", "rgbx"])]
    size = np.dot(strides, (rows - 1, columns - 1, 2)) + 1
    memory = rng.integers(0, 256, size, np.uint8)
    if rng.random() < 0.3:
        memory = np.where(memory < 128, 0, 255).astype(np.uint8)  # overshoots at every edge
    pixels = np.ndarray((rows, columns, 3), np.uint8, memory, 0, strides)
    if rng.random() < 0.1:
        return scattered(rng, pixels.swapaxes(0, 1) if is_turned else pixels)
    pixels = pixels[*(slice(None, None, step) for step in rng.choice([1, 1, -1], 3))]
    return pixels.swapaxes(0, 1) if is_turned else pixels
