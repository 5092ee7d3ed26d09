"""The image formats that have code of their own on the CPU. Each is one row of `FORMATS`.

Any other file that one of Pillow's plugins can open is decoded by that plugin alone.
The common files of some formats do not get this far: see common.py.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from vispipe.base.errors import InputError
from vispipe.config.model import Input
from vispipe.decode.image import libjpeg, png, webp
from vispipe.decode.image.other_formats import gif, heif, icns, jpeg2000, pcx, ppm, sgi, tiff
from vispipe.decode.image.pillow import plugins
from vispipe.decode.image.stored import StoredImage


class Format(NamedTuple):
    """How one format is opened. A row has either `matches` and `open`, or `describe`.

    Both ways read only the header, and give a `StoredImage` whose `samples` decodes the pixels.
    """

    name: str  # as Pillow has it
    # Whether a file's bytes are of this format, and what then opens them in place of Pillow.
    matches: Callable[[bytes], object] | None = None
    open: Callable[[bytes, Input], StoredImage] | None = None
    # What describes a file that Pillow's plugin of this name has opened.
    describe: plugins.Describe = plugins.describe
    # Whether the file of a caller's unloaded PIL image is read again, since Pillow may misread it.
    is_read_again: bool = False


# The signatures are tried in this order, so the most common come first.
FORMATS = (
    Format("JPEG", libjpeg.matches, libjpeg.open_image),
    Format("PNG", png.matches, png.open_image),
    Format("WEBP", webp.matches, webp.open_image),
    Format("GIF", gif.matches, gif.open_image),
    Format("HEIF", heif.matches, heif.open_image),
    Format("TIFF", describe=tiff.describe),
    Format("JPEG2000", describe=jpeg2000.describe, is_read_again=True),
    Format("PCX", describe=pcx.describe, is_read_again=True),
    Format("DCX", describe=pcx.describe, is_read_again=True),
    Format("PPM", describe=ppm.describe, is_read_again=True),
    Format("SGI", describe=sgi.describe, is_read_again=True),
    Format("ICNS", describe=icns.describe, is_read_again=True),
)
READ_AGAIN = {format.name for format in FORMATS if format.is_read_again}


def from_bytes(data: bytes, policy: Input) -> StoredImage:
    """Open a file. Call this and `samples` within `own_pillow.checking`.

    A decoder may apply the policy for alpha itself. The orientation is the one that the file
    states, in the kinds of metadata that the policy reads.
    """
    if not data:
        raise InputError("the file is empty")
    for format in FORMATS:
        if format.open and format.matches and format.matches(data):
            return format.open(data, policy)
    return plugins.open_image(data, policy, _describe)


def _describe(image: Any, data: bytes, policy: Input) -> StoredImage:
    for format in FORMATS:
        if format.name == image.format:
            return format.describe(image, data, policy)
    return plugins.describe(image, data, policy)
