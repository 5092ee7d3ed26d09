"""A model's classes: their names, and the class that a data set's label stands for."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from importlib import import_module
from numbers import Real

import numpy as np

from vispipe.base.dtypes import Array
from vispipe.base.errors import quoted
from vispipe.base.schema import located
from vispipe.models.libraries import require

_WORDNET_ID = re.compile(r"n\d{8}")
_CLASS_NUMBER = re.compile(r"[0-9]{1,9}")
Index = dict[str, set[int]]  # from a label to the numbers of its classes


class Classes:
    """The names of a model's classes, by number. With no `names`, each is named by its number.

    `aliases` are other names, in the same order.
    """

    def __init__(self, names: Iterable[str] = (), aliases: Iterable[str] = ()) -> None:
        self.names = tuple(names)
        self._aliases = tuple(aliases)
        self._name_array = np.array(self.names, object)

    def named(self, numbers: Array) -> list[object]:
        """Return the names of some classes, as lists that nest as the array of numbers does."""
        names = self._name_array[numbers] if self.names else numbers.astype(str)
        return list(names.tolist())

    def numbers(self, label: object) -> set[int]:
        """Return the classes that a true label may stand for. An unknown label has none.

        It is a class's number, its name, one of the synonyms in that name, or its WordNet id.
        ImageNet has a few names twice, such as "crane", so there may be several.
        """
        if isinstance(label, Real):
            number = float(label)
            is_class = number.is_integer() and 0 <= number < (len(self.names) or np.inf)
            return {int(number)} if is_class else set()
        if not isinstance(label, str):
            return set()
        if label in self._by_name:
            return set(self._by_name[label])
        text = _plain(label)
        if text in self._by_plain_name:
            return set(self._by_plain_name[text])
        if _CLASS_NUMBER.fullmatch(text):
            return self.numbers(int(text))
        if _WORDNET_ID.fullmatch(text):
            with located(f"the label {quoted(label)} is a WordNet id"):
                return set(self._by_wordnet_id.get(text, ()))
        return set(self._by_synonym.get(text, ()))

    @cached_property
    def _by_name(self) -> Index:
        return _index([name] for name in self.names)

    @cached_property
    def _by_plain_name(self) -> Index:
        return _index([_plain(alias)] for alias in self._aliases) | _index(
            [_plain(name)] for name in self.names
        )

    @cached_property
    def _by_synonym(self) -> Index:
        return _index(map(_plain, name.split(",")) for name in self.names)

    @cached_property
    def _by_wordnet_id(self) -> Index:
        """It is empty unless the names show that the classes are ImageNet's, in its order."""
        if not self.names:
            return {}
        ids, lemmas = imagenet(len(self.names))
        # Checkpoints differ in how many of a class's synonyms they give.
        agreeing = sum(
            _plain(name.split(",")[0]) == _plain(lemma.split(",")[0])
            for name, lemma in zip(self.names, lemmas, strict=False)
        )
        return _index([id] for id in ids) if agreeing > 0.9 * len(self.names) else {}


def imagenet(count: int) -> tuple[Sequence[str], Sequence[str]]:
    """Return the WordNet ids and the names of the ImageNet with so many classes, or else none."""
    require("timm")
    data = import_module("timm.data")
    subset = data.infer_imagenet_subset({"num_classes": count})
    if subset is None:
        return (), ()
    info = data.ImageNetInfo(subset)
    return info.label_names(), info.label_descriptions()


def _plain(text: str) -> str:
    """Return a name without case, and with spaces for the underscores of a folder's name."""
    return " ".join(text.replace("_", " ").casefold().split())


def _index(labels_of_classes: Iterable[Iterable[str]]) -> Index:
    index = defaultdict(set)
    for number, labels in enumerate(labels_of_classes):
        for label in labels:
            index[label].add(number)
    return dict(index)
