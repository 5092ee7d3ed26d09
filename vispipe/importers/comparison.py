"""Compares an imported config with the live processor that it came from, on test inputs.

A class's code may differ from release to release while its settings look the same. Test inputs
can miss a difference, so each class was also compared on random sizes and options in 4.57.6, 5.2.0
and 5.17.0. Beside the classes in `releases.REFUSED`, these differ and are refused:

- In 4.57: DeepseekVL, DeepseekVLHybrid, Janus, Nougat's `Fast` class, and Donut's with its default
  filter.
- In 5.17: the first three with their default mean, Fuyu's PIL class, RfDetr, MiniCPMV4_6 with
  `downsample_mode = "4x"`, and Gemma 4's video processors.
- In both: the video processors of Qwen3-VL, GLM and CohereCompass, unless they sample a fixed, even
  number of frames.
"""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from PIL import Image

from vispipe.base import dtypes
from vispipe.base.dtypes import F32, Array
from vispipe.base.errors import ConfigError, InputError, shape_text
from vispipe.base.schema import located
from vispipe.importers import live, torch_state
from vispipe.importers.files import JsonObject
from vispipe.importers.huggingface import releases

NamedArrays = dict[str, Array]
Build = Callable[[JsonObject], Any]  # from a config to its pipeline
Results = Iterator[tuple[NamedArrays, NamedArrays]]  # ours and the processor's, for each call
# The heights and widths of each call's images: tall and small, wide and large, and whole patches.
_IMAGE_CALLS = [[(437, 121), (97, 104)], [(701, 1506)], [(224, 224)]]
# Another release meets more sizes, since it may round a size or an offset otherwise.
_MORE_IMAGE_CALLS = [[(150 + 23 * step, 401 - 29 * step)] for step in range(10)]
# The frames, height and width of each clip whose pixels are compared.
_CLIPS = ((4, 97, 104), (3, 437, 121), (2, 224, 224))
# The same for clips whose sizes alone are compared, which costs no memory.
_LONG_CLIPS = [(count, 20 * count + 9, 1280) for count in range(3, 50, 3)]
# The numbers of frames from which both sides sample, and the rates of those clips in turn.
_TOTALS = np.unique(np.geomspace(1, 100_000, 300).astype(int)).tolist()
_RATES = (24, 25, 30000 / 1001, 14.58)
# Torch's variants of an arithmetic differ by at most this share of an output's range.
_TWO_LEVELS = 2 / 255


def checked(
    source: Any,
    config: JsonObject,
    overrides: Mapping[str, Any],
    build: Build,
) -> JsonObject:
    """Return an imported config with the live processor's types for its extra outputs.

    It is a ConfigError if their results differ in anything else.
    `overrides` are the settings that the import replaced. `build` makes a pipeline that gives
    f32 on the CPU. Any other source is not compared.
    """
    is_video = config.get("input", {}).get("kind") == "video"
    if not (call := live.call_of(source, is_video)):
        return config
    check = _checked_on_clips if is_video else _checked_on_images
    errors = []
    with located(type(source).__name__):
        for reading in _readings(call, overrides):
            try:
                return check(reading, config, build)
            except ConfigError as error:
                errors.append(error)
        raise errors[0]


def _readings(call: live.Call, overrides: Mapping[str, Any]) -> Iterator[live.Call]:
    """Yield the call with some settings replaced: as attributes, and then by its constructor.

    Classes differ in which of the two they heed.
    """
    processor = copy.copy(call.processor)
    vars(processor).update(overrides)
    options = {key: value for key, value in call.options.items() if key not in overrides}
    yield live.Call(processor, options)
    if overrides:
        saved = call.processor.to_dict() | copy.deepcopy(dict(overrides))
        try:
            processor = processor.from_dict(saved)
        except Exception:  # anything that the other library raises
            return
        yield live.Call(processor, options)


def _checked_on_images(call: live.Call, config: JsonObject, build: Build) -> JsonObject:
    with build(config) as pipe:
        return _fitted(config, _of_images(pipe, call))


def _checked_on_clips(call: live.Call, config: JsonObject, build: Build) -> JsonObject:
    policy = config["input"]
    # Releases differ on odd numbers of frames, which a fixed even number rules out.
    is_even = policy.get("frames", 1) % 2 == 0
    with build(config | {"input": {"kind": "video"}}) as pipe:  # this one takes every frame
        config = _fitted(config, _of_clips(pipe, call, is_even))
        if any(stage.get("rule") in ("clip-range", "shared-range") for stage in config["stages"]):
            _check_long_clips(pipe, call, is_even)
    if policy.keys() & {"frames", "fps"}:
        with build({"stages": [], "input": policy}) as pipe:
            _check_sampling(pipe, call, policy)
    return config


def _fitted(config: JsonObject, results: Results) -> JsonObject:
    """Check the values of each pair of results, and give the config the processor's types."""
    config = copy.deepcopy(config)
    extras = config.get("output", {}).get("extra", {})
    tolerance = _TWO_LEVELS if torch_state.other_arithmetic(config) else 0
    is_trusted = releases.installed() == releases.FOLLOWED
    for ours, theirs in results:
        _check_equal(ours, theirs, tolerance)
        is_trusted = True
        for name in extras.keys() & theirs.keys():
            table = extras[name] if isinstance(extras[name], dict) else {"kind": extras[name]}
            if "kind" in table and ours[name].dtype != theirs[name].dtype:
                extras[name] = table | {"dtype": dtypes.NAMES[theirs[name].dtype]}
    if not is_trusted:
        raise releases.refusal("it takes none of the test inputs, so it cannot be compared")
    return config


def _of_images(pipe: Any, call: live.Call) -> Results:
    """Yield both results for each call on test images that both sides take."""
    calls = list(_IMAGE_CALLS)
    if releases.installed() != releases.FOLLOWED:
        calls += _MORE_IMAGE_CALLS
    while calls:
        sizes = calls.pop(0)
        images = [Image.fromarray(noise(*size)[..., :3]) for size in sizes]
        boxes = {}
        if live.takes_boxes(call.processor.__class__):
            boxes["boxes"] = [[[0, 0, *image.size]] for image in images]
        ours = _ours(pipe, images)
        # Each image is a sample of its own, which some classes must be told.
        samples = [[image] for image in images]
        theirs = {}
        if ours:
            theirs = _theirs(call, samples, **boxes) or _theirs(call, images, **boxes)
        if theirs:
            yield ours, theirs
        elif len(sizes) > 1:  # images of different sizes may not stack
            calls += [[size] for size in sizes]


def _of_clips(pipe: Any, call: live.Call, is_even: bool) -> Results:
    """Yield both results for each test clip that both sides take."""
    for count, height, width in _CLIPS:
        if is_even:
            count += count % 2
        clip = noise_clip(count, (height, width))
        ours = _ours(pipe, [clip])
        if not ours:
            continue
        if theirs := _theirs(call, [clip], do_sample_frames=False):
            yield ours, theirs


def _check_long_clips(pipe: Any, call: live.Call, is_even: bool) -> None:
    """Compare the sizes that a rule gives if it shares a budget of pixels among the frames."""
    torch = import_module("torch")
    for count, height, width in _LONG_CLIPS:
        if is_even and count % 2:
            continue
        blank = torch.empty((count, 3, height, width), dtype=torch.uint8, device="meta")
        options = call.options | {"do_sample_frames": False, "return_tensors": "pt"}
        try:
            ours = pipe.shapes([_blank(count, height, width)])[0]["shapes"]["pixel_values_videos"]
            theirs = call.processor([blank], **options)["pixel_values_videos"].shape
        except Exception:  # one of the two refuses the clip
            continue
        if tuple(ours) != tuple(theirs):
            raise releases.refusal(f"it gives a clip of {count} frames another size")


def _check_sampling(pipe: Any, call: live.Call, policy: JsonObject) -> None:
    """Compare the frames that both sides take of clips of many lengths."""
    metadata = import_module("transformers.video_utils").VideoMetadata
    processor = copy.copy(call.processor)
    processor.fps = policy.get("fps")
    processor.num_frames = policy.get("frames")
    if policy.get("sampling") == "trimmed":
        processor.num_frames = policy["max_frames"]
    options = {key: getattr(processor, key, None) for key in processor.valid_kwargs.__annotations__}
    for total, rate in zip(_TOTALS, itertools.cycle(_RATES)):
        try:
            ours = pipe.shapes([{"frames": _blank(total, 8, 8), "fps": rate}])[0]["clip"].indices
            clip_metadata = metadata(total, rate, duration=total / rate)
            theirs = _array(processor.sample_frames(metadata=clip_metadata, **options))
        except Exception:  # one of the two refuses the clip
            continue
        # Steps in floats may add an index past the end, on which the processor then fails.
        if not np.array_equal(ours, theirs[theirs < total]):
            raise releases.refusal(f"it samples other frames of a clip that has {total:,}")


def _blank(count: int, height: int, width: int) -> Array:
    """Return black frames [count, height, width, 3] that take no memory."""
    return np.broadcast_to(np.uint8(0), (count, height, width, 3))


def _ours(pipe: Any, inputs: Sequence[Image.Image | Array]) -> NamedArrays:
    """Return a pipeline's outputs, or none if it refuses the inputs."""
    try:
        return dict(pipe(inputs).numpy())
    except InputError:
        return {}


def _theirs(call: live.Call, inputs: Sequence[object], **options: Any) -> NamedArrays:
    """Return a processor's outputs that hold numbers, or none if it refuses the inputs."""
    try:
        result = call.processor(inputs, **call.options | options | {"return_tensors": "pt"})
        named = result if isinstance(result, Mapping) else {"pixel_values": result}
        arrays = {name: _array(value) for name, value in named.items()}
    except Exception:  # anything that the other library raises
        return {}
    return {
        name: array for name, array in arrays.items() if array.dtype.kind in "biuf" and array.size
    }


def _array(value: Any) -> Array:
    """Return a tensor, or nested lists of tensors or numbers, as one array."""
    if isinstance(value, list | tuple):
        return np.array([_array(part) for part in value])
    if hasattr(value, "is_floating_point"):
        return np.asarray((value.float() if value.is_floating_point() else value).cpu())
    return np.asarray(value)


def _check_equal(ours: NamedArrays, theirs: NamedArrays, tolerance: float) -> None:
    """Raise ConfigError at the first output that differs by more than a share of its range."""
    for name in sorted(set(ours) ^ set(theirs)):
        raise releases.refusal(f"it gives {'an output' if name in theirs else 'no output'} {name}")
    for name, expected in theirs.items():
        actual = ours[name]
        if actual.shape != expected.shape:
            shapes = f"{shape_text(expected.shape)}, not {shape_text(actual.shape)}"
            raise releases.refusal(f"on test inputs, its {name} has the shape {shapes}")
        if actual.dtype == F32:  # the pipeline's `dtype` settles the type of the pixels
            expected = expected.astype(F32)
        if np.array_equal(actual, expected, equal_nan=True):
            continue
        is_rounding = actual.dtype == F32 and (
            np.abs(actual - expected).max() <= tolerance * np.ptp(expected)
        )
        if not is_rounding:
            raise releases.refusal(f"on test inputs, its {name} differs from what vispipe makes")


@cache
def noise(height: int, width: int) -> Array:
    """Return RGBA pixels [height, width, 4] whose detail survives any shrinking."""
    rng = np.random.default_rng(height)
    coarse = Image.fromarray(rng.integers(0, 256, (9, 9, 4), np.uint8)).resize((width, height), 0)
    return np.asarray(coarse ^ rng.integers(0, 128, (height, width, 4), np.uint8))


def noise_clip(count: int, size: tuple[int, int]) -> Array:
    """Return RGB frames [count, height, width, 3] that all differ."""
    frame = noise(*size)[..., :3]
    return np.stack([np.roll(frame, 7 * number, axis=1) for number in range(count)])
