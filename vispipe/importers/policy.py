"""What a source does with orientation and alpha, as keys of `[input]`.

Saved settings get the policy of the newest transformers. A live processor is shown small images,
since its releases differ, and so do the decoders that it finds installed.
"""

import base64
import contextlib
import copy
import inspect
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any

import numpy as np
from PIL import Image

from vispipe.importers import files, live, transforms
from vispipe.importers.huggingface import images, names

Policy = dict[str, Any]
# A transform is given `Image.open(path).convert("RGB")`, which turns nothing but a TIFF.
OF_TRANSFORMS: Policy = {"orientation": "tiff"}
# A clip's frames that are given as paths go through `load_image`, and others are laid on white.
OF_VIDEO_PROCESSORS: Policy = {"orientation": "files", "alpha": "white-unless-file"}

_UNCONVERTED = """
    Beit BridgeTower CHMv2 ConditionalDetr ConvNext DeepseekVL DeepseekVLHybrid DeformableDetr DeiT
    DepthPro Detr DINOv3ViT Donut DPT EfficientNet Eomt Flava Fuyu GLPN GroundingDino Janus
    LayoutLMv2 LayoutLMv3 Levit Lfm2Vl Mask2Former MaskFormer MobileNetV1 MobileNetV2 MobileViT
    Nougat Perceiver PoolFormer PPChart2Table PPDocLayoutV2 PPDocLayoutV3 PPDocLayoutV4 PPFormulaNet
    PPLCNet PPOCRV5ServerDet PromptDepthAnything Pvt RfDetr RTDetr Sapiens2 Segformer Siglip2
    SuperPoint Swin2SR Tvp VideoMAE Vilt ViT VitPose Vivit Yolos ZoeDepth
"""
# The classes whose `do_convert_rgb` is off by default. Their users convert, which drops alpha.
UNCONVERTED = frozenset(_UNCONVERTED.split())
_SIZE = (64, 64)


def of_saved(saved: files.LoadedSettings, backend: str, keywords: Mapping[str, Any]) -> Policy:
    """Return the policy of a processor's or timm's saved settings."""
    if saved.is_timm:
        return OF_TRANSFORMS
    name = names.processor_name(saved)
    is_pil = images.runs_on_pil(name, backend)
    converts = {**saved.settings, **keywords}.get("do_convert_rgb", name not in UNCONVERTED)
    if is_pil:
        return {"orientation": "files", "alpha": "pil" if converts else "drop"}
    return {"orientation": "torchvision", "alpha": _torchvision_alpha(name, bool(converts))}


def of_live(source: Any, loaded: Any, keywords: Mapping[str, Any]) -> Policy:
    """Return the policy of a live object, given the settings or transform from `live.find`."""
    if not isinstance(loaded, files.LoadedSettings):
        return _of_transform(loaded)
    if loaded.is_timm:
        return OF_TRANSFORMS
    holder = source if live.is_a(source, "ProcessorMixin") else None
    processor = inspect.unwrap(getattr(holder, "image_processor", None) or source)
    converts = {**loaded.settings, **keywords}.get("do_convert_rgb")
    orientation, gives_tensors = _loading(live.stock_class(processor))
    are_alike = partial(_are_alike, processor, converts)
    # An image that the processor cannot take is converted by its user, which drops alpha.
    blends = are_alike(Image.new("RGBA", _SIZE), Image.new("RGB", _SIZE)) is False
    if gives_tensors:
        alpha = _torchvision_alpha(names.processor_name(loaded), blends)
    elif blends:
        alpha = _pil_alpha(are_alike)
    else:
        alpha = "drop"
    return {"orientation": orientation, "alpha": alpha}


def _of_transform(transform: Any) -> Policy:
    policy = dict(OF_TRANSFORMS)
    if _resizes_first(transform):
        policy["alpha"] = "refuse"
    if transforms.minds_grey(transform):
        policy["grey"] = "refuse"
    return policy


def _torchvision_alpha(name: str, blends: bool) -> str:
    if not blends:
        return "torchvision-drop"
    return "checkerboard" if name == "Inkling2" else "torchvision"


def _pil_alpha(are_alike: Callable[[Image.Image, Image.Image], bool | None]) -> str:
    """Return the word for a processor that loads paths with Pillow, and does not drop alpha."""
    white = Image.new("RGBA", _SIZE, "white")
    # Noise shows other roundings, and a blend that comes only after the resize.
    translucent = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*_SIZE, 4), np.uint8))
    if not are_alike(translucent, Image.alpha_composite(white, translucent).convert("RGB")):
        return "refuse"
    keyed = Image.new("RGB", _SIZE)
    keyed.info["transparency"] = (0, 0, 0)
    return "pil" if are_alike(keyed, white.convert("RGB")) else "white-unless-file"


def _resizes_first(transform: Any) -> bool:
    """Return whether a transform converts its image only after a resize, as open_clip's do."""
    steps = [name for name, _ in transforms.steps_of(transform)]
    conversions = (*transforms.TO_RGB, "Grayscale")
    first = next((index for index, name in enumerate(steps) if name in conversions), 0)
    return any(name.startswith("Resize") for name in steps[:first])


@cache
def _loading(processor_class: type) -> tuple[str, bool]:
    """Return the word for how a class turns a path's image, and whether it loads it as a tensor."""
    exif = Image.Exif()
    exif[274] = 6  # the orientation: a quarter turn, which swaps the sides

    def loaded(format: str, **metadata: Any) -> Any:
        file = io.BytesIO()
        Image.new("RGB", (8, 16)).save(file, format, **metadata)
        text = base64.b64encode(file.getvalue()).decode()
        with quietly():
            return object.__new__(processor_class).fetch_images(text)

    def is_turned(image: Any) -> bool:
        return bool(image.shape[-1] == 16)

    try:
        jpeg = loaded("JPEG", exif=exif)
    except Exception:  # it takes no path, so its users call `load_image`
        return "files", False
    if isinstance(jpeg, Image.Image):
        return "files", False
    if not is_turned(jpeg):
        return "tiff", True
    with contextlib.suppress(Exception):  # either library may be built without WebP
        if is_turned(loaded("WEBP", exif=exif)):
            return "torchcodec", True
    return "torchvision", True


def _are_alike(
    processor: Any, converts: Any, first: Image.Image, second: Image.Image
) -> bool | None:
    """Return whether a processor makes the same of two images, or None if it cannot take both."""
    options = {} if converts is None else {"do_convert_rgb": converts}

    def pixels(image: Image.Image) -> Any:
        if hasattr(processor, "backend"):  # the older classes have no such first step
            return np.asarray(processor.process_image(image, **options))
        twin = copy.copy(processor)
        vars(twin).update(options)
        result = twin(images=[image], return_tensors="pt")
        return np.asarray(next(iter(result.values())) if isinstance(result, Mapping) else result)

    try:
        with quietly():
            results = pixels(first), pixels(second)
    except Exception:  # anything that the other library raises
        return None
    return np.array_equal(*results) if results[0].shape == results[1].shape else None


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hide what transformers and torchvision say of decoders that the user has not called."""

    def hide(record: logging.LogRecord) -> bool:
        return False

    logger = logging.getLogger("transformers.image_utils")
    logger.addFilter(hide)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.removeFilter(hide)
