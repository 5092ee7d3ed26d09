"""Folders of the datasets library, where caches of the same rows lie beside the data."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence

from vispipe.base.errors import ConfigError, InputError, ResourceError
from vispipe.base.files import read_all
from vispipe.sources import streams
from vispipe.sources.remote import urls

_STATE = "state.json"


def surplus(files: Sequence[str]) -> set[str]:
    """Return the Arrow files among these that are no part of their folder's data set."""
    by_folder = defaultdict[str, list[str]](list)
    for file in files:
        if file.endswith(".arrow"):
            by_folder[os.path.dirname(file)].append(file)
    unwanted = set[str]()
    for folder, tables in by_folder.items():
        listed = _listed(urls.join(folder, _STATE))
        others = [table for table in tables if not _is_data(os.path.basename(table), listed)]
        if len(others) < len(tables):  # else these are the very files that the user wants
            unwanted.update(others)
    return unwanted


def _is_data(name: str, listed: set[str] | None) -> bool:
    if listed is None:  # the library's own cache folder has no list
        return not name.startswith("cache-")
    return name in listed


def _listed(state: str) -> set[str] | None:
    """Return the names of the files that `save_to_disk` wrote, if this is its record."""
    try:
        with streams.opened(state) as file:
            return {entry["filename"] for entry in json.loads(read_all(file))["_data_files"]}
    except ResourceError as error:
        raise ConfigError(f"cannot read {state}: {error.cause}") from None
    except (InputError, ValueError, KeyError, TypeError, RecursionError):
        return None
