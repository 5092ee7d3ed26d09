"""`vispipe serve` as a process: its address, its start and its end."""

import asyncio
import hashlib
import itertools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from support import child_environment
from support.http_servers import PATIENCE, Client, listening, plain, reply_on, until

from vispipe.server.process import command, workers
from vispipe.server.process.connection import Connection
from vispipe.server.process.listening import HttpServer

MODULE = """
import multiprocessing, os, time

def wait_while(name):
    while os.path.exists(name):
        open(f"{name}.seen", "w").close()
        time.sleep(0.01)

def logits(batch):
    wait_while("running")
    return batch["pixel_values"][:, 0].reshape(-1, 24) / 100

def process(batch):
    wait_while("running")
    return [os.getpid()] * len(batch.indices)

def only_once(batch):
    if multiprocessing.parent_process():
        raise ValueError("no room for https://me:secret@example.com/weights")
    return process(batch)

def broken(batch):
    raise ValueError("no such layer")

wait_while("loading")
"""
CONFIG = 'stages = [{ op = "resize", size = [8, 8] }]\noutput = { dtype = "f32", layout = "hwc" }'
OPTIONS = "--config", "small.toml", "--device", "cpu"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.delenv("VISPIPE_API_KEY", raising=False)
    (tmp_path / "served.py").write_text(MODULE)
    (tmp_path / "small.toml").write_text(CONFIG)
    return tmp_path


@contextmanager
def started(folder, function, *options):
    arguments = [sys.executable, "-m", "vispipe", "serve", f"served:{function}", "--port", "0"]
    with subprocess.Popen(
        [*arguments, *OPTIONS, *options],
        cwd=folder,
        env=child_environment(),
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            first_line = process.stderr.readline()
            yield process, Client(int(re.search(r"//127\.0\.0\.1:(\d+)", first_line)[1]))
        finally:
            process.kill()


def test_it_is_healthy_once_warm_and_finishes_what_it_accepted(folder):
    file = plain([0, 100, 200])
    (folder / "running").touch()
    with started(folder, "logits", "--task", "classify") as (process, server):
        until((folder / "running.seen").exists)
        for reply in server.get("/health"), server.post(file):
            assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
        (folder / "running").unlink()
        until(lambda: server.get("/health").status == 200)
        assert server.get("/v1/models").json()["data"][0]["id"] == "served:logits"
        assert len(server.post(file, "/predict?top_k=500&function_to_apply=softmax").json()) == 24

        (folder / "running").touch()
        uploading = server.send(file[:9], headers={"Content-Length": len(file)})
        connections = [server.send(file) for _ in range(5)]
        until(lambda: server.metric("queue_bytes") == 5 * len(file) + 9)
        process.terminate()
        until(lambda: not is_open(server.port))
        uploading.send(file[9:])
        (folder / "running").unlink()
        score = pytest.approx(np.exp(2) / (8 * np.exp([0, 1, 2]).sum()))
        expected = [{"label": str(number), "score": score} for number in (2, 5, 8, 11, 14)]
        assert [reply_on(x).json() for x in [*connections, uploading]] == [expected] * 6
        assert process.wait(PATIENCE) == 0
        assert process.stderr.read() == f"serving served:logits on cpu at {server.url}\n"


def test_workers_share_the_limits_and_the_metrics_and_all_finish(folder):
    with started(folder, "process", "--workers", "2", "--max-queue", "2") as (process, server):
        until(lambda: server.get("/health").status == 200)
        connections = {}

        def has_both():  # one request at a time, since each worker has room for just one
            connection = server.send(plain(0))
            connections[json.loads(connection.getresponse().read())["output"]] = connection
            return len(connections) == 2

        until(has_both)
        (folder / "running").touch()
        for connection in connections.values():
            connection.request("POST", "/predict", plain(0))
        waiting = [f'vispipe_queue_requests{{worker="{n}"}} 1.0' for n in (0, 1)]
        until(lambda: set(waiting) <= set(server.get("/metrics").body.decode().splitlines()))
        assert [server.post(plain(0)).status for _ in range(6)] == [429] * 6
        assert server.get("/metrics").body.count(b"# TYPE vispipe_queue_requests ") == 1
        process.terminate()
        until(lambda: not is_open(server.port))
        (folder / "running").unlink()
        assert [reply_on(x).json()["output"] for x in connections.values()] == list(connections)
        assert process.wait(PATIENCE) == 0
        assert process.stderr.read().splitlines() == [
            "starting 1 further worker(s)",
            f"serving served:process on cpu at {server.url}",
        ]


@pytest.mark.parametrize("is_first", [True, False])
def test_no_worker_outlives_another_that_is_killed(folder, is_first):
    with started(folder, "process", "--workers", "2") as (process, server):
        until(lambda: server.get("/health").status == 200)
        seen = {process.pid}
        until(lambda: seen.add(server.post(plain(0)).json()["output"]) or len(seen) == 2)
        os.kill(process.pid if is_first else (seen - {process.pid}).pop(), signal.SIGKILL)
        until(lambda: not is_open(server.port))
        if not is_first:
            assert process.wait(PATIENCE) == 2
            assert "error: a worker has ended with the status -9" in process.stderr.read()


def test_a_further_worker_that_cannot_start_says_why(folder):
    with started(folder, "only_once", "--workers", "2") as (process, _):
        assert process.wait(PATIENCE) == 2
        stderr = process.stderr.read()
        assert "try --workers 1: the model fails on a test image: no room" in stderr
        assert "secret" not in stderr and "Traceback" not in stderr


@pytest.mark.parametrize(
    ("is_checkpoint", "device", "gigabytes", "cores", "expected"),
    [
        (True, "cuda:0", 0.3, 16, 3),
        (True, "cuda:0", 0.3, 8, 2),
        (True, "cuda:0", 0.3, 2, 1),
        (True, "cuda:0", 2, 16, 1),
        (True, "cpu", 0, 16, 1),
        (False, "cuda:0", 0, 16, 1),
    ],
)
def test_the_default_workers(monkeypatch, is_checkpoint, device, gigabytes, cores, expected):
    cuda = SimpleNamespace(mem_get_info=lambda _: (78, 80), memory_allocated=lambda _: gigabytes)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(workers, "cores", lambda: cores)
    model = SimpleNamespace(is_checkpoint=is_checkpoint, pipeline=SimpleNamespace(device=device))
    assert workers.default_count(model) == expected


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.parametrize(("phase", "stop"), [("loading", "SIGTERM"), ("running", "SIGINT")])
def test_a_signal_during_the_start_ends_it_with_0(folder, phase, stop):
    (folder / phase).touch()
    with started(folder, "logits") as (process, server):
        until((folder / f"{phase}.seen").exists)
        assert server.get("/health").status == 503
        process.send_signal(getattr(signal, stop))
        assert (process.wait(PATIENCE), process.stderr.read()) == (0, "")


def test_with_no_task_the_outputs_are_served_as_they_are(folder):
    with started(folder, "logits", "--max-images", "1") as (process, server):
        process.stderr.readline()
        assert server.post(plain(100)).json() == {"output": [1] * 24}
        assert server.post(json.dumps({"inputs": ["", ""]}).encode()).status == 413
        process.send_signal(signal.SIGINT)
        assert (process.wait(PATIENCE), process.stderr.read()) == (0, "")


def test_a_mounted_app_finishes_its_requests_and_lets_its_process_end(folder):
    code = """
import socket, served, starlette.applications, uvicorn, vispipe
app = starlette.applications.Starlette()
app.mount("/vision", vispipe.asgi_app(vispipe.Pipeline("small.toml", "cpu").then(served.logits)))
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
try:
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
except KeyboardInterrupt:
    pass
"""
    with subprocess.Popen(
        [sys.executable, "-c", code], cwd=folder, env=child_environment(), stdout=subprocess.PIPE
    ) as process:
        try:
            server = Client(int(process.stdout.readline()), "/vision")
            (folder / "running").touch()
            connection = server.send(plain(100))
            until((folder / "running.seen").exists)
            process.send_signal(signal.SIGINT)
            until(lambda: not is_open(server.port))
            (folder / "running").unlink()
            assert reply_on(connection).json() == {"output": [1] * 24}
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()


def test_a_model_that_fails_its_warm_up_ends_the_command(folder):
    with started(folder, "broken") as (process, _):
        assert process.wait(PATIENCE) == 2
        assert process.stderr.read() == "error: the model fails on a test image: no such layer\n"


def test_what_keeps_it_from_starting(folder, cli, monkeypatch):
    def error(*arguments):
        code, _, stderr = cli("serve", *arguments, *OPTIONS)
        assert (code, "Traceback" in stderr) == (2, False)
        return stderr

    monkeypatch.setattr(sys, "path", sys.path.copy())
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        assert f"cannot listen on port {port} of 127.0.0.1" in error("a:b", "--port", port)
    assert "cannot be imported" in error("no_such_module:f", "--port", 0)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "needs uvicorn; install vispipe's extra [serve]" in error("a:b")


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "0"])
def test_another_address_needs_a_key_or_the_flag(folder, cli, monkeypatch, host):
    def listener_on(family, address):  # so that nothing is bound
        raise command.ConfigError("it would listen")

    def would_listen(*options):
        _, _, stderr = cli("serve", "a:b", *options)
        assert "it would listen" in stderr or "set a key in VISPIPE_API_KEY" in stderr
        return "it would listen" in stderr

    monkeypatch.setattr(command, "listener_on", listener_on)
    assert all(would_listen("--host", name) for name in ("localhost", "::1", "127.0.0.2"))
    assert not would_listen("--host", host)
    assert would_listen("--host", host, "--no-auth")
    for key, expected in ("", False), (" \n", False), ("key", True):
        monkeypatch.setenv("VISPIPE_API_KEY", key)
        assert would_listen("--host", host) == expected


def test_a_busy_event_loop_accepts_all_the_connections_that_wait():
    passes = []

    def be_busy():
        time.sleep(0.02)
        passes.append(asyncio.get_running_loop().call_soon(be_busy))

    async def app(scope, receive, send):
        if scope["path"] == "/first":
            be_busy()
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})

    with command.listener_on(socket.AF_INET, ("127.0.0.1", 0)) as listener:
        client, server = Client(listener.getsockname()[1]), HttpServer(app, listener, 1)
        thread = threading.Thread(target=server.listen)
        thread.start()
        try:
            client.get("/first")
            connections = [client.send(b"") for _ in range(100)]
            before = len(passes)
            assert [reply_on(x).status for x in connections] == [204] * 100
            assert len(passes) - before < 40
        finally:
            server.should_exit = True
            thread.join()


def test_pipelined_bodies_in_chunks_of_any_sizes_arrive_whole():
    async def echo(scope, receive, send):
        digest = hashlib.sha256()
        message = {"more_body": True}
        while message["more_body"]:
            message = await receive()
            digest.update(message["body"])
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": digest.hexdigest().encode()})

    rng = np.random.default_rng(0)
    sizes = [1, 7, 1000, 20_000, 70_000, 300_000]
    bodies = [[rng.bytes(size) for size in rng.choice(sizes, 8)] for _ in range(12)]
    head = b"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n"
    with (
        listening(echo, protocol=Connection) as client,
        socket.create_connection(("127.0.0.1", client.port), PATIENCE) as connection,
    ):
        for chunks in bodies:
            framed = [b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in [*chunks, b""]]
            connection.sendall(head + b"".join(framed))
        lines = map(bytes.strip, connection.makefile("rb"))
        digests = itertools.islice((x.decode() for x in lines if len(x) == 64), len(bodies))
        assert list(digests) == [hashlib.sha256(b"".join(x)).hexdigest() for x in bodies]
