import json
import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import SAMPLES, assert_same_bits, on_cpu

from vispipe.backends.cuda import connection
from vispipe.base import resources
from vispipe.stages import STAGES


def read_back(folder, name="pixel_values"):
    """Each source with its rows or its error."""
    arrays = []
    for line in map(json.loads, (folder / "manifest.jsonl").read_text().splitlines()):
        rows = (
            line.get("error") or load_file(folder / line["shard"])[name][slice(*line["rows"][name])]
        )
        arrays.append((line["source"], rows))
    return arrays


def test_run_writes_shards_and_a_manifest_in_input_order(cli, build, tmp_path):
    device = "cpu" if build.name == "cpu" else "cuda"
    options = ["-o", "out", "--batch-size", 2, "--device", device, "--json"]
    code, out, err = cli("run", "clip", SAMPLES[0].parent, *options)
    sources, rows = zip(*read_back(tmp_path / "out"), strict=True)
    assert (code, sources) == (0, tuple(map(str, SAMPLES)))
    assert_same_bits(np.concatenate(rows), on_cpu("clip", SAMPLES))
    summary = json.loads(out)
    assert (summary["succeeded"], summary["failed"], summary["shards"]) == (5, 0, 3)
    phases = ["read", "kernel: normalize + output", "write", "Bottleneck", "images a second"]
    phases += ["decode"] if device == "cpu" else ["PNG decoding", "upload", "download"]
    assert [phase for phase in phases if phase not in err] == []
    assert json.loads((tmp_path / "out" / "job.json").read_text())["format_version"] == 1
    assert len({path.stat().st_mode for path in (tmp_path / "out").iterdir()}) == 1


def test_bad_files_are_reported_and_cost_nothing_else(cli, tmp_path):
    (tmp_path / "in").mkdir()
    odd = os.fsdecode(b"in/b [red]\x1b[2J\n\xff.JPG")
    (tmp_path / odd).write_bytes(b"")
    for name in ("a.jpg", "c.jpg", ".hidden.jpg"):
        shutil.copy(SAMPLES[0], tmp_path / "in" / name)
    (tmp_path / "in" / "loop").symlink_to(".")
    code, out, err = cli("run", "clip", "in", "-o", "out")
    assert (code, out) == (1, "")
    assert r"failed: in/b [red]\x1b[2J\n\udcff.JPG: the file is empty" in err
    assert [source for source, _ in read_back(tmp_path / "out")] == ["in/a.jpg", odd, "in/c.jpg"]
    code, _, err = cli("run", "clip", "in", "-o", "stopped", "--on-error", "stop")
    assert (code, len(read_back(tmp_path / "stopped"))) == (1, 2)
    assert "1 inputs left" in err


def test_mixed_sizes_go_to_separate_shards(cli, tmp_path):
    (tmp_path / "pixels.toml").write_text('stages = []\noutput = { layout = "hwc", dtype = "u8" }')
    assert cli("run", "pixels.toml", *SAMPLES[:2], "-o", "out")[0] == 0
    assert [rows.shape for _, rows in read_back(tmp_path / "out")] == [
        (1, 512, 512, 3),
        (1, 300, 451, 3),
    ]


def test_tensor_files(cli, tmp_path):
    x = np.random.default_rng(0).normal(size=(3, 64)).astype(np.float32)
    np.save(tmp_path / "a.npy", np.asfortranarray(x))
    save_file({"any name": x}, tmp_path / "b.safetensors")
    (tmp_path / "c.npy").write_bytes((tmp_path / "a.npy").read_bytes()[:200])
    (tmp_path / "d.npy").write_bytes(b"")
    assert cli("run", "projection", ".", "-o", "out")[0] == 1
    a, b, c, d = (rows for _, rows in read_back(tmp_path / "out", "features"))
    assert_same_bits(np.concatenate([a, b]), on_cpu("projection", [x, x]))
    assert all(error.startswith("not a readable .npy file") for error in (c, d))


def test_an_earlier_job_is_replaced_only_on_request(cli, tmp_path):
    assert cli("run", "clip", *SAMPLES, "-o", "out", "--batch-size", 1)[0] == 0
    code, _, err = cli("run", "clip", SAMPLES[0], "-o", "out")
    assert (code, "--overwrite" in err, len(read_back(tmp_path / "out"))) == (2, True, 5)
    assert cli("run", "clip", SAMPLES[0], "-o", "out", "--overwrite")[0] == 0
    assert len(list((tmp_path / "out").glob("shard*"))) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["clpi", SAMPLES[0]], "error: unknown preset 'clpi'"),
        (["clip", SAMPLES[0], "--device", "cuda"], "error: no NVIDIA driver"),
        (["clip", SAMPLES[0], "--dtype", "f17"], "error: unknown type 'f17'"),
        (["clip", "."], "error: no input files"),
        (["masked.toml", SAMPLES[0]], "only Python can pass one"),
        (["clip", SAMPLES[0], "--batch-size", 0], "--batch-size"),
        (["clip", SAMPLES[0], "-o", "masked.toml/out"], "error: cannot write to masked.toml/out"),
    ],
)
def test_a_wrong_call_exits_with_2(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.setattr(connection, "installed_cuda", lambda: None)
    (tmp_path / "masked.toml").write_text('stages = []\ntensors.keep = { axes = ["row"] }')
    code, out, err = cli("run", "-o", "out", *arguments)
    assert (code, out, message in err) == (2, "", True)
    assert not (tmp_path / "out").exists()


def test_bench_times_each_stage_on_request(cli):
    def kernels(*options):
        code, out, _ = cli(
            "bench",
            "demo",
            "--batch-size",
            2,
            "--repeats",
            1,
            "--device",
            "cpu",
            "--json",
            *options,
        )
        assert (code, json.loads(out)["succeeded"]) == (0, 2)
        return [phase[8:] for phase in json.loads(out)["seconds"] if phase.startswith("kernel")]

    stages = ["cast", "normalize", "clip", "select", "gelu", "output"]
    assert kernels() == [" + ".join(stages)]
    assert kernels("--per-stage", SAMPLES[0]) == stages


@pytest.mark.parametrize("preset", resources.presets())
def test_explain_works_for_every_preset(cli, preset):
    code, out, _ = cli("explain", preset, "--source")
    assert (code, "DEVICE void evaluate" in out, "stage 1" in out) == (0, True, True)


def test_explain_shows_shapes_types_and_fusion(cli):
    text = " ".join(cli("explain", "clip", "--size", 300, 600)[1].split())
    assert "stage 1 (resize) u8 batch, row 224, column 448, channel 3" in text
    assert "'pixel_values' bf16 batch, channel 3, row 224, column 224" in text
    assert "normalize + output 1 table lookup" in text


def test_list(cli):
    words = {line.split()[0] for line in cli("list")[1].splitlines() if line.strip()}
    assert {*STAGES, *resources.presets()} <= words
