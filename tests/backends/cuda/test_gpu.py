"""What only a real GPU can show: streams, hand-overs, and very large tensors."""

import contextlib
import gc
import itertools
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from support import ROOT, SAMPLES, assert_same_bits, encode, noise, on_cpu, tensor_config, values

import vispipe
from vispipe.backends.cuda import compiler, connection, driver, results
from vispipe.base.dtypes import TYPES


@contextlib.contextmanager
def held(*streams):
    """Keep all that is queued on these torch streams from running until the block ends."""
    import cupyx
    from cuda.bindings import driver as api

    flag = cupyx.zeros_pinned(1, np.uint32)
    for stream in streams:
        assert api.cuStreamWaitValue32(stream.cuda_stream, flag.ctypes.data, 1, 0) == (0,)
    # If the block waits for the streams after all, the test is slow and does not hang.
    rescue = threading.Timer(10, flag.fill, [1])
    rescue.start()
    try:
        yield
    finally:
        flag[0] = 1
        rescue.cancel()
        for stream in streams:
            stream.synchronize()


@pytest.fixture
def torch(gpu):
    return pytest.importorskip("torch")


def test_outputs_are_cupy_arrays_that_torch_shares(gpu, torch):
    import cupy

    batch = gpu("clip")(SAMPLES)
    array, tensor = batch["pixel_values"], batch.torch()["pixel_values"]
    assert isinstance(array, cupy.ndarray)
    assert (tensor.dtype, tensor.data_ptr()) == (torch.bfloat16, array.data.ptr)
    assert_same_bits(array.get(), on_cpu("clip", SAMPLES))


@pytest.mark.parametrize("name", TYPES)
def test_torch_tensors_of_every_type_go_in_and_come_out(gpu, torch, name):
    dtype = getattr(torch, TYPES[name].name)
    x = torch.arange(24).reshape(4, 6).to(dtype).cuda()[1:, ::2].T
    result = gpu(tensor_config([], dtype=name))([x]).torch()["pixel_values"][0]
    assert result.dtype == dtype
    assert result.cpu().double().tolist() == x.cpu().double().tolist()


def test_any_dlpack_array_is_accepted(gpu, torch):
    class Foreign:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    image = noise(np.random.default_rng(0), 40, 50)
    given = [Foreign(torch.from_numpy(image).cuda()), torch.from_numpy(image).cuda()]
    assert_same_bits(values(gpu("clip")(given)), on_cpu("clip", [image, image]))
    assert_same_bits(on_cpu("clip", given[1:]), on_cpu("clip", [image]))


@pytest.mark.parametrize("mapped", [False, True])
def test_inputs_are_read_after_their_writer_and_before_their_reuse(gpu, torch, mapped):
    pipe, writer, ours = (
        gpu(tensor_config([{"op": "neg"}])),
        torch.cuda.Stream(),
        torch.cuda.Stream(),
    )
    x = torch.zeros(512, 512, device="cuda")
    pipe([x])
    for delayed in (writer, ours):
        x.zero_()
        torch.cuda.synchronize()
        with held(delayed), torch.cuda.stream(writer):
            x.fill_(3)
            (batch,) = pipe.map([x], stream=ours) if mapped else [pipe([x], stream=ours)]
            x.fill_(9)
        assert (values(batch) == -3).all()


@pytest.mark.parametrize("ordered", [True, False], ids=["as-built", "ordering-removed"])
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_dropped_results_survive_a_slow_reader(gpu, torch, monkeypatch, library, ordered):
    """The second case shows that the first can fail."""
    import cupy

    if not ordered:
        monkeypatch.setattr(results, "_behind", lambda *details: None)
    pipe, ours = gpu(tensor_config([{"op": "neg"}])), cupy.cuda.Stream(non_blocking=True)
    # Streams of one priority may share a hardware queue, and then one would hold up the other.
    reader, sums = torch.cuda.Stream(priority=-1), []
    inputs = [torch.full((512, 512), float(n), device="cuda") for n in range(40)]
    for number, (x, following) in enumerate(itertools.pairwise(inputs)):
        torch.cuda.synchronize()
        batch = pipe([x], stream=ours)
        ours.synchronize()
        with held(reader) if number else contextlib.nullcontext():  # the first loads the kernels
            with torch.cuda.stream(reader), connection.connect(None).stream(reader):
                result = batch.torch() if library == "torch" else dict(batch)
                sums.append(result["pixel_values"].max())
            del batch, result
            pipe([following], stream=ours)  # this takes the same memory
            if not ordered:
                ours.synchronize()
    torch.cuda.synchronize()
    assert [float(value) for value in sums[1:]] == [-n - (not ordered) for n in range(1, 39)]


def test_jax_shares_the_memory_and_keeps_it_while_it_reads(gpu, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX on the GPU")
    import cupy

    monkeypatch.setattr(results, "_SPARE_BYTES", 8 << 20)
    pipe, busy = gpu(tensor_config([{"op": "neg"}], dtype="bf16")), jax.numpy.ones((8192, 8192))
    slow = jax.jit(lambda x, busy: (x + 0 * (busy @ busy)[:1024, :1024]).max())
    maxima = []
    for n in range(24):
        stream = cupy.cuda.Stream(non_blocking=True) if n % 2 else None
        batch = pipe([np.full((1024, 1024), n, np.float32)], stream=stream)
        array = batch.jax()["pixel_values"]
        assert array.unsafe_buffer_pointer() == batch["pixel_values"].data.ptr
        maxima.append(slow(array, busy))
    assert [float(value) for value in maxima] == [-n for n in range(24)]


def test_out_feeds_a_cuda_graph(gpu, torch):
    pipe, graph = gpu("clip"), torch.cuda.CUDAGraph()
    buffer = torch.zeros(2, 3, 224, 224, dtype=torch.bfloat16, device="cuda")
    with torch.cuda.graph(graph):
        doubled = buffer * 2
    for files in (SAMPLES[:2], SAMPLES[2:4]):
        with torch.cuda.stream(torch.cuda.Stream()):
            assert pipe(files, out=buffer).torch()["pixel_values"].data_ptr() == buffer.data_ptr()
            graph.replay()
            assert_same_bits(doubled.float().cpu().numpy() / 2, on_cpu("clip", files).astype("f4"))


def test_submit_waits_for_the_writer_of_a_device_array(gpu, torch):
    pipe, x = gpu(tensor_config([{"op": "neg"}])), torch.zeros(64, 64, device="cuda")
    pipe.submit(x).result()
    with torch.cuda.stream(writer := torch.cuda.Stream()), held(writer):
        future = pipe.submit(x.fill_(3))
        with pytest.raises(TimeoutError):
            future.result(0.05)
    assert (values(future.result()) == -3).all()


def test_outputs_of_varying_size_do_not_pile_up_and_cupy_is_left_alone(gpu):
    import cupy

    pipe, pool = gpu(tensor_config([])), cupy.get_default_memory_pool()
    before = pool.total_bytes(), cupy.cuda.get_current_stream().ptr, cupy.cuda.Device().id
    for rows in range(2000, 9000, 100):  # 6 GB in all
        pipe([np.broadcast_to(np.float32(1), (rows, 4096))], stream=cupy.cuda.Stream())
    assert pipe.stats()["output_bytes"] < 1 << 30
    pipe.close()
    assert pipe.stats()["output_bytes"] == 0
    assert (pool.total_bytes(), cupy.cuda.get_current_stream().ptr, cupy.cuda.Device().id) == before


def test_a_read_only_home_and_no_context_on_the_cpu(gpu):
    code = (
        "import ctypes, sys, vispipe\n"
        "vispipe.Pipeline('clip', 'cpu')(sys.argv[1])\n"
        "count = ctypes.c_int()\n"
        "assert ctypes.CDLL('libcuda.so.1').cuDeviceGetCount(ctypes.byref(count)) == 3\n"
        "vispipe.Pipeline('clip', 'cuda')(sys.argv[1]).numpy()\n"
    )
    environment = {k: v for k, v in os.environ.items() if "CACHE" not in k} | {"HOME": "/dev/null"}
    done = subprocess.run(
        [sys.executable, "-c", code, SAMPLES[0]], env=environment, cwd=ROOT, capture_output=True
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def test_batches_queued_behind_a_busy_stream_keep_their_own_memory(gpu, torch):
    rng, pipe = np.random.default_rng(1), gpu("clip")
    images = [noise(rng, 60, 70) for _ in range(13)]
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    batches = [pipe(images[:1])]
    for pair in zip(images[1::2], images[2::2], strict=True):
        with held(*streams):
            batches += [
                pipe([image], stream=stream) for image, stream in zip(pair, streams, strict=True)
            ]
    assert_same_bits(np.concatenate([values(batch) for batch in batches]), on_cpu("clip", images))


def test_tensors_past_two_to_the_31(gpu, torch):
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GB of free GPU memory")
    rows, columns = 70_001, 65_536  # past 2^32 as well
    x = torch.randint(-128, 128, (rows, columns), dtype=torch.int8, device="cuda")

    def run(stage, given, dtype="i8", axes=("row", "column")):
        return gpu(tensor_config([stage], axes, dtype))([given]).torch()["pixel_values"][0]

    assert torch.equal(run({"op": "relu"}, x), x.clamp(min=0))
    assert torch.equal(run({"op": "relu"}, x.view(-1), axes=["column"]), x.view(-1).clamp(min=0))
    assert torch.equal(run({"op": "transpose", "axes": ["column", "row"]}, x), x.T)
    x.clamp_(max=100)[-1, -3] = 101
    assert torch.equal(run({"op": "max", "over": "row"}, x), x.amax(0))
    assert torch.equal(run({"op": "max", "over": "column"}, x), x.amax(1))
    assert run({"op": "max"}, x.view(-1), axes=["column"]).item() == 101


def test_a_second_process_compiles_nothing(gpu, tmp_path):
    script = f"import vispipe; vispipe.Pipeline('clip', 'cuda')([{str(SAMPLES[0])!r}]).numpy()"
    without_compiler = "import vispipe.backends.cuda.compiler as c; c.compile_source = None; "
    environment = os.environ | {"VISPIPE_CACHE_DIR": str(tmp_path)}
    for code in (script, without_compiler + script):
        subprocess.run([sys.executable, "-c", code], env=environment, cwd=ROOT, check=True)


def test_a_result_may_be_the_first_thing_that_torch_meets_on_the_gpu(gpu, torch):
    code = (
        "import sys, vispipe\n"
        "batch = vispipe.Pipeline('clip', 'cuda')(sys.argv[1])\n"
        "kept = batch.torch()['pixel_values']\n"
        "assert kept.float().cpu().tolist() == batch.numpy()['pixel_values'].tolist()\n"
    )
    done = subprocess.run([sys.executable, "-c", code, SAMPLES[0]], cwd=ROOT, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_device_errors(gpu):
    with pytest.raises(vispipe.DeviceError, match="no GPU number 99"):
        vispipe.Pipeline("clip", "cuda:99")
    pipe, huge = gpu(tensor_config([])), np.broadcast_to(np.float32(1), (1 << 20, 1 << 20))
    with pytest.raises(vispipe.DeviceError, match=r"(?i)out of memory"):
        pipe([huge])
    assert values(pipe([huge[:1, :2]])).tolist() == [[[1, 1]]]


def test_no_thread_is_left_with_a_context(gpu):
    """A thread that touched CUDA outside our GPU's context would open one on GPU 0."""
    from cuda.bindings import driver as api

    contexts, progressive = (
        [],
        encode(noise(np.random.default_rng(0), 99, 99), "JPEG", progressive=True),
    )

    def note(*details):
        contexts.append(int(api.cuCtxGetCurrent()[1]))

    def use():
        pipe, items = gpu("clip", threads=1), [*SAMPLES, progressive]
        for batch in [pipe(items), *pipe.map(items, 2)]:
            note(batch.numpy(), batch.timings, batch["pixel_values"], pipe.stats())
        future = pipe.submit(items[0])
        future.add_done_callback(note)
        note(future.result(60), pipe._engine.backend.workers.submit(note).result())
        del batch, future
        note(pipe.close())
        del pipe, gpu.pipelines[:]
        note(gc.collect())

    gc.collect()  # of what other tests and libraries have left
    with ThreadPoolExecutor(1) as fresh:
        fresh.submit(use).result()
    assert (len(contexts) >= 8, set(contexts)) == (True, {0})


def test_a_gpu_that_nvrtc_does_not_know_runs_ptx(gpu, monkeypatch):
    monkeypatch.setattr(compiler, "architectures", lambda: [75])
    monkeypatch.setattr(connection, "_driver", driver.Driver)
    assert_same_bits(values(gpu("standardize")(SAMPLES)), on_cpu("standardize", SAMPLES))
    monkeypatch.setattr(compiler, "architectures", lambda: [990])
    assert vispipe.Pipeline("clip", "auto").device == "cpu"


def test_auto_takes_the_cpu_if_the_driver_refuses_the_compilers_code(gpu, monkeypatch):
    import cupy

    monkeypatch.setattr(connection, "_driver", driver.Driver)
    monkeypatch.setattr(compiler, "target_for", lambda architecture: "sm_75")
    if cupy.cuda.Device().compute_capability == "75":
        pytest.skip("this GPU runs that code")
    assert vispipe.Pipeline("clip", "auto").device == "cpu"


def test_a_result_of_one_threads_default_stream_is_ready_on_anothers(gpu, torch):
    import cupy

    pipe, x = gpu(tensor_config([{"op": "neg"}])), cupy.zeros((512, 512), "f4")
    own_stream, gate = cupy.cuda.Stream.ptds, torch.cuda.Stream()

    def write(value):
        with own_stream:
            own_stream.wait_event(connection.connect(None).stream(gate).record())
            x.fill(value)
            return pipe([x])

    def read(batch):
        with own_stream:
            return batch["pixel_values"].copy()

    with ThreadPoolExecutor(1) as writer, ThreadPoolExecutor(1) as reader:
        reader.submit(read, writer.submit(write, 1).result()).result()  # this loads the kernels
        torch.cuda.synchronize()
        with held(gate):
            batch = writer.submit(write, 3).result()
            copied = reader.submit(read, batch).result()
            time.sleep(0.05)  # a copy that does not wait has run by now
    torch.cuda.synchronize()
    assert (copied.get() == -3).all()


@pytest.mark.parametrize("way", ["map", "submit", "call"])
def test_other_threads_leave_a_graph_whole_while_it_is_captured(gpu, torch, way):
    rng, pipe, is_capturing = np.random.default_rng(0), gpu("clip"), threading.Event()
    kinds = ["JPEG", "PNG", "WEBP"] * 2
    files = [encode(noise(rng, 300 * n, 200 * n), kind) for n, kind in enumerate(kinds, 1)]
    pipe(files[:3])

    def work():
        assert is_capturing.wait(60)
        stream = torch.cuda.Stream()
        if way == "submit":
            return [future.result() for future in list(map(pipe.submit, files))]
        return (
            list(pipe.map(files, 2, stream=stream))
            if way == "map"
            else [pipe(files, stream=stream)]
        )

    x, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    with ThreadPoolExecutor(1) as other:
        working = other.submit(work)
        with torch.cuda.graph(graph):
            doubled = x * 2
            is_capturing.set()
            batches = working.result(60)
    graph.replay()
    assert doubled.tolist() == [2] * 8
    assert_same_bits(np.concatenate(list(map(values, batches))), on_cpu("clip", files))


@pytest.mark.parametrize("is_closed", [True, False])
def test_collecting_a_pipeline_leaves_a_graph_whole(gpu, torch, is_closed):
    # Earlier tests leave JAX's functions and their own drivers, whose collection spoils a capture.
    gc.collect()
    pipe = vispipe.Pipeline("clip", "cuda")
    garbage = [pipe, pipe(SAMPLES[0])]
    if is_closed:
        pipe.close()
    del pipe
    x, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = x * 2
        garbage.clear()
        gc.collect()
    graph.replay()
    assert doubled.tolist() == [2] * 8


def test_a_library_without_cuda_is_named(gpu, torch, monkeypatch):
    batch = gpu("clip")(SAMPLES[0])
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(vispipe.DeviceError, match=r"this torch \S+ has no CUDA"):
        batch.torch()
    jax = SimpleNamespace(default_backend=lambda: "cpu", __version__="1.0")
    monkeypatch.setitem(sys.modules, "jax", jax)
    with pytest.raises(vispipe.DeviceError, match=r"this JAX 1\.0 has no CUDA"):
        batch.jax()


@pytest.mark.parametrize("name", ["f8e4m3", "f8e5m2"])
@pytest.mark.parametrize("build", ["cpu", "cuda"], indirect=True)
def test_jax_takes_fp8(build, name, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if pytest.importorskip("jax").default_backend() != "gpu" and build.name == "cuda":
        pytest.skip("needs JAX on the GPU")
    batch = build(tensor_config([], dtype=name))([np.float32([[0.5, -3, 96]])])
    assert_same_bits(
        np.asarray(batch.jax()["pixel_values"]), np.array([[[0.5, -3, 96]]], TYPES[name])
    )
