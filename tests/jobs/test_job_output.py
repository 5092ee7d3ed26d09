"""The stored format, with the safetensors library as the oracle, and `read_output`."""

import json
import os
import tomllib

import numpy as np
import pytest
import safetensors
from safetensors.numpy import save, save_file
from support import SAMPLES, assert_same_bits, encode, scattered
from support.jobs import PADDED, PIXELS, assert_same_results, lines, pictures, put, results

import vispipe
from vispipe.base import dtypes
from vispipe.config import reader as config
from vispipe.jobs.fingerprint import fingerprint
from vispipe.jobs.storage import shards


def random_array(rng, dtype, shape):
    values = rng.integers(0, 2 if dtype == dtypes.BOOL else 256, (*shape, dtype.itemsize), np.uint8)
    return values.view(dtype)[..., 0]


@pytest.mark.parametrize("name", dtypes.TYPES)
def test_a_shard_is_what_the_library_would_write(name):
    rng, dtype = np.random.default_rng(0), dtypes.TYPES[name]
    tensors = {
        "odd": np.ones(3, np.uint8),
        'é "x"': random_array(rng, dtype, (3, 1, 5)),
        "empty": np.empty((2, 0), dtype),
    }
    data = b"".join(shards.encode({k: scattered(rng, a) for k, a in tensors.items()}, "f" * 64))
    assert dict(safetensors.deserialize(data)) == dict(safetensors.deserialize(save(tensors)))
    assert len(data) <= shards.header_bytes(tensors) + sum(a.nbytes for a in tensors.values())


@pytest.mark.parametrize("name", dtypes.TYPES)
def test_the_first_releases_folders_open(tmp_path, name):
    x = random_array(np.random.default_rng(1), dtypes.TYPES[name], (4, 2))
    manifest = (
        '{"source": "a.jpg", "shard": "shard-000000.safetensors", "rows": {"x": [0, 1]}}\n'
        '{"source": "b.jpg", "error": "the file is empty"}\n'
        '{"source": "c\\udcff.jpg", "shard": "shard-000000.safetensors", "rows": {"x": [1, 3]}}\n'
        '{"source": "d.jpg", "shard": "shard-000001.safetensors", "rows": {"x": [0, 1]}}\n'
    )
    job = {"format_version": 1, "fingerprint": "f" * 64, "batch_size": 2, "complete": True}
    put(tmp_path, {"job.json": json.dumps(job), "manifest.jsonl": manifest})
    for number, rows in enumerate([x[:3], x[3:]]):
        path = tmp_path / f"shard-00000{number}.safetensors"
        save_file({"x": rows}, path, {"vispipe_format_version": "1"})
    expected = [("a.jpg", {"x": x[:1]}), ("c\udcff.jpg", {"x": x[1:3]}), ("d.jpg", {"x": x[3:]})]
    assert_same_results(list(vispipe.read_output(tmp_path)), expected)


@pytest.mark.parametrize("preset", ["qwen2-vl", "llava-next"])
def test_rows_are_the_pipelines_in_shards_of_any_size(cli, preset):
    files = SAMPLES[1:4]
    with vispipe.Pipeline(preset, "cpu") as pipe:
        batch = pipe(files)
    expected = [
        (str(file), {name: batch[name][slice(*batch.splits[name][k])] for name in batch})
        for k, file in enumerate(files)
    ]
    for limit, count in [(1, 3), (1 << 30, 1)]:
        assert cli("run", preset, *files, "-o", limit, "--max-shard-bytes", limit)[0] == 0
        assert len({line["shard"] for line in lines(str(limit))}) == count
        assert_same_results(results(str(limit)), expected)
        assert_same_results(list(vispipe.read_output(str(limit))), expected)


def test_shards_are_bounded_and_marked(cli, build, tmp_path):
    put(tmp_path, {"c.toml": PADDED})
    put(tmp_path / "in", pictures(20, bad=(0, 7, 8, 19)))
    arguments = ["run", "c.toml", "in", "--dtype", "float32"]
    cli(*arguments, "-o", "one", "--device", "cpu")
    device = "cpu" if build.name == "cpu" else "cuda"
    cli(*arguments, "-o", "out", "--max-shard-bytes", 40_000, "--device", device)
    assert_same_results(results("out"), results("one"))
    sizes = [path.stat().st_size for path in sorted((tmp_path / "out").glob("shard*"))]
    assert len(sizes) > 3 and all(20_000 < size <= 40_000 for size in sizes[:-1])
    digest = fingerprint(config.load(tomllib.loads(PADDED + 'output.dtype = "f32"')))
    with safetensors.safe_open("out/shard-000000.safetensors", "np") as shard:
        assert shard.metadata() == {"vispipe_format_version": "1", "vispipe_fingerprint": digest}
    assert json.loads((tmp_path / "out/job.json").read_text()) == {
        "search_version": 2,
        "format_version": 1,
        "fingerprint": digest,
        "batch_size": 64,
        "complete": True,
        "inputs": 20,
    }


def test_a_batch_that_cannot_be_padded_is_divided(cli, tmp_path):
    shapes = [(8, 90), (90, 8), (2, 490), (5, 6), (6, 9), (9, 2)]
    images = {
        f"in/{n}.png": encode(np.zeros((*s, 3), np.uint8), "PNG") for n, s in enumerate(shapes)
    }
    text = 'stages = [{ op = "pad", multiple = 4 }]\ninput.max_pixels = 1000'
    put(tmp_path, images | {"c.toml": text})
    assert cli("run", "c.toml", "in", "-o", "out", "--batch-size", 4)[0] == 1
    outputs = [output for _, output in results("out")]
    assert "above max_pixels" in outputs.pop(2)
    assert [output["pixel_values"].shape[2:] for output in outputs] == [
        (8, 92),
        (92, 8),
        (8, 8),
        (12, 12),
        (12, 12),
    ]


@pytest.fixture
def out(cli, tmp_path):
    put(tmp_path, {"c.toml": PIXELS})
    put(tmp_path / "in", pictures(4, bad=[1]))
    cli("run", "c.toml", "in", "-o", "out")
    return tmp_path / "out"


def test_reading_is_lazy(out):
    (out / "shard-000001.safetensors").unlink()
    reading = vispipe.read_output(out)
    source, tensors = next(reading)
    assert (source, tensors["pixel_values"].flags.writeable) == ("in/0000.png", True)
    with pytest.raises(vispipe.Error, match=r"shard-000001\.safetensors: No such file"):
        next(reading)


def test_an_unfinished_job_gives_what_is_done_and_warns(cli, out, capsys):
    cli("run", "c.toml", "in", "-o", "out", "--overwrite", "--on-error", "stop")
    with open(out / "manifest.jsonl", "a") as manifest:
        manifest.write('{"source": "in/00')
    ((source, tensors),) = vispipe.read_output(out)
    assert (source, "unfinished job" in capsys.readouterr().err) == ("in/0000.png", True)
    with vispipe.Pipeline("c.toml", "cpu") as pipe:
        assert_same_bits(tensors["pixel_values"], pipe(source)["pixel_values"])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("job.json", lambda _: b'{"format_version": 2}', "output format 2"),
        ("job.json", lambda _: b"[]", "job.json is damaged"),
        ("job.json", lambda _: b'{"format_version": 1}', "is not a vispipe job's"),
        ("job.json", None, "job.json: No such file"),
        ("manifest.jsonl", lambda data: data[:-9], "line 4 of manifest.jsonl is damaged"),
        ("manifest.jsonl", lambda data: data.splitlines()[0], "has 1 of its 4 lines"),
        ("manifest.jsonl", lambda data: data.replace(b"[0, 1]", b"[0, 2]"), "lacks the rows"),
        ("manifest.jsonl", lambda data: data.replace(b'"shard-', b'"../shard-'), "line 1 of"),
        ("shard-000000.safetensors", lambda data: data[:-1], "cannot read"),
    ],
)
def test_damage_is_an_error(out, name, change, message):
    if change:
        (out / name).write_bytes(change((out / name).read_bytes()))
    else:
        os.unlink(out / name)
    with pytest.raises(vispipe.Error, match=message):
        list(vispipe.read_output(out))


def test_an_unfinished_iterator_can_be_closed_as_python_exits(cli, monkeypatch):
    put("in", pictures(2))
    cli("run", "clip", "in", "-o", "out", "--device", "cpu")
    next(reading := vispipe.read_output("out"))
    monkeypatch.setattr("vispipe.jobs.reader.DamagedShardError", None)  # as at the exit
    monkeypatch.setattr("sys.unraisablehook", (faults := []).append)
    reading.close()
    assert faults == []
