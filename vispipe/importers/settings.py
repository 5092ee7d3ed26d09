"""A Hugging Face image processor's settings, and the stages for those that all processors share."""

from typing import Any

import numpy as np

from vispipe.base.errors import ConfigError
from vispipe.base.schema import convert, located

Stage = dict[str, Any]
_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # by Pillow's numbers


class Settings:
    """Notes which keys have been read, so that any other can be refused."""

    def __init__(self, given: dict[str, Any], defaults: dict[str, Any], backend: str) -> None:
        self.given = {key: value for key, value in given.items() if value is not None}
        self.defaults, self.is_pil = defaults, backend == "pil"
        self.read: set[str] = set()

    def get(self, key: str, kind: Any = bool) -> Any:
        self.read.add(key)
        value = self.given.get(key, self.defaults.get(key, False if kind is bool else None))
        if value is None:
            raise ConfigError(f"the option {key!r} is missing")
        with located(f"option {key!r}"):
            return convert(value, kind)

    def has(self, key: str) -> bool:
        return key in self.given or key in self.defaults

    def refuse(self, key: str, value: bool = True) -> None:
        if self.get(key) == value:
            raise ConfigError(f"the option {key} = {str(value).lower()} is not supported")

    def size(self, key: str, square: bool = True) -> dict[str, int]:
        """Old files give a bare number or a list."""
        value = self.get(key, int | tuple[int, int] | dict[str, int | None])
        if isinstance(value, dict):
            return {name: side for name, side in value.items() if side is not None}
        if isinstance(value, int) and not square:
            return {"shortest_edge": value}
        height, width = (value, value) if isinstance(value, int) else value
        return {"height": height, "width": width}

    def sides(self, key: str, *names: str, square: bool = True) -> list[int]:
        size, names = self.size(key, square), names or ("height", "width")
        if set(size) != set(names):
            raise ConfigError(
                f"the option {key} = {size} is not supported; expected {', '.join(names)}"
            )
        return [size[name] for name in names]

    def resampling(self) -> Stage:
        number = self.get("resample", int)
        if number not in range(len(_FILTERS)):
            raise ConfigError(f"the option resample = {number} is not supported")
        if self.is_pil:
            return {"filter": _FILTERS[number], "match": "pillow-13"}
        return {"filter": _FILTERS[number] if number else "nearest-exact", "match": "torchvision"}

    def resize(self, **rule: Any) -> list[Stage]:
        stage = {"op": "resize", **rule, **self.resampling()}
        return [stage] if self.get("do_resize") else []

    def resize_to(self, size: dict[str, int]) -> list[Stage]:
        match size:
            case {"shortest_edge": short, "longest_edge": long}:
                return self.resize(shortest=short, longest=long)
            case {"shortest_edge": short}:
                return self.resize(shortest=short)
            case {"max_height": height, "max_width": width}:
                return self.resize(rule="fit-down", size=[height, width])
            case {"height": height, "width": width}:
                return self.resize(size=[height, width])
        raise ConfigError(f"the option size = {size} is not supported")

    def crop(self, size: list[int]) -> list[Stage]:
        return [
            {"op": "center_crop", "size": size} | ({"odd_border": "first"} if self.is_pil else {})
        ]

    def center_crop(self) -> list[Stage]:
        self.read.add("crop_size")
        return self.crop(self.sides("crop_size")) if self.get("do_center_crop") else []

    def pad(self) -> list[Stage]:
        size = {"size": self.sides("pad_size")} if self.has("pad_size") else {}
        return [{"op": "pad", **size}] if self.get("do_pad") else []

    def values(self) -> list[Stage]:
        """Rescaling and normalising, in the back end's own order of roundings."""
        factor = self.get("rescale_factor", float)
        rescales, normalizes = self.get("do_rescale"), self.get("do_normalize")
        if factor <= 0:
            raise ConfigError(f"the option rescale_factor = {factor} is not supported")
        mean, std = (self.get(key, float | list[float]) for key in ("image_mean", "image_std"))
        mean, std = (np.float32(x if normalizes else y) for x, y in ((mean, 0), (std, 1)))
        divisor = 1.0
        if rescales and self.is_pil:
            levels, divisor = np.arange(256), 1 / factor
            if (np.float32(levels * factor) != np.float32(levels) / np.float32(divisor)).any():
                raise ConfigError(f"the option rescale_factor = {factor} has no exact f32 form")
        elif rescales and normalizes:
            mean, std = mean * np.float32(1 / factor), std * np.float32(1 / factor)
        elif rescales:
            return [{"op": "mul", "other": factor}]
        stage = {"op": "normalize", "divisor": divisor, "mean": mean, "std": std}
        return [{key: _shortest_digits(value) for key, value in stage.items()}] * (
            rescales or normalizes
        )


def _shortest_digits(value: Any) -> Any:
    if isinstance(value, str):
        return value
    if np.ndim(value):
        return [_shortest_digits(inner) for inner in value]
    number = float(str(np.float32(value)))
    return int(number) if number.is_integer() else number
