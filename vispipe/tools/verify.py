"""Runs a model's own preprocessing beside a pipeline, and says how and why they differ."""

import io
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from vispipe.base import dtypes
from vispipe.base.dtypes import F64, U8, Array
from vispipe.base.errors import ConfigError, InputError, quoted, shape_text
from vispipe.base.files import read_file
from vispipe.config.model import Input
from vispipe.decode.video import demux
from vispipe.decode.video.clips import open_clip
from vispipe.geometry.batch_layout import Sample
from vispipe.importers import files, live, policy
from vispipe.importers.huggingface import releases
from vispipe.inputs import arrays, orientation
from vispipe.inputs.video import VideoInput
from vispipe.pipeline import Pipeline

_OF_IMAGES = "decoding: see orientation and alpha under [input], or 16-bit samples"
_OF_PIL_IMAGES = "decoding, only as a PIL image: see orientation and alpha under [input]"
_OF_CLIPS = "decoding: decoders agree only on 8-bit video with an even height"
NamedArrays = dict[str, Array]
FilePath = str | os.PathLike[str]


class Reference(NamedTuple):
    """A model's own preprocessing.

    `of_file` returns an input with the pixels that the reference has decoded, and its outputs.
    `of_image` takes a PIL image, for a reference that may treat one otherwise than a path.
    """

    of_file: Callable[[FilePath], tuple[Any, NamedArrays]]
    of_image: Callable[[Image.Image], NamedArrays] | None = None
    converts: bool = False  # whether it takes a PIL image that is not RGB


class Difference(NamedTuple):
    output: str
    cause: str
    share: float = 1.0
    largest: float | None = None

    def __str__(self) -> str:
        amount = ""
        if self.largest is not None:
            amount = f"{100 * self.share:.3g}% of values differ, by up to {self.largest:.3g}; "
        return f"{self.output}: {amount}likely cause: {self.cause}"


def load_reference(source: str, backend: str, kind: str) -> Reference:
    """Return a source's own preprocessing, loaded by its library as a user would load it."""
    saved = files.find(source, None, None, kind)
    try:
        if kind == "video":
            return _video_reference(saved)
        return _timm_reference(saved) if saved.is_timm else _transformers_reference(saved, backend)
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"verify runs the reference, so it needs {error.name} installed"
        ) from None
    except Exception as error:  # anything that the other library raises
        library = "timm" if saved.is_timm else "transformers"
        raise ConfigError(f"{library} cannot load it: {str(error).strip():.300}") from None


def _loaded(saved: files.LoadedSettings, loader: str, **options: Any) -> Any:
    """Return the processor that one of transformers' automatic classes loads."""
    import torch  # noqa: F401 (transformers would only complain later)
    import transformers

    releases.check_installed()
    if saved.model and os.path.isfile(saved.source):  # it does not look beside a file by itself
        folder = os.path.dirname(os.path.abspath(saved.source))
        options["config"] = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    load = getattr(transformers, loader).from_pretrained
    return load(saved.source, trust_remote_code=False, **options)


def _video_reference(saved: files.LoadedSettings) -> Reference:
    from transformers.video_utils import VideoMetadata

    processor = _loaded(saved, "AutoVideoProcessor")

    def outputs(path: FilePath) -> tuple[Any, NamedArrays]:
        # The reference chooses its own frames, and then gets only those.
        clip = open_clip(path, Input(kind="video"))
        metadata = VideoMetadata(clip.count, clip.rate, duration=clip.duration)
        indices = np.arange(clip.count)
        if getattr(processor, "do_sample_frames", None):
            options = {
                k: getattr(processor, k, None) for k in processor.valid_kwargs.__annotations__
            }
            indices = np.asarray(processor.sample_frames(metadata=metadata, **options))
        frames = _frames_by_pyav(path, indices)
        result = processor([frames], do_sample_frames=False, return_tensors="pt", **saved.options)
        named = {
            name: arrays.to_host(output)
            for name, output in result.items()
            if name != "video_metadata"
        }
        sample = Sample(indices, clip.rate, clip.count, clip.duration)
        return VideoInput("images", list(frames), sample), named

    return Reference(outputs)


def _frames_by_pyav(path: FilePath, indices: Array) -> Array:
    """Decode a whole clip, and return the upright frames `indices` [n] in FFmpeg's own RGB.

    They are u8 [n, height, width, 3], at the size of the clip's first frame.
    """
    frames = {}
    wanted = set(indices.tolist())
    size = None
    with demux.video_stream(path, Input.max_pixels) as (stream, _):
        for index, frame in enumerate(stream.container.decode(stream)):
            size = size or (frame.width, frame.height)
            if index in wanted:
                scaled = frame.reformat(*size, interpolation="BICUBIC")
                pixels = scaled.to_ndarray(format="rgb24", threads=1)
                frames[index] = np.rot90(pixels, frame.rotation // 90)
    return np.stack([frames[index] for index in indices.tolist()])


def _transformers_reference(saved: files.LoadedSettings, backend: str) -> Reference:
    processor = _loaded(saved, "AutoImageProcessor", **releases.backend_options(backend))

    def outputs(image: Any) -> NamedArrays:
        size = image.size if isinstance(image, Image.Image) else image.shape[:0:-1]
        # A pose processor gets one box, which is the whole image.
        whole = [[[[0, 0, *size]]]] if live.takes_boxes(processor.__class__) else []
        result = processor([image], *whole, return_tensors="pt", **saved.options)
        named = result if isinstance(result, Mapping) else {"pixel_values": result}
        return {
            name: arrays.to_host(output) for name, output in named.items() if _has_numbers(output)
        }

    def of_file(path: FilePath) -> tuple[Any, NamedArrays]:
        image = _fetched(processor, path)
        if isinstance(image, Image.Image):
            return np.asarray(image), outputs(image)
        return arrays.to_host(image).transpose(1, 2, 0), outputs(image)

    return Reference(of_file, outputs, bool(getattr(processor, "do_convert_rgb", None)))


def _fetched(processor: Any, path: FilePath) -> Any:
    """Return the PIL image or tensor (3 x rows x columns) that a processor makes of a path."""
    with suppress(Exception), policy.quietly():  # torchvision reads only a few formats
        image = processor.fetch_images(os.path.abspath(path))
        if isinstance(image, Image.Image) or image.ndim == 3:  # an animated GIF has four axes
            return image
    with Image.open(path) as stored:  # its users then call `load_image`, which does this
        return ImageOps.exif_transpose(stored).convert("RGB")


def _has_numbers(value: Any) -> bool:
    """Return whether an output is more than a list of texts, or an empty one."""
    return not isinstance(value, list) or not all(isinstance(part, str) for part in value)


def _timm_reference(saved: files.LoadedSettings) -> Reference:
    import timm
    import torch

    settings = saved.settings  # timm has no loader for a loose file, or without an architecture
    if "architecture" in saved.model and not os.path.isfile(saved.source):
        scheme = "local-dir" if os.path.isdir(saved.source) else "hf-hub"
        with torch.device("meta"):  # the weights are not needed
            settings = timm.create_model(f"{scheme}:{saved.source}").pretrained_cfg
    transform = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=settings))

    def of_file(path: FilePath) -> tuple[Any, NamedArrays]:
        with Image.open(path) as stored:  # as timm's data sets do
            image = stored.convert("RGB")
        return np.asarray(image), {"pixel_values": arrays.to_host(transform(image))[None]}

    return Reference(of_file)


def compare(pipe: Pipeline, reference: Reference, path: FilePath) -> list[Difference]:
    """Return how the two sides differ on a file, or raise InputError if both refuse it.

    The file is given as a path and, if they agree on that, as a PIL image. Floats are compared in
    the pipeline's output type.
    """
    return _on_path(pipe, reference, path) or _on_image(pipe, reference, path)


def _on_image(pipe: Pipeline, reference: Reference, path: FilePath) -> list[Difference]:
    """Compare the two on a PIL image, if it has an orientation or is not plain RGB."""

    def opened() -> Image.Image:
        image = Image.open(io.BytesIO(read_file(path)))
        return image if reference.converts or image.mode == "RGB" else image.convert("RGB")

    if reference.of_image is None:
        return []
    try:
        image = opened()
        is_plain = image.mode == "RGB" and not image.has_transparency_data
        if is_plain and image.getexif().get(orientation.TAG, 1) == 1:
            return []
        theirs = reference.of_image(image)
    except Exception:  # anything that the other libraries raise: no user can pass such an image
        return []
    batch = pipe([opened()], on_error="skip")
    if batch.errors:
        return [Difference("all", f"only vispipe refuses its PIL image: {batch.errors[0].cause}")]
    ours = batch.numpy()
    differences = []
    for name in ours:
        if name in theirs and (difference := _difference(name, ours[name], theirs[name])):
            differences.append(difference._replace(cause=_OF_PIL_IMAGES))
    return differences


def _on_path(pipe: Pipeline, reference: Reference, path: FilePath) -> list[Difference]:
    batch = pipe([path], on_error="skip")
    try:
        pixels, theirs = reference.of_file(path)
    except Exception as error:  # anything that the other library raises
        if batch.errors:
            raise batch.errors[0] from None
        return [
            Difference("all", f"only the reference refuses this file: {str(error) or repr(error)}")
        ]
    if batch.errors:
        return [Difference("all", f"only vispipe refuses this file: {batch.errors[0].cause}")]
    ours = batch.numpy()
    if batch.clips and not np.array_equal(batch.clips[0].indices, pixels.sample.indices):
        our_frames = quoted(batch.clips[0].indices.tolist())
        their_frames = quoted(pixels.sample.indices.tolist())
        return [Difference("all", f"the sampling: frames {our_frames} against {their_frames}")]
    differences = [
        Difference(name, f"only {'vispipe' if name in ours else 'the reference'} has this output")
        for name in sorted(set(ours) ^ set(theirs))
    ]
    for name in (name for name in ours if name in theirs):
        if difference := _difference(name, ours[name], theirs[name]):
            try:
                from_their_pixels = pipe([pixels]).numpy()[name]
            except InputError:
                from_their_pixels = ours[name]
            # If the outputs agree on the reference's pixels, only the decoding differs.
            is_deep = getattr(pixels, "dtype", U8) != U8
            if is_deep or not _difference(name, from_their_pixels, theirs[name]):
                difference = difference._replace(cause=_OF_CLIPS if batch.clips else _OF_IMAGES)
            differences.append(difference)
    return differences


def _difference(name: str, ours: Array, theirs: Array) -> Difference | None:
    """Return how two arrays of any shape differ, with floats compared in our type, or None."""
    if ours.shape != theirs.shape:
        shapes = f"{shape_text(ours.shape)} against {shape_text(theirs.shape)}"
        return Difference(name, f"the size rule, crop or layout: shape {shapes}")
    is_float = dtypes.is_float(theirs.dtype)
    if is_float:
        theirs = dtypes.cast(theirs, ours.dtype)
    a = dtypes.cast(ours, F64)
    b = dtypes.cast(theirs, F64)
    differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
    if not differs.any():
        return None
    cause = _likely_cause(a, b) if is_float else "the size rule"
    return Difference(name, cause, float(differs.mean()), float(np.abs(a - b)[differs].max()))


def _likely_cause(a: Array, b: Array) -> str:
    """Guess why ours (`a`) differs from theirs (`b`). Both are f64, of one shape."""
    if np.abs(a - b).max() <= 1e-5 * np.abs(b).max():
        return "the order of the arithmetic in normalize; only the last bits differ"
    is_planar = a.ndim >= 3 and a.shape[-3] == 3
    if is_planar and np.array_equal(a[..., ::-1, :, :], b):
        return "the channel order"
    if is_planar:
        for down, across in np.ndindex(3, 3):
            moved = np.roll(a, (down - 1, across - 1), (-2, -1))
            if min(a.shape[-2:]) > 2 and np.array_equal(moved[..., 1:-1, 1:-1], b[..., 1:-1, 1:-1]):
                return "the crop's offset, by one pixel: see `round` of center_crop"
    # If each of our levels always meets one level of theirs, the 8-bit pixels were the same.
    planes = (
        zip(np.moveaxis(a, -3, 0), np.moveaxis(b, -3, 0), strict=True) if is_planar else [(a, b)]
    )
    if all(_is_monotonic(x.ravel(), y.ravel()) for x, y in planes):
        return "the value stages: divisor, mean or std"
    return "the resize: its filter, `match` or size rule"


def _is_monotonic(x: Any, y: Any) -> bool:
    """Return whether `y` [n] never falls as `x` [n] rises."""
    return bool((np.diff(y[np.lexsort((y, x))]) >= 0).all())
