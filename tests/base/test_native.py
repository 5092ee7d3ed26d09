"""The extension as a whole: its stub, and when it is loaded."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import vispipe
from vispipe.base import _native


def signatures(source):
    """Return each function's parameters and result, with any array or tuple as an object."""

    def kind(annotation):
        text = ast.unparse(annotation)
        return text if text in ("None", "bool", "int", "float", "str", "bytes") else "object"

    return {
        node.name: ([(arg.arg, kind(arg.annotation)) for arg in node.args.args], kind(node.returns))
        for node in ast.parse(source).body
        if isinstance(node, ast.FunctionDef)
    }


def test_the_stub_says_what_the_extension_has():
    stub = Path(vispipe.__file__).with_name("base") / "_native.pyi"
    functions = [value for name, value in vars(_native).items() if not name.startswith("__")]
    built = "".join(f"{function.__nb_signature__[0][0]}: ...\n" for function in functions)
    assert signatures(stub.read_text()) == signatures(built) != {}


@pytest.mark.parametrize("command", [["-c", "import vispipe"], ["-m", "vispipe", "--help"]])
def test_importing_and_help_do_not_load_it(command):
    done = subprocess.run([sys.executable, "-v", *command], capture_output=True, text=True)
    assert (done.returncode, "vispipe.base.errors" in done.stderr) == (0, True)
    assert "vispipe.base._native" not in done.stderr
