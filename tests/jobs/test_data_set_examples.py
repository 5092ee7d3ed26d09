"""The examples of work on data sets. test_job_ray.py runs the one for Ray Data."""

import runpy
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from support import ROOT, SAMPLES, child_environment, encode, needs_hub
from support.jobs import put, table_of

torch = pytest.importorskip("torch")


def test_each_id_gets_the_models_own_embedding(tmp_path, monkeypatch, capsys):
    needs_hub("facebook/dinov2-small")
    parquet, transformers = map(pytest.importorskip, ("pyarrow.parquet", "transformers"))
    images = [{"bytes": SAMPLES[0].read_bytes()}, None, {"path": str(SAMPLES[1])}]
    put(tmp_path, {"in.parquet": table_of({"image": images, "id": list("abc")})})
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", "in.parquet", "out.parquet"])
    example = runpy.run_path(str(ROOT / "examples" / "embed_parquet.py"))
    example["pipe"].close()
    assert "row 1: " in capsys.readouterr().err

    processor, model = (
        transformers.AutoImageProcessor.from_pretrained(example["MODEL"]),
        example["model"],
    )
    with torch.inference_mode():
        inputs = processor([Image.open(path) for path in SAMPLES[:2]], return_tensors="pt")
        expected = model(**inputs.to(model.device)).pooler_output
    rows = parquet.read_table("out.parquet").to_pydict()
    assert rows == {"id": ["a", "c"], "embedding": expected.tolist()}


def test_a_loaders_labels_stay_with_their_images(tmp_path):
    rng = np.random.default_rng(0)
    for label, low in {"dark": 0, "light": 156}.items():
        images = rng.integers(low, low + 100, (40, 9, 7, 3), np.uint8)
        files = {f"{n}.png": encode(image, "PNG") for n, image in enumerate(images)}
        put(tmp_path / label, files | {"bad.png": b"text"})
    command = [sys.executable, ROOT / "examples" / "torch_loader.py", tmp_path]
    out = subprocess.check_output(command, text=True, env=child_environment())
    assert out.endswith("epoch 4: 80 of 80 right\n")
