import numpy as np
import pytest

from vispipe.base import resources
from vispipe.config.reader import load
from vispipe.jobs.fingerprint import fingerprint
from vispipe.stages import STAGES
from vispipe.stages.registry import SPELLINGS

TEXT = """
stages = [
  { op = "resize", size = [8, 8] },
  { op = "cast", to = "bf16" },
  { op = "normalize", divisor = 255, mean = [0.5, 0.25, 0.125] },
  { op = "clip", min = "low" },
  { op = "add", other = 0.0 },
]
tensors.low = { axes = ["channel"], values = [0.0, 0.5, 1.0] }
output = { dtype = "f32" }
"""


@pytest.fixture
def of(tmp_path):
    def digest(text, name="a.toml"):
        (tmp_path / name).write_bytes(text.encode())
        return fingerprint(load(tmp_path / name))

    return digest


def test_it_never_changes(of):
    """Stored jobs hold fingerprints: if this fails, they can no longer be resumed."""
    assert of(TEXT) == "203e241fb5abc4fdc888b3e559d1554a5d77d03ad84dd3c566b2113e8b098f05"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", " # a comment\r\n"),
        ("\nstages", "\ufeffversion = 1\nstages"),
        ("size = [8, 8]", 'filter = "Bilinear", size = 8'),
        ('op = "cast", to = "bf16"', 'to = "BFloat16", op = "Cast"'),
        ('"normalize", divisor = 255', '"normalise", std = 1.0, divisor = 255.0'),
        ('{ dtype = "f32" }', '{ layout = "chw", dtype = "float32" }\ninput.alpha = "Drop"'),
        ("values = [0.0, 0.5, 1.0]", 'file = "low.npy"'),
    ],
)
def test_spelling_does_not_count(of, tmp_path, old, new):
    np.save(tmp_path / "low.npy", [0.0, 0.5, 1.0])
    assert old in TEXT
    assert of(TEXT.replace(old, new), "b.toml") == of(TEXT)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("[8, 8]", "[8, 9]"),
        ("[8, 8]", '8, match = "opencv"'),
        ('"bf16"', '"f16"'),
        ("0.125", "0.12500001"),
        ("other = 0.0", "other = -0.0"),
        ("min =", "max ="),
        ('"add"', '"sub"'),
        ("0.5, 1.0]", "0.5, 1.5]"),
        ('["channel"]', '["row"]'),
        ('"f32"', '"f16"'),
        ('"f32"', '"f32", layout = "hwc"'),
        ('"f32"', '"f32", name = "x"'),
        ('"f32"', '"f32", extra = { n = "count" }'),
        ("output", "input.orientation = false\noutput"),
        ("output", "input.alpha = [0, 0, 0]\noutput"),
    ],
)
def test_meaning_does(of, old, new):
    assert of(TEXT.replace(old, new)) != of(TEXT)


EXTRAS = """
stages = [{ op = "resize", size = 8 }]
[output.extra]
small = { stages = [{ op = "resize", size = 4 }, { op = "cast", to = "f16" }] }
size = { kind = "resized_size", of = "small", take = 0, dtype = "f32" }
count = "count"
seven = { kind = "constant", value = 7 }
"""


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("size = 4", "size = [4, 4]", True),
        ("size = 4", 'size = 4, filter = "Bilinear"', True),
        ('"cast", to = "f16"', '"Cast", to = "float16"', True),
        ("{ stages", '{ kind = "pixels", stages', True),
        ('"f32"', '"float32", nested = false', True),
        ('"count"', '{ kind = "count" }', True),
        ("size = 4", "size = [4, 5]", False),
        ('"f16"', '"bf16"', False),
        ('of = "small", ', "", False),
        ("take = 0", "take = [0]", False),
        ("take = 0, ", "", False),
        ('"f32"', '"f64"', False),
        ('"count"', '{ kind = "count", nested = true }', False),
        ("value = 7", "value = 8", False),
    ],
)
def test_only_the_meaning_of_an_extra_output_counts(of, old, new, is_same):
    assert old in EXTRAS
    assert (of(EXTRAS.replace(old, new)) == of(EXTRAS)) == is_same


def test_that_of_extra_outputs_never_changes(of):
    assert of(EXTRAS) == "71341c697f975faf4e218ff473433c3eab09179958529517b6f78715ba391be8"


def test_a_new_optional_key_does_not_count(of, monkeypatch):
    def add(scope, *, other: float, axis: str = "channel", saturate: bool = False):
        raise NotImplementedError

    before = of(TEXT)
    monkeypatch.setitem(SPELLINGS, "add", STAGES["add"]._replace(function=add))
    assert of(TEXT.replace("other = 0.0", "other = 0.0, saturate = false")) == of(TEXT) == before


def test_the_keys_for_masks_do_not_count(of):
    """Imports have gained them, and a job that was begun with a model's name must resume."""
    keys = 'dtype = "f32", mask_fill = 0, mask_filter = "nearest-exact"'
    assert of(TEXT.replace('dtype = "f32"', keys)) == of(TEXT)


def test_presets_differ_unless_their_stages_are_the_same():
    digests = {name: fingerprint(load(name)) for name in resources.presets()}
    assert digests.pop("dinov2") == digests["resnet"]
    assert len(set(digests.values())) == len(digests)
