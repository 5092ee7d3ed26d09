"""Counts how often a finished job's best classes are the true ones, from its stored results."""

import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from vispipe.base.errors import InputError
from vispipe.base.redaction import redacted
from vispipe.jobs.outputs import schemas
from vispipe.jobs.outputs.columns import SOURCE
from vispipe.jobs.storage import result_files
from vispipe.jobs.storage.folders import Folder
from vispipe.models.classes import Classes
from vispipe.sources.remote.client import Client
from vispipe.sources.tables import columnar

_CLASSES = "classes"  # the output with the numbers of each input's best classes
_MAX_KINDS = 1000  # of unmatched labels that are counted by name
_NO_LABEL = -1  # in a ClassLabel column
_log = logging.getLogger("vispipe")


@dataclass
class Accuracy:
    """Counts of the inputs that succeeded. Each is `matched`, `unmatched` or `unlabelled`."""

    matched: int = 0  # whose label is one of the model's classes
    top1: int = 0
    top5: int = 0
    by_number: int = 0  # the matched ones whose label was taken for the model's own class number
    unmatched: int = 0
    unlabelled: int = 0
    unmatched_labels: Counter[str] = field(default_factory=Counter)

    def share(self, count: int) -> float | None:
        return count / self.matched if self.matched else None

    def as_json(self, labels_shown: int) -> dict[str, Any]:
        return {
            "top1": self.share(self.top1),
            "top5": self.share(self.top5),
            "top1_correct": self.top1,
            "top5_correct": self.top5,
            "matched": self.matched,
            "matched_by_number": self.by_number,
            "unmatched": self.unmatched,
            "unmatched_labels": dict(self.unmatched_labels.most_common(labels_shown)),
            "unlabelled": self.unlabelled,
        }


class TrueLabels:
    """The labels in a kept `column` of a job over some `files`, for a model with these classes."""

    def __init__(self, column: str, classes: Classes, files: Sequence[str], client: Client) -> None:
        self._column = column
        self._classes = classes
        self._client = client
        self._tables = {schemas.escaped(redacted(x)): x for x in files if columnar.is_table(x)}
        self._numbers = cache(classes.numbers)
        self._class_names = cache(self._read_class_names)

    def accuracy(self, folder: Folder, shards: Iterable[str]) -> Accuracy | None:
        """Return the counts, or None if the results have no one answer for each input."""
        accuracy = Accuracy()
        for source, value, best in self._rows(folder, shards):
            if not (best and isinstance(best[0], int)):
                _log.warning("There is no accuracy, since the model classifies each tile by itself")
                return None
            members = value if isinstance(value, list) else [value]  # any of several is right
            named = [self._named(source, member) for member in members]
            labels = [label for label in named if label is not None]
            true = set().union(*map(self._numbers, labels))
            if true:
                accuracy.matched += 1
                accuracy.top1 += best[0] in true
                accuracy.top5 += not true.isdisjoint(best[:5])
                accuracy.by_number += self._is_number(labels[0])
            elif labels:
                accuracy.unmatched += 1
                text = ", ".join(map(str, labels))
                if text in accuracy.unmatched_labels or len(accuracy.unmatched_labels) < _MAX_KINDS:
                    accuracy.unmatched_labels[text] += 1
            else:
                accuracy.unlabelled += 1
        return accuracy

    def _rows(self, folder: Folder, shards: Iterable[str]) -> Iterator[tuple[str, Any, list[Any]]]:
        """Yield each result's source, label and best classes."""
        mark = (schemas.KEPT, schemas.escaped(self._column).encode())
        for shard in sorted(shards):
            with folder.stream(shard, reads_ahead=False) as file:
                reader = result_files.opened(file)
                label = next(x for x in reader.schema_arrow if mark in (x.metadata or {}).items())
                table = reader.read([SOURCE, label.name, _CLASSES], use_threads=False)
            columns = [table[name].to_pylist() for name in (SOURCE, label.name, _CLASSES)]
            yield from zip(*columns, strict=True)

    def _named(self, source: str, label: Any) -> Any:
        """Return a label, or its name if it is a number in a data set's own list of classes."""
        if isinstance(label, str):
            label = label.strip() or None
        elif not isinstance(label, int | float | None):
            return str(label)
        # A column has texts if its inputs' types differ.
        is_whole = isinstance(label, int | str) and str(label).removeprefix("-").isdecimal()
        if not (is_whole and self._tables):
            return label
        row = source.rpartition("/")[0]
        table = self._tables.get(row) or self._tables.get(row.rpartition("/")[0])
        names = self._class_names(table) if table else ()
        if names == ():
            return label
        number = int(label)
        if number == _NO_LABEL:
            return None
        if names is None or not 0 <= number < len(names):
            return f"class {number} of the data set"
        # A graph or a function has no names to compare, so only numbers can be meant.
        return names[number] if self._classes.names or names[number].isdecimal() else number

    def _is_number(self, label: Any) -> bool:
        if isinstance(label, str):
            return label.isdecimal() and label not in self._classes.names
        return True

    def _read_class_names(self, table: str) -> tuple[str, ...] | None:
        """Return a ClassLabel's names, as the datasets library stores them, or None if unknown."""
        try:
            with columnar.opened(table, self._client) as reader:
                metadata = reader.schema.metadata or {}
        except (InputError, OSError, *schemas.INCOMPATIBLE) as error:
            _log.warning(f"{redacted(table)} cannot be read for the names of its classes: {error}")
            return None
        try:
            feature = json.loads(metadata[b"huggingface"])["info"]["features"][self._column]
            member = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            return tuple(map(str, member["names"]))
        except (LookupError, ValueError, TypeError, AttributeError):
            return ()
