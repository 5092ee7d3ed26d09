"""Inputs that hold up the thread that reads them, and calls on threads of their own."""

import os
import threading
import time
from concurrent.futures import Future

from support import SAMPLES

LONG = 60  # seconds, after which a test fails and does not hang


class Hook(os.PathLike):
    """A path that calls a function on the thread that reads it."""

    def __init__(self, function):
        self.function = function

    def __fspath__(self):
        self.function()
        return str(SAMPLES[2])


class Gate(Hook):
    """A path whose reader waits, which holds up all later requests."""

    def __init__(self):
        super().__init__(self._wait)
        self.reached = threading.Event()
        self.open = threading.Event()

    def _wait(self):
        self.reached.set()
        self.open.wait(LONG)


def held_up(pipe):
    """Submit a Gate, and return it and its future once the serving thread waits at it."""
    gate = Gate()
    future = pipe.submit(gate)
    assert gate.reached.wait(LONG)
    return gate, future


def in_background(function, *arguments):
    """Call a function on a thread of its own, and return its future."""
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
