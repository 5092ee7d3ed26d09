"""Starts a Ray cluster, and runs one of two scenarios on it. test_job_ray.py runs it, offline.

The arguments are the scenario's name, and then those of `vispipe run`.
"""

import json
import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

from support import ROOT, SAMPLES
from support.jobs import put, start, table_of


def one_job(address, arguments, program=("-m", "vispipe")):
    process = start(".", *arguments, "-o", "out", "--json", "--ray", address, program=program)
    out, err = process.communicate(timeout=240)
    put(".", {"report.json": json.dumps({"code": process.returncode, "out": out, "err": err})})


def everything(address, arguments):
    """Runs a job whose actors die, then `infer`, and then the example."""
    os.mkfifo("meeting")
    one_job(address, [*arguments, "--resume"], [ROOT / "tests/scenarios/deadly_job.py"])

    model = ["on_ray:model", "--config", "corner.toml", "in", "t.parquet", "--keep", "cls"]
    process = start(".", *model, "-o", "answers", "--ray", address, verb="infer")
    print(process.communicate(timeout=120)[1])

    images = [b"text", *(path.read_bytes() for path in SAMPLES)]
    put(".", {"photos.parquet": table_of({"id": range(len(images)), "image": images})})
    sys.argv[1:] = (str(Path(name).resolve()) for name in ("photos.parquet", "means"))
    runpy.run_path(str(ROOT / "examples" / "ray_map_batches.py"), run_name="__main__")


def main(name, *arguments):
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    import ray

    cluster = ray.init(
        "local",
        num_cpus=2,
        num_gpus=2,  # in name only: an actor that finds none takes the CPU
        include_dashboard=False,
        object_store_memory=100 << 20,
        _node_ip_address="127.0.0.1",
    )
    try:
        scenario = {"one_job": one_job, "everything": everything}[name]
        scenario(cluster.address_info["address"], arguments)
    finally:
        ray.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
