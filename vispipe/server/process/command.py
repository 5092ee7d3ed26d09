"""The process of `vispipe serve`: its socket, its start and its end."""

import gc
import ipaddress
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

from vispipe.base.errors import ConfigError, Error, quoted
from vispipe.models.origins import ORIGINS, Origin
from vispipe.models.spec import ModelSpec, open_model
from vispipe.models.tasks.table import TASKS
from vispipe.server import keys
from vispipe.server.app import App, give_model
from vispipe.server.limits import Limits
from vispipe.server.model import Model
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


def serve(listener: socket.socket, limits: Limits, open_it: Callable[[], Model]) -> None:
    """Answer 503 while the model opens, and then serve it until a signal comes.

    The event loop has a thread of its own, since a user's module may need the main one to load.
    """
    app = App(limits)
    logging.getLogger("python_multipart").setLevel(logging.ERROR)  # its client is told
    server = HttpServer(app, listener, int(limits.timeout) + _GRACE_SECONDS)
    thread = threading.Thread(target=server.listen, name="vispipe-http")
    host, port, *_ = listener.getsockname()
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def stop(number: int, frame: object) -> None:
        if server.should_exit and number == signal.SIGINT:
            os._exit(_INTERRUPTED)
        server.should_exit = True

    thread.start()
    with closing(app):
        try:
            _log.info("loading the model, for %s", url)
            model = open_it()
            # A full collection would else look through all of torch's objects, and stall requests.
            gc.collect()
            gc.freeze()
            gc.set_threshold(_YOUNG_OBJECTS)
            signal.signal(signal.SIGINT, stop)
            signal.signal(signal.SIGTERM, stop)
            give_model(app, model)
            _log.info("serving %s on %s at %s", model.name, model.pipeline.device, url)
            while thread.is_alive():
                thread.join(0.2)  # a signal that another thread receives does not end a wait
            if not server.should_exit:
                raise Error("the HTTP server has stopped")
        finally:
            server.should_exit = True
            thread.join()
