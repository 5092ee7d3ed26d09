"""A pipeline in a long-running server: requests, limits, processes and statistics."""

import asyncio
import hashlib
import multiprocessing
import pickle
import queue
import resource
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import numpy as np
import pytest
from PIL import Image
from support import (
    SAMPLES,
    assert_same_bits,
    encode,
    jpeg_maker,
    noise,
    on_cpu,
    pixel_config,
    png_maker,
    values,
)
from support.threads import Gate, eventually, held_up

import vispipe
from vispipe.backends.cuda.decoders import DECODERS
from vispipe.runtime.batch import timings_of
from vispipe.runtime.serving import queues

SMALL = {"stages": [{"op": "resize", "size": [6, 8]}, {"op": "normalize", "divisor": 255}]}


@pytest.mark.parametrize(
    "stages",
    [
        SMALL["stages"],
        [],
        [{"op": "pad"}],
        [{"op": "tiles", "size": 8, "max_tiles": 4, "stack": True}],
        [
            {"op": "resize", "rule": "shrink", "size": 30, "multiple": 4},
            {"op": "patches", "size": 4},
        ],
    ],
    ids=["fixed", "any size", "padded", "tiles", "patches"],
)
def test_waiting_requests_share_a_batch_and_each_gets_its_own_answer(build, stages):
    config = {"stages": stages, "output": {"extra": {"size": "original_size"}}}
    pipe, alone = build(config, max_batch_size=4), vispipe.Pipeline(config, "cpu")
    rng = np.random.default_rng(0)
    items = [encode(noise(rng, *rng.integers(8, 40, 2)), "JPEG") for _ in range(7)]
    gate, _ = held_up(pipe)
    bad, *futures = [pipe.submit(item) for item in [b"junk", *items]]
    assert pipe.stats()["queue_depth"] == 8
    gate.open.set()
    for item, future in zip(items, futures, strict=True):
        result, expected = future.result(), alone([item])
        assert (result.indices, result.splits) == (expected.indices, expected.splits)
        np.testing.assert_equal(result.scales, expected.scales)
        for name, array in result.numpy().items():
            assert_same_bits(array, expected[name], name)
    assert "not an image" in bad.exception().cause
    stats = pipe.stats()
    assert (stats["batches"], stats["succeeded"], stats["failed"]) == (3, 8, 1)


def test_a_lone_request_waits_for_nothing():
    with vispipe.Pipeline(SMALL, "cpu", max_wait=3600) as pipe:
        for _ in range(3):
            assert pipe.submit(SAMPLES[2]).result(60).indices == [0]


def test_a_batch_waits_for_a_client_that_has_returned_before_whoever_else_comes():
    first, second, stranger, may_return = Gate(), Gate(), Gate(), threading.Event()

    def client():
        for gate in (first, second):
            pipe.submit(gate).result(60)
        assert may_return.wait(60)
        return pipe.submit(SAMPLES[2]).result(60)

    with vispipe.Pipeline(SMALL, "cpu", max_wait=600) as pipe, ThreadPoolExecutor(1) as pool:
        last, wake_chain = pool.submit(client), pipe._requests.batcher.wake_chain
        assert first.reached.wait(60)
        eventually(lambda: wake_chain.sleepers)
        pipe.submit(stranger)
        first.open.set()
        assert stranger.reached.wait(60)
        eventually(lambda: wake_chain.sleepers)  # so the client has returned
        stranger.open.set()
        assert second.reached.wait(60)
        # They are as many as the last batch can have had, which does not end the wait.
        others = [pipe.submit(SAMPLES[2]) for _ in range(2)]
        second.open.set()
        assert not wait(others, 0.1).done
        may_return.set()
        assert [x.result(60).indices for x in (last, *others)] == [[0]] * 3
        assert timings_of(last.result()) is timings_of(others[0].result())  # one batch had both


def test_a_client_that_changes_its_thread_does_not_wait_for_itself():
    def request():
        return pipe.submit(SAMPLES[2]).result(60).indices

    pools = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
    with vispipe.Pipeline(SMALL, "cpu", max_wait=600) as pipe, pools[0], pools[1]:
        for number in (0, 0, 0, 1, 1, 1, 0):
            assert pools[number].submit(request).result() == [0]


def test_a_client_that_has_never_returned_is_not_waited_for():
    gate = Gate()
    with vispipe.Pipeline(SMALL, "cpu", max_wait=600) as pipe, ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: pipe.submit(gate).result(60))
        assert gate.reached.wait(60)
        eventually(lambda: pipe._requests.batcher.wake_chain.sleepers)
        behind = pipe.submit(SAMPLES[2])
        gate.open.set()
        assert behind.result(60).indices == [0]


def test_a_full_queue_pushes_back_and_requests_can_be_cancelled():
    pipe = vispipe.Pipeline(SMALL, "cpu", max_queue=2)
    gate, running = held_up(pipe)
    cancelled, kept = pipe.submit(SAMPLES[2]), pipe.submit(SAMPLES[2])
    with pytest.raises(queue.Full):
        pipe.submit(SAMPLES[2], timeout=0)
    assert (cancelled.cancel(), running.cancel()) == (True, False)
    with ThreadPoolExecutor(1) as pool:
        blocked = pool.submit(pipe.submit, SAMPLES[2])
        gate.open.set()
        last = blocked.result(60)
    pipe.close()
    assert (kept.done(), last.done(), pipe.stats()["succeeded"]) == (True, True, 3)
    with pytest.raises(vispipe.Error, match="closed"):
        pipe.submit(SAMPLES[2])


def test_submit_from_asyncio_and_after_the_thread_has_ended():
    pipe, serving = vispipe.Pipeline(SMALL, "cpu"), queue.Queue()
    gate, future = held_up(pipe)
    future.add_done_callback(lambda _: serving.put(threading.current_thread()))
    gate.open.set()
    thread = serving.get(timeout=60)
    thread.join(60)  # it ends once it has been idle for a while
    assert not thread.is_alive()

    async def serve():
        return [await asyncio.wrap_future(pipe.submit(path)) for path in SAMPLES]

    results = np.concatenate([values(batch) for batch in asyncio.run(serve())])
    assert_same_bits(results, on_cpu(SMALL, SAMPLES))


def test_the_caps_hold_and_running_out_costs_only_that_request(kernels):
    caps = {"max_device_bytes": 3_000_000, "max_pinned_bytes": 400_000}
    pipe, rng = kernels(SMALL, **caps), np.random.default_rng(1)
    files = [jpeg_maker.any_file(rng) for _ in range(30)] + [noise(rng, 600, 600)]
    with ThreadPoolExecutor(6) as pool:
        for result in pool.map(lambda _: values(pipe(files)), range(kernels.count(2, 0, 40))):
            assert_same_bits(result, on_cpu(SMALL, files))
            assert all(0 < pipe.stats()[name[4:]] <= cap for name, cap in caps.items())
    pipe.close()
    assert pipe.stats()["device_bytes"] == pipe.stats()["pinned_bytes"] == 0

    pipe = kernels(pixel_config(), **caps)
    gate, _ = held_up(pipe)
    large, small = pipe.submit(noise(rng, 1100, 1000)), pipe.submit(files[0])
    gate.open.set()
    assert "would exceed max_device_bytes = 3,000,000" in str(large.exception())
    assert_same_bits(values(small.result()), on_cpu(pixel_config(), files[:1]))
    assert pipe.stats()["errors"] == {"DeviceError": 1}


def test_out_receives_the_outputs(build):
    config = SMALL | {"output": {"dtype": "f32", "extra": {"size": "original_size"}}}
    pipe, buffer = build(config), build.resident(np.full((3, 3, 6, 8), 9, np.float32))
    sizes = build.resident(np.zeros((3, 2), np.int64))
    batch = pipe(
        [SAMPLES[2], b"", SAMPLES[2]], on_error="skip", out={"pixel_values": buffer, "size": sizes}
    )
    written, sizes = (x.get() if build.name == "cuda" else np.asarray(x) for x in (buffer, sizes))
    assert_same_bits(written[:2], on_cpu(config, [SAMPLES[2]] * 2))
    assert_same_bits(values(batch), written[:2])
    assert ((written[2] == 9).all(), sizes[1].tolist()) == (True, [400, 600])
    for wrong, message in [
        (
            np.zeros((1, 3, 6, 8), np.float32),
            r"it is f32 \[1, 3, 6, 8\], but the output is f32 \[2",
        ),
        (np.zeros((2, 3, 6, 8), np.float16), "it is f16"),
        (np.zeros((2, 3, 6, 16), np.float32)[..., ::2], "must be contiguous"),
    ]:
        with pytest.raises(vispipe.InputError, match=f"out: .*{message}"):
            pipe(SAMPLES[:2], out=build.resident(wrong))
    with pytest.raises(vispipe.InputError, match="did you mean 'size'"):
        pipe(SAMPLES[:2], out={"sizes": sizes})


def padded(extra):
    return {"stages": [{"op": "pad"}], "output": {"extra": {"own": extra}}}


@pytest.mark.parametrize(
    "config",
    [
        *("standardize", "ycbcr", "detr", "siglip2-naflex", "projection"),
        padded({"kind": "pixel_mask"}),
        padded({"kind": "pixel_mask", "dtype": "bool"}),
        padded({"stages": [{"op": "resize", "size": 8}, {"op": "neg"}]}),
    ],
)
def test_nothing_compiles_after_warmup(kernels, config, launches, monkeypatch):
    pipe, loaded = kernels(config), set()
    driver = pipe._engine.backend.driver
    monkeypatch.setattr(
        driver, "load", lambda kernel, load=driver.load: loaded.add(kernel.source) or load(kernel)
    )
    # The sample would hide a gap.
    monkeypatch.setattr(vispipe.pipeline, "synthetic_jpeg", lambda: b"")
    pipe.warmup()
    ahead = set(loaded)
    pipe([np.ones((9, 64), np.float32) if config == "projection" else SAMPLES[0]])
    assert {kernel.source for kernel in launches} <= ahead
    assert pipe.stats()["batches"] == 1


def test_warmup_compiles_the_resize_in_floats(kernels, monkeypatch):
    stages = [{"op": "to_float"}, {"op": "resize", "size": 8, "match": "torch"}]
    pipe, names = kernels({"stages": stages}), set()
    monkeypatch.setattr(pipe._engine.backend.driver, "load", lambda kernel: names.add(kernel.name))
    # A config with per-call tensors runs no sample, which would else compile it.
    monkeypatch.setattr(pipe._engine, "run", lambda work: None)
    pipe.warmup()
    assert "interpolate" in names


def test_stats_group_errors_by_cause():
    pipe = vispipe.Pipeline(pixel_config(max_pixels=50), "cpu")
    assert pipe.stats()["latency_seconds"] == dict.fromkeys(["p50", "p90", "p99"])
    pipe(
        [b"abc", b"xyz", np.zeros((9, 9), "u1"), np.zeros((8, 80), "u1"), np.zeros((2, 2), "u1")],
        on_error="skip",
    )
    stats = pipe.stats()
    assert stats["errors"] == {
        "not an image in a known format": 2,
        "NxN pixels exceed [input] max_pixels = N": 2,
    }
    assert (stats["succeeded"], stats["failed"], stats["latency_seconds"]["p99"] > 0) == (
        1,
        4,
        True,
    )


def test_jax_on_the_cpu():
    pytest.importorskip("jax")
    batch = vispipe.Pipeline(SMALL, "cpu")(SAMPLES[:1])
    assert_same_bits(np.asarray(batch.jax()["pixel_values"]), values(batch))


def use(pipe, answers):
    try:
        answers.put((values(pipe(SAMPLES[:3])), values(pipe.submit(SAMPLES[0]).result())))
    except vispipe.DeviceError as error:
        answers.put(str(error))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("build", ["cpu", "cuda"], indirect=True)
def test_in_another_process(build, method):
    pipe, context = build("demo", dtype="f32"), multiprocessing.get_context(method)
    expected, answers = values(pipe(SAMPLES[:3])), context.Queue()
    child = context.Process(target=use, args=(pipe, answers))
    child.start()
    answer = answers.get(timeout=120)
    child.join()
    if (build.name, method) == ("cuda", "fork"):
        assert "use the 'spawn' start method" in answer
    else:
        assert_same_bits(np.concatenate(answer), expected[[0, 1, 2, 0]])


def collate(pipe, files):
    return values(pipe(files))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("build", ["cpu", "cuda"], indirect=True)
def test_in_a_data_loader(build):
    data = pytest.importorskip("torch.utils.data")
    pipe = pickle.loads(pickle.dumps(build(SMALL)))
    method = "fork" if build.name == "cpu" else "spawn"
    loader = data.DataLoader(
        SAMPLES, 2, num_workers=1, collate_fn=partial(collate, pipe), multiprocessing_context=method
    )
    assert_same_bits(np.concatenate(list(loader)), on_cpu(SMALL, SAMPLES))


def resident_bytes():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * resource.getpagesize()


def mixed_inputs(rng, count, largest):
    """Inputs for every decoder, of which each 101st is cut. Half of them are sequential JPEGs."""

    def pixels():
        return noise(rng, *2 * rng.integers(1, min(largest, 200) // 2, 2))

    def planes():
        luma = pixels()[..., 0]
        return vispipe.Planes(np.concatenate([luma, luma[::2]]), "nv12")

    others = [
        lambda: jpeg_maker.by_pillow(rng, largest, progressive=True),
        lambda: png_maker.made(rng, size=pixels().shape[:2]),
        lambda: encode(pixels() // 32, "PNG"),
        lambda: encode(pixels(), "WEBP"),
        lambda: encode(pixels(), str(rng.choice(["GIF", "TIFF", "BMP"]))),
        lambda: Image.fromarray(pixels()),
        pixels,
        planes,
    ]
    inputs = [
        others[n // 2 % len(others)]() if n % 2 else jpeg_maker.by_pillow(rng, largest)
        for n in range(count)
    ]
    cut = [n for n in range(0, count, 101) if type(inputs[n]) is bytes]
    for n in cut:
        inputs[n] = inputs[n][: len(inputs[n]) // 2]
    return inputs, len(cut)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_soak(build):
    """32 threads, random sizes, every decoder. The first fifth of the requests is the warm-up."""
    requests, rng = build.count(320, 4000, 100_000), np.random.default_rng(2)
    config = pixel_config({"op": "resize", "shortest": 40}, {"op": "center_crop", "size": 40}) | {
        "output": {}
    }
    files, cut = mixed_inputs(rng, min(requests // 4, 4000), build.count(40, 200, 700))
    pipe, reference, routes = build(config), vispipe.Pipeline(config, "cpu"), set()

    def answer(future):
        if error := future.exception():
            return str(error)
        routes.update(future.result().timings["routes"])
        return hashlib.sha256(values(future.result()).tobytes()).digest()

    expected = [answer(future) for future in [reference.submit(data) for data in files]]
    assert sum(isinstance(outcome, str) for outcome in expected) == cut > 0
    for n in [n for n, item in enumerate(files) if type(item) is np.ndarray][::2]:
        files[n] = build.resident(files[n])
    memory = []
    with ThreadPoolExecutor(32) as pool:
        for _ in range(5):
            shares = rng.integers(len(files), size=(32, requests // 160)).tolist()
            wrong = pool.map(
                lambda share: [i for i in share if answer(pipe.submit(files[i])) != expected[i]],
                shares,
            )
            assert list(wrong) == [[]] * 32
            stats = pipe.stats()
            memory.append(
                [
                    resident_bytes(),
                    stats["device_bytes"] + stats["output_bytes"],
                    stats["pinned_bytes"],
                ]
            )
    print(np.array(memory) >> 20, stats)
    assert stats["succeeded"] + stats["failed"] == requests
    if build.name in ("shim", "cuda"):
        assert routes >= {"cpu: another format", *(decoder.route for decoder in DECODERS.values())}
    assert (np.subtract(memory[-1], memory[0]) < 48 << 20).all(), memory


def test_each_request_has_its_own_per_call_tensors(build):
    shift = {"axes": ["channel"]}
    table = {"stages": [{"op": "add", "other": "shift"}], "tensors": {"shift": shift}}
    pipe = build(table | {"output": {"dtype": "f32", "layout": "hwc"}}, max_wait=0.05)
    image, shifts = np.ones((2, 2, 3), np.uint8), np.arange(18, dtype=np.float32).reshape(6, 3)
    futures = [pipe.submit(image, inputs={"shift": build.resident(shift)}) for shift in shifts[:3]]
    wrong = [pipe.submit(image), pipe.submit(image, inputs={"shift": shifts})]
    futures += [pipe.submit(image, inputs={"shift": shift}) for shift in shifts[3:]]
    assert [values(future.result())[0, 0, 0].tolist() for future in futures] == (
        shifts + 1
    ).tolist()
    assert "pass it in `inputs`" in str(wrong[0].exception())
    assert "does not suit axes" in str(wrong[1].exception())


def test_a_lone_client_that_pauses_does_not_start_a_thread_for_each_request(monkeypatch):
    # It then always serves itself, and the thread never ends for want of work.
    monkeypatch.setattr("vispipe.runtime.serving.lanes._AT_ONCE_SECONDS", 1000)
    monkeypatch.setattr("vispipe.runtime.serving.queues._IDLE_SECONDS", 1000)
    started, start = [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda t: (started.append(t.name), start(t)))
    with vispipe.Pipeline(pixel_config(), "cpu") as pipe:
        for _ in range(10):
            pipe.submit(np.zeros((2, 2, 3), np.uint8)).result()
            time.sleep(0.02)
    assert started.count("vispipe-submit") == 1


def test_the_idle_serving_thread_keeps_neither_a_result_nor_an_input(monkeypatch):
    monkeypatch.setattr(queues, "_IDLE_SECONDS", 1000)
    is_freed = threading.Semaphore(0)
    with vispipe.Pipeline(pixel_config(), "cpu") as pipe:
        image = np.zeros((2, 2, 3), np.uint8)
        result = pipe.submit(image).result(30)  # with a timeout, the thread serves it
        for held in (image, result):
            weakref.finalize(held, is_freed.release)
        del image, result, held
        assert all(is_freed.acquire(timeout=10) for _ in range(2))
