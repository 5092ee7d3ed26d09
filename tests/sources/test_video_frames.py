"""`vispipe.frames`, against PyAV's decoding of every frame in turn."""

import gc
import io
import itertools
import os
import pickle
import re
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest
from support import assert_same_bits, pixel_config, values
from support import video_maker as maker
from support.threads import eventually

import vispipe
from vispipe import ConfigError, InputError
from vispipe.decode.video import chosen, demux, reader
from vispipe.decode.video.conversion import Conversion
from vispipe.runtime import prefetch
from vispipe.sources.frames import FrameChoice, FrameList

UNEVEN = tuple(i + i * i // 9 for i in range(40))
KINDS = [
    *({"container": name} for name in ("mp4", "matroska", "mpegts", "flv", "avi", "h264")),
    {"flags": "frag_keyframe+empty_moov"},
    {"container": "matroska", "sound": True, "times": UNEVEN},
    {"tuning": "open-gop=1"},
    {"tuning": "intra-refresh=1"},
    {"codec": "hevc"},
    {"codec": "hevc", "container": "hevc"},
    {"codec": "vp9", "container": "webm", "size": (47, 63)},
    {"codec": "av1", "size": (64, 64)},
    {"codec": "mpeg2", "container": "vob"},
    {"codec": "mpeg2", "container": "mxf"},
    {"codec": "mpeg4", "container": "avi"},
    {"codec": "wmv2", "container": "asf"},
    {"codec": "vp8", "container": "ogg"},
    {"codec": "vp9", "container": "ivf"},
    {"codec": "ffv1", "container": "nut"},
    {"codec": "mjpeg", "container": "avi", "pixels": "yuvj420p"},
    {"codec": "raw", "container": "yuv4mpegpipe"},
    {"codec": "gif", "container": "gif", "pixels": "rgb8"},
    {"codec": "apng", "container": "apng", "pixels": "rgb24"},
]


def name(settings):
    return "-".join(str(value)[:20] for value in settings.values())


@pytest.fixture(autouse=True)
def short_lanes(monkeypatch):
    monkeypatch.setattr(chosen, "_LANE_PACKETS", 8)


@pytest.fixture
def pipe():
    with vispipe.Pipeline(pixel_config(), "cpu", threads=3) as pipe:
        yield pipe


def check(pipe, frames, expected, batch_size=7):
    """Assert each frame's pixels. Return the frames that came, and the error after them."""
    came = []
    try:
        for batch in pipe.map(frames, batch_size):
            indices = [frame.index for frame in batch.sources]
            assert_same_bits(values(batch), expected[indices], indices)
            came += indices
    except InputError as error:
        return came, error
    return came, None


def is_decoding():
    return any(thread.name == "vispipe-video" for thread in threading.enumerate())


@pytest.mark.parametrize("settings", [*KINDS, {"skip": 5}, {"rotation": 90}], ids=name)
def test_the_frames_are_those_of_a_full_decode(settings, pipe):
    data = maker.clip(40, rate=25, **settings)
    expected = maker.decoded(data)
    assert check(pipe, vispipe.frames(data), expected) == (list(range(len(expected))), None)
    times = [frame.time for frame in vispipe.frames(data)]
    some = vispipe.frames(data, start=times[17], stop=times[33], step=3)
    assert check(pipe, some, expected, 2) == (list(range(17, 33, 3)), None)


def test_files_that_are_trimmed_or_joined(pipe):
    files = [
        maker.remuxed(maker.clip(40, rate=25, **settings), container, lambda all: all[9:])
        for settings, container in maker.TRIMMABLE
    ]
    parts = [maker.clip(12, size, container="mpegts") for size in [(48, 64), (32, 48), (96, 80)]]
    for data in [*files, maker.joined(*parts), b"".join(parts)]:
        expected = maker.played(data)
        assert check(pipe, vispipe.frames(data), expected) == (list(range(len(expected))), None)


def test_hdr_is_tone_mapped_as_in_a_clip(pipe):
    data = maker.clip(4, pixels="yuv420p10le", tuning="colorprim=bt2020:transfer=smpte2084")
    with vispipe.Pipeline(pixel_config() | {"input": {"kind": "video"}}, "cpu") as of_clips:
        expected = values(of_clips([data]))
    assert not np.array_equal(expected, maker.decoded(data))
    assert check(pipe, vispipe.frames(data), expected) == ([0, 1, 2, 3], None)


def test_every_way_into_a_pipeline_takes_frames(build, tmp_path):
    (path := tmp_path / "a.mp4").write_bytes(data := maker.clip(rotation=90))
    pipe, expected = build(pixel_config()), maker.decoded(data)
    frames = list(vispipe.frames(path, step=7))
    assert [frame.name for frame in frames] == [f"{path}/{index}" for index in range(0, 30, 7)]
    assert [frame.columns for frame in frames] == [{"time": i / 30} for i in range(0, 30, 7)]
    assert_same_bits(values(pipe(vispipe.frames(path, step=7))), expected[::7])
    assert_same_bits(values(pipe(frames[2])), expected[[14]])
    assert_same_bits(values(pipe([frames[3], expected[1], frames[0]])), expected[[21, 1, 0]])
    assert_same_bits(np.stack(pipe.decode(frames).numpy()), expected[::7])
    futures = [pipe.submit(frame) for frame in frames]
    assert_same_bits(np.concatenate([values(f.result()) for f in futures]), expected[::7])
    crops = pipe(frames[:2], boxes=[[[8, 4, 24, 36]], [[0, 0, 16, 32]]])
    assert_same_bits(values(crops), np.stack([expected[0, 4:36, 8:24], expected[7, :32, :16]]))
    with pipe.then(lambda batch: values(batch)[:, 0, 0]) as model:
        assert_same_bits(model(frames).numpy()["output"], expected[::7, 0, 0])


def test_a_large_frame_can_be_submitted(pipe, monkeypatch):
    monkeypatch.setattr("vispipe.runtime.serving.predictions.MAX_MERGED_TIME", 1)
    (frame,) = vispipe.frames(maker.clip(), start=0.5, stop=0.51)
    assert_same_bits(values(pipe.submit(frame).result()), maker.decoded(maker.clip())[[15]])


def test_listing_and_shapes_decode_only_the_first_keyframe(pipe, fed):
    shapes = pipe.shapes(vispipe.frames(maker.clip(rotation=90)))
    assert [entry["shapes"]["pixel_values"] for entry in shapes] == [(1, 64, 48, 3)] * 30
    assert len(fed) == 1


def test_the_forms_of_a_source(pipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.mp4").write_bytes(data := maker.clip())
    expected = maker.decoded(data)
    with open("a.mp4", "rb") as file:
        sources = ["a.mp4", file, io.BytesIO(data), bytearray(data)]
        lists = [list(vispipe.frames(source)) for source in sources]
        assert [frames[3].name for frames in lists] == ["a.mp4/3"] * 2 + ["video/3"] * 2
        monkeypatch.chdir("/")
        for frames in [*lists, pickle.loads(pickle.dumps(lists[0]))]:
            assert check(pipe, frames, expected) == (list(range(30)), None)
    with pytest.raises(InputError, match=r"a.mp4/3: .* has been closed"):
        pipe(lists[1][3])


@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts"])
@pytest.mark.parametrize("times", [None, UNEVEN], ids=["even", "uneven"])
def test_the_choice_of_frames(container, times):
    data = maker.clip(40, container=container, times=times)
    exact = [Fraction(tick, 30) for tick in times or range(40)]
    assert [frame.time for frame in vispipe.frames(data)] == pytest.approx(exact, abs=5.1e-4)
    for start, stop in [(0, 99), (Fraction(3, 10), Fraction(11, 10)), (Fraction(1, 4), 1), (9, 9)]:
        span = {"start": float(start), "stop": float(stop)}
        inside = [index for index, time in enumerate(exact) if start <= time < stop]
        for step in (1, 4, 10**30):
            assert [x.index for x in vispipe.frames(data, step=step, **span)] == inside[::step]
        for fps in (Fraction(1, 2), 1, 7, 10, 15, 30, 100):
            ticks = (start + Fraction(k) / fps for k in range(int(8 * fps)))
            firsts = {next((i for i in inside if exact[i] >= tick), None) for tick in ticks}
            taken = [frame.index for frame in vispipe.frames(data, fps=float(fps), **span)]
            assert taken == sorted(firsts - {None}), (start, fps)


def test_frames_may_be_filtered_shuffled_repeated_and_mixed(pipe):
    files = [maker.clip(40, seed=0), maker.clip(40, seed=1, container="avi")]
    expected = np.concatenate([*map(maker.decoded, files)])
    frames = list(itertools.chain(*map(vispipe.frames, files)))
    rng = np.random.default_rng(0)
    orders = [range(80), range(79, -1, -1), np.arange(80).reshape(2, 40).T.ravel()]
    orders += [rng.integers(0, 80, 50), np.flatnonzero(rng.random(80) < 0.15)]
    for order in orders:
        batches = pipe.map([frames[number] for number in order], 6)
        assert_same_bits(np.concatenate([*map(values, batches)]), expected[list(order)])


def test_many_videos_and_many_threads_share_a_pipeline(pipe, monkeypatch):
    monkeypatch.setattr(reader, "MAX_CURSORS", 2)
    expected = maker.decoded(maker.clip(40))
    rows = list(zip(*(vispipe.frames(maker.clip(40), step=2) for _ in range(3)), strict=True))
    with ThreadPoolExecutor(4) as pool:
        for row, batch in zip(rows, pool.map(pipe, rows), strict=True):
            assert_same_bits(values(batch), expected[[frame.index for frame in row]])


@pytest.mark.parametrize(
    "settings",
    [{}, {"keyframes": 999}, {"container": "h264"}, {"tuning": "intra-refresh=1"}],
    ids=str,
)
def test_no_packet_is_decoded_again_for_each_batch(settings, pipe, fed):
    data = maker.clip(120, **{"keyframes": 50} | settings)
    expected = maker.decoded(data)
    # An entry at which decoding fails costs the packets from the one before it.
    most = 300 if "tuning" in settings else 120 + 5
    assert check(pipe, vispipe.frames(data), expected, 4) == (list(range(120)), None)
    assert len(fed) <= most
    fed.clear()
    frames = list(vispipe.frames(data))
    for first in range(0, 112, 2):  # windows that overlap
        assert_same_bits(values(pipe(frames[first : first + 9])), expected[first : first + 9])
    assert len(fed) <= most


def test_it_seeks_and_a_lone_call_decodes_nothing_ahead(pipe, fed):
    frames = list(vispipe.frames(maker.clip(120), start=2))
    fed.clear()
    pipe(frames[0])
    eventually(lambda: not is_decoding())
    assert fed[0] == 60
    assert len(fed) <= 8  # up to the second P-frame, before which the first is not shown


def test_a_second_stage_takes_the_frames_of_the_first(pipe, fed):
    data = maker.clip(120, keyframes=999)
    expected, kept = maker.decoded(data), []
    with vispipe.Pipeline(pixel_config(), "cpu") as second:
        for batch in pipe.map(vispipe.frames(data), 8):
            frame = batch.sources[5]
            crops = second([frame], boxes=[[[8, 4, 24, 36]]])
            assert_same_bits(values(crops), expected[[frame.index], 4:36, 8:24])
            kept.append(frame)
        assert len(fed) <= 121
        assert check(second, kept, expected, 2) == (list(range(5, 120, 8)), None)
        assert len(fed) <= 241


@pytest.mark.parametrize("in_flight", [3, 1], ids=["small frames", "large frames"])
def test_memory_is_bounded_whatever_is_kept(in_flight, build, monkeypatch):
    if in_flight == 1:
        monkeypatch.setattr(prefetch, "MAX_PREFETCHED_BYTES", 4 * 48 * 64)
    monkeypatch.setattr(reader, "THREAD_BYTES", 5 * 48 * 64 * 3 // 2)
    alive, counts, apply = weakref.WeakSet(), [], Conversion.apply

    def spy(conversion, frame):
        alive.add(planes := apply(conversion, frame))
        counts.append(len(alive))
        return planes

    monkeypatch.setattr(Conversion, "apply", spy)
    pipe = build(pixel_config(), threads=2)
    gc.disable()
    try:
        batches = list(pipe.map(vispipe.frames(maker.clip(120)), 4))
    finally:
        gc.enable()
    assert len([frame for batch in batches for frame in batch.sources]) == len(counts) == 120
    assert max(counts) <= in_flight * 4 + 10 + 2  # the batches, those ahead, and a thread's own
    pipe.close()
    assert not alive


def test_a_list_gives_any_run_of_its_frames(pipe, fed):
    data = maker.clip(120)
    chosen = FrameList(io.BytesIO(data), FrameChoice(start=1, step=2), "a.tar/b.mp4")
    assert (len(chosen), chosen.damage) == (45, None)
    assert chosen.indices.tolist() == list(range(30, 120, 2))
    assert chosen.times == pytest.approx(chosen.indices / 30)
    assert next(chosen.frames(20)).name == "a.tar/b.mp4/70"
    fed.clear()
    assert check(pipe, chosen.frames(16, 25), maker.decoded(data), 2)[0] == list(range(62, 80, 2))
    assert set(fed) <= set(range(60, 84))


def assert_ends(outcome, times, least):
    """Assert that the first frames came, and then an error with the time of the next one."""
    came, error = outcome
    assert came == list(range(len(came)))
    assert least <= len(came) < len(times)
    (time,) = re.findall(r"cannot be read from ([\d.]+) s on: the clip is damaged", str(error))
    assert times[len(came) - 1] < float(time) < times[len(came)] + 0.001


def damage_at(data, number):
    """Return an offset within a packet."""
    packet = maker.packets(data)[number]
    offsets = (data.find(packet[at : at + 12]) for at in range(len(packet) // 2, 0, -3))
    return next(offset for offset in offsets if offset > 0 and data.count(data[offset:][:12]) == 1)


# An MP4 whose index comes last has nothing left after a cut.
@pytest.mark.parametrize(
    "settings", [s for s in KINDS if {"container", "flags"} & {*s}][1:], ids=name
)
def test_a_cut_file_gives_the_frames_before_the_cut(settings, pipe, tmp_path):
    data = maker.clip(40, rate=25, **{"size": (96, 128)} | settings)
    (path := tmp_path / "cut").write_bytes(data[: damage_at(data, 24)])
    expected, times = maker.decoded(data), [frame.time for frame in vispipe.frames(data)]
    outcome = check(pipe, vispipe.frames(path), expected)
    # These have parts of some kilobytes, which here hold many frames and are kept or lost whole.
    assert_ends(outcome, times, 2 if settings.get("container") in ("vob", "asf", "ogg") else 18)
    assert str(outcome[1]).startswith(str(path))
    assert check(pipe, vispipe.frames(path, stop=times[2]), expected) == ([0, 1], None)


def test_a_download_that_stopped_gives_its_frames(pipe, tmp_path):
    data, path = maker.clip(60, rate=25), tmp_path / "a.mp4"
    with (
        maker.av.open(io.BytesIO(data)) as source,
        maker.av.open(path, "w", options={"movflags": "faststart"}) as output,
    ):
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in demux.packets(source.streams.video[0]):
            packet.stream = stream
            output.mux(packet)
    whole, expected = path.read_bytes(), maker.decoded(data)
    for number in (20, 36, 37, 38, 59):
        start = whole.index(maker.packets(data)[number])
        for end in (start, start + 9):
            outcome = check(pipe, vispipe.frames(whole[:end]), expected, 64)
            assert_ends(outcome, np.arange(60) / 25, number - 4)
    with pytest.raises(InputError, match=r"cannot be read from 2\.\d+ s on"):
        next(vispipe.frames(whole[:end], start=2.38))


def test_a_length_that_leads_past_the_end_is_no_cut(pipe):
    data = maker.clip(60, rate=25, container="flv")
    at = data.index(maker.packets(data)[30]) - 15  # the tag's length
    outcome = check(pipe, vispipe.frames(data[:at] + b"\x7f" + data[at + 1 :]), maker.decoded(data))
    assert_ends(outcome, np.arange(60) / 25, 26)


# A bare stream has no lengths, so there FFmpeg can take a picture's wrong bytes for right ones.
@pytest.mark.parametrize(
    ("settings", "harm"),
    [
        (settings, harm)
        for settings in KINDS[:7]
        for harm in ("wiped", "lost", "noise")
        if harm == "wiped" or settings != {"container": "h264"}
    ],
    ids=str,
)
def test_damage_in_the_middle_gives_no_wrong_frame(settings, harm, pipe):
    data = maker.clip(60, (96, 128), rate=25, **settings)
    expected, rng = maker.decoded(data), np.random.default_rng(0)
    for number in (24, 25, 29):  # a keyframe, and two pictures that B-frames come before
        at = damage_at(data, number)
        filling = {"wiped": bytes(400), "lost": b"", "noise": rng.bytes(400)}[harm]
        outcome = check(pipe, vispipe.frames(data[:at] + filling + data[at + 400 :]), expected)
        if harm == "lost" and settings == {"container": "mp4"}:  # its index is not where it was
            assert "damaged" in str(outcome[1])
        else:
            assert_ends(outcome, np.arange(60) / 25, 18)


@pytest.mark.parametrize("settings", [{}, {"codec": "av1"}, {"codec": "mpeg4"}], ids=str)
def test_a_bad_picture_ends_its_video_alone(settings, pipe):
    valid = maker.clip(120, (96, 128), **settings)
    packet = max(maker.packets(valid)[46:51], key=len)  # the fifth keyframe
    at, noise = valid.index(packet) + 100, np.random.default_rng(0).integers(1, 256, 300, np.uint8)
    data, expected = valid[:at] + noise.tobytes() + valid[at + 300 :], maker.decoded(valid)
    assert_ends(check(pipe, vispipe.frames(data), expected), np.arange(120) / 30, 42)
    frames = itertools.chain(vispipe.frames(data), vispipe.frames(valid, stop=0.1))
    batches = list(pipe.map(frames, 8, on_error="skip"))
    came = [frame.index for batch in batches for frame in batch.sources]
    errors = [error for batch in batches for error in batch.errors.values()]
    assert came == [*range(len(came) - 3), 0, 1, 2]
    assert 1 <= len(errors) <= 8
    assert errors[0].source == f"video/{len(came) - 3}"
    assert check(pipe, vispipe.frames(data, start=2.5), expected) == (list(range(75, 120)), None)


def test_a_file_that_changes_fails_its_frames(pipe, tmp_path):
    settings = {"codec": "raw", "container": "yuv4mpegpipe"}  # all its packets have one size
    (path := tmp_path / "a.y4m").write_bytes(maker.clip(**settings))
    frames = list(vispipe.frames(path))
    path.write_bytes(maker.clip(seed=1, **settings))
    os.utime(path, (0, 0))
    with pytest.raises(InputError, match="has changed"):
        pipe(frames[20])
    path.unlink()
    with pytest.raises(InputError, match="No such file"):
        pipe(frames[2])


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs Linux")
@pytest.mark.parametrize("ending", ["dropped", "interrupted", "paused"])
def test_no_thread_or_file_is_left(ending, pipe, tmp_path, monkeypatch, interrupt_main):
    (path := tmp_path / "a.mp4").write_bytes(maker.clip(120, keyframes=999))
    packets, frames_of, resume = [], demux.frames_of, threading.Event()

    def held_up(*arguments, **options):
        packets.append(None)
        if len(packets) == (8 if ending == "interrupted" else 30) and ending != "paused":
            if ending == "interrupted":
                interrupt_main()
            assert resume.wait(20)
        return frames_of(*arguments, **options)

    monkeypatch.setattr(demux, "frames_of", held_up)
    batches = pipe.map(vispipe.frames(path), 4)
    if ending == "interrupted":
        with pytest.raises(KeyboardInterrupt):
            next(batches)
    else:
        kept = next(batches).sources
        eventually(lambda: len(packets) >= 30)
    if ending == "dropped":
        del batches
    resume.set()
    eventually(lambda: not is_decoding())
    assert len(packets) <= (90 if ending == "paused" else 30)
    links = [os.path.realpath(entry.path) for entry in os.scandir("/proc/self/fd")]
    assert str(path.resolve()) not in links
    if ending == "dropped":
        assert_same_bits(values(pipe(kept)), maker.decoded(path.read_bytes())[:4])


def test_ctrl_c_ends_the_opening(interrupt_main):
    class Interrupting(io.BytesIO):
        reads = 0

        def read(self, count):
            self.reads += 1
            if self.reads == 2:  # the first that FFmpeg asks for
                interrupt_main()
            return super().read(count)

    threads = threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        list(vispipe.frames(Interrupting(maker.clip(container="matroska"))))
    eventually(lambda: threading.active_count() <= threads)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"start": -1}, "start must be 0 or more seconds, not -1"),
        ({"stop": float("nan")}, "stop must be"),
        ({"start": "1:30"}, "start must be"),
        ({"start": 3, "stop": 2}, "comes before start"),
        ({"step": 0}, "step must be a whole number"),
        ({"step": 0.5}, "step must be a whole number"),
        ({"step": True}, "step must be a whole number"),
        ({"fps": 0}, "fps must be a positive number"),
        ({"fps": float("inf")}, "fps must be a positive number"),
        ({"step": 2, "fps": 1}, "not both"),
    ],
)
def test_bad_arguments_fail_at_once(arguments, message):
    with pytest.raises(ConfigError, match=message):
        vispipe.frames("a.mp4", **arguments)


def test_what_is_no_video_has_its_cause(tmp_path, monkeypatch):
    read_end, write_end = os.pipe()
    with open(read_end, "rb") as stream, open(write_end, "w") as text:
        for source, cause in [
            (tmp_path / "absent.mp4", r"absent.mp4: No such file"),
            (tmp_path, "directory"),
            ("https://example.com/a.mp4", "it is a URL"),
            (b"words", "video: it is damaged, or not in one of these containers"),
            (maker.sound_only(), "no video stream"),
            (0, "a path, bytes or a seekable binary file, not int"),
            (["a.mp4"], "not list"),
            (stream, "must be open and seekable"),
            (text, "open as text"),
        ]:
            with pytest.raises(InputError, match=cause):
                list(vispipe.frames(source))
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(InputError, match=r"install the extra \[video\]"):
        vispipe.frames("a.mp4")
