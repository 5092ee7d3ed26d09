"""The `vispipe_golden` fixture. pytest loads this in every project, so it imports nothing heavy."""

from __future__ import annotations  # an older pytest lacks these types, and must still start

from collections.abc import Callable
from functools import partial

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("vispipe").addoption(
        "--vispipe-update",
        action="store_true",
        help="record the golden sets of the selected tests, in place of checking them",
    )


@pytest.fixture  # type: ignore[untyped-decorator]
def vispipe_golden(request: pytest.FixtureRequest) -> Callable[..., None]:
    """Checks a config on some inputs against a recorded golden set: `(config, inputs)`."""
    from vispipe.golden.fixture import Golden

    name = request.node.getmodpath()
    update = request.config.getoption("vispipe_update")
    fail = partial(pytest.fail, pytrace=False)
    return Golden(request.config.rootpath, request.path, name, update, fail)
