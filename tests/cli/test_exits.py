"""What every command shares: help, short messages, odd streams and exit codes."""

import os
import subprocess
import sys
import tomllib
from importlib import metadata

import pytest
import typer
from support import ROOT, SAMPLES, child_environment

from vispipe.base import resources
from vispipe.cli.app import app

LONG = "x" * 110_000
JOB = ["run", "clip", SAMPLES[0], "-o", "out", "--device", "cpu", "--json"]
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs sh and /dev/full")


@pytest.fixture
def child(tmp_path):
    """Runs the command in a process whose streams are given, or redirected as a shell would."""

    def run(words, redirect="", encoding="utf-8", **streams):
        shell = ["sh", "-c", f'exec "$@" {redirect}', "sh", sys.executable, "-m", "vispipe"]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
        environment = child_environment() | {"PYTHONIOENCODING": encoding}
        return subprocess.run([*shell, *words], cwd=tmp_path, env=environment, **streams)

    return run


@pytest.fixture
def broken():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        yield pipe


def test_version(cli):
    if not list(metadata.distributions(name="vispipe")):
        pytest.skip("needs the package to be installed")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert cli("--version") == (0, f"vispipe {project['version']}\n", "")


def test_short_help(cli):
    for command in ["", "golden check", *typer.main.get_command(app).commands]:
        code, out, _ = cli(*command.split(), "-h")
        assert (code, "Usage" in out, out) == (0, True, cli(*command.split(), "--help")[1])


@pytest.mark.parametrize(
    "words",
    [
        [LONG],
        ["list", LONG],
        ["explain", LONG],
        ["bench", "clip", "--repeats", LONG],
        ["bench", "clip", "--batch-size", 10**20],
        ["explain", "clip", "--size", 1, 10**400],
        ["stats", "clip", "a.png", "-o", LONG],
        ["run", "clip", LONG, "-o", "out", "--device", "cpu"],
    ],
    ids=range(8),
)
def test_an_absurd_argument_gets_a_short_refusal(cli, words):
    code, _, err = cli(*words)
    assert code == 2 or (code, words[0]) == (1, "run")
    assert 0 < len(err) < 2000


@pytest.mark.parametrize(
    "command",
    [
        "run clip a.png -o {}",
        "run clip a.png -o file://{}",
        "infer a/model a.png -o {}",
        "import a/model -o {}",
        "preview clip a.png -o {}",
        "stats clip a.png -o {}",
        "stats clip a.png --bounds {}",
        "golden record clip a.png -o {}",
        "golden check set --report {}",
    ],
)
def test_an_empty_output_path_is_refused(cli, command):
    code, _, err = cli(*(word.format("") for word in command.split()))
    assert (code, "the path is empty" in err, os.listdir()) == (2, True, [])


@needs_linux
@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("stats --overwrite -o", "a.toml"),
        ("stats --overwrite --bounds", "a.safetensors"),
        ("preview -o", "a.png"),
        ("run -o", "folder"),
        ("golden record -o", "folder"),
    ],
)
def test_an_output_is_written_through_a_link(cli, tmp_path, command, name):
    target = tmp_path / "elsewhere" / name
    target.parent.mkdir()
    make = target.touch if target.suffix else target.mkdir
    make(mode=0o700)
    os.symlink(target, name)
    assert cli(*command.split(), name, "clip", SAMPLES[0], "--device", "cpu")[0] == 0
    assert (os.path.islink(name), target.stat().st_mode & 0o777) == (True, 0o700)
    assert target.read_bytes() if target.suffix else os.listdir(target)


@needs_linux
def test_a_preview_does_not_replace_its_input_through_a_link(cli, tmp_path):
    (tmp_path / "a.png").write_bytes(SAMPLES[0].read_bytes())
    os.symlink("a.png", "link.png")
    code, _, err = cli("preview", "clip", "a.png", "-o", "link.png", "--overwrite")
    assert (code, "both the input and the output" in err) == (2, True)


@pytest.mark.parametrize("fault", [KeyError, EOFError])
def test_a_bug_is_not_reported_as_a_failed_input(cli, monkeypatch, fault):
    def fail():
        raise fault("odd")

    monkeypatch.setattr(resources, "presets", fail)
    code, _, err = cli("list")
    assert (code, f"{fault.__name__}('odd')" in err, "test_exits.py" in err) == (70, True, True)


@pytest.mark.parametrize("command", ["run -o out", "preview -o a.png", "golden record -o set"])
def test_u8_after_normalizing_is_warned_of_once(cli, command):
    code, _, err = cli(*command.split(), "clip", SAMPLES[0], "--device", "cpu", "--dtype", "u8")
    assert (code, err.count("the output type u8")) == (0, 1)


@needs_linux
@pytest.mark.parametrize("word", ["--help", "list", "schema"])  # typer, rich and print
def test_a_broken_stdout_is_quiet(child, broken, word):
    done = child([word], encoding="ascii", stdout=broken)
    assert (done.returncode, done.stderr) == (141, b"")


@needs_linux
@pytest.mark.parametrize(("stream", "code"), [("stderr", 0), ("stdout", 141)])
def test_a_job_outlives_its_reader(child, broken, tmp_path, stream, code):
    assert child(JOB, **{stream: broken}).returncode == code
    assert SAMPLES[0].name in (tmp_path / "out" / "manifest.jsonl").read_text()


@needs_linux
def test_full_and_closed_streams(child):
    full = child(["schema"], ">/dev/full")
    assert (full.returncode, b"cannot write to stdout: No space" in full.stderr) == (2, True)
    assert child(JOB, "<&- >&- 2>/dev/full").returncode == 0


@needs_linux
def test_text_that_the_terminal_lacks_is_escaped(child, tmp_path):
    (tmp_path / "a.toml").write_text("stages = []\noutput.name = '画'", "utf-8")
    done = child(["explain", "a.toml"], encoding="latin-1")
    assert (done.returncode, rb"\u753b" in done.stdout) == (0, True)
