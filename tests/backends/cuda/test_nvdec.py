"""The GPU's video engines give PyAV's frames, and leave to it what they cannot do exactly."""

import threading

import numpy as np
import pytest
from shim import video_codec
from support import assert_same_bits, pixel_config, values
from support import video_maker as maker

import vispipe
from vispipe import InputError
from vispipe.backends.cuda import nvdec
from vispipe.base.threads import Workers
from vispipe.config.model import Input
from vispipe.decode import host
from vispipe.decode.video import chosen, cursor, frames, segments, streaming
from vispipe.decode.video.clips import open_clip
from vispipe.inputs import arrays

SIZE = (144, 176)  # GPUs take nothing much smaller
PICKS = [0, 1, 7, 7, 11, 14, 23, 24]


@pytest.fixture
def engines(kernels, monkeypatch):
    """`kernels`, where the engines get every task that they can do, however small."""
    if kernels.name == "shim":
        monkeypatch.setattr(nvdec, "library", lambda: video_codec)
    elif not nvdec.library():
        pytest.skip("needs NVDEC")
    monkeypatch.setattr(nvdec, "SESSION_PIXELS", 1)
    monkeypatch.setattr(nvdec, "ENGINE_CORES", 1000)
    monkeypatch.setattr(segments, "_TASK_PIXELS", 12 * SIZE[0] * SIZE[1])
    return kernels


def compare(pipe, files, picks=PICKS):
    """Assert the CPU's outcome for each clip, and return how many of its frames the GPU made."""
    requests, counts = [(open_clip(data, Input()), picks) for data in files], []
    decoded = pipe._engine.backend.frames(requests)
    for clip_frames, wanted in zip(decoded, frames.decode(requests, Workers(1)), strict=True):
        if isinstance(wanted, InputError):
            assert str(clip_frames) == str(wanted)
            counts.append(None)
        else:
            assert_same_bits(
                values(pipe(clip_frames)), np.stack([host.pixels(x, Input()) for x in wanted])
            )
            counts.append(
                sum(type(arrays.lead(frame)) is arrays.DeviceArray for frame in clip_frames)
            )
    return counts


def test_the_engines_give_pyavs_frames(engines):
    settings = [
        {},
        {"seed": 1, "rotation": 90, "skip": 5},
        {"container": "mpegts", "matrix": "bt709", "full_range": True},
        {"container": "matroska", "size": (150, 178)},
        {"codec": "hevc"},
        {"codec": "hevc", "container": "mpegts"},
        {"codec": "vp9", "container": "webm"},
    ]
    files = [maker.clip(**{"size": SIZE} | setting) for setting in settings]
    files.append(maker.with_matrix(files[0], 0, 1, 1, 0))
    # One starts between keyframes, and one has lost the pictures that lead its first.
    for codec, start in [("h264", 4), ("hevc", 9)]:
        whole = maker.clip(40, SIZE, codec=codec)
        files.append(maker.remuxed(whole, "mpegts", lambda packets, start=start: packets[start:]))
    assert compare(engines(pixel_config()), files) == [len(PICKS)] * len(files)


def test_what_they_would_get_wrong_is_left_to_pyav(engines):
    settings = [
        {"tuning": "interlaced=1"},
        {"pixels": "yuv444p"},
        {"pixels": "yuv420p10le", "size": (48, 64)},
        {"codec": "hevc", "pixels": "yuv420p10le"},
        {"container": "avi"},
        {"codec": "mpeg2"},
        {"codec": "vp9", "size": (145, 177)},
        {"size": (32, 32)},
    ]
    files = [maker.clip(**{"size": SIZE} | setting) for setting in settings]
    for codec, container in [("h264", "mpegts"), ("vp9", "webm")]:
        sizes = [SIZE, (128, 160)]
        files += [
            maker.joined(*(maker.clip(15, z, codec=codec, container=container) for z in sizes))
        ]
    assert compare(engines(pixel_config()), files) == [0] * len(files)


def test_a_picture_that_never_comes_gets_pyavs_outcome(engines):
    valid = maker.clip(size=SIZE)
    at = valid.index(maker.packets(valid)[13]) + 5
    data = valid[:at] + b"\x80\x10\x01" + valid[at + 3 :]  # no slice has such a type
    assert compare(engines(pixel_config()), [data, valid]) == [None, len(PICKS)]


def test_sessions_are_kept_and_frames_are_not(engines, monkeypatch):
    opened, create = [], nvdec.library().CreateDecoder
    spy = lambda **given: opened.append(given) or create(**given)  # noqa: E731
    monkeypatch.setattr(nvdec.library(), "CreateDecoder", spy)
    pipe, files = engines(pixel_config()), [maker.clip(size=SIZE, seed=seed) for seed in (0, 1)]
    assert [compare(pipe, [data], [5]) for data in files] == [[1], [1]]
    assert len(opened) == 1
    backend = pipe._engine.backend
    before = backend.memory()["device_bytes"]
    decoded = backend.frames([(open_clip(files[0], Input()), [2, 2, 9])])
    assert backend.memory()["device_bytes"] == before + 2 * SIZE[0] * SIZE[1] * 3 // 2
    del decoded
    assert backend.memory()["device_bytes"] == before


def test_frames_beyond_their_share_of_a_cap_stay_on_the_host(engines):
    pipe = engines(pixel_config(), max_device_bytes=8 << 20)
    (count,) = compare(pipe, [maker.clip(48, SIZE)], list(range(48)))
    assert count == 24


def test_the_cpu_shares_a_long_queue(engines, monkeypatch):
    monkeypatch.setattr(nvdec, "ENGINE_CORES", 0)
    monkeypatch.setattr(segments, "_TASK_PIXELS", 1)
    helped, work, decode = threading.Event(), frames.work, nvdec._Session.decode
    monkeypatch.setattr(frames, "work", lambda task: (work(task), helped.set()))
    monkeypatch.setattr(nvdec._Session, "decode", lambda *a: helped.wait(60) and decode(*a))
    counts = compare(engines(pixel_config(), threads=12), [maker.clip(size=SIZE)] * 4)
    assert sum(counts) < 4 * len(PICKS)


def test_small_batches_and_a_missing_library_use_pyav(kernels, monkeypatch):
    monkeypatch.setattr(nvdec, "library", lambda: pytest.fail("it is slow to import"))
    assert compare(kernels(pixel_config()), [maker.clip(size=SIZE)]) == [0]
    monkeypatch.setattr(nvdec, "SESSION_PIXELS", 1)
    monkeypatch.setattr(nvdec, "library", lambda: None)
    assert compare(kernels(pixel_config()), [maker.clip(size=SIZE)]) == [0]


@pytest.fixture
def lanes(engines, monkeypatch):
    """The first packet of each segment of a long video that an engine or a core has begun."""
    begun = {"engine": [], "core": []}
    on_engine, on_core = nvdec._Session.stream, streaming.pyav_pictures
    spy = lambda *a: begun["engine"].append(a[3].start) or on_engine(*a)  # noqa: E731
    monkeypatch.setattr(nvdec._Session, "stream", spy)
    spy = lambda *a: begun["core"].append(a[2].start) or on_core(*a)  # noqa: E731
    monkeypatch.setattr(streaming, "pyav_pictures", spy)
    monkeypatch.setattr(chosen, "_LANE_PACKETS", 1)
    return begun


# Every pixel would take the shim too long, and a wrong frame shows in any part.
CORNER = pixel_config() | {"stages": [{"op": "crop", "size": 16}]}


def stream(pipe, data, valid=None, **choice):
    """Assert the CPU's output for each frame of a video that comes, and return their number."""
    count = 0
    with vispipe.Pipeline(CORNER, "cpu") as on_cpu:
        expected = values(on_cpu(maker.decoded(valid or data)))
    for batch in pipe.map(vispipe.frames(data, **choice), 5, on_error="skip"):
        indices = [frame.index for frame in batch.sources]
        if indices:
            assert_same_bits(values(batch), expected[indices])
        count += len(indices)
    return count


def test_a_long_video_stays_on_the_gpu(engines, lanes, monkeypatch):
    opened, create = [], nvdec.library().CreateDecoder
    spy = lambda **given: opened.append(given) or create(**given)  # noqa: E731
    monkeypatch.setattr(nvdec.library(), "CreateDecoder", spy)
    monkeypatch.setattr(nvdec, "_BLOCK_BYTES", 5 * SIZE[0] * SIZE[1] * 3 // 2)
    pipe = engines(CORNER)
    assert stream(pipe, maker.clip(72, SIZE, rotation=90)) == 72
    assert sorted(lanes["engine"]) == list(range(0, 72, 12))
    assert len(opened) <= pipe._engine.backend.nvdec._count() + 1  # one may be paused
    assert stream(pipe, maker.clip(40, SIZE, codec="hevc"), start=0.3, step=2) == 16
    assert stream(pipe, maker.clip(30, SIZE, codec="vp9", container="webm")) == 30
    assert lanes["core"] == []
    pipe.close()
    assert pipe.stats()["device_bytes"] == 0


def test_the_cores_take_the_lanes_that_the_engines_would_reach_late(engines, lanes, monkeypatch):
    monkeypatch.setattr(cursor, "ENGINE_CORES", 1)
    pipe, data = engines(CORNER), maker.clip(40, SIZE, keyframes=2)
    with vispipe.Pipeline(CORNER, "cpu") as on_cpu:
        assert_same_bits(values(pipe(vispipe.frames(data))), values(on_cpu(maker.decoded(data))))
    assert 0 in lanes["engine"]
    assert lanes["core"]
    assert sorted(lanes["engine"] + lanes["core"]) == list(range(0, 40, 2))


def test_the_cores_take_over_what_an_engine_gives_up(engines, lanes):
    pipe = engines(CORNER)
    assert stream(pipe, maker.clip(size=(32, 32))) == 30  # it is too small
    assert stream(pipe, maker.clip(size=SIZE, tuning="open-gop=1")) == 30
    valid = maker.clip(size=SIZE)
    at = valid.index(maker.packets(valid)[17]) + 5
    data = valid[:at] + b"\x80\x10\x01" + valid[at + 3 :]  # no slice has such a type
    assert 12 < stream(pipe, data, valid) <= 17


def test_a_long_videos_frames_leave_most_of_a_cap(engines, lanes):
    pipe, data = engines(CORNER, max_device_bytes=16 << 20), maker.clip(132, SIZE)
    frames = pipe._engine.backend.frame_reader.decoded([x.content for x in vispipe.frames(data)])
    assert 0 < pipe.stats()["device_bytes"] <= 4 << 20
    assert_same_bits(np.stack([host.pixels(x, Input()) for x in frames]), maker.decoded(data))
