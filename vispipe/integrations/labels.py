"""Makes a processor's `labels` of its `segmentation_maps`, for calls that have been compared."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from PIL import Image

from vispipe import importers
from vispipe.base.dtypes import U8, Array
from vispipe.importers import live
from vispipe.importers.comparison import noise
from vispipe.inputs import arrays
from vispipe.integrations import outputs
from vispipe.integrations.images import Nesting, Unmatched, unnest
from vispipe.integrations.matching import Comparisons, check_sides
from vispipe.integrations.outputs import Fixed, Ours, OutputForm
from vispipe.pipeline import Pipeline

ARGUMENT, LABELS = "segmentation_maps", "labels"
_SIZES = ((97, 104), (437, 121), (530, 811))  # of the test maps
_MODES = ("P", "L", "I;16", "I")
_TYPES = ("bool", "uint8", "uint16", "int16", "int32", "int64", "float32", "float64")
_IGNORED = 255  # what `do_reduce_labels` makes of the background
_MAX_LABEL = (1 << 23) - 1  # it fits three bytes, with its sign
Kind = tuple[str, str]  # of a map: "Image", "ndarray" or "Tensor", and its values' type


class LabelMatch:
    """What an image processor does to maps, with the options of a call, as a pipeline."""

    def __init__(self, reference: Any, options: Mapping[str, Any], device: str) -> None:
        stages, self._reduces, self._blends = importers.of_labels(reference, options)
        self._config = {"stages": stages, "output": {"name": LABELS, "dtype": "u8"}}
        self._pipeline = cache(lambda: Pipeline(self._config, device))
        self._is_pil = live.backend_of(reference) != "torchvision"
        self._forms = Comparisons[OutputForm | Fixed]()

    def prepare(
        self, reference: Any, options: Mapping[str, Any], given: Any, images: Any
    ) -> tuple[list[Array], OutputForm | Fixed]:
        """Return the arguments of `run` for a call's maps and images, or raise Unmatched."""
        maps, nesting = _unnest(given)
        kinds, values = zip(*map(_read, maps), strict=True)
        if len(set(kinds)) > 1:
            raise Unmatched("its segmentation maps differ in type")
        flat, _ = unnest(images)
        if len(flat) != len(values) or not all(map(_fits, values, flat)):
            raise Unmatched("its segmentation maps differ from its images in number or size")
        if self._is_pil:
            check_sides([labels[None] for labels in values])
        inputs = [self._as_input(labels) for labels in values]
        key = nesting.typical(), kinds[0]
        return inputs, self._forms.outcome(key, self._compare, reference, options, *key)

    def run(self, inputs: list[Array], form: OutputForm | Fixed) -> Any:
        return form.of(_ours(self._pipeline(), inputs))

    def _as_input(self, labels: Array) -> Array:
        """Return an image for a map [height, width], which is reduced if that is asked for.

        Labels from 0 to 255 are its grey levels, u8 [height, width]. Any others travel as the three
        bytes of a colour, u8 [height, width, 3]. Either way, a black border has the label 0.
        """
        if self._blends and not self._is_pil and labels.dtype != U8:
            raise Unmatched("it blends labels in floating point unless they are uint8")
        if self._reduces and labels.dtype == bool:
            raise Unmatched("it is to reduce labels that are bool")
        if labels.dtype.kind == "f" and (labels != np.rint(labels)).any():
            raise Unmatched("a label is not a whole number")
        least, most = float(labels.min()), float(labels.max())
        if least >= 0 and most <= 255:
            grey = labels.astype(U8, copy=False)
            # 0 wraps around to 255, and 255 stays.
            return grey - (grey != _IGNORED) if self._reduces else grey
        if self._is_pil:
            raise Unmatched("a label is not from 0 to 255")
        if max(-least, most) > _MAX_LABEL:
            raise Unmatched(f"a label is not from {-_MAX_LABEL:,} to {_MAX_LABEL:,}")
        wide = labels.astype("<i4", order="C")
        if self._reduces:
            wide = np.where((wide == 0) | (wide == _IGNORED), _IGNORED, wide - 1)
        return wide.view(U8).reshape(*wide.shape, 4)[..., :3]

    def _compare(
        self, reference: Any, options: Mapping[str, Any], nesting: Nesting, kind: Kind
    ) -> OutputForm | Fixed:
        (count,) = nesting.lengths
        samples = [self._sample(size, kind[1]) for size in _SIZES]
        inputs = [self._as_input(labels) for labels in samples]

        def labels_of(call: list[int]) -> dict[str, Any]:
            images = [Image.fromarray(noise(*_SIZES[k])[..., :3]) for k in call]
            maps = nesting.hold([_as_kind(samples[k].copy(), kind) for k in call])
            try:
                result = dict(reference(images, maps, **options))
                others = dict(reference(images, **options))
            except Exception as error:  # anything that the other library raises
                raise Unmatched(f"it cannot be compared on such maps: {error}") from None
            if list(result) != [*others, LABELS] or not all(
                outputs.is_same(result[name], others[name]) for name in others
            ):
                raise Unmatched("segmentation maps change more of its result than `labels`")
            return {LABELS: result[LABELS]}

        with Pipeline(self._config, "cpu") as pipe:
            calls = [[k] * count for k in range(len(samples))]
            # A processor may refuse to stack labels that come out in different sizes.
            if nesting.holder == "list" and len({pipe([x])[LABELS].shape for x in inputs}) == 1:
                starts = range(0, len(samples), count)
                calls = [[(k + n) % len(samples) for n in range(count)] for k in starts]
            ours = [_ours(pipe, [inputs[k] for k in call]) for call in calls]
        return outputs.learn(ours, list(map(labels_of, calls)), "maps")[LABELS]

    def _sample(self, size: tuple[int, int], dtype: str) -> Array:
        """Return a test map [height, width], with labels beyond 8 bits where those are taken."""
        levels = noise(*size)[..., 0].astype(np.int64)
        if dtype == "bool":
            return levels > 127
        if dtype != "uint8" and not self._is_pil:
            levels[::2] = levels[::2] * 100 - (0 if dtype == "uint16" else 100)
        return levels.astype(dtype)


def _ours(pipe: Pipeline, inputs: list[Array]) -> Ours:
    """Return labels i64 [maps, height, width], for what `_as_input` has made of the maps."""
    ours = Ours(pipe(inputs), [len(inputs)])
    colours = ours.tensors[LABELS]
    labels = colours[:, 0].long()
    for index, image in enumerate(inputs):
        if image.ndim == 3:
            _, middle, high = colours[index]
            labels[index] += (middle.int() << 8) + (high.view(torch.int8).int() << 16)
    ours.tensors[LABELS] = labels
    return ours


def _unnest(given: Any) -> tuple[list[Any], Nesting]:
    """Return the maps in a processor's argument, and how it holds them."""
    if isinstance(given, list | tuple):
        holder = "list"
    elif isinstance(given, np.ndarray | torch.Tensor) and given.ndim == 3:
        holder = "stack"
    else:
        holder, given = "alone", [given]
    if not len(given):
        raise Unmatched("there is no segmentation map")
    return list(given), Nesting(holder, (len(given),))


def _fits(labels: Array, image: Any) -> bool:
    """Return whether a map [height, width] has its image's size. That of a path is not known."""
    if isinstance(image, str):
        return True
    is_pil = isinstance(image, Image.Image)
    shape = (image.height, image.width) if is_pil else tuple(getattr(image, "shape", ()))
    return labels.shape in (shape[:2], shape[1:])


def _read(mask: Any) -> tuple[Kind, Array]:
    """Return a map's kind, and its values [height, width]."""
    if isinstance(mask, Image.Image) and mask.mode in _MODES:
        library, values = "Image", np.asarray(mask)
    elif isinstance(mask, np.ndarray):
        library, values = "ndarray", mask
    elif torch.is_tensor(mask) and mask.is_cpu:
        library, values = "Tensor", arrays.to_host(mask)
    else:
        raise Unmatched("a segmentation map is not a grey or palette image, or an array on the CPU")
    if values.ndim != 2 or str(values.dtype) not in _TYPES:
        raise Unmatched(f"a segmentation map has {values.ndim} axes and the type {values.dtype}")
    if not values.size:
        raise Unmatched("a segmentation map is empty")
    return (library, str(values.dtype)), values


def _as_kind(values: Array, kind: Kind) -> Any:
    """Return values [height, width] as a map of some kind."""
    makers: dict[str, Any] = {"Image": Image.fromarray, "Tensor": torch.from_numpy}
    return makers.get(kind[0], np.asarray)(values)
