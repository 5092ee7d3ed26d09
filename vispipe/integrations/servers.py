"""Serves a processor's calls through vispipe, or by its own code if they cannot be matched."""

import functools
import inspect
import logging
import re
import threading
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch

from vispipe import importers
from vispipe.base import dtypes
from vispipe.base.dtypes import DType
from vispipe.base.errors import InputError
from vispipe.importers import live, torch_state
from vispipe.integrations import labels, outputs, videos
from vispipe.integrations.images import UNMATCHED, Nesting, Unmatched
from vispipe.integrations.matching import ImageMatch, Refused
from vispipe.pipeline import Pipeline

T = TypeVar("T")
_log = logging.getLogger("vispipe")
_MAX_MATCHES = 16  # the pipelines that a processor keeps, each for some options
# While a multimodal processor is at work, the names that its parts have returned.
returned_names: ContextVar[set[str] | None] = ContextVar("returned", default=None)


class Target(NamedTuple):
    """Where results go, and the type of their floats."""

    device: str
    dtype: DType | None

    def cast(self, value: Any) -> Any:
        if self.dtype is None:
            return value
        if not torch.is_tensor(value):
            return dtypes.cast(value, self.dtype) if value.dtype.kind == "f" else value
        return value.to(getattr(torch, self.dtype.name)) if value.is_floating_point() else value


class Server:
    """Serves an image processor and its copies, and remembers what it has compared and logged."""

    _inputs = "images"  # the name of a call's first argument

    def __init__(self, target: Target) -> None:
        self._target = target
        self._lock = threading.Lock()
        self._matches: dict[tuple[Any, ...], Any] = {}
        self._logged: set[str] = set()
        self._resolved = functools.cache(_resolve)

    def compare(self, reference: Any) -> None:
        """Compare the usual sort of call now, so that a user hears of a difference at once."""
        options = {"return_tensors": "pt"}
        device, _ = self.devices()
        try:
            match = self._match(reference, options, device)
            match.recipe(reference, options, Nesting("list", (3,)), "RGB")
        except Refused:
            pass  # it may want pairs
        except UNMATCHED as error:
            self._warn(reference, error)

    def call(self, reference: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Return what `reference.preprocess` would, on the target's device and in its type."""
        options = dict(keywords)
        returned = returned_names.get()
        device, torch_device = self.devices()
        inputs = list(arguments) if arguments else [options.pop(self._inputs, None)]
        # A multimodal processor casts afterwards, since some read the pixels through NumPy.
        target = self._target if returned is None else Target(device, None)
        if (asked := options.get("device", getattr(reference, "device", None))) is not None:
            device = "cpu"
            torch_device = torch.device(asked)
        try:
            if asked is not None and torch_device.type != "cpu":
                raise Unmatched("given a device, it resizes in floating point; leave `device` out")
            result = self._run(reference, options, inputs, device, target.dtype)
        except UNMATCHED as error:
            result = error
        if isinstance(result, UNMATCHED):  # outside the handler, so that its errors stand alone
            cause = result
            result = reference.preprocess(*arguments, **keywords)
            self._warn(reference, cause)
        if returned is not None and isinstance(result, Mapping):
            returned.update(result)

        def deliver(value: Any) -> Any:
            if torch.is_tensor(value) and not value.is_meta:
                # A multimodal processor reads sizes and counts one by one, for its tokens.
                is_small = value.ndim < 3 and value.dtype != torch.uint8
                is_read = returned is not None and is_small and not value.is_floating_point()
                value = value.to("cpu" if is_read else torch_device)
            return target.cast(value)

        return outputs.changed(result, deliver)

    def _run(
        self, reference: Any, options: dict[str, Any], inputs: list[object], device: str, dtype: Any
    ) -> Any:
        """Return the result of a call, or raise one of `UNMATCHED`."""
        given, *others = inputs
        beside = {}
        if (name := live.second_input(reference.__class__)) in ("boxes", labels.ARGUMENT):
            beside[name] = others.pop(0) if others else options.pop(name, None)
        if any(other is not None for other in others):
            raise Unmatched("it is given more than images")
        match = self._match(reference, options, device)
        if (maps := beside.get(labels.ARGUMENT)) is None:
            return match.run(reference, options, given, beside.get("boxes"), dtype)
        label_match = self._kept(labels.LabelMatch, reference, options, device)
        prepared = label_match.prepare(reference, options, maps, given)
        result = match.run(reference, options, given, None, dtype)
        result[labels.LABELS] = label_match.run(*prepared)
        return result

    def devices(self) -> tuple[str, Any]:
        """Return the device under vispipe's name and under torch's."""
        device = self._target.device
        if device == "auto" and (
            torch.utils.data.get_worker_info() or not torch.cuda.is_available()
        ):
            device = "cpu"
        return self._resolved(device)

    def _match(self, reference: Any, options: Mapping[str, Any], device: str) -> ImageMatch:
        for name, value in options.items():
            is_setting = name in _option_names(reference.__class__) or name in vars(reference)
            if value is not None and not is_setting:
                raise Unmatched(f"it is given {name}")
        return self._kept(ImageMatch, reference, options, device)

    def _kept(
        self, make: Callable[..., T], reference: Any, options: Mapping[str, Any], device: str
    ) -> T:
        """Return the match for some options, which is made when they are first seen."""
        if torch.get_default_device().type == "meta":
            raise Unmatched("torch's default device is meta, so there are no results to compare")
        settings = live.as_json([vars(reference), options])  # attributes may have been set
        key = make, settings, device, torch_state.current()
        match: T = self._matches.get(key) or make(reference, options, device)
        with self._lock:
            # The dictionary is in order of use, and the least recent match is dropped.
            self._matches.pop(key, None)
            self._matches[key] = match
            if len(self._matches) > _MAX_MATCHES:
                del self._matches[next(iter(self._matches))]
        return match

    def _warn(self, reference: Any, error: Exception) -> None:
        cause = error.cause if isinstance(error, InputError) else str(error)
        if (topic := re.sub(r"\d+", "", cause)) not in self._logged:
            self._logged.add(topic)
            _log.warning("%s runs without vispipe: %s", type(reference).__name__, cause)


class VideoServer(Server):
    """Serves a video processor's calls. It compares at the first, since many never come."""

    _inputs = "videos"

    def _run(
        self, reference: Any, options: dict[str, Any], inputs: list[object], device: str, dtype: Any
    ) -> Any:
        def run(clips: Any, merged: Mapping[str, Any]) -> Any:
            # The sampling is over, so calls that differ only in that share a pipeline.
            unsampled = {
                key: None if key in videos.SAMPLING else value for key, value in merged.items()
            }
            return self._kept(videos.VideoMatch, reference, unsampled, device).run(clips, dtype)

        if len(inputs) > 1:
            raise Unmatched("it is given more than clips")
        importers.check_video_class(reference)
        return videos.call(reference, inputs[0], options, run)


@functools.cache
def _option_names(processor: Any) -> set[str]:
    """Return the options that an image processor's class has, whatever its attributes are."""
    declared = getattr(getattr(processor, "valid_kwargs", None), "__annotations__", {})
    # The older classes declare them as parameters, among which are other inputs such as masks.
    parameters = inspect.signature(processor.preprocess).parameters.values()
    flags = [parameter.name for parameter in parameters if isinstance(parameter.default, bool)]
    return {*declared, *flags, "return_tensors", "data_format", "input_data_format"}


def _resolve(device: str) -> tuple[str, Any]:
    """Return the device that a pipeline takes for this name, and where its tensors lie."""
    with Pipeline({"stages": []}, device) as pipe:
        return pipe.device, pipe([]).torch()["pixel_values"].device
