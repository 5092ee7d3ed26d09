"""Runs a pipeline within a video processor's call, which still reads its options and samples."""

import copy
import platform
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers.image_utils import infer_channel_dimension_format
from transformers.video_utils import VideoMetadata

from vispipe import importers
from vispipe.base.dtypes import F32, I64, DType
from vispipe.config.model import Input
from vispipe.decode.video import demux
from vispipe.decode.video.clips import Clip, open_clip
from vispipe.geometry.batch_layout import Sample
from vispipe.importers import live
from vispipe.importers.comparison import noise_clip
from vispipe.inputs import arrays
from vispipe.inputs.video import VideoInput
from vispipe.integrations import outputs
from vispipe.integrations.images import Unmatched, check_levels
from vispipe.integrations.matching import Comparisons
from vispipe.integrations.outputs import Fixed, Ours, OutputForm
from vispipe.pipeline import Pipeline, plan_of
from vispipe.stages.sampling import check_count

Options = Mapping[str, Any]
SAMPLING = ("num_frames", "fps")
# On these, and an even height, FFmpeg's conversion to RGB on x86-64 is ours.
_AGREED_FORMATS = ("yuv420p", "yuvj420p", "yuv422p", "yuvj422p", "yuv444p", "yuvj444p")
_MIRRORED = (2, 4, 5, 7)  # as EXIF orientations
_RENAMING = ("Timesformer", "VideoMAE", "Vivit")  # these name their output afterwards
_SIZES = ((97, 104), (437, 121), (360, 640))  # of the clips on which it is compared


def call(reference: Any, given: Any, options: Options, run: Callable[..., Any]) -> Any:
    """Call a copy of a video processor that decodes nothing and copies no frame.

    `run` takes the place of its work on the pixels, and gets the clips and the merged options.
    """
    spy = copy.copy(reference)
    spy.fetch_videos = _opened
    spy._decode_and_sample_videos = partial(_sampled, spy)
    spy._prepare_input_videos = _prepared
    spy._preprocess = lambda videos, **merged: run(videos, merged)
    return spy.preprocess(given, **options)


def _opened(given: Any, sample_indices_fn: Any = None) -> Any:
    """Work as `fetch_videos` does with torchcodec, but leave the frames in their file."""
    if isinstance(given, list):
        return list(zip(*[_opened(path, sample_indices_fn) for path in given], strict=True))
    if not isinstance(given, str) or given.startswith(("http://", "https://")):
        raise Unmatched("a clip is neither a local file nor decoded frames")
    clip = _as_torchcodec(open_clip(given, Input(kind="video", hdr="keep")))
    height, width = clip.size
    metadata = VideoMetadata(clip.count, clip.rate, width, height, clip.duration, "torchcodec")
    indices = sample_indices_fn(metadata=metadata) if sample_indices_fn else np.arange(clip.count)
    metadata.frames_indices = indices
    return VideoInput("file", [clip], _sample(indices, clip.count)), metadata


def _as_torchcodec(clip: Clip) -> Clip:
    """Return a clip that gives torchcodec's frames, or raise Unmatched if that is not certain."""
    is_agreed = clip.pixel_format in _AGREED_FORMATS and clip.stored_size[0] % 2 == 0
    if not is_agreed or platform.machine() not in ("x86_64", "AMD64"):
        raise Unmatched("decoders agree only on x86-64, for 8-bit YUV with an even height")
    if clip.conversion.turn in _MIRRORED:
        raise Unmatched("decoders disagree about a display matrix that mirrors")
    if clip.container not in demux.COMMON_CONTAINERS or not clip.is_regular:
        raise Unmatched("decoders number the frames of such a clip differently")
    return replace(clip, conversion=clip.conversion._replace(as_torchcodec=True))


def _sampled(
    spy: Any, videos: Any, video_metadata: Any, do_sample_frames: Any, sample_indices_fn: Any
) -> tuple[list[VideoInput], Any]:
    """Work as `_decode_and_sample_videos` does, but only note which decoded frames are taken."""
    videos, metadata = type(spy)._decode_and_sample_videos(
        spy, videos, video_metadata, do_sample_frames=False, sample_indices_fn=sample_indices_fn
    )
    clips = []
    for video, clip_metadata in zip(videos, metadata, strict=True):
        if not isinstance(video, VideoInput):
            indices = np.arange(len(video))
            if do_sample_frames:
                indices = sample_indices_fn(metadata=clip_metadata)
                clip_metadata.frames_indices = indices
            video = VideoInput("stack", [video], _sample(indices, len(video)))
        clips.append(video)
    return clips, metadata


def _sample(indices: Any, total: int) -> Sample:
    """Return the sample that takes the frames `indices` [n] of a clip that has `total`."""
    taken = np.asarray(indices, I64)
    is_in_range = len(taken) > 0 and 0 <= taken[0] <= taken[-1] < total
    if not is_in_range or (np.diff(taken) < 0).any():
        raise Unmatched("it samples no frame, one that is not there, or frames out of order")
    check_count(len(taken))
    return Sample(taken, None, total, None)


def _prepared(
    videos: list[VideoInput], input_data_format: Any = None, **others: Any
) -> list[VideoInput]:
    """Return the clips with each stack of frames as u8 [frames, 3, height, width]."""

    def planar(stack: Any) -> Any:
        check_levels(stack)
        is_last = (input_data_format or infer_channel_dimension_format(stack)) == "channels_last"
        array = arrays.to_host(stack).transpose((0, 3, 1, 2) if is_last else (0, 1, 2, 3))
        if array.shape[1] != 3:
            raise Unmatched("a clip's frames are not RGB")
        return array

    return [
        clip._replace(parts=[planar(*clip.parts)]) if clip.kind == "stack" else clip
        for clip in videos
    ]


class _Recipe(NamedTuple):
    """How a pipeline's outputs become a processor's result."""

    dtype: DType  # of the main output
    mapping: Any  # the type of the result
    forms: list[OutputForm | Fixed]


class VideoMatch:
    """A video processor's merged options as a pipeline, which is compared before it is used.

    It keeps a copy of the processor, whose attributes must not have changed.
    """

    def __init__(self, reference: Any, merged: Options, device: str) -> None:
        config = importers.of_video_call(reference, merged)
        output = config["output"]
        if merged.get("return_tensors") is None and not output.get("pad_frames"):
            output["nested"] = False  # it gives a list, whose clips may differ in length
        if any(live.is_a(reference, f"{name}VideoProcessor") for name in _RENAMING):
            output["name"] = "pixel_values_videos"
        self._config = config
        self._name = output["name"]
        self._theirs = partial(copy.copy(reference)._preprocess, **merged)
        self._pipeline = cache(lambda dtype: Pipeline(config, device, dtype))
        self._recipes = Comparisons[_Recipe]()
        self._agrees_on_size = lru_cache(maxsize=4096)(self._compare_size)

    def run(self, clips: list[VideoInput], dtype: DType | None) -> Any:
        """Return the result for some clips, perhaps with its main output already in `dtype`."""
        collation = plan_of(self._pipeline(F32)).collation
        shapes = list(map(_shape, clips))
        # Clips whose frames do not fill their last patches are a sort of their own.
        is_ragged = any(count % collation.depth for count, _, _ in shapes)
        recipe = self._recipes.outcome(is_ragged, self._compare, is_ragged)
        if collation.geometry.counts_frames and not all(map(self._agrees_on_size, shapes)):
            raise Unmatched("for some numbers of frames, this release of it has another size")
        if dtype is None or recipe.dtype != F32:
            dtype = recipe.dtype
        pipe = self._pipeline(dtype)
        ours = Ours(pipe(clips), [1] * len(clips))
        return recipe.mapping({form.name: form.of(ours) for form in recipe.forms})

    def _compare(self, is_ragged: bool) -> _Recipe:
        """Run both on the CPU, which gives the bits that a GPU would, with nothing to compile."""
        with Pipeline(self._config, "cpu") as pipe:
            depth = plan_of(pipe).collation.depth
            counts = [patches * depth + int(is_ragged) for patches in (3, 2, 1)]
            first, second, third = (
                clip.transpose(0, 3, 1, 2) for clip in map(noise_clip, counts, _SIZES)
            )
            if pipe([first, second], on_error="skip").errors:  # sizes cannot mix
                second = first[::-1].copy()
            calls = [[first, second], [third]]
        try:
            theirs = [self._theirs(videos=list(map(torch.from_numpy, clips))) for clips in calls]
        except Exception as error:  # anything that the other library raises
            raise Unmatched(f"it cannot be compared on such clips: {error}") from None
        dtype = outputs.dtype_of(theirs[0].get(self._name, 0))
        with Pipeline(self._config, "cpu", dtype) as pipe:
            ours = [Ours(pipe(clips), [1] * len(clips)) for clips in calls]
        forms = outputs.learn(ours, theirs, "clips")
        return _Recipe(dtype, type(theirs[0]), list(forms.values()))

    def _compare_size(self, shape: tuple[int, int, int]) -> bool:
        """Ask both for a clip's grid, without any pixels. Releases differ in few of them."""
        count, height, width = shape
        blank = torch.empty((count, 3, height, width), dtype=torch.uint8, device="meta")
        plan = plan_of(self._pipeline(F32))
        ours, _ = plan.extras["video_grid_thw"].values(plan.batches.alone(height, width, count))
        try:
            return np.array_equal(self._theirs(videos=[blank])["video_grid_thw"], ours)
        except Exception:  # anything that the other library raises
            return False


def _shape(clip: VideoInput) -> tuple[int, int, int]:
    """Return the number of frames that are taken of a clip, and their height and width."""
    assert clip.sample
    height, width = clip.parts[0].size if clip.kind == "file" else clip.parts[0].shape[2:]
    return len(clip.sample.indices), height, width
