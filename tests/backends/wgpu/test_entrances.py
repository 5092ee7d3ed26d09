"""The commands, threads and processes that reach the wgpu back end."""

import json
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import ROOT, SAMPLES, assert_same_bits, noise, on_cpu, tensor_config, values

import vispipe
from vispipe.backends.wgpu import backend, driver
from vispipe.backends.wgpu.backend import repays_upload

FOLDER = ROOT / "sample_images"


def test_run_golden_and_bench(portable, cli, tmp_path):
    for device in ("cpu", "wgpu"):
        assert cli("run", "clip", FOLDER, "-o", device, "--device", device)[0] == 0
    ours, theirs = (tmp_path / name / "shard-000000.safetensors" for name in ("wgpu", "cpu"))
    assert ours.read_bytes() == theirs.read_bytes()
    assert cli("golden", "record", "clip", SAMPLES[0], "-o", "set", "--device", "cpu")[0] == 0
    assert cli("golden", "check", "set", "--device", "wgpu")[0] == 0
    options = "--device", "wgpu:0", "--batch-size", 1, "--repeats", 1, "--json"
    report = json.loads(cli("bench", "clip", SAMPLES[0], *options)[1])
    assert report["device"] == "wgpu:0"
    assert {"resize", "upload", "download"} <= set(report["seconds"])


@pytest.mark.parametrize(
    ("preset", "is_uploaded"),
    [("clip", False), ("detr", False), ("qwen2-vl", False), ("demo", False), ("standardize", True)],
)
def test_only_arithmetic_goes_to_the_adapter(portable, monkeypatch, preset, is_uploaded):
    monkeypatch.setattr(backend, "repays_upload", repays_upload)
    batch = portable(preset)(SAMPLES[:1])
    assert ("upload" in batch.timings["seconds"]) == is_uploaded
    assert_same_bits(values(batch), on_cpu(preset, SAMPLES[:1]))


def test_explain_prints_wgsl(cli):
    code, printed, _ = cli("explain", "standardize", "--source", "--device", "wgpu")
    assert (code, "fn evaluate(" in printed, "fn combine(" in printed) == (0, True, True)
    assert cli("explain", "clip", "--source", "--device", "cpu")[0] == 2


def test_a_configs_names_never_reach_the_source(portable, monkeypatch):
    gpu, sources = driver.connect(0), []
    monkeypatch.setattr(gpu, "shader", lambda k, f=gpu.shader: sources.append(k.source()) or f(k))
    config = tensor_config([{"op": "add", "other": "zebra"}], ["yak"], zebra={"axes": ["yak"]})
    x = np.float32([1, 2])
    assert values(portable(config)([x], {"zebra": x})).tolist() == [[2, 4]]
    assert sources
    assert not any("zebra" in text or "yak" in text for text in sources)


def test_calls_maps_and_requests_at_once(portable):
    config, rng = {"stages": [{"op": "resize", "size": [20, 30]}]}, np.random.default_rng(0)
    images = [noise(rng, *rng.integers(1, 200, 2)) for _ in range(12)]
    pipe, expected = portable(config), on_cpu(config, images)
    ways = [
        lambda: [pipe(images)],
        lambda: pipe.map(images, 5),
        lambda: [future.result() for future in list(map(pipe.submit, images))],
    ] * portable.count(2, 0, 20)
    with ThreadPoolExecutor(6) as pool:
        for batches in pool.map(lambda way: list(way()), ways):
            assert_same_bits(np.concatenate(list(map(values, batches))), expected)
    pipe.close()
    assert pipe._engine.backend.memory()["device_bytes"] == 0


def test_nothing_compiles_after_warmup(portable, monkeypatch):
    pipe, gpu, used = portable("demo"), driver.connect(0), set()
    monkeypatch.setattr(gpu, "shader", lambda kernel, f=gpu.shader: used.add(kernel) or f(kernel))
    # The sample would hide a gap.
    monkeypatch.setattr(vispipe.pipeline, "synthetic_jpeg", lambda: b"")
    pipe.warmup()
    ahead = set(used)
    pipe(SAMPLES[:1])
    assert used == ahead != set()


def refusals(pipe, answers):
    for attempt in (lambda: pipe(SAMPLES[:1]), lambda: vispipe.Pipeline("clip", "wgpu")):
        with pytest.raises(vispipe.DeviceError) as error:
            attempt()
        answers.put(str(error.value))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_to_spawn(portable):
    pipe, context = portable("clip"), multiprocessing.get_context("fork")
    child = context.Process(target=refusals, args=(pipe, answers := context.Queue()))
    child.start()
    assert [answers.get(timeout=60) for _ in range(2)] == [driver.FORKED] * 2
    child.join()
    with pickle.loads(pickle.dumps(pipe)) as copy:
        assert_same_bits(values(copy(SAMPLES[:1])), on_cpu("clip", SAMPLES[:1]))
        assert copy.device == "wgpu:0"
