"""`vispipe serve` beside LitServe, its own cost for a request, and its memory. It needs Linux."""

import base64
import http.client
import io
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks import traffic_files, workloads
from benchmarks.http_clients import Load, arriving, request, waiting
from benchmarks.measure import Row, require
from benchmarks.traffic_files import Setup
from vispipe.base.threads import cores

_RATE = "requests/s"
_CLIENTS = 64
_LONG_SECONDS, _SHORT_SECONDS = 10, 4
_START_SECONDS = 600
_TRIVIAL_MODEL = """
import pathlib, threading
import numpy as np

(loop,) = [thread for thread in threading.enumerate() if thread.name == "vispipe-http"]
pathlib.Path("loop").write_text(str(loop.native_id))
VECTORS = np.random.default_rng(0).normal(size=(256, 512)).astype("f4")

def embed(batch):
    return VECTORS[: len(batch.indices)]
"""


class Server(NamedTuple):
    port: int
    process: int


class Setting(NamedTuple):
    """LitServe's, of which the best is taken for each figure."""

    workers: int
    batch_size: int
    wait: float

    def __str__(self) -> str:
        return f"LitServe, {self.workers} worker(s), batches of {self.batch_size}"


def _settings(device: str) -> list[Setting]:
    """Its workers preprocess, so they are many on a GPU, and 64 clients fill only small batches."""
    most = cores()
    counts = (
        {max(most // 4, 1), max(most // 2, 1), max(most - 4, 1)} if device == "cuda" else {most}
    )
    sizes = [(n, size) for n in sorted(counts) for size in sorted({4, min(_CLIENTS // n, 16)})]
    batched = [Setting(n, size, 0.005) for n, size in sizes]
    return [Setting(n, 1, 0) for n in sorted({1, max(counts)})] + batched


def _fetch(port: int, path: str, body: bytes | None = None) -> tuple[int, bytes]:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    try:
        headers = {"Content-Type": "application/octet-stream"}
        connection.request("POST" if body else "GET", path, body, headers)
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()


@contextmanager
def _running(arguments: Sequence[object], folder: str | None = None) -> Iterator[Server]:
    """Run a module whose last argument is its port, and wait until it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", *map(str, arguments), str(port)]
    environment = {name: value for name, value in os.environ.items() if "API_KEY" not in name}
    process = subprocess.Popen(
        command, cwd=folder, env=environment, stdout=sys.stderr, start_new_session=True
    )
    try:
        end = time.monotonic() + _START_SECONDS
        while True:
            require(process.poll() is None and time.monotonic() < end, f"{command} did not start")
            with suppress(ConnectionError):
                if _fetch(port, "/health")[0] == 200:
                    break
            time.sleep(0.2)
        yield Server(port, process.pid)
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        with suppress(ProcessLookupError):  # LitServe's workers may outlive it
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _saved_model(folder: str, device: str, files: list[bytes]) -> np.ndarray:
    """Save ViT-B/32 with random weights, and return its embeddings of some files [files, 512]."""
    torch.manual_seed(0)
    model = transformers.CLIPVisionModelWithProjection(transformers.CLIPVisionConfig()).eval()
    processor = transformers.CLIPImageProcessor()
    images = [Image.open(io.BytesIO(file)).convert("RGB") for file in files]
    with torch.no_grad():
        expected = model(**processor(images, return_tensors="pt")).image_embeds.numpy()
    model.to(torch.float16 if device == "cuda" else torch.float32).save_pretrained(folder)
    processor.save_pretrained(folder)
    return expected


def _check(server: Server, files: list[bytes], expected: np.ndarray) -> None:
    for file, vector in zip(files, expected, strict=True):
        status, body = _fetch(server.port, "/predict", file)
        require(status == 200, f"a reply has the status {status}: {body!r}")
        error = np.linalg.norm(json.loads(body)[0] - vector) / np.linalg.norm(vector)
        require(error < 0.02, f"an embedding is off by {error:.3f} of its length")


def _answered(server: Server, requests: list[bytes], clients: int, seconds: float) -> Load:
    load = waiting(server.port, requests, clients, seconds)
    require((load.statuses == 200).all(), f"the statuses are {set(load.statuses.tolist())}")
    return load


def serve(setup: Setup) -> Iterator[Row]:
    """ViT-B/32, in f16 on a GPU. Each of the peer's figures is its best in any setting."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    files = {
        "web": workloads.build(setup.folder, "web"),
        "tail": traffic_files.build(setup, "tail"),
    }
    requests = {name: list(map(request, files[name])) for name in files}
    long, short = setup.scaled(_LONG_SECONDS), setup.scaled(_SHORT_SECONDS)
    checked = [file for name in files for file in files[name][:4]]

    def measured(server: Server) -> dict[tuple[str, int], Load]:
        _check(server, checked, expected)
        _answered(server, requests["tail"], _CLIENTS, short)  # a warm-up
        return {
            (name, clients): _answered(server, requests[name], clients, seconds)
            for name in files
            for clients, seconds in ((_CLIENTS, long), (1, short))
        }

    with tempfile.TemporaryDirectory() as folder:
        expected = _saved_model(folder, device, checked)
        with _running(["vispipe", "serve", folder, "--device", device, "--port"]) as server:
            ours = measured(server)
            rate = 2 * ours["web", _CLIENTS].rate
            overload = arriving(server.port, requests["web"], rate, 2 * long)
        theirs = {}
        for setting in _settings(device) if find_spec("litserve") else ():
            with _running(["benchmarks.litserve_peer", folder, device, *setting]) as server:
                theirs[setting] = measured(server)
    for case in ours:
        name, clients = case
        for label, unit, figure, best in (
            ("", _RATE, lambda load: load.rate, max),
            (", p50", "ms", lambda load: load.milliseconds(50), min),
            (", p99", "ms", lambda load: load.milliseconds(99), min),
        ):
            peers = [(figure(loads[case]), str(setting)) for setting, loads in theirs.items()]
            peer = best(peers)[::-1] if peers else ("LitServe is not installed", None)
            yield Row(f"{name}, {clients} client(s){label}", unit, figure(ours[case]), *peer)
    require(set(overload.statuses) <= {200, 429}, "a request under overload has failed")
    label = f"web, {rate:,.0f} sent a second"
    yield Row(f"{label}, answered", _RATE, overload.rate)
    yield Row(f"{label}, p99 of answers", "ms", overload.milliseconds(99))
    yield Row(f"{label}, refused", "%", 100 * np.mean(overload.statuses == 429))
    if 429 in overload.statuses:
        yield Row(f"{label}, p99 of refusals", "ms", overload.milliseconds(99, 429))


@contextmanager
def _trivial() -> Iterator[tuple[Server, Path]]:
    """Serve a model that does nothing. Also give the folder in /proc of the event loop's thread."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "trivial.py").write_text(_TRIVIAL_MODEL)
        Path(folder, "tiny.toml").write_text('stages = [{ op = "resize", size = [8, 8] }]')
        options = "--task", "embed", "--config", "tiny.toml", "--port"
        with _running(["vispipe", "serve", "trivial:embed", *options], folder) as server:
            yield server, Path(f"/proc/{server.process}/task", Path(folder, "loop").read_text())


def _tiny_jpeg(padding: int = 0, size: tuple[int, int] = (16, 16)) -> bytes:
    return workloads.saved(Image.new("RGB", size, "teal"), icc_profile=bytes(padding))


def _cpu_seconds(task: Path) -> float:
    user, system = (task / "stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def serve_overhead(setup: Setup) -> Iterator[Row]:
    """CPU time for a request whose image and model cost next to nothing, from 64 clients."""
    file = _tiny_jpeg(150_000)
    embeddings = {"input": base64.b64encode(file).decode(), "encoding_format": "base64"}
    part = b'--boundary\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    cases = {
        "1 kB of bytes": request(_tiny_jpeg()),
        "150 kB of bytes": request(file),
        "150 kB in a form": request(
            part + file + b"\r\n--boundary--\r\n", kind="multipart/form-data; boundary=boundary"
        ),
        "150 kB to /v1/embeddings": request(json.dumps(embeddings).encode(), "/v1/embeddings"),
    }
    with _trivial() as (server, loop):
        tasks = {"event loop": loop, "whole server": Path(f"/proc/{server.process}")}
        for case, data in cases.items():
            before = {name: _cpu_seconds(task) for name, task in tasks.items()}
            count = len(_answered(server, [data], _CLIENTS, _SHORT_SECONDS).statuses)
            for name, task in tasks.items():
                yield Row(
                    f"{case}, {name}", "µs", 1e6 * (_cpu_seconds(task) - before[name]) / count
                )


def serve_memory(setup: Setup) -> Iterator[Row]:
    """The resident memory in the course of 100,000 requests, a tenth of them bad."""
    good = [_tiny_jpeg(size=(16 + number, 16)) for number in range(45)]
    bad = [b"", b"<html>", good[0][:200], good[0][:-20], b'{"inputs": "a cat"}']
    requests = list(map(request, good + bad))
    with _trivial() as (server, _):
        for done in range(20_000, 100_001, 20_000):
            load = waiting(server.port, requests, _CLIENTS, count=20_000)
            shares = [np.mean(load.statuses == status) for status in (200, 400)]
            require(np.allclose(shares, [0.9, 0.1]), f"{shares} are good and bad")
            pages = int(Path(f"/proc/{server.process}/statm").read_text().split()[1])
            yield Row(f"after {done:,} requests", "MB", pages * os.sysconf("SC_PAGESIZE") / 1e6)


GROUPS = {group.__name__: group for group in (serve, serve_overhead, serve_memory)}
