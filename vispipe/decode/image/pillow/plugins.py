"""Opens a file with the first of Pillow's plugins that takes it."""

import io
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from PIL import Image

from vispipe.base.dtypes import Array
from vispipe.base.errors import Error, InputError
from vispipe.config.model import Input
from vispipe.decode.image import alpha, depth
from vispipe.decode.image.other_formats import tiff
from vispipe.decode.image.pillow import modes, own_pillow
from vispipe.decode.image.stored import StoredImage, cause_of
from vispipe.inputs import orientation

# EPS runs Ghostscript; the others are stubs that need a handler, or are not pictures.
NEVER_OPENED = {"EPS", "WMF", "BUFR", "GRIB", "HDF5", "MPEG", "IPTC"}
# How files start that are valid, but that no plugin reads.
_UNSUPPORTED = {
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "JPEG XR": rb"II\xbc",
    "JPEG XS": rb"\xff\x10\xff\x50|\0\0\0\x0cJXS ",
    "SVG": rb"(?!.*<html)(\xef\xbb\xbf)?\s*(<[?!].*)?<svg",
    "PDF": rb"%PDF-",
    "OpenEXR": rb"v/1\x01",
    "Radiance HDR": rb"#\?(RADIANCE|RGBE)",
    "DICOM": rb".{128}DICM",
    "camera raw": rb"FUJIFILMCCD-RAW|IIR[OS]|IIU\0|.{4}ftypcrx ",
    "video": rb".{4}ftyp(iso|mp4|qt  |M4V|3gp)|\x1aE\xdf\xa3|RIFF.{4}AVI ",
}
_OTHER_WAYS = {
    "PDF": "vispipe.read gives its pages, if its name ends in .pdf",
    "video": 'use [input] kind = "video", or vispipe.frames for its frames',
}


# It takes the image that a plugin has opened, its file and the policy.
Describe = Callable[[Any, bytes, Input], StoredImage]


def describe(image: Any, data: bytes, policy: Input) -> StoredImage:
    """Describe an opened file that Pillow decodes rightly by itself."""
    exif_orientation = orientation.from_info(image.info, orientation.reads_xmp(policy))
    opened = from_image(image, exif_orientation, policy)
    if "transparency" in image.info and alpha.whitens_keys(policy):
        return opened._replace(samples=partial(with_white_key, image, policy))
    return opened


def open_image(
    data: bytes,
    policy: Input,
    describe: Describe = describe,
    *,
    failure: str | None = None,
    otherwise: Callable[[bytes], StoredImage] | None = None,
) -> StoredImage:
    """Open a file with the first plugin that takes it.

    If none does, it is left to `otherwise`, or else it fails. `failure` is the preferred cause.
    """
    for name, factory, accept in _plugins():
        try:
            # A plugin answers with text when it knows the format but lacks its codec.
            accepted = accept is None or accept(data[:16])
            if isinstance(accepted, str):
                failure = failure or accepted
            elif accepted:
                return describe(factory(io.BytesIO(data), ""), data, policy)
        except (Error, MemoryError):
            raise
        except Exception as error:  # Pillow's plugins raise all kinds
            if accept is not None and len(data) >= 16:
                failure = failure or f"cannot read the {name} header: {cause_of(error)}"
    if otherwise:
        return otherwise(data)
    for kind, start in _UNSUPPORTED.items():
        if re.match(start, data[:1024], re.DOTALL):
            if kind in _OTHER_WAYS:
                raise InputError(f"{kind} is not supported as an image; {_OTHER_WAYS[kind]}")
            raise modes.unsupported(kind)
    raise InputError(failure or f"not an image in a known format (it starts with {data[:12]!r})")


def from_image(image: Any, exif_orientation: int, policy: Input) -> StoredImage:
    """Describe an image that Pillow is to load."""
    if hasattr(image, "tag_v2"):  # a pickled TIFF has none
        samples = partial(tiff.samples, image, policy.range)
    else:
        samples = partial(modes.samples, image, depth.Depth(policy.range))
    return StoredImage(
        image.format or "image", image.height, image.width, exif_orientation, samples
    )


def open_as(format: str, data: bytes) -> Any:
    """Return a file as the plugin of this format opens it."""
    factory, _ = own_pillow.package().Image.OPEN[format]
    return factory(io.BytesIO(data), "")


def with_white_key(image: Any, policy: Input) -> Array:
    """Return u8 [rows, columns, 3] in which the transparent colour has become white."""
    return alpha.as_rgb(modes.samples(image.convert("RGB")), policy, "PIL image")


def _plugins() -> Iterator[tuple[str, Any, Any]]:
    """Yield Pillow's own plugins, and then any that the program has added."""
    built_in = own_pillow.package().Image.OPEN
    added = {name: plugin for name, plugin in Image.OPEN.copy().items() if name not in built_in}
    for name, (factory, accept) in (built_in | added).items():
        if name not in NEVER_OPENED and name not in ("HEIF", "JPEG"):
            yield name, tiff.open_file if name == "TIFF" else factory, accept
