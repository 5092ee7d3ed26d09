"""`vispipe serve` beside LitServe, its own cost for a request, and its memory. It needs Linux."""

import base64
import http.client
import io
import itertools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks.commands import http_clients
from benchmarks.commands.http_clients import Load, request
from benchmarks.inputs import traffic_files, workloads
from benchmarks.inputs.traffic_files import Setup
from benchmarks.measure import Row, require
from vispipe.base.threads import cores

_RATE = "requests/s"
_CLIENTS = 64
_LONG_SECONDS, _SHORT_SECONDS = 2.5, 1
_OVERHEAD_REQUESTS = 4000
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
Case = tuple[str, int]  # a workload, and the number of clients


class Server:
    """A Python program with its port as the last argument, and all the processes it starts."""

    def __init__(self, arguments: Sequence[object], port: int, folder: str | None = None) -> None:
        self.port = port
        self._command = [sys.executable, *map(str, arguments), str(port)]
        environment = {name: value for name, value in os.environ.items() if "API_KEY" not in name}
        self.process = subprocess.Popen(
            self._command, cwd=folder, env=environment, stdout=sys.stderr, process_group=0
        )

    def await_health(self) -> None:
        end = time.monotonic() + _START_SECONDS
        while True:
            is_starting = self.process.poll() is None and time.monotonic() < end
            require(is_starting, f"{self._command} did not start")
            with suppress(ConnectionError):
                if _fetch(self.port, "/health")[0] == 200:
                    return
            time.sleep(0.1)

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def close(self) -> None:
        if self.process.returncode is None:
            self.signal(signal.SIGKILL)
            self.process.wait()


class Setting(NamedTuple):
    """LitServe's, of which the best is taken for each figure."""

    workers: int
    batch_size: int
    wait: float
    queue: str  # that of its replies: "zmq" for its `fast_queue`, or else "manager"

    def __str__(self) -> str:
        return f"LitServe, {self.workers} worker(s), batches of {self.batch_size}, {self.queue}"


def _settings(device: str) -> dict[Setting, int]:
    """Return each setting with the number of clients that it is for.

    LitServe's workers preprocess, so they are many on a GPU, and 64 clients fill only small
    batches. For a lone client, it is best to wait for no batch and to give one worker all cores.
    """
    most = cores()
    counts = {most // 4, most // 2, most - 2} if device == "cuda" else {most}
    many = [Setting(n, min(_CLIENTS // n, 16), 0.005, "zmq") for n in sorted(counts) if n > 0]
    lone = [Setting(1, 1, 0, queue) for queue in ("manager", "zmq")]
    return dict.fromkeys(many, _CLIENTS) | dict.fromkeys(lone, 1)


def _fetch(port: int, path: str, body: bytes | None = None) -> tuple[int, bytes]:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        headers = {"Content-Type": "application/octet-stream"}
        connection.request("POST" if body else "GET", path, body, headers)
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()


def _workers_of(server: Server) -> int:
    """Return the number of vispipe's processes. Its metrics name them if there are several."""
    _, metrics = _fetch(server.port, "/metrics")
    return len(set(re.findall(rb'worker="\d+"', metrics))) or 1


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [free.getsockname()[1] for free in held]


def _saved_model(folder: str, device: str) -> Callable[[list[bytes]], np.ndarray]:
    """Save ViT-B/32 with random weights, and return what gives its embeddings [files, 512]."""
    torch.manual_seed(0)
    model = transformers.CLIPVisionModelWithProjection(transformers.CLIPVisionConfig()).eval()
    processor = transformers.CLIPImageProcessor()
    model.to(torch.float16 if device == "cuda" else torch.float32).save_pretrained(folder)
    processor.save_pretrained(folder)

    @torch.no_grad()
    def embeddings(files: list[bytes]) -> np.ndarray:
        images = [Image.open(io.BytesIO(file)).convert("RGB") for file in files]
        return model.float()(**processor(images, return_tensors="pt")).image_embeds.numpy()

    return embeddings


def _check(server: Server, files: list[bytes], expected: np.ndarray) -> None:
    """Send the files at once, so that a server's batches are checked too."""
    with ThreadPoolExecutor(len(files)) as pool:
        replies = list(pool.map(partial(_fetch, server.port, "/predict"), files))
    for (status, body), vector in zip(replies, expected, strict=True):
        require(status == 200, f"a reply has the status {status}: {body!r}")
        error = np.linalg.norm(json.loads(body)[0] - vector) / np.linalg.norm(vector)
        require(error < 0.02, f"an embedding is off by {error:.3f} of its length")


def _answered(load: Load) -> Load:
    require((load.statuses == 200).all(), f"the statuses are {set(load.statuses.tolist())}")
    return load


def _progress(*facts: object) -> None:
    print(time.strftime("%X"), *facts, flush=True)


def serve(setup: Setup) -> Iterator[Row]:
    """ViT-B/32, in f16 on a GPU. Each of the peer's figures is its best in any setting.

    All the servers are stopped but the one that is being measured.
    """
    device = "cuda" if torch.cuda.is_available() else "cpu"
    settings = _settings(device) if find_spec("litserve") else {}

    def measured(name: object, server: Server, counts: Sequence[int]) -> dict[Case, Load]:
        server.signal(signal.SIGCONT)
        _check(server, checked, expected)
        warm_up = _LONG_SECONDS if max(counts) > 1 else _SHORT_SECONDS
        _answered(clients.waiting(server.port, "tail", max(counts), warm_up))
        loads = {}
        for count, workload in itertools.product(counts, files):
            seconds = _LONG_SECONDS if count > 1 else _SHORT_SECONDS
            load = _answered(clients.waiting(server.port, workload, count, seconds))
            p99 = load.milliseconds(99)
            _progress(
                f"{name}: {workload}, {count} client(s): {load.rate:,.0f}/s, p99 {p99:.1f} ms"
            )
            loads[workload, count] = load
        return loads

    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        embeddings = _saved_model(folder, device)
        our_command = ["-m", "benchmarks.commands.cold_server", "serve", folder, "--device", device]
        commands = [[*our_command, "--port"], [*our_command, "--workers", 1, "--port"]]
        commands += [
            ["-m", "benchmarks.commands.litserve_peer", folder, device, *x] for x in settings
        ]
        _progress("starting the servers")
        starting = (
            stack.enter_context(closing(Server(command, port)))
            for command, port in zip(commands, _free_ports(len(commands)), strict=True)
        )
        # The first chooses its workers by the GPU's free memory, so the others start after it.
        servers = [next(starting)]
        servers[0].await_health()
        workers = _workers_of(servers[0])
        servers.extend(starting)
        files = {
            "web": workloads.build(setup.folder, "web"),
            "tail": traffic_files.build(setup, "tail"),
        }
        checked = [file for name in files for file in files[name][:4]]
        expected = embeddings(checked)
        requests = {name: list(map(request, files[name])) for name in files}
        clients = stack.enter_context(http_clients.started(requests))
        for server in servers:
            server.await_health()
            server.signal(signal.SIGSTOP)
        _progress("all have started")
        ours = measured("vispipe", servers[0], (_CLIENTS, 1))
        rate = 2 * ours["web", _CLIENTS].rate
        overload = clients.arriving(servers[0].port, "web", rate, _LONG_SECONDS)
        servers[0].close()
        of_one = measured("vispipe, one worker", servers[1], [_CLIENTS])
        servers[1].close()
        theirs = {}
        for (setting, count), server in zip(settings.items(), servers[2:], strict=True):
            theirs[setting] = measured(setting, server, [count])
            server.close()
    yield Row("by default", "worker(s)", workers)
    for case in ours:
        name, count = case
        for label, unit, figure, best in (
            ("", _RATE, lambda load: load.rate, max),
            (", p50", "ms", lambda load: load.milliseconds(50), min),
            (", p99", "ms", lambda load: load.milliseconds(99), min),
        ):
            peers = [(figure(loads[case]), str(x)) for x, loads in theirs.items() if case in loads]
            peer = best(peers)[::-1] if peers else ("LitServe is not installed", None)
            yield Row(f"{name}, {count} client(s){label}", unit, figure(ours[case]), *peer)
    for (name, count), load in of_one.items():
        yield Row(f"{name}, {count} client(s), `--workers 1`", _RATE, load.rate)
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
        command = "-m", "vispipe", "serve", "trivial:embed", *options
        with closing(Server(command, *_free_ports(1), folder)) as server:
            server.await_health()
            yield server, Path(f"/proc/{server.process.pid}/task", Path(folder, "loop").read_text())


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
    count = setup.scaled(_OVERHEAD_REQUESTS)
    requests = {case: [data] for case, data in cases.items()}
    with http_clients.started(requests) as clients, _trivial() as (server, loop):
        tasks = {"event loop": loop, "whole server": Path(f"/proc/{server.process.pid}")}
        for case in cases:
            before = {name: _cpu_seconds(task) for name, task in tasks.items()}
            _answered(clients.counted(server.port, case, _CLIENTS, count))
            for name, task in tasks.items():
                yield Row(
                    f"{case}, {name}", "µs", 1e6 * (_cpu_seconds(task) - before[name]) / count
                )


def serve_memory(setup: Setup) -> Iterator[Row]:
    """The resident memory in the course of 100,000 requests, a tenth of them bad."""
    good = [_tiny_jpeg(size=(16 + number, 16)) for number in range(45)]
    bad = [b"", b"<html>", good[0][:200], good[0][:-20], b'{"inputs": "a cat"}']
    requests = {"mixed": list(map(request, good + bad))}
    count = 200 * setup.scaled(100)  # each client's process sends all the requests equally often
    with http_clients.started(requests) as clients, _trivial() as (server, _):
        for done in range(count, 5 * count + 1, count):
            load = clients.counted(server.port, "mixed", _CLIENTS, count)
            shares = [np.mean(load.statuses == status) for status in (200, 400)]
            require(np.allclose(shares, [0.9, 0.1], atol=0.01), f"{shares} are good and bad")
            pages = int(Path(f"/proc/{server.process.pid}/statm").read_text().split()[1])
            yield Row(f"after {done:,} requests", "MB", pages * os.sysconf("SC_PAGESIZE") / 1e6)


GROUPS = {group.__name__: group for group in (serve, serve_overhead, serve_memory)}
