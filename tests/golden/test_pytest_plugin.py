"""The `vispipe_golden` fixture: in a project of its own, and then in this one."""

import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from support import ROOT, SAMPLES, child_environment, encode, noise, pixel_config

import vispipe
from vispipe.backends.cuda.backend import CudaBackend

USERS_TESTS = """
import pytest

@pytest.mark.parametrize("case", ["a/b", "A/B"])
def test_own_sets(vispipe_golden, case):
    vispipe_golden("luma", "photos", device="cpu")
    vispipe_golden("luma", ["photos/a.png"], device="cpu", dtype="f32")

@pytest.mark.parametrize("case", range(4))
def test_one_set(vispipe_golden, case):
    vispipe_golden("luma", "photos", "shared", device="cpu")
"""


def run_pytest(folder, *arguments):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "vispipe.pytest_plugin", *arguments]
    environment = child_environment() | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True
    ).stdout


@pytest.fixture
def record(vispipe_golden, tmp_path):
    """Records a set. `vispipe_golden` then checks, whatever flags this run has."""
    vispipe_golden.root = tmp_path

    def run(*arguments, **options):
        vispipe_golden.update = True
        vispipe_golden(*arguments, **options)
        vispipe_golden.update = False

    return run


def test_it_costs_other_projects_nothing(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import sys\n"
        "def test_it():\n"
        "    assert 'vispipe.pytest_plugin' in sys.modules\n"
        "    assert not {'numpy', 'PIL', 'msgspec', 'typer', 'vispipe.tools'} & set(sys.modules)\n"
    )
    assert "1 passed" in run_pytest(tmp_path)


def test_in_a_users_project(tmp_path, cli):
    (tmp_path / "photos").mkdir()
    (tmp_path / "test_it.py").write_text(USERS_TESTS)
    Image.new("RGB", (9, 7), "red").save(tmp_path / "photos" / "a.png")
    out = run_pytest(tmp_path)
    assert "6 failed" in out and "record it with pytest --vispipe-update" in out
    assert not list(tmp_path.rglob("vispipe-golden.json"))

    assert "6 passed" in run_pytest(tmp_path, "--vispipe-update", "-p", "xdist", "-n", "2")
    sets = [*(tmp_path / "goldens" / "test_it").iterdir(), tmp_path / "shared"]
    assert len({folder.name.lower() for folder in sets}) == 5
    assert [cli("golden", "check", folder, "--device", "cpu")[0] for folder in sets] == [0] * 5

    Image.new("RGB", (9, 7), "blue").save(tmp_path / "photos" / "b.png")
    out = run_pytest(tmp_path, "-k", "own")
    assert "2 failed" in out and "b.png: extra" in out
    assert len(list((tmp_path / "vispipe-reports").glob("*.html"))) == 2


def test_inputs_in_memory(vispipe_golden, record, tmp_path):
    pixels, folder = noise(np.random.default_rng(0), 8, 9), tmp_path / "set"
    items = {"array": pixels, "bytes": encode(pixels, "PNG"), "pil": Image.fromarray(pixels)}
    record(pixel_config(), items, folder)
    vispipe_golden(pixel_config(), items, folder)
    pixels[2, 3, 0] ^= 1
    with pytest.raises(pytest.fail.Exception, match=r"array: the input changed\n.*row 2, column 3"):
        vispipe_golden(pixel_config(), items, folder)
    vispipe_golden(pixel_config(), items, folder, only=["pil"])
    for inputs, options, message in [
        (items, {"only": ["pill"]}, "did you mean 'pil'"),
        (items, {"only": []}, "nothing would be checked"),
        ([pixels], {}, "need names"),
    ]:
        with pytest.raises(vispipe.ConfigError, match=message):
            vispipe_golden(pixel_config(), inputs, folder, **options)


def test_paths_outside_the_project_are_not_stored(record, tmp_path):
    record(str(ROOT / "configs" / "luma.toml"), SAMPLES[3], tmp_path / "set")
    assert json.loads((tmp_path / "set" / "vispipe-golden.json").read_text())["origin"] == {}


def test_recorded_on_the_cpu_it_passes_on_the_gpu(
    kernels, vispipe_golden, record, tmp_path, monkeypatch
):
    rng, folder = np.random.default_rng(0), tmp_path / "set"
    items, config = {"a": encode(noise(rng, 24, 40), "JPEG")}, pixel_config()
    record(config, items, folder, device="cpu")
    vispipe_golden(kernels(config), items, folder)

    other, begin = [encode(noise(rng, 24, 40), "JPEG")], CudaBackend.begin
    monkeypatch.setattr(CudaBackend, "begin", lambda s, plan, _, *a: begin(s, plan, other, *a))
    with pytest.raises(pytest.fail.Exception, match="the GPU decodes it unlike the CPU"):
        vispipe_golden(kernels(config), items, folder)
