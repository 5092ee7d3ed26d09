"""Keeps the garbage collector from walking through torch and transformers again and again."""

import gc

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the test files import stays for good, so no later collection need look at it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(10_000)
        gc.enable()
