"""The example that embeds a folder and searches it."""

import runpy
import shutil
import sys

import pytest
from PIL import Image
from support import ROOT, needs_hub

torch = pytest.importorskip("torch")


def test_it_has_dinov2s_own_vectors_and_finds_a_crops_photo(tmp_path, monkeypatch, capsys):
    name = "facebook/dinov2-small"
    needs_hub(name)
    from transformers import AutoImageProcessor, AutoModel

    folder = tmp_path / "photos"
    folder.mkdir()
    photos = [
        shutil.copy(ROOT / "sample_images" / f"{x}.jpg", folder) for x in ("chelsea", "coffee")
    ]
    (folder / "cut.jpg").write_bytes(b"text")
    Image.open(photos[1]).crop((100, 20, 500, 380)).save(tmp_path / "query.png")
    monkeypatch.setattr(sys, "argv", ["", str(folder), str(tmp_path / "query.png")])
    example = runpy.run_path(str(ROOT / "examples" / "search_folder.py"))
    out, err = capsys.readouterr()
    assert [line.split("\t")[1] for line in out.splitlines()] == photos[::-1]
    assert "cut.jpg: " in err

    inputs = AutoImageProcessor.from_pretrained(name)(
        list(map(Image.open, photos)), return_tensors="pt"
    )
    device = example["model"].device
    with torch.no_grad():
        expected = AutoModel.from_pretrained(name).to(device)(**inputs.to(device)).pooler_output
    assert example["index"].tolist() == expected.tolist()
