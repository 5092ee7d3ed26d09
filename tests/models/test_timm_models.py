"""timm's models, live and in folders."""

import io
import json

import numpy as np
import pytest
from PIL import Image
from support import assert_same_bits, encode, noise

timm = pytest.importorskip("timm")
torch = pytest.importorskip("torch")

import vispipe  # noqa: E402
from vispipe.models.spec import ModelSpec, open_model  # noqa: E402

FILES = [encode(noise(np.random.default_rng(0), side, 200), "PNG") for side in (170, 230)]


def small(classes):
    torch.manual_seed(0)
    return timm.create_model("test_resnet", num_classes=classes)


def saved(folder, model, **settings):
    timm.models._hub.save_for_hf(model, folder, model_config=settings, safe_serialization=True)
    return folder


def pixels(model):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return torch.stack([transform(Image.open(io.BytesIO(file))) for file in FILES])


def answers(source, **options):
    with vispipe.load(source, device="cpu", **options) as pipe:
        return pipe(FILES).numpy()


@torch.no_grad()
def test_a_live_model_and_its_folder_give_timms_answers(tmp_path):
    model = small(3)
    saved(tmp_path, model, label_names=["ant", "bee", "cat"])
    results = answers(model), answers(tmp_path), answers(tmp_path, task="embed")
    assert model.training
    scores, numbers = model.eval()(pixels(model)).softmax(1).topk(3)
    for result, names in zip(
        results, (["LABEL_0", "LABEL_1", "LABEL_2"], ["ant", "bee", "cat"]), strict=False
    ):
        np.testing.assert_allclose(result["scores"], scores, atol=1e-6)
        assert result["labels"] == np.array(names)[numbers].tolist()
    model.reset_classifier(0)
    for result in results[2], answers(model):
        assert_same_bits(result["embedding"], model(pixels(model)).numpy())


def test_a_label_may_be_a_description(tmp_path):
    descriptions = {"Apis": "honey bee", "Felis": "cat"}
    saved(tmp_path, small(2), label_names=list(descriptions), label_descriptions=descriptions)
    model = open_model(ModelSpec(str(tmp_path)), "cpu")
    model.pipeline.close()
    assert (model.classes.names, model.classes.numbers("cat")) == (("Apis", "Felis"), {1})


def test_a_head_that_would_be_random_is_refused(tmp_path):
    with pytest.raises(vispipe.ConfigError, match="no head for the task 'classify'"):
        vispipe.load(saved(tmp_path, small(0)), "classify")
    path = tmp_path / "config.json"
    settings = json.loads(path.read_text())
    for change, message in [
        ({"num_classes": 4, "model_args": {}}, "cannot be loaded: .*fc.weight"),
        ({"model_args": {"num_classes": 4}}, "disagree"),
    ]:
        path.write_text(json.dumps(settings | change))
        with pytest.raises(vispipe.ConfigError, match=message):
            vispipe.load(tmp_path)


def test_a_pickle_that_runs_code_is_refused(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "mark"), "w")

    (saved(tmp_path, small(2)) / "model.safetensors").unlink()
    torch.save({"weights": Trap()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(vispipe.ConfigError, match="pickle holds more than weights"):
        vispipe.load(tmp_path)
    assert not (tmp_path / "mark").exists()


def test_the_wrapper_of_transformers_gives_the_same_answers(tmp_path):
    transformers = pytest.importorskip("transformers")
    path = saved(tmp_path / "timm", small(3), label_names=["ant", "bee", "cat"]) / "config.json"
    # transformers passes `num_classes` twice if it is among these.
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model_args": {}}))
    wrapper = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "timm")
    wrapper.save_pretrained(tmp_path / "wrapped")
    for task in "classify", "embed":
        expected = answers(tmp_path / "timm", task=task)
        for source in wrapper, tmp_path / "wrapped":
            np.testing.assert_equal(answers(source, task=task), expected)
