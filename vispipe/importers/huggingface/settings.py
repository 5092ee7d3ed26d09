"""A Hugging Face image processor's settings, and the stages for those that all processors share."""

import copy
from fractions import Fraction
from typing import Annotated, Any

import msgspec
import numpy as np

from vispipe.base.errors import ConfigError
from vispipe.base.schema import convert, located
from vispipe.stages.geometry import pair

StageTable = dict[str, Any]
Recipe = tuple[list[StageTable], dict[str, Any]]  # the stages, and the extra outputs
# These bounds are far from any model's values, and keep products within f32 and 64-bit integers.
Whole = Annotated[int, msgspec.Meta(gt=0, le=1 << 40)]
Real = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]
Ratio = Annotated[float, msgspec.Meta(ge=1e-9, le=1e9)]
WholePair = Annotated[list[Whole], msgspec.Meta(min_length=2, max_length=2)]
_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # by Pillow's numbers
_SIZE_FORMS = (
    {"height", "width"},
    {"shortest_edge"},
    {"longest_edge"},
    {"shortest_edge", "longest_edge"},
    {"max_height", "max_width"},
    {"min_pixels", "max_pixels"},
)


class Settings:
    """A processor's options: those given, over its class's defaults.

    As in transformers, a null does not bring back the default. A null flag is off, and any other
    null is an error once its value is needed.
    """

    def __init__(self, given: dict[str, Any], defaults: dict[str, Any], is_pil: bool) -> None:
        self.given = given
        self.defaults = defaults
        self.is_pil = is_pil
        self.options = defaults | given
        self.match = "torchvision"  # the arithmetic of the resizes, unless they are Pillow's

    def get(self, key: str, kind: Any = Whole) -> Any:
        """Return an option as the type `kind`, or raise ConfigError."""
        if not self.has(key):
            raise ConfigError(f"the option {key!r} is {'null' if key in self.given else 'missing'}")
        with located(f"option {key!r}"):
            return convert(self.options[key], kind)

    def has(self, key: str) -> bool:
        return self.options.get(key) is not None

    def is_on(self, key: str) -> bool:
        return self.has(key) and self.get(key, bool)

    def refuse(self, key: str, value: bool = True) -> None:
        """Raise ConfigError if a flag has this value."""
        if self.is_on(key) == value:
            raise ConfigError(f"the option {key} = {str(value).lower()} is not supported")

    def refuse_pil(self, reason: str) -> None:
        if self.is_pil:
            raise ConfigError(f'backend = "pil" is not supported for this class: {reason}')

    def refuse_one_channel(self) -> None:
        """Refuse settings for grey images, which the reference leaves with one channel."""
        statistics = [self.options.get(key) for key in ("image_mean", "image_std")]
        is_grey = all(
            isinstance(values, list | tuple) and len(values) == 1 for values in statistics
        )
        if is_grey and self.is_on("do_normalize") and not self.is_on("do_convert_rgb"):
            raise ConfigError(
                "an image_mean and image_std for one channel are not supported, since vispipe "
                "makes three; for RGB, give three values or set do_convert_rgb"
            )

    def require(self, key: str, *values: Any) -> Any:
        """Return an option that is supported only with these values."""
        if (value := self.options.get(key)) not in values:
            raise ConfigError(f"the option {key} = {value!r:.80} is not supported")
        return value

    def but(self, **options: Any) -> "Settings":
        """Return these settings with some options replaced."""
        other = copy.copy(self)
        other.options = self.options | options
        return other

    def size(self, key: str) -> dict[str, int]:
        """Return a size as a table of named sides. Old files give a bare number or a list."""
        value = self.get(key, Whole | WholePair | dict[str, Whole | None])
        if isinstance(value, int) and key == "size" and not self.is_on("default_to_square"):
            return {"shortest_edge": value}
        if not isinstance(value, dict):
            return dict(zip(("height", "width"), pair(value), strict=True))
        size = {name: side for name, side in value.items() if side is not None}
        if set(size) not in _SIZE_FORMS:
            raise ConfigError(f"the option {key} = {size!s:.200} is not a form of size")
        return size

    def sides(self, key: str, *names: str) -> list[int]:
        """Return the named sides of a size; by default its height and width."""
        size = self.size(key)
        names = names or ("height", "width")
        if not set(names) <= set(size):
            raise ConfigError(
                f"the option {key} = {size} is not supported; expected {', '.join(names)}"
            )
        return [size[name] for name in names]

    def square(self, key: str, *names: str) -> int:
        """Return the side of a size that must be square."""
        if len(sides := set(self.sides(key, *names))) > 1:
            raise ConfigError(f"the option {key} with unequal sides is not supported")
        return sides.pop()

    def mean_colour(self) -> list[int]:
        return [int(255 * part) for part in self.get("image_mean", tuple[Real, Real, Real])]

    def resampling(self) -> StageTable:
        """Return the keys `filter` and `match`, for a stage that resizes."""
        number = self.get("resample", Annotated[int, msgspec.Meta(ge=0, lt=len(_FILTERS))])
        if self.is_pil:
            return {"filter": _FILTERS[number], "match": "pillow-13"}
        return {"filter": _FILTERS[number] if number else "nearest-exact", "match": self.match}

    def resize(self, **rule: Any) -> list[StageTable]:
        """Return a resize stage with these keys, or no stage if `do_resize` is off."""
        return [{"op": "resize", **rule, **self.resampling()}] if self.is_on("do_resize") else []

    def resize_to_size(self) -> list[StageTable]:
        """Return the resize stage that the form of `size` implies, if `do_resize` is on."""
        if not self.is_on("do_resize"):
            return []
        match size := self.size("size"):
            case {"shortest_edge": short, "longest_edge": long}:
                return self.resize(shortest=short, longest=long)
            case {"shortest_edge": short}:
                return self.resize(shortest=short)
            case {"max_height": height, "max_width": width}:
                return self.resize(rule="fit-down", size=[height, width])
            case {"height": height, "width": width}:
                return self.resize(size=[height, width])
        raise ConfigError(f"the option size = {size} is not supported")

    def crop(self, size: list[int]) -> list[StageTable]:
        stage: StageTable = {"op": "center_crop", "size": size}
        if self.is_pil:
            stage["odd_border"] = "first"
        return [stage]

    def center_crop(self) -> list[StageTable]:
        return self.crop(self.sides("crop_size")) if self.is_on("do_center_crop") else []

    def pad(self) -> list[StageTable]:
        if not self.is_on("do_pad"):
            return []
        if self.has("pad_size"):
            return [{"op": "pad", "size": self.sides("pad_size")}]
        return [{"op": "pad"}]

    def tiles(self, size: Any, **keys: Any) -> StageTable:
        return {"op": "tiles", "size": size, **keys, **self.resampling()}

    def in_floats(self, match: str, scales: bool = False, **keys: Any) -> list[StageTable]:
        """Return a `to_float` stage, and change these settings so that later resizes use `match`.

        With `scales`, the stage also does the rescaling, which later stages then leave out.
        """
        if scales:
            self.refuse("do_rescale", False)
            for stage in self.but(do_normalize=False).values():
                if "other" in stage:
                    keys["scale"] = stage["other"]
                else:
                    keys["std"] = stage["divisor"]
            self.options["do_rescale"] = False
        self.match = match
        self.is_pil = False
        return [{"op": "to_float", **keys}]

    def bgr_values(self) -> list[StageTable]:
        """Return the stages of a class that reverses the channels after it has normalised them."""
        stages = [
            {key: value[::-1] if isinstance(value, list) else value for key, value in stage.items()}
            for stage in self.values()
        ]
        return [{"op": "channel_order", "order": "bgr"}, *stages]

    def values(self) -> list[StageTable]:
        """Return the stage that rescales and normalises, with the back end's own roundings."""
        rescales = self.is_on("do_rescale")
        normalizes = self.is_on("do_normalize")
        factor = self.get("rescale_factor", Ratio) if rescales else 1
        mean, std = np.float32(0), np.float32(1)
        if normalizes:
            mean = np.float32(self.get("image_mean", Real | tuple[Real, ...]))
            std = np.float32(self.get("image_std", Real | tuple[Real, ...]))
        times, divisor = 1, 1.0
        if rescales and self.is_pil:
            times, divisor = _as_division(factor)
        elif rescales and normalizes:  # torchvision's classes fold the factor into these
            mean, std = mean * np.float32(1 / factor), std * np.float32(1 / factor)
        elif rescales:
            if factor > 1 and isinstance(self.options["rescale_factor"], int):
                raise ConfigError("a whole rescale_factor overflows the reference's 8 bits")
            return [{"op": "mul", "other": factor}]
        stage = {"op": "normalize", "divisor": divisor, "mean": mean, "std": std}
        stage = {key: _shortest_digits(value) for key, value in stage.items()}
        stages: list[StageTable] = []
        if times != 1:
            stages.append({"op": "mul", "other": times})
        if rescales or normalizes:
            stages.append(stage)
        return stages


def _as_division(factor: float) -> tuple[int, float]:
    """Return a multiplier and a divisor that in f32 give each level's product in f64."""
    levels = np.arange(256)
    for times, divisor in ((1, 1 / factor), Fraction(repr(factor)).as_integer_ratio()):
        scaled = np.float32(levels) * np.float32(times) / np.float32(divisor)
        if times < 1 << 16 and (scaled == np.float32(levels * factor)).all():
            return times, divisor
    raise ConfigError(f"the option rescale_factor = {factor} has no exact f32 form")


def _shortest_digits(value: Any) -> Any:
    """Return a number, or each of an array, with the fewest digits that give the same f32."""
    if isinstance(value, str):
        return value
    if np.ndim(value):
        return [_shortest_digits(inner) for inner in value]
    number = float(str(np.float32(value)))
    return int(number) if number.is_integer() else number
