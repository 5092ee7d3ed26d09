"""Opens Apple's icon files, whose headers do not give the image's size."""

from typing import Any

from vispipe.config.model import Input
from vispipe.decode.image.pillow import plugins
from vispipe.decode.image.stored import StoredImage


def describe(image: Any, data: bytes, policy: Input) -> StoredImage:
    image.load()  # only this tells its size and mode
    return plugins.describe(image, data, policy)
