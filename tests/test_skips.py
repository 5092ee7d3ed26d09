"""What a run of the tests says about those that it skipped."""

import re
import subprocess
import sys

import pytest
from support import ROOT, child_environment, skips

FILES = {
    "conftest.py": """
import sys
pytest_plugins = ["support.skips"]
sys.modules.update(dict.fromkeys(["cv2", "fsspec", "torch"]))  # as if they were not installed
""",
    "test_file.py": "import pytest\npytest.importorskip('fsspec')",
    "test_some.py": """
import pytest
from support import public_files

@pytest.fixture
def torch():
    return pytest.importorskip("torch.utils.data")

def test_in_a_fixture(torch): ...

@pytest.mark.parametrize("module", ["cv2", "torch"])
def test_in_a_test(module):
    pytest.importorskip(module)

@pytest.mark.parametrize("reason", ["needs a GPU"] * 3 + ["needs ray", "needs luck"])
def test_other_needs(reason):
    pytest.skip(reason)

@pytest.mark.parametrize("pattern", ["a/*", "b/*.*"])
def test_public(pattern):
    public_files(pattern)

@pytest.mark.xfail
def test_expected_failure():
    assert False
""",
}


@pytest.fixture(params=[[], ["-p", "xdist", "-n", "2"]], ids=["alone", "xdist"])
def run(request, tmp_path):
    """Runs the tests above with this value of CI, and gives the exit code and the lines."""
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    command = [sys.executable, "-m", "pytest", "--continue-on-collection-errors", *request.param]
    settings = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "VISPIPE_TEST_DATA": str(tmp_path)}

    def run(ci):
        environment = child_environment() | settings | {"CI": ci}
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        return done.returncode, [line for line in done.stdout.splitlines() if line]

    return run


def test_a_run_ends_with_a_line_for_each_reason(run):
    code, lines = run(ci="")
    assert (code, "11 skipped, 1 xfailed" in lines[-1]) == (0, True)
    assert lines[-8:-1] == [
        "3 test(s): needs a GPU: run make test on a machine with an NVIDIA GPU",
        "2 test(s): needs public images: set VISPIPE_TEST_DATA to their folder",
        "2 test(s): needs torch: make test EXTRAS=oracles",
        "1 test(s): needs cv2: make test EXTRAS=oracles",
        "1 whole file(s): needs fsspec: make test EXTRAS=integrations",
        "1 test(s): needs luck",
        "1 test(s): needs ray: make test EXTRAS=integrations",
    ]


def test_in_ci_only_a_missing_library_fails(run):
    code, lines = run(ci="true")
    assert (code, "3 failed, 6 skipped, 1 xfailed, 2 errors" in lines[-1]) == (1, True)
    said = "CI may not skip what needs fsspec: make test EXTRAS=integrations"
    assert any(line.startswith(said) for line in lines)


def test_ci_installs_every_library_that_a_test_may_lack():
    installed = re.search(r"make test EXTRAS=(\S+)", (ROOT / ".ci" / "run").read_text())[1]
    code = "".join(path.read_text() for path in (ROOT / "tests").rglob("*.py"))
    modules = set(re.findall(r'importorskip\("(\w+)', code))
    extras = {module: skips.EXTRAS.get(skips.PACKAGES.get(module, module)) for module in modules}
    assert set(extras.values()) <= {"test", *installed.split(",")}, extras
    assert "torch" in modules


@pytest.mark.parametrize("workers", [[], ["-p", "xdist", "-n", "2"]], ids=["alone", "xdist"])
def test_a_second_run_omits_only_what_passed_in_the_first(tmp_path, workers):
    (tmp_path / "conftest.py").write_text("pytest_plugins = ['support.passed']")
    (tmp_path / "test_some.py").write_text("""
import os, pytest

def test_a():
    assert not any(name.endswith("_PASSED") for name in os.environ)

def test_a_longer_name():
    pytest.skip("needs luck")

def test_failing():
    assert False
""")

    def last_line(variable):
        settings = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", variable: str(tmp_path / "passed")}
        command = [sys.executable, "-m", "pytest", "-q", *workers]
        environment = child_environment() | settings
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True)
        return done.stdout.decode().splitlines()[-1]

    assert last_line("VISPIPE_RECORD_PASSED").startswith("1 failed, 1 passed, 1 skipped")
    assert last_line("VISPIPE_OMIT_PASSED").startswith("1 failed, 1 skipped")
