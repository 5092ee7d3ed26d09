"""An .onnx file as a command's model."""

import pickle
import sys

import numpy as np
import pytest
from support import noise

onnx = pytest.importorskip("onnx")
runtime = pytest.importorskip("onnxruntime")

from onnx import TensorProto, helper, numpy_helper  # noqa: E402

import vispipe  # noqa: E402
from vispipe.models.spec import ModelSpec, open_model  # noqa: E402

RNG = np.random.default_rng(0)
IMAGES = [noise(RNG, 4, 4) for _ in range(5)]
WEIGHTS = RNG.normal(0, 0.003, (48, 7)).astype("f4")
LOGITS = np.stack(IMAGES).transpose(0, 3, 1, 2).reshape(5, 48) @ WEIGHTS
CONFIG = 'stages = [{ op = "resize", size = [4, 4] }]\n'


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.toml").write_text(CONFIG)


def save(nodes, inputs, outputs, weights=(), **options):
    def values(rows):
        return [helper.make_tensor_value_info(*row) for row in rows]

    graph = helper.make_graph(nodes, "g", values(inputs), values(outputs), list(weights))
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(model, "m.onnx", **options)


def save_linear(batch="n", kind=TensorProto.FLOAT, side=4, weights=WEIGHTS, **options):
    nodes = [
        helper.make_node("Cast", ["x"], ["wide"], to=TensorProto.FLOAT),
        helper.make_node("Flatten", ["wide"], ["flat"]),
        helper.make_node("MatMul", ["flat", "w"], ["y"]),
    ]
    inputs = [("x", kind, [batch, 3, 4, side])]
    outputs = [("y", TensorProto.FLOAT, [batch, 7])]
    save(nodes, inputs, outputs, [numpy_helper.from_array(weights, "w")], **options)


def opened(device="cpu", **options):
    return open_model(ModelSpec("m.onnx", **{"config": "a.toml"} | options), device)


def answers(images=IMAGES, device="cpu", **options):
    with opened(device, **options).pipeline as pipe:
        return pipe(images).numpy()


@pytest.mark.parametrize("batch", ["n", 1, 2, 8])
def test_any_batch_axis_gives_each_image_its_row(batch):
    save_linear(batch)
    np.testing.assert_allclose(answers()["y"], LOGITS, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "name"),
    [(TensorProto.UINT8, "u8"), (TensorProto.FLOAT16, "f16"), (TensorProto.BFLOAT16, "bf16")],
)
def test_the_pipeline_has_the_graphs_type(kind, name):
    save_linear(kind=kind)
    model = opened(dtype=name)
    with model.pipeline as pipe, pickle.loads(pickle.dumps(pipe)) as other:
        np.testing.assert_allclose(other(IMAGES)["y"], LOGITS, atol=1e-5)
    assert (model.config.output.dtype, model.task) == (name, None)
    with pytest.raises(vispipe.ConfigError, match=f"the graph takes {name}, which --dtype cannot"):
        opened(dtype="f32")


def test_a_task_is_applied_to_the_one_output():
    save_linear()
    np.testing.assert_allclose(answers(task="embed")["embedding"], LOGITS, atol=1e-5)
    result = answers(task="classify")
    chances = np.exp(LOGITS) / np.exp(LOGITS).sum(1, keepdims=True)
    assert result["labels"] == np.argsort(-LOGITS)[:, :5].astype(str).tolist()
    np.testing.assert_allclose(result["scores"], -np.sort(-chances)[:, :5], atol=1e-5)


def test_inputs_are_matched_by_name(tmp_path):
    nodes = [
        helper.make_node("Identity", ["sizes"], ["a"]),
        helper.make_node("Cast", ["pixel_values"], ["b"], to=TensorProto.BFLOAT16),
    ]
    inputs = [("sizes", TensorProto.INT32, ["n", 2]), ("pixel_values", TensorProto.FLOAT, None)]
    save(nodes, inputs, [("a", TensorProto.INT32, None), ("b", TensorProto.BFLOAT16, None)])
    with pytest.raises(vispipe.ConfigError, match=r"takes \['sizes', 'pixel_values'\], but the"):
        opened()
    extra = '[output]\nextra = { unused = "count", sizes = "original_size" }\n'
    (tmp_path / "a.toml").write_text(CONFIG + extra)
    result = answers([np.full((6, 9, 3), 77, "u1")])
    assert (result["a"].tolist(), np.unique(result["b"]).tolist()) == ([[6, 9]], [77])
    with pytest.raises(vispipe.ConfigError, match="must give one output, or one that is named"):
        opened(task="classify")


def test_the_fingerprint_covers_external_weights(tmp_path):
    fingerprints = []
    name = "w" * 130  # its length takes two bytes in the file
    for weights in WEIGHTS, WEIGHTS, -WEIGHTS:
        (tmp_path / name).unlink(missing_ok=True)
        save_linear(weights=weights, save_as_external_data=True, location=name, size_threshold=0)
        model = opened()
        model.pipeline.close()
        fingerprints.append(model.fingerprint)
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]
    (tmp_path / name).unlink()
    with pytest.raises(vispipe.ConfigError, match="cannot load it"):
        opened()


def test_failures_name_their_causes(tmp_path, monkeypatch, capfd):
    def refused(message, **options):
        with pytest.raises(vispipe.ConfigError, match=rf"^m\.onnx: .*{message}"):
            opened(**options)

    refused("no such file")
    for content in b"", b"version https://git-lfs":
        (tmp_path / "m.onnx").write_bytes(content)
        refused("ONNX Runtime cannot load it")
    save_linear(side=8, weights=np.tile(WEIGHTS, (2, 1)))
    refused("Got: 4 Expected: 8")
    refused("give that with --config", config=None)
    refused("only for a model of transformers", task="detect")
    refused("no task is given", threshold=0.1)
    refused("--revision is for", revision="main")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    refused(r"install vispipe's extra \[onnx\]")
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("kernels", ["shim"], indirect=True)
def test_cuda_never_falls_back_in_silence(kernels, monkeypatch, caplog):
    if "CUDAExecutionProvider" in runtime.get_available_providers():
        pytest.skip("it is for an ONNX Runtime without CUDA")
    save_linear()
    with pytest.raises(vispipe.DeviceError, match="install onnxruntime-gpu"):
        opened("cuda")
    # A build for CUDA whose libraries are missing opens its sessions on the CPU.
    monkeypatch.setattr("vispipe.models.onnx.has_cuda", lambda: True)
    monkeypatch.setattr(runtime, "preload_dlls", lambda: None)
    with pytest.raises(vispipe.DeviceError, match="cannot use the GPU"):
        opened("cuda")
    with opened("auto").pipeline as pipe:
        assert pipe.device == "cpu" and "running on the CPU" in caplog.text


@pytest.mark.parametrize("kernels", ["shim"], indirect=True)
@pytest.mark.parametrize(("batch", "places"), [("n", ["cuda"]), (2, ["cuda", "cuda", "cpu"])])
def test_a_batch_is_read_where_it_lies_on_the_gpu(kernels, batch, places, monkeypatch):
    """The shim's memory is the host's, so the CPU can stand in for the provider of CUDA."""
    seen = []
    bind = runtime.IOBinding.bind_input

    def bind_on_host(binding, name, place, index, *details):
        seen.append(place)
        bind(binding, name, "cpu", 0, *details)

    save_linear(batch)
    session = runtime.InferenceSession("m.onnx", providers=["CPUExecutionProvider"])
    monkeypatch.setattr("vispipe.models.onnx._session", lambda path, gpu: session)
    monkeypatch.setattr(runtime.IOBinding, "bind_input", bind_on_host)
    with opened("cuda").pipeline as pipe:
        seen.clear()
        np.testing.assert_allclose(pipe(IMAGES)["y"], LOGITS, atol=1e-5)
    assert seen == places


@pytest.mark.parametrize("batch", ["n", 2])
@pytest.mark.parametrize("kind", [TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.UINT8])
def test_the_provider_of_cuda_gives_each_image_its_row(gpu, batch, kind):
    if "CUDAExecutionProvider" not in runtime.get_available_providers():
        pytest.skip("needs ONNX Runtime for CUDA")
    save_linear(batch, kind)
    # By default, that provider rounds a product's factors to 10 bits.
    np.testing.assert_allclose(answers(device="cuda")["y"], LOGITS, atol=0.005)
