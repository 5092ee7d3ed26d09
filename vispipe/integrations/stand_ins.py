"""Makes stand-ins for transformers' processors, which hand their work to a server."""

import copy
import functools
import inspect
from collections.abc import Mapping
from typing import Any, ClassVar

from vispipe.base import dtypes
from vispipe.base.errors import ConfigError
from vispipe.importers import live
from vispipe.importers.huggingface import releases
from vispipe.integrations import images, outputs
from vispipe.integrations.servers import Server, Target, VideoServer, returned_names

_MAX_UNPICKLED = 8  # the classes and targets whose servers outlive their unpickled stand-ins
_PARTS = ("image_processor", "video_processor")


def takes(thing: Any) -> bool:
    """Return whether an object is a processor of images or video, or holds one as its part."""
    parts = [getattr(thing, name, None) for name in _PARTS]
    return any(live.is_a(part, "BaseImageProcessor") for part in (thing, *parts))


def of(processor: Any, device: str, dtype: Any) -> Any:
    """Return the stand-in for a processor. The arguments are those of `accelerate`."""
    releases.check_installed()
    target = Target(str(device).lower(), None if dtype is None else dtypes.named(dtype))
    if target.dtype is not None and not dtypes.is_float(target.dtype):
        raise ConfigError("dtype must be a float; for uint8, turn off do_rescale and do_normalize")
    stock = inspect.unwrap(processor)
    parts = [name for name in _PARTS if getattr(stock, name, None) is not None]
    if live.is_a(stock, "ProcessorMixin") and parts:
        fast = _new(_Holder, type(stock), target)
        vars(fast).update(vars(stock))
        for name in parts:
            if name == "image_processor" or live.is_a(getattr(stock, name), "BaseImageProcessor"):
                setattr(fast, name, of(getattr(stock, name), device, dtype))
    elif live.is_a(stock, "BaseVideoProcessor"):
        fast = _new(_VideoProcessor, type(stock), target)
        vars(fast).update(copy.deepcopy(vars(stock)))
        fast._server.devices()  # a wrong device is refused now
    elif live.is_a(stock, "BaseImageProcessor"):
        fast = _new(_ImageProcessor, type(stock), target)
        vars(fast).update(copy.deepcopy(vars(stock)))
        fast._server.compare(fast.__wrapped__)
    else:
        expected = "a processor of images or video from transformers"
        actual = type(processor).__name__
        raise ConfigError(f"expected {expected}, not {actual}{live.advice(processor)}")
    return fast


class _StandIn:
    """What comes before a processor's class. An instance's attributes are the processor's alone."""

    __slots__ = ()
    _parts: ClassVar[tuple[type, type, Target]]  # the stand-in's class, the processor's, the target

    @property
    def __wrapped__(self) -> Any:
        """The reference: an instance of the processor's own class, with the same attributes."""
        reference: Any = object.__new__(self._parts[1])
        reference.__dict__ = self.__dict__
        return reference

    def __reduce__(self) -> tuple[Any, ...]:
        return _new, self._parts, vars(self)


class _Served(_StandIn):
    __slots__ = ("_server",)
    _server: Server
    _serving: ClassVar[type[Server]] = Server

    def __new__(cls, *arguments: Any, **keywords: Any) -> "_Served":
        self = object.__new__(cls)
        self._server = cls._serving(cls._parts[2])
        return self

    def __copy__(self) -> "_Served":
        return self._with_attributes(vars(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Served":
        other = memo[id(self)] = self._with_attributes({})
        vars(other).update(copy.deepcopy(vars(self), memo))
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, self._parts, vars(self)

    def _with_attributes(self, attributes: Mapping[str, Any]) -> "_Served":
        """Return a stand-in that shares the server, which tells the two apart by settings."""
        other = object.__new__(type(self))
        other._server = self._server
        vars(other).update(attributes)
        return other

    def preprocess(self, *arguments: Any, **keywords: Any) -> Any:
        return self._server.call(self.__wrapped__, arguments, keywords)


class _VideoProcessor(_Served):
    __slots__ = ()
    _serving = VideoServer


class _ImageProcessor(_Served):
    __slots__ = ()

    def fetch_images(self, given: Any) -> Any:
        if returned_names.get() is None:
            return self.__wrapped__.fetch_images(given)
        return images.fetched(given, self.__wrapped__)


class _Holder(_StandIn):
    __slots__ = ()

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        names: set[str] = set()
        token = returned_names.set(names)
        try:
            result = super().__call__(*arguments, **keywords)  # type: ignore[misc]
        finally:
            returned_names.reset(token)
        if "pixel_values_videos" in names:
            names.add("pixel_values")  # InternVL puts the frames there
        if isinstance(result, Mapping):
            outputs_by_name: Any = result  # transformers' mappings are mutable
            _, _, target = self._parts
            for name in names.intersection(result):
                outputs_by_name[name] = outputs.changed(result[name], target.cast)
        return result


@functools.cache
def _derived(stand_in: type, stock: type, target: Target) -> Any:
    """Return a subclass that has the name of a processor's class, so that it is saved as that."""
    members: dict[str, Any] = {"__module__": stock.__module__, "__doc__": stock.__doc__}
    # Callers such as vLLM read these signatures, to learn which options they may pass.
    name = "__call__" if stand_in is _Holder else "preprocess"
    members[name] = functools.wraps(getattr(stock, name))(_copy_of(getattr(stand_in, name)))
    return type(stock.__name__, (stand_in, stock), members | {"_parts": (stand_in, stock, target)})


def _copy_of(method: Any) -> Any:
    """Return a new function that calls a method, since `wraps` changes the one that it is given."""
    return lambda *arguments, **keywords: method(*arguments, **keywords)


def _new(stand_in: type, stock: type, target: Target) -> Any:
    derived = _derived(stand_in, stock, target)
    return derived.__new__(derived)


def _unpickled(stand_in: type, stock: type, target: Target) -> Any:
    """Return a stand-in that does not compare again, though a worker is sent one for each task."""
    return copy.copy(_first_unpickled(stand_in, stock, target))


_first_unpickled = functools.lru_cache(_MAX_UNPICKLED)(_new)
