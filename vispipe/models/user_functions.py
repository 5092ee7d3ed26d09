"""Finds the function that `module:function` names, and what can be known of its model."""

import inspect
import os
import re
import sys
from collections.abc import Iterator
from functools import partial, reduce
from importlib import import_module, invalidate_caches
from pathlib import Path
from typing import Any

import numpy as np

from vispipe.base.errors import ConfigError, quoted
from vispipe.inputs import arrays
from vispipe.models.fingerprint import Digest
from vispipe.models.libraries import cause_of

NAME = re.compile(r"[\w.]+:[\w.]+")


def find(name: str, folder: str) -> Any:
    """Import a function from an installed module, or from one in a folder."""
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
        function = reduce(getattr, attributes.split("."), module)
    except AttributeError:
        raise ConfigError(f"{module_name} has no {quoted(attributes)}") from None
    if isinstance(function, type) or not callable(function):
        kind = "a class" if isinstance(function, type) else f"of the type {type(function).__name__}"
        raise ConfigError(f"{quoted(attributes)} is {kind}, and not a function that takes a Batch")
    return function


def add_to(digest: Digest, name: str, function: Any) -> None:
    """Add a function's name, and the source and the weights that it can reach at a few steps."""
    digest.add_json(name)
    module = sys.modules[name.partition(":")[0]]
    home = os.path.dirname(getattr(module, "__file__", None) or "")
    seen: set[int] = set()

    def add(value: Any) -> None:
        if id(value) in seen:
            return
        seen.add(id(value))
        if isinstance(value, np.ndarray) or arrays.is_torch(value):
            digest.add_array(value)
            return
        if "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module):
            digest.add_weights(value)
        owner = value if inspect.ismodule(value) else inspect.getmodule(type(value))
        if inspect.isfunction(value) or inspect.isclass(value):
            owner = inspect.getmodule(value)
        is_users = owner is not None and (owner is module or _lies_in(owner, home))
        if is_users and owner is value and getattr(owner, "__file__", None):
            digest.add_file(Path(value.__file__))
        for member in _members(value, is_users):
            add(member)
        if is_users:
            add(owner)

    add(module)
    add(function)


def _lies_in(module: Any, home: str) -> bool:
    """Return whether a module is a file in a folder, or in a package there."""
    file = getattr(module, "__file__", None)
    top = module.__name__.partition(".")[0]
    if not file or top in ("__main__", "vispipe") or Path(home).name.endswith("-packages"):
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
