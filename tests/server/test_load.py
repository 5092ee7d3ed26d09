"""The server under load and bad input."""

import gc
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import encode
from support.http_servers import (
    CONFIG,
    Gated,
    black_png,
    colours,
    plain,
    reply_on,
    serving,
    text,
    until,
)

from vispipe.backends.cpu import backend
from vispipe.server import scheduler, traffic

FILE = plain(1)


def errors(server, cause):
    return server.metric(f'errors_total{{cause="{cause}"}}')


def promise(server, length, sent=b""):
    """Send the headers of a body, and only a part of it."""
    return server.send(sent, headers={"Content-Length": length})


def fill(server, model, files):
    """Have the model wait on a first request, and then queue the others."""
    model.shut()
    connections = [server.send(files[0])]
    until(lambda: model.batches)
    connections += map(server.send, files[1:])
    until(lambda: server.metric("queue_images") == len(files))
    return connections


def test_requests_are_merged_and_counted():
    model = Gated()
    with serving(model) as server:
        connections = fill(server, model, [plain(red) for red in range(21)])
        time.sleep(0.11)
        model.gate.set()
        assert [reply_on(x).json() for x in connections] == [[[red] * 3] for red in range(21)]
        assert len(model.batches) <= 3
        assert server.metric("batch_size_count") == len(model.batches)
        assert server.metric("batch_size_sum") == 21
        # The latency has the wait in it.
        assert server.metric('request_seconds_count{route="/predict",status="200"}') == 21
        assert not server.metric('request_seconds_bucket{le="0.1",route="/predict",status="200"}')
        server.get("/secret-text")
        server.post({"inputs": "secret-text"})
        assert (errors(server, "not_found"), errors(server, "bad_request")) == (1, 1)
        assert b"secret" not in server.get("/metrics").body


def test_each_request_gets_its_own_result_or_its_own_error():
    def client(number):
        rng = np.random.default_rng(number)
        expected = rng.integers(256, size=(rng.integers(1, 5), 3)).tolist()
        files = [plain(colour, kind=rng.choice(["PNG", "BMP"])) for colour in expected]
        bad = rng.integers(len(files)) if number % 4 == 0 else None
        if bad is not None:
            files[bad] = FILE[: rng.choice([5, -25])]  # in its header, or in its pixels
        reply = server.post({"inputs": list(map(text, files))})
        if bad is None:
            assert reply.json() == expected
        else:
            assert (reply.status, reply.error[1].startswith(f"image {bad}: ")) == (400, True)

    with serving() as server, ThreadPoolExecutor(16) as pool:
        list(pool.map(client, range(200)))
        assert errors(server, "bad_image") == 50
        until(server.is_idle)


def test_a_model_may_reuse_its_buffer():
    buffer = np.zeros((1, 3), np.float32)

    def model(batch):
        buffer[:] = colours(batch)["embedding"]
        return {"embedding": buffer}

    with serving(model, pipeline_limits={"max_batch_size": 1}) as server:
        reply = server.post({"inputs": [text(plain(red)) for red in range(5)]})
    assert reply.json() == [[red] * 3 for red in range(5)]


def test_a_models_failure_is_its_requests_alone(monkeypatch, caplog):
    def model(batch):
        embedding = colours(batch)["embedding"]
        if (embedding == 13).all(1).any():
            raise ValueError("the password is hunter2")
        if (embedding == 14).all(1).any():
            raise MemoryError
        return {"embedding": np.where((embedding == 15).all(1)[:, None], np.nan, embedding)}

    monkeypatch.setenv("VISPIPE_API_KEY", "hunter2")
    key = {"Authorization": "Bearer hunter2"}
    with serving(model) as server:
        connections = [server.send(plain(red), headers=key) for red in (12, 13, 14, 15, 16)]
        replies = list(map(reply_on, connections))
    assert [reply.status for reply in replies] == [200, 500, 503, 500, 200]
    assert replies[1].error[1] == "the model failed on this request; the server's log says why"
    assert "ValueError: the password is [key]" in caplog.text
    assert "holds NaN" in caplog.text
    assert "hunter2" not in caplog.text


def test_a_key_guards_all_but_health(monkeypatch):
    monkeypatch.setenv("VISPIPE_API_KEY", "sésame\n")
    right = {"Authorization": "bearer sésame".encode()}
    as_password = {"Authorization": "Basic eDpzw6lzYW1l"}
    wrong = [{}, *({"Authorization": x} for x in ("Bearer", "Bearer s", "Basic !", "Basic eDp4"))]
    with serving() as server:
        assert server.get("/health").status == 200
        for path in ("/metrics", "/v1/models", "/docs", "/openapi.json", "/nothing"):
            assert {server.get(path, headers).status for headers in wrong} == {401}
            assert server.get(path, right).status == (404 if path == "/nothing" else 200)
            is_page = path in ("/docs", "/openapi.json")
            assert server.get(path, as_password).status == (200 if is_page else 401)
            assert server.get(path).headers["WWW-Authenticate"].startswith("Basic") == is_page
        for path, body in ("/predict", FILE), ("/v1/embeddings", {"input": text(FILE)}):
            assert [server.post(body, path, x).status for x in ({}, as_password, right)] == [
                401,
                401,
                200,
            ]
        assert server.get("/openapi.json", right).json()["security"] == [{"key": []}]


def test_a_full_queue_refuses_before_the_body():
    model = Gated()
    with serving(model, max_queue=3) as server:
        late = promise(server, len(FILE))
        connections = fill(server, model, [FILE] * 3)
        refused = reply_on(promise(server, 1000))
        assert (refused.status, int(refused.headers["Retry-After"]) >= 1) == (429, True)
        late.send(FILE)
        assert reply_on(late).status == 429
        assert server.get("/health").status == 200
        model.gate.set()
        assert [reply_on(x).status for x in connections] == [200] * 3
        assert server.post(FILE).status == 200


def test_a_slow_model_sheds_what_would_wait_long():
    class Slow(Gated):
        def __call__(self, batch):
            time.sleep(0.01)
            return super().__call__(batch)

    for max_delay, status in (0.1, 429), (1000, 200):
        model = Slow()
        with serving(model, max_delay=max_delay) as server:
            connections = fill(server, model, [FILE] * 64)
            last = server.send(FILE)
            until(lambda: server.metric("queue_images") + errors(server, "overloaded") == 65)
            model.gate.set()
            assert [reply_on(x).status for x in [*connections, last]] == [200] * 64 + [status]


def test_the_queue_is_bounded_in_bytes():
    model = Gated()
    file = plain(5, (100, 100), "BMP")  # 30 kB
    with serving(model, max_queue_bytes=100_000) as server:
        # Those who send nothing hold nothing.
        idle = [promise(server, 90_000) for _ in range(5)]
        slow = promise(server, len(file), file[:-1])
        connections = fill(server, model, [file] * 2)
        until(lambda: server.metric("queue_bytes") == 3 * len(file) - 1)
        assert reply_on(promise(server, len(file))).status == 429
        assert server.post(iter([file])).status == 429
        assert reply_on(promise(server, 100_001)).status == 413  # it would never fit
        model.gate.set()
        slow.send(file[-1:])
        assert [reply_on(x).status for x in [*connections, slow]] == [200] * 3
        for connection in idle:
            connection.close()
        until(lambda: errors(server, "client_gone") == 5)
        assert server.is_idle()


def test_a_request_may_have_more_images_than_any_queue_holds():
    with serving(pipeline_limits={"max_queue": 3}, max_queue=1, max_decoding_pixels=9999) as server:
        reply = server.post({"inputs": [text(plain(red)) for red in range(100)]})
    assert reply.json() == [[red] * 3 for red in range(100)]


def test_a_deadline_ends_the_wait_for_a_body_or_an_answer():
    model = Gated()
    with serving(model, timeout=1) as server:
        model.shut()
        slow = promise(server, 1000, b"x")
        assert (server.post(FILE).status, reply_on(slow).status) == (504, 408)
        # The image in the model still takes its memory.
        assert server.metric("queue_bytes") == len(FILE)
        model.gate.set()
        until(server.is_idle)


def test_a_request_whose_client_has_gone_never_runs():
    model = Gated()
    with serving(model, pipeline_limits={"max_batch_size": 1}) as server:
        connections = fill(server, model, [plain(red) for red in range(6)])
        for connection in connections[3:5]:
            connection.close()
        until(lambda: errors(server, "client_gone") == 2)
        model.gate.set()
        assert [reply_on(x).status for x in [*connections[:3], connections[5]]] == [200] * 4
        assert sorted(model.batches) == [[0], [1], [2], [5]]


def test_the_limits_on_one_request():
    with serving(max_body_bytes=2 << 20, max_images=2, max_pixels=10_000) as server:
        too_long = 413, "a body may have at most 2,097,152 bytes"
        assert reply_on(promise(server, 10**15)).error == too_long
        assert server.post(iter([bytes(1 << 20)] * 3)).error == too_long
        assert server.post(bytes(30 << 20), headers={"Connection": "close"}).error == too_long
        too_many = 413, "a request may have at most 2 images"
        assert server.post({"inputs": [text(FILE)] * 3}).error == too_many
        assert server.post({"input": [[]] * 400_000}, "/v1/embeddings").error == too_many
        assert server.post({"input": [""] * 9000}, "/v1/embeddings").error == too_many
        part = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n%b\r\n' % FILE
        form = {"Content-Type": "multipart/form-data; boundary=b"}
        assert server.post(part * 3 + b"--b--", headers=form).error == too_many
        for kind in ("PNG", "JPEG", "WEBP", "TIFF"):
            files = [text(plain(0, (100, width), kind)) for width in (100, 101)]
            message = "image 1: 101x100 pixels exceed the server's max_pixels = 10,000"
            assert server.post({"inputs": files}).error == (413, message)
        assert server.is_idle()


def test_the_default_limits_take_photographs_and_refuse_bombs():
    shortest_side = CONFIG | {"stages": [{"op": "resize", "shortest": 224}]}
    with serving(config=shortest_side) as server:
        # These have no pixels, so a 400 shows that their headers were accepted.
        for height, width in (9000, 12000), (12240, 16320):
            assert server.post(black_png(height, width, has_pixels=False)).status == 400
        assert server.post(black_png(16000, 16000, has_pixels=False)).status == 413
        for height, width in (1, 2000), (2000, 1), (1, 50_000):
            status, message = server.post(black_png(height, width)).error
            assert (status, "would grow" in message) == (413, True)
        assert server.post(black_png(20, 400)).status == 200


def test_decodes_in_flight_stay_within_the_budget(monkeypatch):
    decode = backend.decode
    decoding = set()
    most = []

    def slow_decode(plan, table, row, timings):
        if table.size[row].prod() > 1 << 20:
            decoding.add((id(table), row))
            most.append(len(decoding))
            time.sleep(0.1)
            decoding.remove((id(table), row))
        return decode(plan, table, row, timings)

    monkeypatch.setattr(backend, "decode", slow_decode)
    bomb = black_png(2100, 2100)
    for budget, expected in (1, [1]), (20_000_000, [1, 2]), (1 << 30, [3, 4, 5]):
        most.clear()
        with serving(pipeline_limits={"threads": 8}, max_decoding_pixels=budget) as server:
            assert server.post({"inputs": [text(bomb)] * 5}).status == 200
        assert max(most) in expected


def test_a_small_image_passes_the_large_ones_that_wait():
    model = Gated()
    with serving(model, max_decoding_pixels=1) as server:
        icon = plain(0, (16, 16), "ICO")  # its header is not trusted
        connections = fill(server, model, [black_png(2100, 2100), icon, icon, plain(9)])
        model.gate.set()
        assert [reply_on(x).status for x in connections] == [200] * 4
    assert 9 in model.batches[1]


def test_the_numbers_in_a_reply_are_bounded(monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_REPLY_VALUES", 7)
    with serving() as server:
        for count, status in [(2, 200), (3, 413)] * 4:
            assert server.post({"inputs": [text(FILE)] * count}).status == status


def test_a_reply_that_nobody_reads_is_let_go():
    with serving(lambda batch: ["x" * 24_000_000], timeout=2) as server:
        unread = server.send(FILE)
        until(lambda: server.metric("queue_bytes") > 24_000_000)
        until(server.is_idle)
        unread.close()


@pytest.mark.parametrize("is_bad", [False, True])
def test_a_request_leaves_no_body_for_the_collector(is_bad):
    noisy = np.random.default_rng(0).integers(256, size=(256, 256, 3), dtype=np.uint8)
    file = encode(noisy, "PNG")
    bodies = (
        [file[:-999], file[1:], file[1:] * 4] if is_bad else [file, {"inputs": [text(file)] * 3}]
    )
    with serving() as server:
        for body in bodies:
            server.post(body)
        gc.disable()
        tracemalloc.start()
        try:
            for body in bodies * 15:
                assert server.post(body).status == (400 if is_bad else 200)
            kept, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
            gc.enable()
    assert kept < 10 * len(file)


def test_a_body_may_come_in_any_number_of_chunks(monkeypatch):
    monkeypatch.setattr(traffic, "_MAX_CHUNKS", 3)
    file = plain(7, kind="BMP")

    def chunks(count):
        for part in np.array_split(np.frombuffer(file, np.uint8), count):
            time.sleep(0.01)
            yield part.tobytes()

    with serving() as server:
        assert [server.post(chunks(count)).json() for count in (2, 3, 4, 8)] == [[[7] * 3]] * 4
