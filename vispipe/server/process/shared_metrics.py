"""Lets whichever worker is asked for /metrics give those of all the workers."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import AuthenticationError, current_process
from multiprocessing.connection import Client, Listener
from typing import Any

from vispipe.server.metrics import Families

_BACKLOG = 128


def offered(collect: Callable[[], Families]) -> Any:
    """Answer the other workers for as long as this process lives. Return the local address."""
    listener = Listener(backlog=_BACKLOG, authkey=current_process().authkey)

    def answer() -> None:
        while True:
            with suppress(OSError, EOFError, AuthenticationError), listener.accept() as connection:
                connection.send(collect())

    threading.Thread(target=answer, name="vispipe-metrics", daemon=True).start()
    return listener.address


def gathered(addresses: Sequence[Any]) -> Families:
    """Return the samples of the workers at these addresses, each with the label `worker`."""
    merged: dict[str, Any] = {}
    for number, address in enumerate(addresses):
        labels = {"worker": str(number)}
        for family in _fetched(address):
            family.samples = [x._replace(labels=x.labels | labels) for x in family.samples]
            if merged.setdefault(family.name, family) is not family:
                merged[family.name].samples += family.samples
    return list(merged.values())


def _fetched(address: Any) -> Families:
    try:
        with Client(address, authkey=current_process().authkey) as connection:
            return list(connection.recv())
    except (OSError, EOFError):  # that worker has ended
        return []
