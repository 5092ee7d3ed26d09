"""The evaluation transforms of torchvision, timm and open_clip, read from their live objects."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
from PIL import Image

from vispipe.base.errors import ConfigError
from vispipe.base.schema import located
from vispipe.importers.huggingface.settings import StageTable

# Only these libraries' own classes are known by name. A user's subclass may do anything.
_LIBRARIES = ("torchvision", "timm", "open_clip", "clip")
_CONTAINERS = ("Compose", "Sequential")
TO_RGB = ("RGB", "MaybeConvertMode", "_convert_to_rgb", "_convert_image_to_rgb")
_NO_EFFECT = ("Identity", "ToPureTensor", *TO_RGB)
_TO_LEVELS = ("PILToTensor", "MaybePILToTensor", "ToImage")
_TO_FLOATS = ("ToTensor", "MaybeToTensor")
_RETYPINGS = ("ConvertImageDtype", "ToDtype")
_RESIZES = ("Resize", "ResizeKeepRatio")
_CROPS = ("CenterCrop", "CenterCropOrPad")
# What `weights.transforms()` gives. Each does the steps whose attributes it has.
_PRESETS = ("ImageClassification", "SemanticSegmentation", "ObjectDetection")
_DIVISION = {"op": "div", "other": 255}


def stages(transform: Any) -> list[StageTable]:
    """Return the stages that equal a transform on an RGB PIL image.

    One that works on tensors and never makes one is taken to be given an 8-bit tensor.
    """
    steps = list(steps_of(transform))
    names = {name for name, _ in steps}
    needs_tensor = not names.isdisjoint((*_RETYPINGS, "Normalize"))
    makes_tensor = not names.isdisjoint((*_TO_LEVELS, *_TO_FLOATS))
    form = "levels" if needs_tensor and not makes_tensor else "a PIL image"
    tables: list[StageTable] = []
    for number, (name, step) in enumerate(steps, 1):
        with located(f"step {number} ({name})"):
            form, step_tables = _step(name, step, form)
            if name == "Normalize" and names.isdisjoint((*TO_RGB, "Grayscale")):
                _refuse_one_channel(step)
        if name in TO_RGB:
            _repeat_grey(tables)
        tables += step_tables
    return tables


def minds_grey(transform: Any) -> bool:
    """Return whether a transform makes something else of a grey image than of its RGB.

    It does if it keeps the one channel, or if Grayscale is given a tensor, which it leaves alone.
    """
    steps = list(steps_of(transform))
    greys = [table for table in stages(transform) if table["op"] == "grayscale"]
    for name, step in steps:
        if name in TO_RGB:
            return False
        if name == "Grayscale":
            return bool(greys[0]["match"] != "pillow")
        if name == "Normalize" and max(map(np.size, map(_per_channel, (step.mean, step.std)))) > 1:
            return False  # it fails on one channel, or repeats that
    return True


def _repeat_grey(tables: list[StageTable]) -> None:
    """Give any grayscale stage three channels, as a later conversion to RGB does."""
    for table in tables:
        if table["op"] == "grayscale":
            table["channels"] = 3


def steps_of(step: Any) -> Iterator[tuple[str, Any]]:
    """Yield each step with its name, without the containers around it."""
    kind = step if hasattr(step, "__qualname__") else type(step)
    name = kind.__name__
    module = str(kind.__module__)
    if module.partition(".")[0] not in _LIBRARIES and not module.startswith("torch.nn."):
        yield f"{module}.{name}", step
    elif name in _CONTAINERS:
        for inner in getattr(step, "transforms", step):
            yield from steps_of(inner)
    elif name in _PRESETS:
        if size := getattr(step, "resize_size", None):
            yield "Resize", SimpleNamespace(size=size, interpolation=step.interpolation)
        if size := getattr(step, "crop_size", None):
            yield "CenterCrop", SimpleNamespace(size=[size[0], size[-1]])
        yield "ToTensor", step
        if hasattr(step, "mean"):
            yield "Normalize", step
    else:
        yield name, step


def _step(name: str, step: Any, form: str) -> tuple[str, list[StageTable]]:
    """Return what the image is after a step (a PIL image, levels or floats), and its stages."""
    is_v2 = ".v2." in type(step).__module__
    if name in _NO_EFFECT:
        _require(step, mode="RGB")
        return form, []
    if name in _TO_LEVELS and form != "floats":
        return "levels", []
    if name in _TO_FLOATS and form == "a PIL image":
        return "floats", [_DIVISION]
    if name in _RETYPINGS and form != "a PIL image":
        dtype = str(step.dtype)
        stays_levels = form == "levels" and dtype == "torch.uint8"
        if dtype != "torch.float32" and not stays_levels:
            raise ConfigError(f"dtype = {dtype} is not supported; give the Pipeline a dtype")
        if form == "floats" or stays_levels:
            return form, []
        if not getattr(step, "scale", True):
            return "floats", []
        scaling = {"op": "mul", "other": 1 / 255} if is_v2 else _DIVISION
        return "floats", [scaling]
    if name == "Normalize" and form == "floats":
        mean, std = _per_channel(step.mean), _per_channel(step.std)
        return form, [{"op": "normalize", "divisor": 1, "mean": mean, "std": std}]
    if name in _RESIZES and (form == "a PIL image" or (form == "levels" and is_v2)):
        return form, [_resize(name, step, is_pil=form == "a PIL image")]
    if name in _CROPS and form != "floats":
        _require(step, padding_mode="constant")
        fill = getattr(step, "fill", 0)
        return form, [{"op": "center_crop", "size": list(step.size), "round": "even", "fill": fill}]
    if name == "Grayscale" and form != "floats":
        on_tensors = "torchvision" if is_v2 else "torchvision-v1"
        match = "pillow" if form == "a PIL image" else on_tensors
        return form, [{"op": "grayscale", "channels": step.num_output_channels, "match": match}]
    if name == "Grayscale":
        raise ConfigError("it works in floating point; put it before the conversion to a tensor")
    if name in _RESIZES:
        raise ConfigError("it resizes in floating point; put it before the conversion to a tensor")
    if name in (*_TO_LEVELS, *_TO_FLOATS, *_RETYPINGS, *_CROPS, "Normalize"):
        raise ConfigError(f"it is not supported on {form}")
    if name.startswith("Rand") or name.endswith(("Augment", "AugmentWide", "Jitter")):
        raise ConfigError("it is random; pass the transform for evaluation")
    raise ConfigError("it is not a step that vispipe knows")


def _resize(name: str, step: Any, is_pil: bool) -> StageTable:
    _require(step, max_size=None, longest=1, random_scale_prob=0, random_aspect_prob=0)
    size = [step.size] if isinstance(step.size, int) else list(step.size)
    rule: StageTable = {"shortest": size[0]} if len(size) == 1 else {"size": size}
    if name == "ResizeKeepRatio":
        rule["rule"] = "fit-ratio"
    filter = getattr(step.interpolation, "value", step.interpolation)
    if isinstance(filter, int):
        filter = Image.Resampling(filter).name.lower()
    if not isinstance(filter, str):
        raise ConfigError(f"interpolation = {filter!r:.80} is not supported")
    if is_pil:
        return {"op": "resize", **rule, "filter": filter.split("-")[0], "match": "pillow-13"}
    if not filter.startswith("nearest"):
        _require(step, antialias=True)
    return {"op": "resize", **rule, "filter": filter, "match": "torchvision"}


def _refuse_one_channel(step: Any) -> None:
    """Refuse a Normalize for grey images, where nothing says that the images are grey.

    A bare number says nothing of the channels, but a sequence has a value for each.
    """
    if all(np.ndim(values) and len(values) == 1 for values in (step.mean, step.std)):
        raise ConfigError(
            "it has a mean and std for one channel, but no step settles the number of channels; "
            "for grey, as in MNIST, begin the transform with Grayscale(), and for RGB, give three "
            "values or bare numbers"
        )


def _require(step: Any, **values: Any) -> None:
    """Refuse a step that has one of these attributes with another value."""
    for key, value in values.items():
        if getattr(step, key, value) != value:
            raise ConfigError(f"{key} = {getattr(step, key)!r:.80} is not supported")


def _per_channel(values: Any) -> float | list[float]:
    numbers: list[float] = np.ravel(
        values.tolist() if hasattr(values, "tolist") else values
    ).tolist()
    return numbers[0] if len(numbers) == 1 else numbers
