"""Turns the images of a processor's call into a pipeline's inputs, under the processor's policy.

Each image has a kind, and a kind is trusted only once samples of it have given equal results.
"""

import base64
import io
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from PIL import Image, ImageFile

from vispipe.base.dtypes import U8, Array
from vispipe.base.errors import ConfigError, InputError
from vispipe.decode.image.pillow import pil_images
from vispipe.importers import live
from vispipe.inputs import arrays
from vispipe.integrations.vllm.lazy_images import LazyImage

CallImage: TypeAlias = Image.Image | Array | torch.Tensor  # one image of a processor's call
_LISTS = (list, tuple)
_ARRAYS = (np.ndarray, torch.Tensor)
_MODES = ("RGB", "L", "P", "LA", "RGBA")
_FEW = 3  # processors treat any more images as they treat this many


class Unmatched(Exception):
    """A call cannot be shown to give the reference's result."""


# What sends a call to the reference's own code.
UNMATCHED = (Unmatched, ConfigError, InputError)


def _keyed(rgba: Array) -> Image.Image:
    """Return a palette image with a transparent colour, from u8 [height, width, 4]."""
    image = Image.fromarray(rgba[..., 0]).convert("P")
    image.info["transparency"] = 0
    return image


# How to make an image of each kind from u8 RGBA pixels [height, width, 4].
KINDS: dict[str, Callable[[Array], Any]] = {
    **{mode: lambda rgba, mode=mode: Image.fromarray(rgba).convert(mode) for mode in _MODES},
    "P": lambda rgba: Image.fromarray(rgba[..., :3]).convert("P"),
    "HWC ndarray": lambda rgba: rgba[..., :3].copy(),
    "CHW ndarray": lambda rgba: rgba.transpose(2, 0, 1)[:3].copy(),
    "HWC Tensor": lambda rgba: torch.from_numpy(KINDS["HWC ndarray"](rgba)),
    "CHW Tensor": lambda rgba: torch.from_numpy(KINDS["CHW ndarray"](rgba)),
    "converted": _keyed,
}


class Nesting(NamedTuple):
    """How a call holds its images: "alone", in a "list", in a "stack", or in "samples"."""

    holder: str
    lengths: tuple[int, ...]  # of the samples; any other holder is one sample

    def typical(self) -> "Nesting":
        """Return a small nesting that a processor treats as it treats this one."""
        longest, shortest = max(self.lengths), min(self.lengths)
        first = min(longest, _FEW)
        # Samples of unequal lengths stay unequal.
        second = first if shortest == longest else min(shortest, first - 1)
        return Nesting(self.holder, (first, second)[: len(self.lengths)])

    def hold(self, images: list[CallImage]) -> Any:
        """Return the argument that holds these images."""
        if self.holder == "stack":
            stack: Any = torch.stack if torch.is_tensor(images[0]) else np.stack
            return stack(images)
        if self.holder == "samples":
            rest = iter(images)
            return [[next(rest) for _ in range(length)] for length in self.lengths]
        return images[0] if self.holder == "alone" else images


def unnest(given: Any) -> tuple[list[CallImage], Nesting]:
    """Return the images in a processor's argument, and how it holds them."""
    if isinstance(given, _LISTS) and all(isinstance(sample, _LISTS) for sample in given):
        holder, samples = "samples", given
    elif isinstance(given, _LISTS):
        holder, samples = "list", [given]
    elif isinstance(given, _ARRAYS) and given.ndim == 4:
        holder, samples = "stack", [given]
    else:
        holder, samples = "alone", [[given]]
    images = [image for sample in samples for image in sample]
    if not images:
        raise Unmatched("there is no image")
    return images, Nesting(holder, tuple(map(len, samples)))


def as_input(image: Any, reference: Any, options: Mapping[str, Any]) -> tuple[str, Any]:
    """Return an image's kind, and the input that has the pixels which the reference would see."""
    kind = "converted"
    is_lazy = isinstance(image, LazyImage) and not image.has_transparency_data
    if is_lazy and (decoded := image.pixels()) is not None:
        return "RGB", decoded
    if isinstance(image, Image.Image):
        # Deep grey, inks, a transparent colour and other formats are left to the reference's code.
        if image.mode in _MODES and image.has_transparency_data == image.mode.endswith("A"):
            kind = image.mode
            if data := pil_images.equal_file(image):
                return kind, data
            if pil_images.is_loaded(image) and not hasattr(image, "tag_v2"):
                return kind, image
    elif not isinstance(image, _ARRAYS) or image.ndim != 3:
        raise Unmatched(f"an input is a {type(image).__name__} that is not one image")
    else:
        check_levels(image)
        library = "Tensor" if torch.is_tensor(image) else "ndarray"
        first, _, last = image.shape
        if first == 3 and last > 4:
            return f"CHW {library}", arrays.to_host(image).transpose(1, 2, 0)
        if last == 3 and first > 4:
            return f"HWC {library}", arrays.to_host(image)
    if (pixels := converted(image, reference, options)) is None:
        raise Unmatched("an image does not come to its stages as 8-bit RGB")
    return kind, pixels


def check_levels(array: Any) -> None:
    """Refuse an array or a tensor that the reference would not resize in 8 bits."""
    if not str(array.dtype).endswith("uint8") or str(array.device) != "cpu":
        raise Unmatched("it resizes in floating point what is not uint8 or not on the CPU")


def converted(image: Any, reference: Any, options: Mapping[str, Any]) -> Array | None:
    """Return u8 [height, width, 3] as the reference's first step makes it, or else None."""
    if not live.merges_options(reference):  # the older classes have no such step
        is_rgb = isinstance(image, Image.Image) and image.mode == "RGB"
        return np.asarray(image) if is_rgb else None
    keys = "do_convert_rgb", "input_data_format"
    settings = {key: options.get(key, getattr(reference, key, None)) for key in keys}
    first_step = getattr(reference, "process_image", None) or reference._process_image
    pixels = arrays.to_host(first_step(image, **settings))
    return pixels.transpose(1, 2, 0) if pixels.dtype == U8 and len(pixels) == 3 else None


def lays_alpha_on_white(reference: Any, options: Mapping[str, Any]) -> bool:
    """Show a processor a black, transparent image, since releases differ in this."""
    clear = Image.new("RGBA", (64, 64))
    try:
        if live.merges_options(reference):
            pixels = converted(clear, reference, options)
            return pixels is not None and bool(pixels.any())
        results = [reference([image], **options) for image in (clear, clear.convert("RGB"))]
        return not np.array_equal(*(result["pixel_values"] for result in results))
    except Exception:  # it takes no alpha
        return False


def fetched(given: Any, reference: Any) -> Any:
    """Work as the reference's `fetch_images` does, but only open a JPEG where that is the same."""
    if isinstance(given, _LISTS):
        return [fetched(inner, reference) for inner in given]
    if isinstance(given, str) and os.path.isfile(given) and not ImageFile.LOAD_TRUNCATED_IMAGES:
        with suppress(Exception):  # the reference says what is wrong with it
            image = Image.open(io.BytesIO(Path(given).read_bytes()), formats=["JPEG"])
            is_plain = image.mode == "RGB" and pil_images.turn_of(image) == 1
            if (
                is_plain
                and pil_images.equal_file(image)
                and _decodes_as_pillow(reference.__class__)
            ):
                return image
    return reference.fetch_images(given)


@cache
def _decodes_as_pillow(processor: Any) -> bool:
    """Return whether a class's JPEG decoder, which may be torchvision's, gives Pillow's pixels."""
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (37, 53, 3), "u1")).save(file, "JPEG")
    theirs = object.__new__(processor).fetch_images(base64.b64encode(file.getvalue()).decode())
    theirs = theirs.permute(1, 2, 0) if torch.is_tensor(theirs) else theirs
    return np.array_equal(np.asarray(theirs), np.asarray(Image.open(file)))
