"""format-2/ holds a job's inputs and two outputs that release 0.3.0 wrote. Never remake them.

corners.txt is the model's module. Its bytes are in the fingerprint, so no formatter may see it.
"""

import os
import shutil
import sys
from pathlib import Path

import pytest
from support.inference import corner, rows_of, summary
from support.jobs import lines, put

ARGUMENTS = ["corners:model", "in", "--config", "config.toml", "--keep", "folder"]


@pytest.fixture(autouse=True)
def stored(cli, tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "format-2", tmp_path, dirs_exist_ok=True)
    shutil.copy("corners.txt", "corners.py")
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    sys.modules.pop("corners", None)


def expected(*numbers):
    corners = {f"in/{n:04}.png": corner(Path(f"in/{n:04}.png").read_bytes()) for n in numbers}
    return [
        {"source": name, "folder": "in", "corner": pixel, "bright": [x for x in pixel if x > 127]}
        for name, pixel in corners.items()
    ]


def test_they_open():
    assert (rows_of("unfinished"), rows_of("finished")) == (expected(0), expected(0, 2, 3, 4))


@pytest.mark.parametrize(("folder", "count"), [("finished", 5), ("unfinished", 2)])
def test_they_resume_and_are_retried(cli, folder, count):
    for line in lines(folder):  # git keeps no times
        if "stamp" in line:
            os.utime(line["source"], ns=(line["stamp"][1],) * 2)
    job = [*ARGUMENTS, "--device", "cpu", "-o", folder]
    assert summary(cli, *job, "--resume")["resumed"] == count
    assert rows_of(folder) == expected(0, 2, 3, 4)
    put("in", {"0001.png": Path("in/0003.png").read_bytes()})
    summary(cli, *job, "--retry-failed", code=0)
    assert rows_of(folder) == expected(0, 1, 2, 3, 4)
