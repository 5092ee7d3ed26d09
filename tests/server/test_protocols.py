"""What clients send and get, with the clients of OpenAI and Hugging Face among them."""

import base64
import json
import socket

import numpy as np
import pytest
from support import encode, noise, tensor_config
from support.http_servers import CONFIG, colours, listening, plain, serving, text, uri

import vispipe

openai = pytest.importorskip("openai")
hub = pytest.importorskip("huggingface_hub")
httpx = pytest.importorskip("httpx")

RED, GREY = [200, 10, 30], [7, 8, 9]
FILES = [plain(RED), plain(GREY)]
URIS = list(map(uri, FILES))


@pytest.fixture(scope="module")
def server():
    with serving() as client:
        yield client


@pytest.fixture(scope="module")
def open_ai(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="x", max_retries=0) as client:
        yield client


def conversation(*urls):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": parts}]


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}])
@pytest.mark.parametrize(
    ("given", "extra", "expected"),
    [
        (URIS, {"modality": "image"}, [RED, GREY]),
        (URIS[0], {"modality": "image"}, [RED]),
        ([{"image": URIS[0]}, {"image": text(FILES[1])}], {}, [RED, GREY]),
        (conversation(URIS[1]), {}, [GREY]),
        (list(map(conversation, URIS)), {}, [RED, GREY]),
        ([], {"messages": conversation(URIS[0])}, [RED]),
        ([], {"messages": list(map(conversation, URIS)), "dimensions": 3}, [RED, GREY]),
    ],
)
def test_each_body_of_embeddings(open_ai, given, extra, expected, encoding):
    reply = open_ai.embeddings.create(model="any", input=given, extra_body=extra, **encoding)
    assert [(x.index, x.embedding) for x in reply.data] == list(enumerate(expected))
    assert (reply.object, reply.model, reply.usage.total_tokens) == ("list", "model", 0)


def test_base64_is_little_endian_f32(server):
    reply = server.post({"input": URIS[0], "encoding_format": "base64"}, "/v1/embeddings").json()
    assert base64.b64decode(reply["data"][0]["embedding"]) == np.array(RED, "<f4").tobytes()


def test_the_list_of_models(open_ai):
    assert [(model.id, model.object) for model in open_ai.models.list()] == [("model", "model")]


@pytest.mark.parametrize(
    ("given", "extra", "cause"),
    [
        ([URIS[0], uri(b"<html>")], {}, "image 1: not an image"),
        ([URIS[0], URIS[1], uri(FILES[0][:-25])], {}, "image 2: "),
        ("a photo of a cat", {}, "image 0: it is not base64"),
        ([{"image": URIS[0]}, {"text": "a cat"}], {}, "image 1: it has text"),
        ([{"role": "user", "content": "a cat"}], {}, "image 0: it has text"),
        (conversation(*URIS), {}, "this entry has 2"),
        ([[1, 2, 3]], {}, r"input\[0\]\[0\]"),
        ([], {}, "no image"),
        (URIS, {"modality": "text"}, "modality"),
        (URIS, {"dimensions": 2}, "dimensions cannot be changed: this model gives 3"),
        (URIS, {"normalized": True}, "unknown field `normalized`"),
        (URIS, {"messages": conversation(URIS[0])}, "not both"),
    ],
)
def test_what_embeddings_refuses(open_ai, given, extra, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as refused:
        open_ai.embeddings.create(model="any", input=given, extra_body=extra)
    assert refused.value.type == "invalid_request_error"


@pytest.mark.parametrize(
    "kind",
    [
        None,
        "image/jpeg",
        "application/json",
        "application/x-www-form-urlencoded",
        "multipart/form-data; boundary=x",
    ],
)
def test_a_file_may_have_any_content_type(server, kind):
    assert server.post(FILES[0], headers=kind and {"Content-Type": kind}).json() == [RED]


def test_the_other_bodies_of_predict(server):
    assert server.post(iter([FILES[0][:9], FILES[0][9:]])).json() == [RED]
    assert server.post({"inputs": URIS, "options": {"wait_for_model": True}}).json() == [RED, GREY]
    assert server.post({"inputs": base64.encodebytes(FILES[0]).decode()}).json() == [RED]
    as_php_writes = json.dumps({"inputs": URIS[0]}).replace("/", r"\/")
    assert server.post(as_php_writes.encode("utf-8-sig")).json() == [RED]
    assert server.post(plain(GREY, kind="ICO", size=(16, 16))).json() == [GREY]
    files = [("any", file) for file in FILES]
    assert httpx.post(f"{server.url}/predict", files=files).json() == [RED, GREY]


def test_large_bodies_give_the_same(server):
    pixels = noise(np.random.default_rng(0), 500, 900)
    file = encode(pixels, "BMP")
    with vispipe.Pipeline(CONFIG, "cpu") as pipe:
        expected = colours(pipe([pixels]))["embedding"].tolist()
    assert server.post(file).json() == expected
    assert server.post({"inputs": text(file)}).json() == expected
    assert httpx.post(f"{server.url}/predict", files={"file": file}).json() == expected


def test_long_strings_are_read_as_a_json_parser_reads_them(server):
    padded = [file + np.random.default_rng(0).bytes(1000) for file in FILES]
    texts = [uri(padded[0]), text(FILES[1]), base64.encodebytes(padded[1]).decode()]
    body = {"user": 'a "quoted" ' + "x" * 300 + '"y' * 3 + "z" * 300 + "\\", "input": texts}
    usual = json.dumps(body)
    for written in (
        usual,
        json.dumps(body, indent=300),
        usual.replace("/", r"\/"),
        usual.replace("+", r"\u002B").replace("=", r"\u003d"),
    ):
        reply = server.post(written.encode(), "/v1/embeddings").json()
        assert [entry["embedding"] for entry in reply["data"]] == [RED, GREY, GREY]
    assert server.post({"inputs": [texts[0], "<long text 0>"]}).error[1].startswith("image 1: ")


def test_feature_extraction(server):
    client = hub.InferenceClient(f"{server.url}/predict", token="x")
    assert client.feature_extraction(URIS[0]).tolist() == [RED]
    unit = client.feature_extraction(URIS[0], normalize=True)
    np.testing.assert_allclose(unit, [RED / np.linalg.norm(RED)], rtol=1e-6)
    with pytest.raises(hub.errors.BadRequestError, match="unknown field `prompt_name`"):
        client.feature_extraction(URIS[0], prompt_name="query")
    with pytest.raises(hub.errors.BadRequestError, match="dimensions cannot be changed"):
        client.feature_extraction(URIS[0], dimensions=2)


FORM = {"Content-Type": "multipart/form-data; boundary=b"}
PART = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'


@pytest.mark.parametrize(
    ("body", "headers", "status", "cause"),
    [
        (b"", {}, 400, "image 0: the file is empty"),
        (text(FILES[0]).encode(), {}, 400, "base64"),
        (b'{"inputs": ', {}, 400, "the JSON is not valid"),
        (b'{"inputs": "\xff"}', {}, 400, "the JSON is not valid"),
        (b'{"parameters": {"a": ' + b"[" * 50_000, {}, 400, "the JSON is not valid"),
        ({"inputs": "é"}, {}, 400, "not base64"),
        ({"inputs": URIS[0], "x" * 99_999: 1}, {}, 400, "unknown field"),
        ({"inputs": URIS[0], "parameters": {"top_k": 1}}, {}, 400, "unknown field `top_k`"),
        (PART + FILES[0], FORM, 400, "ends before its last boundary"),
        (b"--b\r\n: :\r\n", FORM, 400, "multipart body is not valid"),
        (b"--b\r\nContent-Disposition: form-data\r\n\r\n\r\n--b--", FORM, 400, "no image"),
        (FILES[0], {"Content-Encoding": "gzip"}, 415, "Content-Encoding"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_predict_refuses(server, body, headers, status, cause):
    actual, message = server.post(body, headers=headers).error
    assert (actual, cause in message, len(message) < 500) == (status, True, True), message
    assert server.is_idle()


def test_a_damaged_body_is_never_the_servers_fault(server):
    rng = np.random.default_rng(0)
    bodies = [
        ("/predict", PART + FILES[0] + b"\r\n--b--\r\n"),
        ("/predict", json.dumps({"inputs": URIS, "parameters": {"normalize": True}}).encode()),
        ("/v1/embeddings", json.dumps({"input": list(map(conversation, URIS))}).encode()),
    ]
    for path, body in bodies * 60:
        start, stop = sorted(rng.integers(len(body), size=2))
        damaged = body[:start] + rng.bytes(rng.integers(2)) + body[min(stop, start + 9) :]
        assert server.post(damaged, path, FORM).status in (200, 400, 413), damaged


def test_text_is_never_a_path_or_a_url(server, tmp_path):
    path = tmp_path / "a.png"
    path.write_bytes(FILES[0])
    with socket.create_server(("127.0.0.1", 0)) as trap:
        url = f"http://127.0.0.1:{trap.getsockname()[1]}/a.png"
        for name in (str(path), path.as_uri(), url):
            for body in (name.encode(), {"inputs": name}, {"inputs": text(name.encode())}):
                assert server.post(body).status == 400
            for given in (name, [{"image": name}], conversation(name)):
                assert server.post({"input": given}, "/v1/embeddings").status == 400
            form = {"file": (None, name)}
            assert httpx.post(f"{server.url}/predict", files=form).status_code == 400
        trap.setblocking(False)
        with pytest.raises(BlockingIOError):
            trap.accept()
    assert "never fetched" in server.post({"inputs": url}).error[1]


def test_other_routes_and_methods(server):
    assert server.get("/nothing").status == 404
    reply = server.get("/v1/embeddings")
    assert (reply.status, reply.headers["Allow"]) == (405, "POST")
    assert server.post(None, "/health", method="HEAD").status == 200


def test_the_openapi_page_describes_the_real_bodies(server):
    jsonschema = pytest.importorskip("jsonschema")
    from fastapi.openapi.models import OpenAPI

    assert b"'openapi.json'" in server.get("/docs").body
    description = server.get("/openapi.json").json()
    OpenAPI.model_validate(description)

    def is_valid(value, part):
        schema = part["content"]["application/json"]["schema"]
        return jsonschema.Draft202012Validator(schema | description).is_valid(value)

    for path, body, status in [
        ("/predict", {"inputs": URIS, "parameters": {"normalize": True}}, 200),
        ("/predict", {"inputs": URIS, "parameters": {"top_k": 1}}, 400),
        ("/v1/embeddings", {"messages": conversation(URIS[0])}, 200),
        ("/v1/embeddings", {"input": URIS, "encoding_format": "base64"}, 200),
        ("/v1/embeddings", {"input": 5}, 400),
    ]:
        operation = description["paths"][path]["post"]
        reply = server.post(body, path)
        assert (reply.status, is_valid(body, operation["requestBody"])) == (status, status == 200)
        assert is_valid(reply.json(), operation["responses"][str(status)])
        assert not is_valid(reply.json(), operation["responses"][str(600 - status)])


def test_outputs_of_any_other_kind_are_served_as_they_are():
    def model(batch):
        red = colours(batch)["embedding"][:, 0]
        return {
            "red": red.astype(np.int16),
            "map": [np.full((400, 500), value) for value in red],
            "odd": np.tile([np.nan, np.inf, 0.5], (len(red), 1)),
            "labels": [{"name": "x", "size": np.float32(2)} for _ in red],
        }

    with serving(model) as server:
        assert server.post(FILES[0]).json() == {
            "red": 200,
            "map": [[200] * 500] * 400,
            "odd": [None, None, 0.5],
            "labels": {"name": "x", "size": 2},
        }
        assert server.post({"input": URIS}, "/v1/embeddings").status == 400
        assert "/v1/embeddings" not in server.get("/openapi.json").json()["paths"]
        assert server.is_idle()


def test_an_output_for_each_tile_is_always_a_list():
    tiles = {"op": "tiles", "size": 32}
    with serving(colours, CONFIG | {"stages": [tiles]}) as server:
        one, two = (server.post(plain(RED, (32, width))).json() for width in (32, 64))
    assert (one, two) == ({"embedding": [RED]}, {"embedding": [RED, RED]})


def test_a_pipeline_on_any_device_is_served(build):
    with serving(build(CONFIG)) as server:
        assert server.post(FILES[0]).json() == {"pixel_values": [[RED] * 8] * 8}


def test_the_app_can_be_mounted_and_outlives_an_event_loop():
    from fastapi import FastAPI

    app = vispipe.asgi_app(vispipe.Pipeline(CONFIG, "cpu").then(colours))
    outer = FastAPI()
    outer.mount("/vision", app)
    for _ in range(2):
        with listening(outer, "/vision") as server:
            assert server.get("/health").status == 200
            assert server.post(FILES[0]).json() == [RED]
            assert server.get("/openapi.json").json()["servers"] == [{"url": "/vision"}]
    with listening(app) as server:
        app.close()
        assert (server.get("/health").status, server.post(FILES[0]).status) == (503, 503)


def test_what_cannot_be_served_fails_at_once():
    pipe = vispipe.Pipeline(CONFIG, "cpu")
    for model, limits, cause in [
        ("clip", {}, "takes a Pipeline"),
        (pipe, {"max_image": 1}, "did you mean 'max_images'"),
        (pipe, {"timeout": 0}, "timeout must be"),
        (pipe.then(lambda batch: 1 / 0), {}, "fails on a test image: division by zero"),
        (pipe.then(lambda batch: [object()]), {}, "holds a object"),
        (vispipe.Pipeline(tensor_config([]), "cpu"), {}, "takes images"),
    ]:
        with pytest.raises(vispipe.Error, match=cause):
            vispipe.asgi_app(model, **limits)
