"""`revision` and `subfolder`, in a folder and in the Hub client's cache."""

import json
import tomllib

import pytest

import vispipe


def save(folder, side):
    folder.mkdir(parents=True, exist_ok=True)
    settings = {"image_processor_type": "ViTImageProcessor", "size": side}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))


def side_of(source, **options):
    with vispipe.Pipeline.from_pretrained(source, "cpu", **options) as pipe:
        return pipe([])["pixel_values"].shape[-1]


def test_a_subfolder(tmp_path):
    save(tmp_path, 5)
    save(tmp_path / "vision", 6)
    assert (side_of(tmp_path), side_of(tmp_path, subfolder="vision", revision="v2")) == (5, 6)
    with pytest.raises(vispipe.ConfigError, match="it has no folder 'audio'"):
        side_of(tmp_path, subfolder="audio")


def test_revisions_and_subfolders_of_a_model(cli, tmp_path, monkeypatch):
    client = pytest.importorskip("huggingface_hub")
    monkeypatch.setattr(client.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(client.constants, "HF_HUB_OFFLINE", True)
    model = tmp_path / "cache" / "models--own--model"
    (model / "refs").mkdir(parents=True)
    for branch, commit, side in [("main", "a" * 40, 10), ("v2", "b" * 40, 20)]:
        (model / "refs" / branch).write_text(commit)
        save(model / "snapshots" / commit, side)
        save(model / "snapshots" / commit / "vision", side + 1)
    assert side_of("own/model") == 10
    assert side_of("own/model", subfolder="vision") == 11
    assert side_of("own/model", revision="b" * 40) == 20
    code, out, _ = cli("import", "own/model", "--revision", "v2", "--subfolder", "vision")
    assert (code, tomllib.loads(out)["stages"][0]["size"]) == (0, [21, 21])
