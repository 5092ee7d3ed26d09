"""Chosen frames of clips, against PyAV's decoding of every frame in turn."""

import numpy as np
import pytest
from support import assert_same_bits, pixel_config
from support import video_maker as maker

from vispipe import InputError
from vispipe.base.threads import Workers
from vispipe.config.model import Input
from vispipe.decode import host
from vispipe.decode.video import frames, segments
from vispipe.decode.video.clips import open_clip

UNEVEN = tuple(i + i * i // 9 for i in range(30))
IN_SEGMENTS = [
    *({"container": name} for name in ("mp4", "matroska", "mpegts", "flv")),
    {"flags": "frag_keyframe+empty_moov"},
    {"container": "avi", "tuning": "bframes=0"},
    {"container": "matroska", "sound": True, "times": UNEVEN},
    {"skip": 5},
    {"tuning": "open-gop=1"},
    {"tuning": "open-gop=1", "container": "mpegts"},
    {"codec": "hevc"},
    {"codec": "hevc", "skip": 14, "tuning": "temporal-layers=3"},
    {"codec": "vp8", "container": "webm"},
    {"codec": "vp9", "container": "webm", "size": (48, 63)},
    {"codec": "av1", "size": (64, 64)},
    {"codec": "mpeg2", "container": "mpegts"},
    {"codec": "mjpeg", "container": "avi", "pixels": "yuvj420p"},
    {"codec": "ffv1", "container": "matroska", "pixels": "bgr0"},
    {"matrix": "bt709", "full_range": True, "rotation": 180},
    {"matrix": "bt2020", "rotation": -90},
    {"matrix": "smpte240m"},
    {"pixels": "yuv422p"},
    {"pixels": "yuv444p", "matrix": "bt709", "rotation": 90},
]
FROM_THE_START = [
    {"container": "avi"},
    {"container": "avi", "codec": "mpeg4"},
    {"tuning": "intra-refresh=1"},
    {"count": 1},
]


def taken(data, picks, **policy):
    """Return the RGB of some frames, or the error."""
    (result,) = frames.decode([(open_clip(data, Input(**policy)), picks)], Workers(1))
    return result if isinstance(result, InputError) else np.stack([rgb(frame) for frame in result])


def rgb(frame):
    return host.pixels(frame, Input())


@pytest.mark.parametrize(
    "settings", IN_SEGMENTS + FROM_THE_START, ids=lambda settings: str(settings)[:60]
)
def test_any_frames_are_those_of_a_full_decode(settings, monkeypatch):
    if settings in IN_SEGMENTS:
        monkeypatch.setattr(
            frames, "_from_the_start", lambda *_: pytest.fail("the segments failed")
        )
    data, rng = maker.clip(**settings), np.random.default_rng(0)
    expected = maker.decoded(data)
    for count in (1, 3, 8, 60):
        picks = sorted(rng.integers(0, len(expected), count).tolist())
        assert_same_bits(taken(data, picks), expected[picks], picks)


def test_rotation_can_be_turned_off():
    data = maker.clip(rotation=90)
    assert_same_bits(taken(data, [7], orientation=False), maker.decoded(data, rotate=False)[[7]])


def test_each_back_end_has_ffmpegs_colours_where_the_formula_does_not_give_them(build):
    pipe = build(pixel_config() | {"input": {"kind": "video"}})
    for settings in [
        {"codec": "hevc", "pixels": "yuv420p10le"},
        {"codec": "ffv1", "container": "matroska", "pixels": "yuv420p12le", "full_range": True},
        {"codec": "vp9", "size": (47, 63), "rotation": 90},
        {"tuning": "interlaced=1"},
    ]:
        data = maker.clip(3, matrix="bt709", **settings)
        assert_same_bits(pipe([data]).numpy()["pixel_values"], maker.decoded(data), settings)


def test_each_back_end_gives_frames_that_it_takes_as_images(build):
    files = [maker.clip(rotation=turn, size=(46, 62)) for turn in (0, 90, 180, -90)]
    pipe, picks = build(pixel_config()), [0, 13, 13, 29]
    requests = [(open_clip(data, Input()), picks) for data in files]
    for data, decoded in zip(files, pipe._engine.backend.frames(requests), strict=True):
        assert_same_bits(pipe(decoded).numpy()["pixel_values"], maker.decoded(data)[picks])


def test_only_the_packets_that_are_needed_are_decoded(monkeypatch):
    fed, packets_of = [], segments.packets_of
    spy = lambda *given: (fed.append(packet.pts) or packet for packet in packets_of(*given))  # noqa: E731
    monkeypatch.setattr(segments, "packets_of", spy)
    # Each keyframe has these after it: P at 4, B at 2, and b at 1 and 3; then P at 8 and so on.
    taken(maker.clip(), [0, 19])
    assert fed == [0, 12, 16, 14, 20, 18, 19]


def test_a_long_clip_is_split_among_the_threads(monkeypatch):
    monkeypatch.setattr(segments, "_TASK_PIXELS", 10 * 48 * 64)
    clip, picks = open_clip(maker.clip(72), Input()), list(range(3, 72, 4))
    assert [len(task.segments) for task in segments.tasks_of(clip, picks)] == [2, 2, 2]
    (decoded,) = frames.decode([(clip, picks)], Workers(3))
    assert_same_bits(
        np.stack([rgb(frame) for frame in decoded]), maker.decoded(maker.clip(72))[picks]
    )


@pytest.mark.parametrize(
    ("codec", "container"), [("h264", "mpegts"), ("vp9", "webm"), ("mpeg2", "mpegts")]
)
def test_later_frames_are_scaled_to_the_size_of_the_first(codec, container):
    sizes = [(48, 64), (32, 48), (96, 80)]
    data = maker.joined(*(maker.clip(12, size, codec=codec, container=container) for size in sizes))
    expected, clip = maker.played(data), open_clip(data, Input())
    assert (clip.count, clip.format) == (len(expected), None)
    assert_same_bits(taken(data, [0, 20, 30]), expected[[0, 20, 30]])


def test_a_later_frame_is_held_to_the_limit():
    parts = [maker.clip(12, size, codec="vp9", container="webm") for size in [(48, 64), (96, 80)]]
    error = taken(maker.joined(*parts), [20], max_pixels=5000)
    assert "80x96 pixels exceed [input] max_pixels = 5,000" in str(error)


def test_colours_that_change_are_followed():
    parts = [maker.clip(12, container="mpegts", matrix=name) for name in ("bt601", "bt709")]
    expected = np.concatenate([maker.decoded(part) for part in parts])
    assert_same_bits(taken(maker.joined(*parts), [5, 17]), expected[[5, 17]])


@pytest.mark.parametrize("settings", [{}, {"codec": "av1"}, {"codec": "mpeg4"}], ids=str)
def test_damage_in_a_picture_fails_the_frames_that_need_it_and_only_that_clip(settings):
    valid = maker.clip(size=(96, 128), **settings)
    packet = max(maker.packets(valid)[10:15], key=len)  # the second keyframe
    at, noise = valid.index(packet) + 100, np.random.default_rng(0).integers(1, 256, 300, np.uint8)
    data = valid[:at] + noise.tobytes() + valid[at + 300 :]
    clips = [open_clip(file, Input()) for file in (data, valid, data)]
    bad, good, spared = frames.decode(zip(clips, [[3, 15], [3, 15], [3]], strict=True), Workers(2))
    assert "damaged" in str(bad)
    assert_same_bits(np.stack([*map(rgb, good + spared)]), maker.decoded(valid)[[3, 15, 3]])


def test_a_file_that_changes_after_it_is_opened_fails(tmp_path):
    (path := tmp_path / "clip.mp4").write_bytes(maker.clip())
    clip = open_clip(path, Input())
    path.write_bytes(maker.clip(seed=1))
    assert "has changed" in str(frames.decode([(clip, [20])], Workers(1))[0])
    path.unlink()
    assert "No such file" in str(frames.decode([(clip, [20])], Workers(1))[0])
