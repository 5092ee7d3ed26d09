"""Finds the function that `module:function` names, and what can be known of its model."""

import inspect
import os
import re
import sys
from collections.abc import Iterator
from functools import cache, partial, reduce
from importlib import import_module, invalidate_caches
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from vispipe.base.errors import ConfigError, quoted
from vispipe.inputs import arrays
from vispipe.models.fingerprint import Digest
from vispipe.models.libraries import cause_of, failing_as
from vispipe.runtime.then.step import Function

NAME = re.compile(r"[\w.]+:[\w.]+")


def find(name: str, folder: str) -> tuple[Function, str]:
    """Return a function of a module that is installed or lies in a folder, and its digest."""
    module_name, _, attributes = name.partition(":")
    if module_name.endswith(".py"):
        raise ConfigError(f"name the module without '.py', as {module_name[:-3]}:{attributes}")
    if folder not in sys.path:
        sys.path.insert(0, folder)  # it stays, since the function may import its neighbours later
    invalidate_caches()
    try:
        module = import_module(module_name)
    except (Exception, SystemExit) as error:  # anything that the user's module raises
        cause = f"{type(error).__name__}: {cause_of(error)}"
        raise ConfigError(f"the module cannot be imported: {cause}") from None
    try:
        function = _attribute(module, attributes)
    except AttributeError:
        raise ConfigError(f"{module_name} has no {quoted(attributes)}") from None
    if isinstance(function, type) or not callable(function):
        kind = "a class" if isinstance(function, type) else f"of the type {type(function).__name__}"
        raise ConfigError(f"{quoted(attributes)} is {kind}, and not a function that takes a Batch")
    with failing_as("its source and its weights cannot be read"):
        return function, _digest(module, attributes)


def _attribute(module: ModuleType, attributes: str) -> Any:
    return reduce(getattr, attributes.split("."), module)


@cache  # once the function has run, its module may hold more arrays
def _digest(module: ModuleType, attributes: str) -> str:
    """Return a digest of a function's name, and of the source and the weights that it reaches."""
    digest = Digest()
    digest.add_json([module.__name__, attributes])
    home = os.path.dirname(getattr(module, "__file__", None) or "")
    torch = sys.modules.get("torch")
    seen: set[int] = set()
    pending = [_attribute(module, attributes), module]
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, np.ndarray) or arrays.is_torch(value):
            digest.add_array(value)
            continue
        if torch and isinstance(value, torch.nn.Module):
            digest.add_weights(value)
        owner = _module_of(value)
        is_users = owner is module or _lies_in(owner, home)
        if is_users and owner is not value:
            pending.append(owner)
        elif is_users and (file := getattr(value, "__file__", None)):
            digest.add_file(Path(file))
        pending += _members(value, is_users)
    return digest.text()


def _module_of(value: Any) -> ModuleType | None:
    """Return the module that defines a value or, if it is an instance, its class."""
    if inspect.ismodule(value):
        return value
    is_definition = inspect.isfunction(value) or inspect.isclass(value)
    return sys.modules.get((value if is_definition else type(value)).__module__)


def _lies_in(module: Any, home: str) -> bool:
    """Return whether a module is a file in a folder, or in a package there."""
    file = getattr(module, "__file__", None)
    if not file or home.endswith("-packages"):
        return False
    top = module.__name__.partition(".")[0]
    if top in ("__main__", "vispipe"):  # these are not the model's, though they may lie beside it
        return False
    return os.path.dirname(file) == home or Path(file).is_relative_to(Path(home, top))


def _members(value: Any, is_users: bool) -> Iterator[Any]:
    """Yield what a value holds. Of other libraries' objects, only containers are looked into."""
    if isinstance(value, partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif inspect.ismethod(value):
        yield value.__self__
    elif isinstance(value, dict):
        yield from value.values()
    elif isinstance(value, list | tuple):
        yield from value
    elif is_users and inspect.isfunction(value):
        yield from inspect.getclosurevars(value).nonlocals.values()
        yield from value.__defaults__ or ()
    elif is_users:
        attributes = getattr(value, "__dict__", {})
        yield from (member for key, member in attributes.items() if not key.startswith("__"))
