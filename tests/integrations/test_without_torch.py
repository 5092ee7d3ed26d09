"""`accelerate` where torch or transformers is not installed."""

import subprocess
import sys

import pytest
from support import ROOT

import vispipe


def test_every_public_name_is_imported_without_them():
    code = "import sys; sys.modules.update(torch=None, transformers=None); from vispipe import *"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


@pytest.mark.parametrize(
    ("present", "absent"), [("transformers", "torch"), ("torch", "transformers")]
)
def test_a_call_says_what_to_install(monkeypatch, present, absent):
    monkeypatch.setitem(sys.modules, present, sys)
    monkeypatch.setitem(sys.modules, absent, None)
    with pytest.raises(vispipe.ConfigError, match=f"needs {absent}; run: pip install torch"):
        vispipe.accelerate(object())
