"""A checkpoint in the place of a config."""

import json

import pytest
from support import SAMPLES, assert_same_bits
from support.jobs import put

import vispipe
from vispipe.importers import files

SETTINGS = {"image_processor_type": "ViTImageProcessor", "size": {"height": 20, "width": 28}}


@pytest.fixture
def model(cli, monkeypatch):
    def hub(name, revision, subfolder, file):
        if name != "org/vit-1.5":
            raise vispipe.ConfigError("no such file or folder")
        return SETTINGS if file == "preprocessor_config.json" else None

    monkeypatch.setattr(files, "_hub", hub)
    put("model", {"preprocessor_config.json": json.dumps(SETTINGS)})


@pytest.mark.parametrize("name", ["model", "model/preprocessor_config.json", "org/vit-1.5"])
def test_run_equals_from_pretrained(cli, model, name):
    assert cli("run", name, SAMPLES[0], "-o", "out", "--device", "cpu")[0] == 0
    ((_, tensors),) = vispipe.read_output("out")
    with vispipe.Pipeline.from_pretrained("model", "cpu") as pipe:
        assert_same_bits(tensors["pixel_values"], pipe([SAMPLES[0]])["pixel_values"])
    assert tensors["pixel_values"].shape == (1, 3, 20, 28)


def test_the_other_commands(cli, model):
    assert "20" in cli("explain", "model")[1]
    assert cli("bench", "model", "--repeats", 1, "--batch-size", 1, "--device", "cpu")[0] == 0
    assert cli("preview", "model", SAMPLES[0], "-o", "a.png")[0] == 0
    assert cli("stats", "model", SAMPLES[0], "-o", "mine.toml", "--device", "cpu")[0] == 0
    assert cli("run", "mine.toml", SAMPLES[0], "-o", "out", "--device", "cpu")[0] == 0


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("clpi", "unknown preset 'clpi'; did you mean 'clip'?"),
        ("configs/mine.toml", "configs/mine.toml: No such file"),
        ("./a/mine", "mine: No such file"),
        ("org/nonesuch", "org/nonesuch: no such file or folder"),
    ],
)
def test_a_misspelt_name(cli, model, name, message):
    code, _, err = cli("run", name, SAMPLES[0], "-o", "out")
    assert (code, message in err) == (2, True), err
