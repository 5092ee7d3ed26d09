"""Makes transformers' processors do their work on images through vispipe."""

import copy
import functools
import inspect
import logging
import re
import threading
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch

from vispipe.base import dtypes
from vispipe.base.dtypes import DType
from vispipe.base.errors import ConfigError, InputError
from vispipe.importers import live
from vispipe.integrations import images, outputs
from vispipe.integrations.images import Nesting, Unmatched
from vispipe.integrations.matching import Match, Refused
from vispipe.pipeline import Pipeline

T = TypeVar("T")
_log = logging.getLogger("vispipe")
_MAX_MATCHES = 16  # the sets of options for which a processor keeps a pipeline
_UNMATCHED = (Unmatched, ConfigError, InputError)
# While a multimodal processor is at work, the names that its image processor has returned.
_returned: ContextVar[set[str] | None] = ContextVar("returned", default=None)


def accelerate(processor: T, device: str = "auto", dtype: Any = None) -> T:
    """Return a copy of a transformers processor that gives the same results, through vispipe.

    `processor` is an image processor, or a multimodal one that holds one. Tensors are returned on
    `device`, with floats in `dtype` if that is given. A call that vispipe cannot match goes to the
    processor's own code, and each cause of that is logged once.
    """
    target = _Target(str(device).lower(), None if dtype is None else dtypes.named(dtype))
    if target.dtype is not None and not dtypes.is_float(target.dtype):
        raise ConfigError("dtype must be a float; for uint8, turn off do_rescale and do_normalize")
    stock = inspect.unwrap(processor)  # type: ignore[arg-type]
    if live.is_a(stock, "ProcessorMixin") and hasattr(stock, "image_processor"):
        fast = _new(_Holder, type(stock), target)
        vars(fast).update(vars(stock))
        fast.image_processor = accelerate(stock.image_processor, device, dtype)
    elif live.is_a(stock, "BaseImageProcessor") and not live.is_a(stock, "BaseVideoProcessor"):
        fast = _new(_ImageProcessor, type(stock), target)
        vars(fast).update(copy.deepcopy(vars(stock)))
        fast._server.compare(fast.__wrapped__)
    else:
        raise ConfigError(
            f"expected a processor of images from transformers, not {type(processor).__name__}"
        )
    return fast  # type: ignore[no-any-return]


class _Target(NamedTuple):
    """Where results go, and the type of their floats."""

    device: str
    dtype: DType | None

    def cast(self, value: Any) -> Any:
        if self.dtype is None:
            return value
        if not torch.is_tensor(value):
            return dtypes.cast(value, self.dtype) if value.dtype.kind == "f" else value
        return value.to(getattr(torch, self.dtype.name)) if value.is_floating_point() else value


class _Server:
    """Serves one image processor's calls, and remembers what it has compared and logged."""

    def __init__(self, target: _Target) -> None:
        self._target, self._lock = target, threading.Lock()
        self._matches: dict[tuple[str, str], Match] = {}
        self._logged: set[str] = set()
        self._places = functools.cache(_place)

    def compare(self, reference: Any) -> None:
        """Compare the usual sort of call now, so that a user hears of a difference at once."""
        options, (device, _) = {"return_tensors": "pt"}, self._place()
        try:
            match = self._match(reference, options, device)
            match.recipe(reference, options, Nesting("list", (3,)), "RGB")
        except Refused:
            pass  # it may want pairs
        except _UNMATCHED as error:
            self._warn(reference, error)

    def call(self, reference: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        options, returned, (device, place) = dict(keywords), _returned.get(), self._place()
        given, *others = arguments or [options.pop("images", None)]
        people = None
        if live.takes_boxes(reference.__class__):
            people = others.pop(0) if others else options.pop("boxes", None)
        # A multimodal processor casts afterwards, since some read the pixels through NumPy.
        target = self._target if returned is None else _Target(device, None)
        if (asked := options.get("device", getattr(reference, "device", None))) is not None:
            device, place = "cpu", torch.device(asked)
        try:
            if any(other is not None for other in others):
                raise Unmatched("it is given more than images")
            if asked is not None and place.type != "cpu":
                raise Unmatched("given a device, it resizes in floating point; leave `device` out")
            match = self._match(reference, options, device)
            result = match.run(reference, options, given, people, target.dtype)
        except _UNMATCHED as error:
            result = error
        if isinstance(result, _UNMATCHED):  # outside the handler, so that its errors stand alone
            cause, result = result, reference.preprocess(*arguments, **keywords)
            self._warn(reference, cause)
        if returned is not None and isinstance(result, Mapping):
            returned.update(result)

        def deliver(value: Any) -> Any:
            if torch.is_tensor(value):
                # A multimodal processor reads sizes and counts one by one, for its tokens.
                is_read = returned is not None and value.ndim < 3 and value.dtype != torch.uint8
                value = value.to("cpu" if is_read and not value.is_floating_point() else place)
            return target.cast(value)

        return outputs.changed(result, deliver)

    def _place(self) -> tuple[str, Any]:
        """Return the device under vispipe's name and under torch's."""
        device = self._target.device
        if device == "auto" and (
            torch.utils.data.get_worker_info() or not torch.cuda.is_available()
        ):
            device = "cpu"
        return self._places(device)

    def _match(self, reference: Any, options: Mapping[str, Any], device: str) -> Match:
        for name, value in options.items():
            is_setting = name in reference.valid_kwargs.__annotations__ or name in vars(reference)
            if value is not None and not is_setting:
                raise Unmatched(f"it is given {name}")
        key = live.as_json([vars(reference), options]), device  # attributes may have been set
        match = self._matches.get(key) or Match(reference, options, device)
        with self._lock:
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


def _place(device: str) -> tuple[str, Any]:
    with Pipeline({"stages": []}, device) as pipe:
        return pipe.device, pipe([]).torch()["pixel_values"].device


class _StandIn:
    """What comes before a processor's class. An instance's attributes are the processor's alone."""

    __slots__ = ()
    _parts: ClassVar[tuple[type, type, _Target]]

    @property
    def __wrapped__(self) -> Any:
        """The reference: an instance of the processor's own class, with the same attributes."""
        reference: Any = object.__new__(self._parts[1])
        reference.__dict__ = self.__dict__
        return reference

    def __reduce__(self) -> tuple[Any, ...]:
        return _new, self._parts, vars(self)


class _ImageProcessor(_StandIn):
    __slots__ = ("_server",)
    _server: _Server

    def __new__(cls, *arguments: Any, **keywords: Any) -> "_ImageProcessor":
        self = object.__new__(cls)
        self._server = _Server(cls._parts[2])
        return self

    def preprocess(self, *arguments: Any, **keywords: Any) -> Any:
        return self._server.call(self.__wrapped__, arguments, keywords)

    def fetch_images(self, given: Any) -> Any:
        if _returned.get() is None:
            return self.__wrapped__.fetch_images(given)
        return images.fetched(given, self.__wrapped__)


class _Holder(_StandIn):
    __slots__ = ()

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        token = _returned.set(names := set[str]())
        try:
            result = super().__call__(*arguments, **keywords)  # type: ignore[misc]
        finally:
            _returned.reset(token)
        for name in names.intersection(result if isinstance(result, Mapping) else ()):
            result[name] = outputs.changed(result[name], self._parts[2].cast)
        return result


@functools.cache
def _derived(stand_in: type, stock: type, target: _Target) -> Any:
    """Return a subclass that has the name of a processor's class, so that it is saved as that."""
    members: dict[str, Any] = {"__module__": stock.__module__, "__doc__": stock.__doc__}
    # Callers such as vLLM read these signatures, to learn which options they may pass.
    for name in vars(stand_in).keys() & {"__call__", "preprocess"}:
        members[name] = functools.wraps(getattr(stock, name))(_copy_of(vars(stand_in)[name]))
    return type(stock.__name__, (stand_in, stock), members | {"_parts": (stand_in, stock, target)})


def _copy_of(method: Any) -> Any:
    return lambda *arguments, **keywords: method(*arguments, **keywords)


def _new(stand_in: type, stock: type, target: _Target) -> Any:
    derived = _derived(stand_in, stock, target)
    return derived.__new__(derived)
