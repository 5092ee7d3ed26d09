"""Real servers on loopback, with small models in NumPy whose answers the tests can work out."""

import base64
import http.client
import json
import socket
import struct
import threading
import time
import zlib
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pytest

import vispipe
from support import encode
from support.image_maker import png_chunk

for _library in (
    "fastapi",
    "httptools",
    "orjson",
    "prometheus_client",
    "pybase64",
    "python_multipart",
):
    pytest.importorskip(_library)
uvicorn = pytest.importorskip("uvicorn")

from vispipe.server.process.connection import Connection  # noqa: E402

CONFIG = {"stages": [{"op": "resize", "size": [8, 8]}], "output": {"dtype": "f32", "layout": "hwc"}}
PATIENCE = 30  # seconds


def plain(colour, size=(12, 16), kind="PNG"):
    return encode(np.full((*size, 3), colour, np.uint8), kind)


def black_png(height, width, has_pixels=True):
    """One bit a pixel, so that a huge image is a small file."""
    head = struct.pack(">IIBBxxx", width, height, 1, 0)
    rows = bytes(height * (1 + -(-width // 8)) if has_pixels else 0)
    chunks = [(b"IHDR", head), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(*chunk) for chunk in chunks)


def text(file):
    return base64.b64encode(file).decode()


def uri(file):
    return f"data:image/png;base64,{text(file)}"


def colours(batch):
    """An image's embedding is the colour of its first pixel."""
    return {"embedding": batch.numpy()["pixel_values"][:, 0, 0]}


class Gated:
    """`colours`, which waits while its gate is shut, and notes the red of what it was given."""

    def __init__(self):
        self.gate = threading.Event()
        self.gate.set()
        self.batches = []

    def __call__(self, batch):
        outputs = colours(batch)
        self.batches.append(outputs["embedding"][:, 0].tolist())
        assert self.gate.wait(PATIENCE)
        return outputs

    def shut(self):
        self.batches.clear()
        self.gate.clear()


def until(condition):
    end = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < end, "it never came true"
        time.sleep(0.01)


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body, parse_constant=pytest.fail)

    @property
    def error(self):
        error = self.json()["error"]
        return self.status, error if isinstance(error, str) else error["message"]


def reply_on(connection):
    try:
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())
    finally:
        connection.close()


class Client:
    """It adds no header that it is not given, not even a Content-Type."""

    def __init__(self, port, root=""):
        self.port = port
        self.root = root
        self.url = f"http://127.0.0.1:{port}{root}"

    def send(self, body, path="/predict", headers=None, method="POST"):
        """Return the connection, with no wait for its reply. An iterator is sent in chunks."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method, self.root + path, data, headers or {})
        return connection

    def post(self, *arguments, **keywords):
        return reply_on(self.send(*arguments, **keywords))

    def get(self, path, headers=None):
        return self.post(None, path, headers, "GET")

    def metric(self, name):
        lines = self.get("/metrics").body.decode().splitlines()
        return sum(float(x.split()[-1]) for x in lines if x.startswith(f"vispipe_{name} "))

    def is_idle(self):
        names = "queue_requests", "queue_images", "queue_bytes", "decoding_pixels"
        return not any(map(self.metric, names))


@contextmanager
def listening(app, root="", protocol="auto"):
    config = uvicorn.Config(app, http=protocol, log_config=None, access_log=False, ws="none")
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client = Client(listener.getsockname()[1], root)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield client
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def serving(model=colours, config=CONFIG, pipeline_limits=None, **limits):
    """Serve a pipeline, or a function after a config."""
    if not isinstance(model, vispipe.Pipeline):
        model = vispipe.Pipeline(config, "cpu", **pipeline_limits or {}).then(model)
    with model:
        app = vispipe.asgi_app(model, **limits)
    try:
        with listening(app, protocol=Connection) as client:
            yield client
    finally:
        app.close()
