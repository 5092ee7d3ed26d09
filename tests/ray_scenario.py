"""Starts a Ray cluster and disturbs a job on it. test_job_ray.py runs it, with no network."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

from job_support import recorded, start, wait_until


def working_actors():
    """Those of this cluster: only its processes have this HOME."""
    home = f"HOME={os.environ['HOME']}\0".encode()
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if (process / "cmdline").read_bytes().startswith(b"ray::MapWorker") and home in (
                process / "environ"
            ).read_bytes():
                yield int(process.name)
        except OSError:
            continue


def finish(process):
    out, err = process.communicate(timeout=240)
    return {"code": process.returncode, "out": out, "err": err}


def main(arguments):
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
        arguments = [*arguments, "-o", "out", "--json", "--ray", cluster.address_info["address"]]
        process = start(".", *arguments, "--resume")
        before = recorded("out")
        wait_until(lambda: "GPU" not in ray.available_resources(), process)  # an actor has each
        wait_until(lambda: recorded("out") > before, process)
        os.kill(min(working_actors()), signal.SIGKILL)
        at = recorded("out")
        report = finish(process) | {"killed_at": at}
        Path("report.json").write_text(json.dumps(report))
    finally:
        ray.shutdown()


if __name__ == "__main__":
    main(sys.argv[1:])
