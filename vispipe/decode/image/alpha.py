"""What becomes of alpha under `[input] alpha`, which may depend on how the image was given."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np
from PIL import Image

from vispipe.base.dtypes import Array
from vispipe.base.errors import InputError
from vispipe.config.model import Input

# A file is given as a path or as bytes.
Origin = Literal["file", "PIL image", "array"]
# It takes colours, u8 [rows, columns, 1 or 3], and their alpha, u8 [rows, columns, 1]. It gives
# the blended colours, u8 [rows, columns, 1 or 3].
Blend = Callable[[Array, Array], Array]
_WHITE = (255, 255, 255)


def as_rgb(pixels: Array, policy: Input, origin: Origin = "array") -> Array:
    """Return u8 [rows, columns, 3] for u8 [rows, columns] or [rows, columns, 1 to 4].

    With 2 or 4 channels, the last is alpha.
    """
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.shape[2] in (2, 4):
        pixels, alpha = pixels[..., :-1], pixels[..., -1:]
        if blend := blend_for(policy, origin):
            pixels = blend(pixels, alpha)
    return pixels if pixels.shape[2] == 3 else np.broadcast_to(pixels, (*pixels.shape[:2], 3))


def blend_for(policy: Input, origin: Origin) -> Blend | None:
    """Return what lays an image on its background, or None if alpha is dropped."""
    if not isinstance(policy.alpha, str):
        return partial(_on_colour, policy.alpha)
    if origin == "file":
        return None
    if policy.alpha == "torchvision" and origin == "array":
        return _on_white_in_floats
    return _BLENDS.get(policy.alpha)


def shows_gif_background(policy: Input) -> bool:
    """Return whether a GIF file is painted on its background colour, as torchvision does it."""
    return policy.alpha in ("torchvision", "torchvision-drop", "checkerboard")


def whitens_keys(policy: Input) -> bool:
    """Return whether a file's transparent colour becomes white, although its alpha is dropped.

    transformers' `load_image` converts to RGB, which keeps such a colour, and its PIL back end
    then lays that on white.
    """
    return policy.alpha == "pil"


def origin_of(image: Image.Image, policy: Input) -> Origin:
    """Return the origin that a PIL image counts as. Raise InputError if its mode is refused."""
    if policy.alpha == "refuse" and image.mode not in ("RGB", "L", "RGBA", "LA"):
        raise _refused(f"a PIL image of mode {image.mode}")
    # These sources pass an RGB image on as it is, whatever colour it calls transparent.
    ignores_key = policy.alpha in ("white-unless-file", "refuse") and image.mode == "RGB"
    return "file" if ignores_key else "PIL image"


def _on_colour(colour: tuple[int, int, int], pixels: Array, alpha: Array) -> Array:
    """The arithmetic of Pillow's `paste`, and of its `alpha_composite` on an opaque image."""
    cover = alpha.astype(np.uint16)
    mixed = pixels * cover + np.array(colour, np.uint16) * (255 - cover) + 128
    return np.asarray(((mixed + (mixed >> 8)) >> 8).astype(np.uint8))


def _on_white_in_floats(pixels: Array, alpha: Array) -> Array:
    """The arithmetic of torchvision's `to_dtype`, to f32 and back, around a blend."""
    step = np.float32(1 / 255)
    cover = alpha * step
    mixed = pixels * step * cover + (1 - cover)
    return np.asarray((mixed * np.float32(256 - 1e-3)).astype(np.uint8))


def _on_checkerboard(pixels: Array, alpha: Array) -> Array:
    """Lay the image on Inkling 2's grey squares of 8 pixels a side."""
    rows, columns = np.ogrid[: pixels.shape[0], : pixels.shape[1]]
    is_dark = (rows // 8 % 2 == 1) ^ (columns // 8 % 2 == 1)
    board = np.where(is_dark, np.uint16(153), np.uint16(204))[..., None]
    cover = alpha.astype(np.uint16)
    return np.asarray(((pixels * cover + board * (255 - cover) + 127) // 255).astype(np.uint8))


def _if_opaque(pixels: Array, alpha: Array) -> Array:
    if (alpha < 255).any():
        raise _refused("an image with transparent pixels")
    return pixels


def _refused(what: str) -> InputError:
    return InputError(
        f"the source of this config treats {what} in a way that vispipe cannot equal "
        '([input] alpha = "refuse"); pass image.convert("RGB"), or its path'
    )


_BLENDS: dict[str, Blend] = {
    "pil": partial(_on_colour, _WHITE),
    "white-unless-file": partial(_on_colour, _WHITE),
    "torchvision": partial(_on_colour, _WHITE),
    "checkerboard": _on_checkerboard,
    "refuse": _if_opaque,
}
