"""A config's parts, as they are once it has been read."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from vispipe import stages
from vispipe.base import dtypes
from vispipe.base.dtypes import Array, DType
from vispipe.base.pixel_format import MAX_BANDS
from vispipe.expr.graph import CHANNEL, COLUMN, ROW
from vispipe.stages.geometry import Area, Level
from vispipe.stages.sampling import MAX_FRAMES, RULES

FrameCount = Annotated[int, msgspec.Meta(gt=0, le=MAX_FRAMES)]
Rate = Annotated[float, msgspec.Meta(ge=1e-6, le=1e6)]
SampleValue = Annotated[float, msgspec.Meta(ge=-1e300, le=1e300)]  # 255 times it is finite
Band = Annotated[int, msgspec.Meta(ge=0, lt=MAX_BANDS)]
Bands = Annotated[tuple[Band, ...], msgspec.Meta(min_length=1, max_length=MAX_BANDS)]
# A mask's labels travel in 24 bits. The negative ones are for ignored pixels, such as -100.
MIN_LABEL, MAX_LABEL = -255, (1 << 24) - 257
# Beside true, false, "drop" and a colour, these say what other libraries do. Importers write them.
ORIENTATIONS = ("files", "torchcodec", "torchvision", "tiff")
ALPHAS = (
    "drop",
    "white-unless-file",
    "pil",
    "torchvision",
    "torchvision-drop",
    "checkerboard",
    "refuse",
)


@dataclass(frozen=True, kw_only=True)
class Input:
    """What the inputs are, and how images are decoded.

    `kind` is images, clips of video, or tensors of any type. `axes` names a tensor's axes.
    `orientation` turns an image as its metadata says; a word turns only what another library
    turns. `alpha` is "drop", a colour to lay the image on, or a word for another library's way.
    `range` is the two samples that become 0 and 255, in an image that is deeper than 8 bits, signed
    or floating-point. `max_pixels` is the largest image, before or after a resize. `truncated` says
    whether a JPEG that lacks some of its data is refused, or filled as Pillow fills it.

    `samples` says whether an image becomes 8-bit RGB, or keeps the type and the bands that it is
    stored with. `bands` then picks and orders those, by their numbers from 0.

    `order` and `layout` describe the arrays that are passed as images or frames, and not files or
    PIL images. `grey` says whether a grey array or PIL image is repeated in three channels, or is
    refused.

    `sampling` is the rule that chooses a clip's frames. It takes so many `frames`, or `fps` in each
    second, or else all. `min_frames`, `max_frames` and `frame_multiple` bound their number.
    `assumed_fps` is the rate of decoded frames that come without one. `max_clip_pixels` is the most
    in all the frames that are taken of a clip. `hdr` says whether a clip in PQ or HLG is
    tone-mapped, or keeps its signal's levels.
    """

    kind: Literal["image", "video", "tensor"] = "image"
    axes: tuple[str, ...] | None = None
    orientation: bool | str = True
    alpha: str | tuple[Level, Level, Level] = "drop"
    range: tuple[SampleValue, SampleValue] | None = None
    max_pixels: Annotated[int, msgspec.Meta(gt=0)] = 1 << 28
    truncated: Literal["refuse", "fill"] = "refuse"
    samples: Literal["rgb", "keep"] = "rgb"
    bands: Bands | None = None
    order: Literal["rgb", "bgr"] = "rgb"
    layout: Literal["hwc", "chw"] = "hwc"
    grey: Literal["repeat", "refuse"] = "repeat"
    sampling: Literal[*RULES] = "starts"  # type: ignore[valid-type]
    frames: FrameCount | None = None
    fps: Rate | None = None
    min_frames: FrameCount | None = None
    max_frames: FrameCount | None = None
    frame_multiple: FrameCount | None = None
    assumed_fps: Rate | None = None
    max_clip_pixels: Area = 1 << 32
    hdr: Literal["tone-map", "keep"] = "tone-map"

    @property
    def batch_size(self) -> int:
        """The inputs in a batch, unless the caller says. One clip may take a gigabyte."""
        return 4 if self.kind == "video" else 64

    @property
    def file_kind(self) -> str:
        """What a search for files looks for: the `kind`, or images that may be .npy files too."""
        return "samples" if self.samples == "keep" else self.kind

    @property
    def item_axes(self) -> tuple[str, ...]:
        return (ROW, COLUMN, CHANNEL) if self.axes is None else self.axes


@dataclass(frozen=True, kw_only=True)
class Output:
    """The outputs.

    `name` is the main output's key, and `dtype` its type. `layout` moves the channel axis to the
    front or the back, or as "strip" lays all patches side by side. `nested` makes each image a
    sample, with an axis for its pictures, and each clip one with an axis for its frames. With
    `pad_frames`, shorter clips then gain frames of zeros. `extra` adds outputs such as sizes and
    masks, each by its name and its kind or table.

    `mask_fill` is the label of the border and the padding of a call's `masks`. `mask_filter` is
    their filter where the `match` is one of torch's, which has two nearest ones.
    """

    name: Annotated[str, msgspec.Meta(min_length=1)] = "pixel_values"
    layout: Literal["chw", "hwc", "strip"] | None = None
    dtype: str = "bf16"
    nested: bool = False
    pad_frames: bool = False
    extra: dict[str, str | dict[str, Any]] = field(default_factory=dict)
    mask_fill: Annotated[int, msgspec.Meta(ge=MIN_LABEL, le=MAX_LABEL)] = 255
    mask_filter: Literal["nearest", "nearest-exact"] = "nearest"


class DeclaredTensor(NamedTuple):
    """One entry of `tensors`. With no `value`, it is passed with each call."""

    axes: tuple[str, ...]
    dtype: DType | None
    value: Array | None


class StageCall(NamedTuple):
    """One entry of `stages`."""

    place: str  # what messages call it, such as "stage 2 (resize)"
    stage: stages.Stage
    arguments: dict[str, Any]
    start: str | None  # the key `from`: a saved value to start from
    save: str | None

    def value_of(self, key: str) -> Any:
        """Return what one of its stage's keys was given, or else the key's default."""
        return self.arguments.get(key, self.stage.keys[key].default)


@dataclass(frozen=True)
class Config:
    name: str
    input: Input
    tensors: dict[str, DeclaredTensor]
    calls: list[StageCall]
    output: Output
    fused: bool = True  # otherwise each stage's result goes to memory, so that it can be timed
    is_retyped: bool = False  # whether the output's type is the caller's, and not the config's own
    filler: int = 0  # the value of the output rows that only fill a stack

    def with_dtype(self, given: Any) -> "Config":
        """Return the config with another output type, unless that is None."""
        if given is None:
            return self
        dtype = dtypes.named(given)
        output = replace(self.output, dtype=dtypes.NAMES[dtype])
        is_retyped = self.is_retyped or dtype != dtypes.parse(self.output.dtype)
        return replace(self, output=output, is_retyped=is_retyped)
