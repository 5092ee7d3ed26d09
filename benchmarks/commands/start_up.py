"""How long a new process takes, from its start to its end."""

import statistics
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.measure import Row, once

_FIRST_BATCH = """
import sys, vispipe
batch = vispipe.Pipeline("clip", "cuda")(sys.argv[1:])
assert len(batch.numpy()["pixel_values"]) == len(sys.argv[1:])
"""


def start_up(folder: Path) -> Iterator[Row]:
    """A command's first run fills the caches of files and kernels, and is not counted."""
    commands = {
        "`import vispipe`": ["-c", "import vispipe"],
        "`vispipe --help`": ["-m", "vispipe", "--help"],
        "first GPU batch": ["-c", _FIRST_BATCH, *map(str, sorted(folder.glob("*.jpg"))[:8])],
    }
    for name, arguments in commands.items():
        run = partial(subprocess.check_output, [sys.executable, *arguments])
        yield Row(name, "s", statistics.median([once(run) for _ in range(4)][1:]))
