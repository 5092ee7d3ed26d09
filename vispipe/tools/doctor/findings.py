"""What the doctor reports, and the commands that it prescribes."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from typing import Literal, NamedTuple

# A note is something missing that this machine can do without.
Status = Literal["ok", "note", "problem"]


class Finding(NamedTuple):
    name: str
    status: Status
    detail: str
    fix: str | None = None  # a shell command


def command(*words: str) -> str:
    if os.name != "nt":
        return shlex.join(words)
    special = set(" <>&|^()[],")
    return " ".join(f'"{word}"' if set(word) & special else word for word in words)


def pip(action: str, *arguments: str) -> str:
    """Return a pip command for this interpreter, whose environment may lack pip."""
    if not importlib.util.find_spec("pip") and shutil.which("uv"):
        return command("uv", "pip", action, "--python", sys.executable, *arguments)
    agreed = ["--yes"] if action == "uninstall" else []
    line = command(sys.executable, "-m", "pip", action, *agreed, *arguments)
    if importlib.util.find_spec("pip"):
        return line
    return f"{command(sys.executable, '-m', 'ensurepip')} && {line}"


def failure_of(code: str, **environment: str) -> str | None:
    """Return why Python code fails, if it does, in a process that a broken library may crash."""
    environment |= {"PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)}
    result = subprocess.run(
        [sys.executable, "-P", "-c", code],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=300,
    )
    if result.returncode == 0:
        return None
    # The error's own line need not be the last: CuPy adds a page of advice.
    lines = [line.strip() for line in result.stderr.splitlines() if line.strip()]
    errors = [line for line in lines if line.partition(":")[0].endswith(("Error", "Exception"))]
    said = [line for line in errors if not line.endswith(":")] or lines
    return said[-1] if said else f"it crashed with status {result.returncode}"
