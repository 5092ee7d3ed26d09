"""What `load` takes and refuses, and what it leaves alone."""

import json
import logging
import pickle
import sys

import numpy as np
import pytest
from support import assert_same_bits

T = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

from safetensors.torch import load_file, save_file  # noqa: E402
from support import tiny_models as tiny  # noqa: E402
from support.tiny_models import FILES, SQUARE, VISION, built, saved  # noqa: E402

import vispipe  # noqa: E402
from vispipe.models.spec import ModelSpec, open_model  # noqa: E402


@pytest.fixture
def folder(tmp_path):
    return saved(tmp_path / "model", tiny.resnet(num_labels=7))


def scores(source, **options):
    with vispipe.load(source, device="cpu", **options) as pipe:
        return pipe(FILES)["scores"]


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    path.unlink()
    save_file(change(weights), path, {"format": "pt"})


def without(part):
    return lambda weights: {name: x for name, x in weights.items() if part not in name}


def refused(source, message, **options):
    with pytest.raises(vispipe.ConfigError, match=message) as caught:
        vispipe.load(source, device="cpu", **options)
    assert "\n" not in str(caught.value)


def test_a_live_model_in_training_gives_its_answers_and_is_not_changed(folder):
    model = T.AutoModelForImageClassification.from_pretrained(folder).train()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for dtype in None, "f64":
        assert_same_bits(scores(model, dtype=dtype), scores(folder, dtype=dtype))
    assert all(module.training for module in model.modules())
    assert all(weights.requires_grad for weights in model.parameters())
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)


def test_a_live_model_shares_its_weights_but_not_its_mode():
    model = tiny.resnet(num_labels=2)
    with vispipe.load(model, device="cpu", processor=T.ViTImageProcessor(**SQUARE)) as pipe:
        before = pipe(FILES)["scores"]
        model.train()
        assert_same_bits(pipe(FILES)["scores"], before)
        for weights in model.classifier.parameters():
            weights.data.zero_()
        assert (pipe(FILES)["scores"] == 0.5).all()


def test_embeddings_can_train_another_model(folder):
    with vispipe.load(folder, "embed", "cpu") as pipe:
        embedding = pipe(FILES)["embedding"]
    head = torch.nn.Linear(8, 1)
    head(embedding).sum().backward()
    assert not embedding.requires_grad and head.weight.grad.any()


def test_it_pickles_and_serves_with_its_limits_and_input(folder):
    with (
        vispipe.load(folder, device="cpu", max_batch_size=1, input={"max_pixels": 7000}) as pipe,
        pickle.loads(pickle.dumps(pipe)) as other,
    ):
        assert other._limits.max_batch_size == 1
        np.testing.assert_equal(other.submit(FILES[0]).result().numpy(), pipe(FILES[:1]).numpy())
        assert list(other(FILES, on_error="skip").errors) == [1]


def test_loading_prints_nothing_and_leaves_the_librarys_settings(folder, capfd, caplog):
    edit_weights(folder, lambda weights: weights | {"unused": torch.ones(1)})
    bars = T.utils.logging
    before = bars.get_verbosity(), bars.is_progress_bar_enabled()
    logging.getLogger("transformers").addHandler(caplog.handler)
    capfd.readouterr()
    try:
        scores(folder)
    finally:
        logging.getLogger("transformers").removeHandler(caplog.handler)
    assert (*capfd.readouterr(), caplog.text) == ("", "", "")
    assert (bars.get_verbosity(), bars.is_progress_bar_enabled()) == before


def test_weights_that_would_be_random_are_refused(folder):
    edit_config(folder, id2label={"0": "a", "1": "b"}, label2id={"a": 0, "b": 1})
    refused(folder, r"2 of the weights for .* classifier\.1\.bias")
    edit_weights(folder, without("classifier"))
    refused(folder, "2 of the weights for the task 'classify'")
    vispipe.load(folder, "embed", "cpu").close()
    edit_weights(folder, without("running_var"))
    refused(folder, "the task 'embed' are missing .*running_var", task="embed")


def test_a_task_that_the_model_cannot_do_is_refused(tmp_path):
    refused(saved(tmp_path, tiny.vit(T.ViTModel)), "ViTModel, which has no head", task="classify")
    edit_config(tmp_path, architectures=None)
    refused(tmp_path, "names no class of transformers, so give the task")
    refused(tmp_path, "2 of the weights for the task 'classify'", task="classify")
    decoder = {"decoder_hidden_size": 16, "decoder_num_hidden_layers": 1}
    saved(tmp_path, built(T.ViTMAEForPreTraining, T.ViTMAEConfig(**VISION, **decoder)))
    refused(tmp_path, "no task is for a ViTMAEForPreTraining")
    refused(tmp_path, "ViTMAEModel has no pooled output", task="embed")


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_checkpoints_code_never_runs(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda prompt: pytest.fail("it asked"))
    mark = tmp_path / "mark"
    (folder / "own.py").write_text(f"open({str(mark)!r}, 'w')")
    code = dict.fromkeys(["AutoConfig", "AutoModel", "AutoModelForImageClassification"], "own.Own")
    expected = scores(folder)
    edit_config(folder, auto_map=code)
    assert_same_bits(scores(folder), expected)  # transformers has this class itself
    original = (folder / "config.json").read_text()
    for change in (
        {"model_type": "own"},
        {"architectures": ["Own"]},
        {"_attn_implementation_internal": "someone/kernel"},
    ):
        edit_config(folder, **change)
        refused(folder, "never runs a checkpoint's code", task="classify")
        (folder / "config.json").write_text(original)
    (folder / "model.safetensors").unlink()
    torch.save({"weights": Trap(mark)}, folder / "pytorch_model.bin")
    refused(folder, "it cannot be loaded: .*pickle holds more than weights")
    assert not mark.exists()


def test_what_is_not_a_whole_image_model_is_refused(folder, tmp_path):
    weights = folder / "model.safetensors"
    refused(weights, "it is a file; give the model's folder")
    refused(tmp_path, "it has no config.json")
    refused(tmp_path / "absent", "absent: no such file or folder")
    refused(torch.nn.Identity(), "attach any other model with `Pipeline.then`")
    refused(T.BertModel(T.BertConfig(**tiny.TEXT)), "BertModel, which is not a model for images")
    refused(tiny.resnet(), "give its image processor as `processor`")
    wrong_size = T.ViTImageProcessor(size={"height": 64, "width": 64})
    refused(tiny.vit(), "it fails on a test image: .*64", processor=wrong_size)
    weights.write_bytes(weights.read_bytes()[:-100])
    refused(folder, "model: it cannot be loaded: .*header")
    weights.unlink()
    refused(folder, "it cannot be loaded: .*model.safetensors")
    (folder / "preprocessor_config.json").unlink()
    refused(folder, "no image settings were found")
    edit_config(folder, model_type="newer")
    refused(folder, "has no model 'newer'")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "clasify"}, "did you mean 'classify'"),
        ({"threshold": 0.2}, "threshold is for the task 'detect', but the task is 'classify'"),
        ({"top_k": 0}, "top_k must be positive"),
        ({"dtype": "u8"}, "not in u8"),
        ({"trust_remote_code": True}, "unknown keyword 'trust_remote_code'"),
        ({"input": "upright"}, "input must be a mapping"),
    ],
)
def test_wrong_arguments(folder, options, message):
    refused(folder, message, **options)


@pytest.mark.parametrize("library", ["torch", "transformers"])
def test_a_missing_library_names_its_extra(folder, library, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    refused(folder, rf"needs {library}; install vispipe's extra \[transformers\]")


def fingerprint(folder, **options):
    model = open_model(ModelSpec(str(folder), **options), "cpu")
    model.pipeline.close()
    return model.fingerprint


def test_the_fingerprint_follows_what_the_answers_depend_on(folder):
    first = fingerprint(folder)
    folder = folder.rename(folder.with_name("moved"))
    edit_config(folder, transformers_version="4.0.0")
    assert fingerprint(folder, task="classify", overrides={"threshold": 0, "top_k": 5}) == first
    others = [
        fingerprint(folder, task="embed"),
        fingerprint(folder, dtype="bf16"),
        fingerprint(folder, overrides={"top_k": 2}),
    ]
    edit_config(folder, hidden_act="gelu")
    others.append(fingerprint(folder))
    edit_weights(folder, lambda weights: weights | {"classifier.1.bias": torch.ones(7)})
    others.append(fingerprint(folder))
    assert len({first, *others}) == 6


def test_a_missing_mask_token_is_harmless(tmp_path):
    saved(tmp_path, built(T.Dinov2Model, T.Dinov2Config(**VISION)))
    edit_weights(tmp_path, without("mask_token"))
    assert fingerprint(tmp_path) == fingerprint(tmp_path)


def test_an_opened_checkpoint_tells_its_parts(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    spec = ModelSpec("model", config="clip", overrides={"class_numbers": True, "top_k": 99})
    monkeypatch.chdir(folder)
    model = open_model(pickle.loads(pickle.dumps(spec)), "cpu", threads=1)
    with model.pipeline as pipe:
        batch = pipe(FILES)
    assert (model.name, model.task, model.config.name) == ("model", "classify", "clip")
    assert batch["classes"].shape == (3, 7)
    assert batch["labels"][0] == [model.classes.names[n] for n in batch["classes"][0]]
