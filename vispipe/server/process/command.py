"""The process of `vispipe serve`: its socket, its start and its end."""

import gc
import ipaddress
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

from vispipe.base.errors import ConfigError, Error, quoted
from vispipe.models.origins import ORIGINS, Origin
from vispipe.models.spec import ModelSpec, open_model
from vispipe.models.tasks.table import TASKS
from vispipe.server import keys
from vispipe.server.app import App, give_model, own_metrics, share
from vispipe.server.limits import Limits
from vispipe.server.model import Model
from vispipe.server.process import shared_metrics, workers
from vispipe.server.process.listening import BACKLOG, HttpServer

_log = logging.getLogger("vispipe")
# The model gives all that a request may ask for, and each reply is cut from that.
_WIDEST = {"top_k": 100, "threshold": 0}
_OPTIONS = _WIDEST | {"cuda_graphs": True}
_GRACE_SECONDS = 5  # beyond the deadline, for clients to read their replies
_INTERRUPTED = 130
# The requests in progress have so many objects. By default the collector visits each several times.
_YOUNG_OBJECTS = 10_000


def address_of(host: str, port: int, waives_key: bool) -> tuple[socket.AddressFamily, Any]:
    """Return the socket address to listen on, if other machines could not use it without a key."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise ConfigError(f"--host {quoted(host)} is no address, nor a name of one") from None
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if not (ipaddress.ip_address(address[0]).is_loopback or waives_key or keys.Key().is_set):
        raise ConfigError(
            f"other machines can reach {host}, so set a key in {keys.VARIABLE}, "
            "or pass --no-auth to serve anyone"
        )
    return family, address


def listener_on(family: socket.AddressFamily, address: Any) -> socket.socket:
    try:
        listener = socket.create_server(address, family=family, backlog=BACKLOG)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise ConfigError(f"cannot listen on port {address[1]} of {address[0]}: {cause}") from None
    # Connections inherit this. Without it, a reply's body would wait for its headers' receipt.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def opened(spec: ModelSpec, device: str, pipeline_limits: Mapping[str, Any]) -> Model:
    """Open a model and warm it up."""
    widest = replace(spec, overrides=_OPTIONS)
    model = open_model(widest, device, **pipeline_limits)
    task = TASKS.get(model.task or "")
    with model.pipeline as pipeline:
        origin = ORIGINS.get(pipeline) or Origin(model.name, model.task, widest.options_for(task))
        return Model(pipeline, origin._replace(name=model.name), spec.options_for(task))


class _Worker:
    """One process's app. Its event loop has a thread, as a user's module may need the main one."""

    def __init__(self, listener: socket.socket, limits: Limits) -> None:
        logging.getLogger("python_multipart").setLevel(logging.ERROR)  # its client is told
        self.app = App(limits)
        self._server = HttpServer(self.app, listener, int(limits.timeout) + _GRACE_SECONDS)
        self.thread = threading.Thread(target=self._server.listen, name="vispipe-http")

    def offer_metrics(self) -> Any:
        return shared_metrics.offered(partial(own_metrics, self.app))

    def share_with(self, addresses: list[Any]) -> None:
        share(self.app, len(addresses), partial(shared_metrics.gathered, addresses))

    def take(self, model: Model, stops: Iterable[int]) -> None:
        """Begin to answer with a model, until one of these signals comes."""
        for number in stops:
            signal.signal(number, self._on_signal)
        give_model(self.app, model)

    def wait(self, is_over: Callable[[], bool]) -> None:
        """Return once it has been told to stop, or a condition has come true."""
        while not (self._server.should_exit or is_over()):
            if not self.thread.is_alive():
                raise Error("the HTTP server has stopped")
            self.thread.join(0.2)  # a signal that another thread receives does not end a wait

    def close(self) -> None:
        """Finish the requests that have begun."""
        self._server.should_exit = True
        while self.thread.is_alive():
            self.thread.join(0.2)
        self.app.close()

    def _on_signal(self, number: int, frame: object) -> None:
        if self._server.should_exit and number == signal.SIGINT:
            os._exit(_INTERRUPTED)
        self._server.should_exit = True


def serve(
    listener: socket.socket, limits: Limits, open_it: Callable[[], Model], count: int | None
) -> None:
    """Answer 503 while the model opens, and then serve it until a signal comes.

    Of `count` workers, this process is the first. The others open the model after it, so that it
    is downloaded and compiled once.
    """
    host, port, *_ = listener.getsockname()
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    with ExitStack() as stack:
        worker = stack.enter_context(closing(_Worker(listener, limits)))
        worker.thread.start()
        _log.info("loading the model, for %s", url)
        model = open_it()
        _freeze_objects()
        count = count or workers.default_count(model)
        others = workers.FurtherWorkers(count - 1, _serve_further, listener, limits, open_it)
        stack.callback(others.join)
        addresses = []
        if count > 1:
            _log.info("starting %d further worker(s)", count - 1)
            addresses = [worker.offer_metrics(), *others.addresses()]
            worker.share_with(addresses)
        worker.take(model, [signal.SIGINT, signal.SIGTERM])
        others.let_serve(addresses)
        _log.info("serving %s on %s at %s", model.name, model.pipeline.device, url)
        worker.wait(others.has_any_ended)
        others.stop()
        worker.close()
        if codes := others.join():
            raise Error(f"a worker has ended with the status {codes[0]}")


def _serve_further(
    first: workers.FirstWorker,
    listener: socket.socket,
    limits: Limits,
    open_it: Callable[[], Model],
) -> None:
    """It accepts no connection until all are warm, so that none is told 200 and then 503."""
    with closing(_Worker(listener, limits)) as worker:
        model = open_it()
        _freeze_objects()
        worker.share_with(first.meet(worker.offer_metrics()))
        worker.take(model, [signal.SIGTERM])
        worker.thread.start()
        worker.wait(first.is_stopping)


def _freeze_objects() -> None:
    """A full collection would else look through all of torch's objects, and stall requests."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
