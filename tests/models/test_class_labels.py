"""From a data set's true labels to a model's classes."""

import sys

import numpy as np
import pytest

import vispipe
from vispipe.models.classes import Classes

BIRDS = Classes(["crane", "Great Tit, Parus major", "crane", "7", "Crane"])


@pytest.mark.parametrize(
    ("label", "numbers"),
    [
        *[(label, {1}) for label in (1, 1.0, np.int8(1), "1", "01", "great_tit", " parus major")],
        ("Great Tit, Parus major", {1}),
        ("crane", {0, 2}),
        ("Crane", {4}),
        ("7", {3}),
        *[(label, set()) for label in (7, -1, 0.5, float("nan"), None, "", "tit", "9" * 5000)],
    ],
)
def test_a_label_is_a_number_or_a_name(label, numbers):
    assert BIRDS.numbers(label) == numbers


def test_classes_without_names_go_by_their_numbers():
    assert Classes().named(np.array([[3, 12]])) == [["3", "12"]]
    assert [Classes().numbers(label) for label in (12, "12", "n01440764")] == [{12}, {12}, set()]


def test_wordnet_ids_hold_only_for_imagenets_order():
    names = pytest.importorskip("timm.data").ImageNetInfo().label_descriptions()
    assert Classes(name.split(",")[0] for name in names).numbers("n01443537") == {1}
    assert Classes(reversed(names)).numbers("n01443537") == set()


def test_wordnet_ids_say_what_they_need(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(vispipe.ConfigError, match=r"is a WordNet id: it needs timm; install"):
        Classes(["a"]).numbers("n01443537")
