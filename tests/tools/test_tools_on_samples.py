"""The commands, on a folder and an archive of images whose samples are kept."""

import json
import tarfile

import numpy as np
import pytest
from PIL import Image
from support import assert_same_bits, on_cpu
from support.rasters import raster

import vispipe

CONFIG = """
input = { samples = "keep", bands = [4, 0, 2, 1] }
output = { dtype = "f32" }
stages = [
  { op = "extend", size = [16, 24], fill = 60000 },
  { op = "tiles", size = 8 },
  { op = "normalize", divisor = 1, mean = [1, 2, 3, 4] },
]
"""


@pytest.fixture
def scenes(cli, tmp_path):
    (tmp_path / "config.toml").write_text(CONFIG)
    (tmp_path / "scenes").mkdir()
    images = raster(np.random.default_rng(0), "u16", 2, 16, 24, 5)
    np.save(tmp_path / "scenes" / "a.npy", images[0])
    header = b"P7\nWIDTH 24\nHEIGHT 16\nDEPTH 5\nMAXVAL 65535\nENDHDR\n"
    (tmp_path / "scenes" / "b.pam").write_bytes(header + images[1].astype(">u2").tobytes())
    return images


def test_a_job_finds_them_in_folders_and_archives(cli, scenes):
    with tarfile.open("scenes.tar", "w") as archive:
        archive.add("scenes")
    code, _, errors = cli(
        "run", "config.toml", "scenes", "scenes.tar", "-o", "out", "--device", "cpu"
    )
    assert code == 0, errors
    rows = np.concatenate([outputs["pixel_values"] for _, outputs in vispipe.read_output("out")])
    assert_same_bits(rows, on_cpu("config.toml", [*scenes, *scenes]))
    pipe = vispipe.Pipeline("config.toml", "cpu")
    for items in ("scenes", vispipe.read("scenes.tar", kind="samples")):
        (batch,) = pipe.map(items)
        assert_same_bits(batch["pixel_values"], rows[:12])


def test_stats(cli, scenes):
    code, out, errors = cli("stats", "config.toml", "scenes", "--device", "cpu", "--json")
    assert code == 0, errors
    figures = json.loads(out)
    picked = scenes[..., [4, 0, 2, 1]].reshape(-1, 4)
    np.testing.assert_allclose(figures["mean"], picked.mean(axis=0))
    np.testing.assert_allclose(figures["std"], picked.std(axis=0))
    for percent, actual in figures["percentiles"].items():
        expected = np.percentile(picked, float(percent), axis=0, method="inverted_cdf")
        assert actual == expected.tolist()


def test_explain_and_preview(cli, scenes, tmp_path):
    text = " ".join(
        cli("explain", "config.toml", "--size", 9, 9, "--input-dtype", "u16")[1].split()
    )
    assert "input u16 batch, row 9, column 9, channel 4" in text
    assert "stage 1 (extend) u16 batch, row 16, column 24, channel 4" in text
    code, _, errors = cli("preview", "config.toml", "scenes", "-o", "sheet.png", "--device", "cpu")
    assert code == 0, errors
    assert Image.open(tmp_path / "sheet.png").height > 600


def test_goldens_see_a_change_in_the_low_bits(cli, scenes):
    assert cli("golden", "record", "config.toml", "scenes", "-o", "set", "--device", "cpu")[0] == 0
    assert cli("golden", "check", "set", "--device", "cpu")[0] == 0
    scenes[0, 3, 4, 2] ^= 1
    np.save("scenes/a.npy", scenes[0])
    code, out, _ = cli("golden", "check", "set", "--device", "cpu", "--report", "report.html")
    assert (code, "a.npy: the input file changed" in out) == (1, True)
