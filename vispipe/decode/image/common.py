"""Decodes the common WebP, AVIF, GIF and TIFF files in one native call, which frees the GIL.

What native/codecs/ declines, by its header or in the middle of its pixels, is left to `FORMATS`.
"""

from vispipe.base import _native
from vispipe.base.dtypes import Array
from vispipe.base.threads import spare_threads
from vispipe.config.model import Input
from vispipe.decode.image import alpha, codecs
from vispipe.decode.image.other_formats import gif
from vispipe.inputs import orientation

_native.use_codecs(codecs.LIBWEBP.addresses(), codecs.LIBAVIF.addresses())


def decode(data: bytes, policy: Input) -> Array | None:
    """Return a file's upright RGB, u8 [rows, columns, 3], or None if it is declined."""
    max_pixels = min(policy.max_pixels, 1 << 62)
    decoded = _native.decode_common(data, orientation.counted(policy), max_pixels, spare_threads())
    if decoded is None:
        return None
    samples, exif_orientation = decoded
    if samples.shape[2] == 4 and gif.matches(data):
        if alpha.whitens_keys(policy):
            return None  # Pillow also whitens the other entries of the transparent colour
        if alpha.shows_gif_background(policy):
            return gif.showing_background(samples, data)
    pixels = alpha.as_rgb(samples, policy, "file")
    return pixels if exif_orientation == 1 else orientation.upright(pixels, exif_orientation)
