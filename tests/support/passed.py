"""Lets a second run, with more libraries installed, leave out what passed in the first.

VISPIPE_RECORD_PASSED names a file for the first run to write, and VISPIPE_OMIT_PASSED hands that
file to the second.
"""

import os
from pathlib import Path

import pytest

RECORD, OMIT = "VISPIPE_RECORD_PASSED", "VISPIPE_OMIT_PASSED"


@pytest.fixture(autouse=True, scope="session")
def _hide_from_children():
    """Some tests start a pytest of their own, which must run all that it is given."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv(RECORD, raising=False)
        patch.delenv(OMIT, raising=False)
        yield


def pytest_collection_modifyitems(config, items):
    if OMIT in os.environ:
        passed = set(Path(os.environ[OMIT]).read_text().splitlines())
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in passed])
        items[:] = [item for item in items if item.nodeid not in passed]


def pytest_terminal_summary(terminalreporter, config):
    is_worker = hasattr(config, "workerinput")
    if RECORD in os.environ and not is_worker:
        reports = terminalreporter.stats.get("passed", ())
        Path(os.environ[RECORD]).write_text("".join(f"{report.nodeid}\n" for report in reports))
