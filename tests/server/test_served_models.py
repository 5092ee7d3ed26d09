"""Checkpoints behind the server, against the pipelines of transformers, and the example."""

import runpy
from contextlib import closing, contextmanager

import pytest
from support import ROOT, needs_hub
from support.http_servers import listening, serving, text

import vispipe
from vispipe.models.spec import ModelSpec
from vispipe.server.app import App, give_model
from vispipe.server.limits import Limits
from vispipe.server.process import command

T = pytest.importorskip("transformers")
hub = pytest.importorskip("huggingface_hub")
httpx = pytest.importorskip("httpx")
from support import tiny_models as tiny  # noqa: E402

FILE = tiny.FILES[0]
(IMAGE,) = tiny.upright([FILE])


@contextmanager
def as_the_command(folder, **options):
    with closing(App(Limits())) as app, listening(app) as server:
        give_model(app, command.opened(ModelSpec(str(folder), **options), "cpu", {}))
        yield server, hub.InferenceClient(f"{server.url}/predict", token="x")


def near(entries):
    return [entry | {"score": pytest.approx(entry["score"], abs=1e-5)} for entry in entries]


def labels(elements):
    return [{"label": x.label, "score": x.score} for x in elements]


def boxes(elements):
    sides = "xmin", "ymin", "xmax", "ymax"
    return [labels([x])[0] | {"box": {side: x.box[side] for side in sides}} for x in elements]


@pytest.mark.parametrize(
    ("problem", "function", "other"),
    [(None, "softmax", "none"), ("multi_label_classification", "sigmoid", "softmax")],
)
def test_classification(tmp_path, problem, function, other):
    folder = tiny.saved(tmp_path / "vit", tiny.vit(num_labels=120, problem_type=problem))
    expected = near(T.pipeline("image-classification", str(folder), device="cpu")(IMAGE, top_k=100))
    path = tmp_path / "image.png"
    path.write_bytes(FILE)
    with as_the_command(folder) as (server, client):
        assert labels(client.image_classification(FILE)) == expected[:5]
        assert labels(client.image_classification(path)) == expected[:5]
        asked = client.image_classification(FILE, top_k=100, function_to_apply=function)
        assert labels(asked) == expected
        for fields in {"top_k": "2"}, {"parameters": '{"top_k": 2}'}:
            reply = httpx.post(f"{server.url}/predict", files={"image": FILE}, data=fields)
            assert reply.json() == expected[:2]
        assert server.post({"inputs": [text(FILE)]}).json() == [expected[:5]]
        for options, cause in [
            ({"top_k": 101}, "at most 100"),
            ({"top_k": 0}, "top_k"),
            ({"function_to_apply": other}, f"applies '{function}'"),
        ]:
            with pytest.raises(hub.errors.BadRequestError, match=cause):
                client.image_classification(FILE, **options)
        with pytest.raises(hub.errors.BadRequestError, match="candidate_labels"):
            client.zero_shot_image_classification(FILE, ["cat", "dog"])
    with serving(vispipe.load(folder, device="cpu", top_k=3)) as server:
        assert server.post(FILE).json() == expected[:3]
        assert "at most 3" in server.post(FILE, "/predict?top_k=4").error[1]


def test_detection(tmp_path):
    settings = tiny.VISION | {"image_size": [32, 32], "initializer_range": 0.5}
    config = T.YolosConfig(**settings, num_detection_tokens=12, num_labels=4)
    processor = T.YolosImageProcessor(size={"shortest_edge": 32, "longest_edge": 64})
    folder = tiny.saved(tmp_path, tiny.built(T.YolosForObjectDetection, config), processor)
    every = T.pipeline("object-detection", str(folder), device="cpu")(IMAGE, threshold=0)
    scores = sorted(entry["score"] for entry in every)
    middle = (scores[-3] + scores[-4]) / 2

    def above(threshold):
        return near(entry for entry in every if entry["score"] > threshold)

    with as_the_command(folder) as (_, client):
        assert boxes(client.object_detection(FILE)) == above(0.5)
    with as_the_command(folder, threshold=middle) as (_, client):
        assert boxes(client.object_detection(FILE)) == above(middle)
        assert boxes(client.object_detection(FILE, threshold=0)) == above(0) != above(middle)
    with serving(vispipe.load(folder, device="cpu", threshold=middle)) as server:
        assert server.post(FILE).json() == above(middle)
        assert server.post(FILE, "/predict?threshold=1").json() == []
        assert "only the boxes above" in server.post(FILE, "/predict?threshold=0").error[1]


def test_embedding(tmp_path):
    model = tiny.vit(T.ViTModel)
    folder = tiny.saved(tmp_path, model)
    (expected,) = model(**tiny.inputs_for(folder, [IMAGE])).pooler_output.tolist()
    with as_the_command(folder) as (server, _):
        reply = server.post({"input": text(FILE)}, "/v1/embeddings").json()
    assert reply["model"] == str(folder)
    assert reply["data"][0]["embedding"] == pytest.approx(expected, abs=1e-5)


def test_the_example_service():
    needs_hub("microsoft/resnet-50")
    app = runpy.run_path(str(ROOT / "examples/service.py"))["app"]
    coffee = (ROOT / "sample_images/coffee.jpg").read_bytes()
    with listening(app, "/vision") as server:
        good = httpx.post(f"{server.url}/predict", files={"image": coffee}, timeout=60)
        assert good.json()[0]["label"] == "espresso"
        assert server.post(b"<html>").error[1].startswith("image 0: not an image in a known")
        assert server.metric('errors_total{cause="bad_image"}') == 1
