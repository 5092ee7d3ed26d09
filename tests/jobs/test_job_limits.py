"""Jobs that meet too little memory, pipes in the place of files, and absurd numbers."""

import errno
import gc
import json
import os
import shutil
import threading
import weakref
from functools import partialmethod
from pathlib import Path

import numpy as np
import pytest
from shim import ShimDriver
from support.jobs import (
    PADDED,
    PIXELS,
    assert_same_results,
    lines,
    pictures,
    put,
    results,
    sources,
    tar_of,
    zip_of,
)

import vispipe
from vispipe.backends.cuda import driver
from vispipe.backends.wgpu import driver as wgpu
from vispipe.base import files
from vispipe.base.errors import ResourceError
from vispipe.jobs import batches
from vispipe.jobs.writer import BatchWriter
from vispipe.sources import search
from vispipe.sources.data_sets import archives
from vispipe.sources.remote import retries
from vispipe.sources.selection import Selection

FILES = pictures(12, bad=[2])
THREE = ["in/0000.png", "in/0001.png", "in/0003.png"]


@pytest.fixture
def run(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0)
    put(tmp_path, {"pad.toml": PADDED, "plain.toml": PIXELS})
    put(tmp_path, {"a.tar": tar_of(FILES), "a.zip": zip_of(FILES)})
    put(tmp_path / "in", FILES)
    return lambda config, *more, o="out": cli(
        "run", f"{config}.toml", "--device", "cpu", "--batch-size", 4, "-o", o, *more
    )


def disturb(monkeypatch, judge):
    """Let `judge` see each chunk. It raises, or returns an item that is to lack memory."""
    real = vispipe.pipeline.map_chunks

    def map_chunks(pipe, chunks):
        for chunk in chunks:
            victim = judge(chunk)
            for batch in real(pipe, [[b"" if item == victim else item for item in chunk]]):
                if victim in chunk and chunk.index(victim) in batch.errors:
                    batch.errors[chunk.index(victim)] = ResourceError("not enough memory")
                yield batch

    monkeypatch.setattr("vispipe.jobs.batches.map_chunks", map_chunks)


def is_complete():
    return json.loads(Path("out/job.json").read_text())["complete"]


@pytest.mark.parametrize("config", ["pad", "plain"])
def test_a_transient_lack_of_memory_changes_nothing(run, monkeypatch, config):
    run(config, "in", "a.tar", o="whole")
    rng = np.random.default_rng(0)

    def judge(chunk):
        if (luck := rng.random()) < 0.2:
            raise MemoryError
        return chunk[-1] if luck < 0.4 else None

    disturb(monkeypatch, judge)
    assert run(config, "in", "a.tar", "--retries", 20)[0] == 1
    assert_same_results(results("out"), results("whole"))


def test_a_batch_that_is_too_large_is_divided(run, monkeypatch):
    def judge(chunk):
        if len(chunk) > 1:
            raise MemoryError

    run("plain", "in", o="whole")
    disturb(monkeypatch, judge)
    assert run("plain", "in")[0] == 1
    assert_same_results(results("out"), results("whole"))


@pytest.mark.parametrize("config", ["pad", "plain"])
@pytest.mark.parametrize("raises", [True, False])
def test_the_advice_for_an_image_that_never_fits_works(run, monkeypatch, config, raises):
    def judge(chunk):
        if raises and "in/0005.png" in chunk:
            raise MemoryError
        return "in/0005.png"

    disturb(monkeypatch, judge)
    for _ in range(2):
        code, _, err = run(config, "in", "--resume")
        assert (code, is_complete(), "--skip-unavailable" in err) == (2, False, True)
        assert "enough memory" in err and 4 <= len(lines("out")) <= 5
    assert (run(config, "in", "--resume", "--skip-unavailable")[0], is_complete()) == (1, True)
    assert [name for name, _ in results("out")] == [f"in/{name}" for name in FILES]
    failed = {line["source"]: line["error"] for line in lines("out") if "error" in line}
    assert list(failed) == ["in/0002.png", "in/0005.png"] and "memory" in failed["in/0005.png"]


@pytest.fixture
def capped(kernels, run, cli, monkeypatch):
    """Runs a job on a GPU with so many bytes. An image needs over 1 MB there."""
    put(".", {"large.toml": PIXELS.replace("[]", '[{ op = "resize", size = 600 }]')})
    start = vispipe.Pipeline.__init__

    def capped(cap, *more):
        monkeypatch.setattr(
            vispipe.Pipeline, "__init__", partialmethod(start, max_device_bytes=cap)
        )
        return cli("run", "large.toml", *THREE, "-o", "out", "--device", "cuda", *more)

    return capped


def test_a_batch_that_is_too_large_for_the_gpu_is_divided(run, capped):
    run("large", *THREE, o="whole")
    assert capped(3_000_000)[0] == 0
    assert len({line["shard"] for line in lines("out")}) > 1
    assert_same_results(results("out"), results("whole"))


def test_the_advice_for_an_image_that_never_fits_the_gpu_works(capped):
    code, _, err = capped(500_000)
    assert (code, is_complete(), "--skip-unavailable" in err) == (2, False, True)
    assert "in/0000.png: there is not enough GPU memory" in err
    assert (capped(500_000, "--resume", "--skip-unavailable")[0], is_complete()) == (1, True)
    assert ["GPU memory" in line["error"] for line in lines("out")] == [True] * 3


class CudaError(Exception):
    def __init__(self, status):
        self.status = status


@pytest.mark.parametrize("kernels", ["shim"], indirect=True)
@pytest.mark.parametrize(
    ("fault", "code"), [(CudaError(2), 1), (MemoryError(), 1), (CudaError(700), 2)]
)
def test_only_the_drivers_lack_of_memory_passes(run, kernels, monkeypatch, fault, code):
    def allocate(shim, size):
        if next(failures, None) is not None:
            raise driver.device_error(fault, 0)
        return real(shim, size)

    real, failures = ShimDriver.allocate, iter(range(6))
    run("pad", "in", o="whole")
    monkeypatch.setattr(ShimDriver, "allocate", allocate)
    assert run("pad", "in", "--device", "cuda")[0] == code
    if code == 1:
        assert_same_results(results("out"), results("whole"))


def test_an_adapters_lack_of_memory_passes(run, portable, monkeypatch):
    def create_buffer(**options):
        if next(failures, None) is not None:
            raise wgpu.library().GPUOutOfMemoryError("Caused by:\n  Not enough memory left.")
        return real(**options)

    run("pad", *THREE, o="whole")
    portable("pad.toml")  # the adapter is tried before it fails
    device, failures = wgpu.connect(0).device, iter(range(3))
    real = device.create_buffer
    monkeypatch.setattr(device, "create_buffer", create_buffer)
    assert (run("pad", *THREE, "--device", "wgpu")[0], list(failures)) == (0, [])
    assert_same_results(results("out"), results("whole"))


@pytest.mark.parametrize("archive", ["a.tar", "a.zip"])
def test_memory_that_runs_out_in_an_archive(run, monkeypatch, archive):
    run("pad", archive, o="whole")
    read_all, failures = archives.read_all, iter(range(14))

    def failing(file):
        if (data := read_all(file)) == FILES["0005.png"] and next(failures, None) is not None:
            raise MemoryError
        return data

    monkeypatch.setattr(archives, "read_all", failing)
    code, _, err = run("pad", archive)
    assert (code, is_complete(), f"{archive}/0005.png: there is not" in err) == (2, False, True)
    assert run("pad", archive, "--skip-unavailable", o="skipped")[0] == 1
    assert sources("skipped") == sources("whole") and "memory" in lines("skipped")[5]["error"]
    assert run("pad", archive, "--resume")[0] == 1
    assert_same_results(results("out"), results("whole"))


def test_batches_are_cut_by_bytes_in_the_same_places_when_resumed(run, monkeypatch):
    monkeypatch.setattr(batches, "MAX_PADDED_BYTES", 1200)
    chunks = []
    disturb(monkeypatch, chunks.append)
    run("pad", "a.tar", o="whole")
    assert len(chunks) > 3 and all(sum(map(len, chunk[:-1])) < 1200 for chunk in chunks)
    assert {4, 8, 12} <= set(np.cumsum([len(chunk) for chunk in chunks]))
    for count in range(12):
        shutil.copytree("whole", out := f"out{count}")
        kept = Path(out, "manifest.jsonl").read_bytes().splitlines(True)[:count]
        put(out, {"manifest.jsonl": b"".join(kept)})
        run("pad", "a.tar", "--resume", o=out)
        assert_same_results(results(out), results("whole"))


def test_a_batch_that_waits_to_be_written_holds_no_input(run, monkeypatch):
    class Tracked(np.ndarray):
        """A file's bytes, to which a weak reference can be made."""

    def item(selection, data, name):
        alive[name] = array = np.frombuffer(data, np.uint8).view(Tracked)
        return array

    def write(writer, *details):
        all_are_made.wait(60)
        return real_write(writer, *details)

    def add_part(writer, *details):
        is_through = real_add_parts(writer, *details)
        gc.collect()
        counts.append(len(alive))
        all_are_made.set()
        return is_through

    alive, counts, all_are_made = weakref.WeakValueDictionary(), [], threading.Event()
    real_write, real_add_parts = BatchWriter._write, BatchWriter._add_parts
    monkeypatch.setattr(Selection, "item", item)
    monkeypatch.setattr(BatchWriter, "_write", write)
    monkeypatch.setattr(BatchWriter, "_add_parts", add_part)
    assert (run("pad", "a.tar")[0], counts, len(lines("out"))) == (1, [0], 12)


def test_transient_faults_of_the_disk_are_not_the_inputs(run, monkeypatch):
    def failing(*arguments):
        raise OSError(code, os.strerror(code))

    for code in (errno.EMFILE, errno.ENOMEM, errno.ESTALE, errno.ETIMEDOUT, errno.EACCES):
        with monkeypatch.context() as patch, pytest.raises(vispipe.InputError) as caught:
            patch.setattr(os, "open", failing)
            files.read_file("a.tar")
        assert isinstance(caught.value, ResourceError) == (code != errno.EACCES)
    code = errno.ESTALE
    with monkeypatch.context() as patch, pytest.raises(vispipe.ConfigError, match="cannot list in"):
        patch.setattr(os, "scandir", failing)
        search.find(["in"], "image")


def test_a_pipe_or_a_device_fails_alone(run, cli):
    for name in ("p.tar", "p.zip", "p.npy", "p.safetensors"):
        os.mkfifo(name)
    os.symlink("/dev/zero", "zero.tar")
    np.save("good.npy", np.ones((3, 64), np.float32))
    names = ["p.tar", "p.zip", "p.npy", "p.safetensors", "zero.tar", "good.npy"]
    assert cli("run", "projection", *names, "-o", "out")[0] == 1
    assert ["a pipe" in line.get("error", "") for line in lines("out")] == [True] * 5 + [False]


@pytest.mark.parametrize("name", ["job.json", "manifest.jsonl", "shard-000000.safetensors"])
def test_a_pipe_among_a_jobs_own_files(run, name):
    run("plain", "in")
    os.unlink(f"out/{name}")
    os.mkfifo(f"out/{name}")
    with pytest.raises(vispipe.Error, match="a pipe"):
        list(vispipe.read_output("out"))
    assert run("plain", "in", "--resume")[0] == (1 if name.startswith("shard") else 2)


def test_a_list_may_be_a_pipe(run):
    reading, writing = os.pipe()
    with open(reading, "rb"):
        with open(writing, "wb") as pipe:
            pipe.write(b"in/0001.png\n")
        assert run("plain", "--files-from", f"/dev/fd/{reading}")[0] == 0
    assert sources("out") == ["in/0001.png"]


@pytest.mark.parametrize(
    "flag", ["--batch-size", "--max-shard-bytes", "--max-scratch-bytes", "--retries"]
)
def test_absurd_numbers(run, flag):
    for _ in range(2):
        assert run("pad", "in", "a.tar", flag, 10**400, "--resume")[0] == 1
        assert len(results("out")) == 24
