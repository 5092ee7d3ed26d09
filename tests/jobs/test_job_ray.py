"""Ray contacts outside addresses when it starts, so it runs only where there is no network."""

import importlib.util
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import numpy as np
import pytest
from scenarios.deadly_job import FATAL
from support import ROOT, SAMPLES
from support.jobs import assert_same_results, data_sets, labels, mixed_job, put, results

import vispipe
from vispipe.base.errors import DeviceError
from vispipe.jobs import cluster

SCENARIO = ROOT / "tests/scenarios/ray_scenario.py"


@pytest.fixture
def isolated():
    """Runs a script with only a loopback address and a home of its own."""
    if not importlib.util.find_spec("ray"):
        pytest.skip("needs ray")
    tools = all(map(shutil.which, ("unshare", "ip")))
    if not tools or subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode:
        pytest.skip("needs a network namespace")
    with tempfile.TemporaryDirectory() as home:  # short, since it will hold sockets
        put(home, {"ray_bootstrap_config.yaml": "{}\n"})
        environment = {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]),
            "HOME": home,
            "OMP_NUM_THREADS": "1",
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        if sys.pycache_prefix:
            environment["PYTHONPYCACHEPREFIX"] = sys.pycache_prefix
        yield lambda *arguments: subprocess.run(
            ["unshare", "-n", sys.executable, *arguments], env=environment, check=True, timeout=400
        )


def test_a_small_job_on_a_cluster_equals_one_process(cli, isolated, tmp_path):
    arguments = mixed_job(tmp_path, 13)
    isolated(SCENARIO, "one_job", *arguments)
    report = json.loads(Path("report.json").read_text())
    assert report["code"] == 1, report["err"]
    assert json.loads(report["out"])["complete"]
    cli("run", *arguments, "-o", "whole")
    assert_same_results(results("out"), results("whole"))
    assert list(Path("out").glob("shard-*-*"))  # only actors name their shards so


def test_a_cluster_equals_one_process_whatever_kills_its_actors(
    cli, isolated, tmp_path, monkeypatch
):
    """Starting a cluster is slow, so `infer` and the example for Ray Data run on this one too."""
    from support import inference

    model = inference.function(monkeypatch, name="on_ray")
    mixed_job(tmp_path, 41)
    arguments = data_sets(tmp_path, 130)[:-2]
    arguments[1:1] = ["in", "b.zip"]
    cli("run", *arguments, "-o", "out", "--on-error", "stop", "--resume")
    cli("run", *arguments, "-o", "out", "--on-error", "stop", "--resume")  # it ends inside a batch
    os.utime("in/0000.png", (1, 1))  # so the cluster first does the batch before it again
    isolated(SCENARIO, "everything", *arguments)
    report = json.loads(Path("report.json").read_text())
    assert report["code"] == 1, report["err"]
    summary = json.loads(report["out"])
    assert (summary["resumed"], summary["failed"], summary["complete"]) == (1, 10, True)

    inference.summary(cli, *model, "in", "t.parquet", "--keep", "cls", "-o", "local")
    assert inference.rows_of("answers") == inference.rows_of("local")

    put(tmp_path, {FATAL: b""})
    cli("run", *arguments, "-o", "whole")
    killed = (FATAL, "it killed the actor that worked on it, twice")
    expected = [killed if result[0] == FATAL else result for result in results("whole")]
    assert_same_results(results("out"), expected)
    assert labels("out") == labels("whole")
    tasks = [json.loads(line) for line in Path("tasks.jsonl").read_text().splitlines()]
    assert len({gpu for file, _, gpu in tasks if file == "t.parquet"}) == 2
    assert len({start for file, start, _ in tasks if file == "w.tar"}) > 8
    assert Path("lost").exists()

    parquet = pytest.importorskip("pyarrow.parquet")
    rows = parquet.read_table("means").sort_by("id").to_pydict()
    with vispipe.Pipeline("clip", "cpu", "f32") as pipe:
        means = pipe(SAMPLES)["pixel_values"].mean(axis=(2, 3))
    assert rows["id"] == [1, 2, 3, 4, 5]
    np.testing.assert_allclose(rows["mean"], means, atol=1e-4)


def test_an_actor_for_each_gpu_or_else_for_each_four_cores():
    nodes = [
        {"Alive": True, "Resources": {"CPU": 16, "GPU": 2}},
        {"Alive": True, "Resources": {"CPU": 2}},
        {"Alive": False, "Resources": {"CPU": 8, "GPU": 8}},
    ]
    assert cluster._actors(nodes, "auto") == (2, {"num_gpus": 1, "num_cpus": 0})
    assert cluster._actors(nodes, "cpu") == (5, {"num_cpus": 0.5})
    with pytest.raises(DeviceError, match="no GPU"):
        cluster._actors(nodes[1:], "cuda")


def test_an_address_where_nothing_listens(cli, monkeypatch):
    stand_in = types.ModuleType("ray")  # it has no `init` to call
    monkeypatch.setitem(sys.modules, "ray", stand_in)
    monkeypatch.setitem(sys.modules, "ray.data", stand_in)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        code, _, err = cli("run", "clip", SAMPLES[0], "-o", "out", "--ray", address)
    assert (code, f"cannot reach a Ray cluster at {address}" in err) == (2, True)


def test_without_ray(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    code, _, err = cli("run", "clip", SAMPLES[0], "-o", "out", "--ray", "local")
    assert (code, 'pip install "ray[data]"' in err, os.path.exists("out")) == (2, True, False)
