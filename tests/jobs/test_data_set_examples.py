"""The example of a training loop. test_job_ray.py runs the one for Ray Data."""

import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, child_environment, encode
from support.jobs import put

pytest.importorskip("torch")


def test_a_loaders_labels_stay_with_their_images(tmp_path):
    rng = np.random.default_rng(0)
    for label, low in {"dark": 0, "light": 156}.items():
        images = rng.integers(low, low + 100, (40, 9, 7, 3), np.uint8)
        files = {f"{n}.png": encode(image, "PNG") for n, image in enumerate(images)}
        put(tmp_path / label, files | {"bad.png": b"text"})
    command = [sys.executable, ROOT / "examples" / "torch_loader.py", tmp_path]
    out = subprocess.check_output(command, text=True, env=child_environment())
    assert out.endswith("epoch 4: 80 of 80 right\n")
