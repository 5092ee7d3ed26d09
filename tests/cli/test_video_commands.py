"""The commands on clips."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import assert_same_bits, video_maker

import vispipe
from vispipe.base import files

CONFIG = """
stages = [{ op = "patches", size = 8, frames = 2, layout = "frames-chw" }]
input = { kind = "video", frames = 4 }
output = { dtype = "u8", extra = { grid = "grid_thw", taken = "frame_indices", fps = "fps" } }
"""
CPU = "--device", "cpu"


@pytest.fixture
def clips(cli):
    """A config, and a folder with two clips and an image."""
    Path("a.toml").write_text(CONFIG)
    Path("in").mkdir()
    Path("in/a.mp4").write_bytes(video_maker.clip(12))
    Path("in/b.WEBM").write_bytes(video_maker.clip(8, (32, 40), codec="vp9", container="webm"))
    Image.new("RGB", (8, 8)).save("in/c.png")


def test_run(cli, clips, monkeypatch):
    Path("in/cut.mp4").write_bytes(video_maker.clip(12)[:900])
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 100)  # so none of them may be read whole
    code, _, told = cli("run", "a.toml", "in", "-o", "out", *CPU)
    assert code == 1 and "in/cut.mp4: it is damaged" in told and "Traceback" not in told
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 1 << 32)
    stored = dict(vispipe.read_output("out"))
    assert list(stored) == ["in/a.mp4", "in/b.WEBM"]
    for name, tensors in stored.items():
        frames = video_maker.decoded(Path(name).read_bytes())
        step, down, across = len(frames) // 4, frames.shape[1] // 8, frames.shape[2] // 8
        squares = frames[::step].reshape(2, 2, down, 8, across, 8, 3)
        expected = squares.transpose(0, 2, 4, 1, 6, 3, 5).reshape(-1, 384)
        assert_same_bits(np.asarray(tensors["pixel_values"]), expected)
        assert tensors["taken"].tolist() == list(range(0, len(frames), step))
        assert (tensors["grid"].tolist(), tensors["fps"].tolist()) == (
            [[2, down, across]],
            [pytest.approx(30, 0.01)],
        )
    assert json.loads(Path("out/job.json").read_text())["batch_size"] == 4


def test_golden(cli, clips):
    assert cli("golden", "record", "a.toml", "in", "-o", "set", *CPU)[0] == 0
    code, printed, _ = cli("golden", "check", "set", *CPU)
    assert code == 0 and "2 of 2 inputs passed" in printed
    Path("in/a.mp4").write_bytes(video_maker.clip(12, seed=1))
    code, printed, _ = cli("golden", "check", "set", "--report", "page.html", *CPU)
    assert code == 1 and "a.mp4: the input file changed" in printed and "frame 0" in printed
    assert Path("page.html").read_text().count("<img") == 3


@pytest.mark.parametrize(
    "config",
    [
        CONFIG,
        """
        stages = [{ op = "resize", size = 16 }, { op = "clip", min = 50 }]
        input = { kind = "video", fps = 10 }
        output = { nested = true, pad_frames = true }
        """,
    ],
    ids=["patches", "nested"],
)
def test_preview_explain_and_bench(cli, clips, config):
    Path("a.toml").write_text(config)
    Path("in/sound.mp4").write_bytes(video_maker.sound_only())
    code, _, told = cli("preview", "a.toml", "in", "-o", "sheet.png")
    assert code == 1 and "sound.mp4: it has no video stream" in told and "3 of 3" in told
    assert Image.open("sheet.png").height > 900
    code, printed, _ = cli("explain", "a.toml")
    assert code == 0 and ("feature 384" in printed or "row 16, column 16" in printed)
    code, printed, _ = cli("bench", "a.toml", "in/a.mp4", "--repeats", 1, "--json", *CPU)
    assert code == 0 and json.loads(printed)["succeeded"] == 4
