"""Runs a model once as it is opened, so that it fails then and not on a user's first batch."""

import io
from dataclasses import replace

from PIL import Image

from vispipe.base.errors import InputError
from vispipe.config.model import Config, Input
from vispipe.pipeline import Pipeline
from vispipe.runtime.batch import Batch

# Widths and heights. A detector limits the long side, so a wide image costs it the least.
WIDE, TALL = (640, 128), (97, 331)


def batch_of(config: Config, device: str, size: tuple[int, int] = WIDE) -> Batch | None:
    """Return what a config makes of a grey image, or None if it does not take that."""
    if config.input.kind != "image":
        return None
    file = io.BytesIO()
    Image.new("RGB", size, "grey").save(file, "JPEG")
    unlimited = replace(config.input, max_pixels=Input.max_pixels)
    with Pipeline(replace(config, input=unlimited), device) as pipe:
        try:
            return pipe([file.getvalue()])
        except InputError:
            return None


def batch_of_fixed_shape(config: Config, device: str) -> Batch | None:
    """Work as `batch_of` does, but return None if the shapes depend on the image."""
    wide = batch_of(config, device)
    tall = batch_of(config, device, TALL)
    if wide is None or tall is None:
        return None
    return wide if [x.shape for x in wide.values()] == [x.shape for x in tall.values()] else None
