"""A `module:function` as a command's model."""

import subprocess
import sys
import uuid

import numpy as np
import pytest
from support import child_environment

import vispipe
from vispipe.models.spec import ModelSpec, open_model

IMAGES = [np.full((4, 4, 3), levels, "u1") for levels in ([1, 2, 3], [9, 5, 7])]
MEANS = """
def means(batch):
    return batch.numpy()["pixel_values"].mean((2, 3))
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a module in the current folder, and gives the name that it has in this test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "a.toml").write_text('stages = []\n[output]\ndtype = "f32"\n')
    prefix = f"m{uuid.uuid4().hex}"

    def write(text, suffix=""):
        (tmp_path / f"{prefix}{suffix}.py").write_text(text)
        for name in [name for name in sys.modules if name.startswith(prefix)]:
            del sys.modules[name]
        return prefix + suffix

    return write


def opened(name, **options):
    return open_model(ModelSpec(name, config="a.toml", **options), "cpu")


def fingerprint(name, **options):
    model = opened(name, **options)
    model.pipeline.close()
    return model.fingerprint


def test_a_function_in_the_current_folder_runs_with_or_without_a_task(write):
    name = f"{write(MEANS)}:means"
    with opened(name, dtype="f64").pipeline as pipe:
        output = pipe(IMAGES)["output"]
    assert (output.dtype, output.tolist()) == ("f8", [[1, 2, 3], [9, 5, 7]])
    with opened(name, task="classify").pipeline as pipe:
        assert pipe(IMAGES)["labels"] == [["2", "1", "0"], ["0", "2", "1"]]


@pytest.mark.parametrize(
    ("text", "ending", "message"),
    [
        (MEANS, ":mean", "has no 'mean'"),
        (MEANS, ".py:means", "name the module without '.py'"),
        (MEANS, "x:means", "ModuleNotFoundError: No module named"),
        ("f = 1 / 0", ":f", "cannot be imported: ZeroDivisionError"),
        ("raise SystemExit(3)", ":f", "cannot be imported: SystemExit: 3"),
        ("f = 1", ":f", "of the type int, and not a function"),
        ("class f: pass", ":f", "is a class"),
    ],
)
def test_failures_name_their_causes(write, text, ending, message):
    with pytest.raises(vispipe.ConfigError, match=message):
        opened(write(text) + ending)


@pytest.mark.parametrize(
    ("result", "message"),
    [("['a', 'b']", "must give an array"), ("batch['pixel_values']", r"not \[2, 3, 4, 4\]")],
)
def test_a_task_refuses_what_are_not_logits(write, result, message):
    name = write(f"def f(batch): return {result}")
    with (
        opened(f"{name}:f", task="classify").pipeline as pipe,
        pytest.raises(vispipe.Error, match=message),
    ):
        pipe(IMAGES)


def test_the_fingerprint_covers_source_and_arrays_in_any_process(write):
    np.save("w.npy", [1.0])
    helper = write("def scale(x): return x", "_helper")
    text = f"import numpy as np\nfrom {helper} import scale\nW = {{'w': np.load('w.npy')}}\n{MEANS}"
    name = f"{write(text)}:means"
    seen = [fingerprint(name)]
    code = (
        "from vispipe.models.spec import *\n"
        f"print(open_model(ModelSpec({name!r}, config='a.toml'), 'cpu').fingerprint)"
    )
    child = subprocess.check_output(
        [sys.executable, "-Bc", code], env=child_environment(), text=True
    )
    assert child.strip() == seen[0]
    seen.append(fingerprint(name, task="embed"))
    np.save("w.npy", [2.0])
    write(text)
    seen.append(fingerprint(name))
    write("def scale(x): return 2 * x", "_helper")
    seen.append(fingerprint(name))
    write(text.replace("mean((", "max(("))
    seen.append(fingerprint(name))
    assert len(set(seen)) == 5


def test_the_fingerprint_covers_torchs_weights_in_a_closure(write):
    torch = pytest.importorskip("torch")
    text = """
import torch
def make():
    layer = torch.nn.Linear(3, 2).bfloat16()
    return lambda batch: layer(batch.torch()["pixel_values"].mean((2, 3)).bfloat16())
f = make()
"""
    seen = []
    for seed in 0, 0, 1:
        torch.manual_seed(seed)
        seen.append(fingerprint(f"{write(text)}:f"))
    assert seen[0] == seen[1] != seen[2]
