"""What only a real GPU can show: streams, hand-overs, and very large tensors."""

import gc
import os
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, SAMPLES, assert_same_bits, noise, on_cpu, tensor_config, values

import vispipe
from vispipe.dtypes import TYPES

SLOW = 10**8  # clock cycles: about 50 ms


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
        with torch.cuda.stream(delayed):
            torch.cuda._sleep(SLOW)
        with torch.cuda.stream(writer):
            x.fill_(3)
            (batch,) = pipe.map([x], stream=ours) if mapped else [pipe([x], stream=ours)]
            x.fill_(9)
        assert (values(batch) == -3).all()


def test_a_dropped_result_is_not_reused_while_a_slow_stream_reads_it(gpu, torch):
    pipe, reader = gpu(tensor_config([{"op": "neg"}])), torch.cuda.Stream()
    ones, twos = (torch.full((512, 512), n, device="cuda") for n in (1.0, 2.0))
    for _ in range(3):  # once warm, nothing allocates, and so nothing waits by accident
        with torch.cuda.stream(reader):
            torch.cuda.synchronize()
            result = pipe([ones], stream=0).torch()["pixel_values"]
            torch.cuda._sleep(SLOW)
            total = result.sum()
        address = result.data_ptr()
        del result
        gc.collect()
        assert pipe([twos])["pixel_values"].data.ptr == address
        torch.cuda.synchronize()
        assert total.item() == -512 * 512


def test_batches_queued_behind_a_busy_stream_keep_their_own_memory(gpu, torch):
    rng, pipe = np.random.default_rng(1), gpu("clip")
    images = [noise(rng, 60, 70) for _ in range(12)]
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    batches = []
    for number, image in enumerate(images):
        with torch.cuda.stream(streams[number % 2]):
            torch.cuda._sleep(SLOW // 10)
        batches.append(pipe([image], stream=streams[number % 2]))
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
    without_compiler = "from vispipe.cuda import compiler; compiler.compile_source = None; "
    environment = os.environ | {"VISPIPE_CACHE_DIR": str(tmp_path)}
    for code in (script, without_compiler + script):
        subprocess.run([sys.executable, "-c", code], env=environment, cwd=ROOT, check=True)


def test_device_errors(gpu):
    with pytest.raises(vispipe.DeviceError, match="no GPU number 99"):
        vispipe.Pipeline("clip", "cuda:99")
    pipe, huge = gpu(tensor_config([])), np.broadcast_to(np.float32(1), (1 << 20, 1 << 20))
    with pytest.raises(vispipe.DeviceError, match=r"(?i)out of memory"):
        pipe([huge])
    assert values(pipe([huge[:1, :2]])).tolist() == [[[1, 1]]]
