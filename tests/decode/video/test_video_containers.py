"""Whatever FFmpeg decodes whole has its frames, and what is cut or broken fails."""

import io

import numpy as np
import pytest
from PIL import Image
from support import PIXELS, assert_same_bits, encode
from support import video_maker as maker
from support.video_maker import av

import vispipe
from vispipe.decode.video.demux import looks_like_video

KINDS = [
    {"container": "gif", "codec": "gif", "pixels": "rgb8"},
    {"container": "apng", "codec": "apng", "pixels": "rgb24"},
    {"container": "avif", "codec": "av1", "size": (64, 64)},
    {"container": "mpeg", "codec": "mpeg1", "keyframes": 4},
    {"container": "vob", "codec": "mpeg2"},
    {"container": "asf", "codec": "wmv2"},
    {"container": "asf", "codec": "wmv2", "piped": True},
    {"container": "avi", "codec": "mpeg4", "piped": True},
    {"container": "ogg", "codec": "vp8"},
    {"container": "mxf", "codec": "mpeg2"},
    {"container": "nut", "codec": "ffv1"},
    {"container": "ivf", "codec": "vp9"},
    {"container": "yuv4mpegpipe", "codec": "raw", "size": (47, 63)},
    {"container": "h264"},
    {"container": "hevc", "codec": "hevc"},
    {"container": "mpeg2video", "codec": "mpeg2"},
]
UNMARKED = [
    {"container": "mjpeg", "codec": "mjpeg", "pixels": "yuvj420p"},
    {"container": "swf", "codec": "flv"},
]


def name(settings):
    return "-".join(map(str, settings.values()))


def run(data, **policy):
    config = {"stages": [], "input": {"kind": "video", **policy}, "output": PIXELS}
    return vispipe.Pipeline(config, "cpu")([data])


def check(data, expected=None):
    """Assert FFmpeg's count and frames under two samplings, and return the frames' times."""
    expected = maker.played(data) if expected is None else expected
    for sampling in ({"sampling": "middles", "frames": 3}, {}):
        batch = run(data, **sampling)
        assert batch.clips[0].total_frames == len(expected)
        assert_same_bits(batch["pixel_values"], expected[batch.clips[0].indices])
    return batch.clips[0].times


def ticks(count):
    return pytest.approx(np.arange(count) / 25, abs=1e-9)


@pytest.mark.parametrize("settings", KINDS + UNMARKED, ids=name)
def test_a_container_has_ffmpegs_frames(settings):
    data = maker.clip(rate=25, **settings)
    assert check(data) == ticks(30)
    assert run(data).clips[0].fps == pytest.approx(25)
    assert looks_like_video(data[:4096]) == (settings in KINDS)


@pytest.mark.parametrize("settings", KINDS, ids=name)
def test_a_cut_within_a_picture_fails(settings):
    data = maker.clip(rate=25, **settings)
    for packet in sorted(maker.packets(data), key=len)[-3:]:
        end = data.rfind(packet[len(packet) // 2 :][:24])
        with pytest.raises(vispipe.InputError, match="damaged"):
            run(data[: end if end > 0 else len(data) // 2 + 1])


def test_text_stills_and_sound_do_not_look_like_video():
    picture = np.full((64, 64, 3), ord("G"), np.uint8)
    heads = [encode(picture, kind) for kind in ("PNG", "JPEG", "GIF", "WEBP", "AVIF", "BMP", "PPM")]
    heads += [b"", b"G" * 4096, b"the ftyp box", b"FLV files", b"RIFF\0\0\0\0WAVEfmt "]
    assert not any(looks_like_video(head[:4096]) for head in heads)
    assert all(
        looks_like_video(maker.clip(container=container)[:4096])
        for container in ("mp4", "mov", "matroska", "flv", "mpegts")
    )


def test_a_gif_draws_on_its_earlier_frames_and_has_their_own_delays():
    frames = np.zeros((4, 16, 16, 3), np.uint8)
    for number in range(4):
        frames[number:, number, : 4 + number] = 60 * number + 50
    first, *others = map(Image.fromarray, frames)
    file = io.BytesIO()
    first.save(file, "GIF", save_all=True, append_images=others, duration=[100, 500, 40, 100])
    assert check(file.getvalue(), frames) == pytest.approx([0, 0.1, 0.6, 0.64])


def test_a_last_box_may_take_the_rest_of_its_file():
    data = maker.clip()
    at = data.index(b"moov") - 4
    check(data[:at] + bytes(4) + data[at + 4 :], maker.decoded(data))


@pytest.mark.parametrize("start", [4, 9, 12])
@pytest.mark.parametrize(("settings", "container"), maker.TRIMMABLE, ids=str)
def test_a_trimmed_start_loses_the_frames_that_ffmpeg_loses(settings, container, start):
    data = maker.remuxed(maker.clip(40, rate=25, **settings), container, lambda all: all[start:])
    times = check(data)
    assert container == "avi" or times == ticks(len(times))


def test_a_recording_may_begin_within_a_cell():
    data = maker.clip(40, container="mpegts")
    check(data[len(data) // 5 // 188 * 188 + 77 :])


@pytest.mark.parametrize("firsts", [(0, 14, 28), (0, 0, 0), (90_000, 50, 0)], ids=str)
@pytest.mark.parametrize(("codec", "container"), [("h264", "mpegts"), ("mpeg2", "vob")])
def test_joined_segments_run_on_whatever_their_clocks_say(codec, container, firsts):
    settings = {"rate": 25, "codec": codec, "container": container}
    parts = [
        maker.clip(14, seed=seed, times=range(first + 2, first + 16), **settings)
        for seed, first in enumerate(firsts)
    ]
    times = check(b"".join(parts), np.concatenate([*map(maker.decoded, parts)]))
    # MPEG-PS stores the times of only some frames, and FFmpeg guesses the others.
    assert times == pytest.approx(np.arange(42) / 25, abs=0.1 if container == "vob" else 1e-9)


def test_joined_segments_may_differ_in_size_and_format():
    kinds = [{}, {"size": (32, 48)}, {"pixels": "yuv444p"}]
    check(b"".join(maker.clip(6, container="mpegts", **kind) for kind in kinds))


def test_a_gap_in_a_stream_is_not_taken_for_a_join():
    data = maker.clip(container="mpegts")
    cells = [data[at : at + 188] for at in range(0, len(data), 188)]
    starts = [number for number, cell in enumerate(cells) if cell[1:3] == b"\x41\0"]
    tail_lost = cells[: starts[9]] + cells[starts[12] - 2 :]  # up to the next keyframe's tables
    with pytest.raises(vispipe.InputError, match="container is broken"):
        run(b"".join(tail_lost))
    late = maker.remuxed(data, "mpegts", lambda packets: packets[4:])
    with pytest.raises(vispipe.InputError, match="damaged"):
        run(data + late)


def test_hevc_that_is_cut_between_two_cells_of_a_picture_fails():
    data = maker.clip(codec="hevc", container="mpegts", size=(96, 128), keyframes=1)
    for end in range(len(data) - 5 * 188, len(data), 188):
        with pytest.raises(vispipe.InputError, match="damaged"):
            run(data[:end], frames=1)


@pytest.mark.parametrize(
    ("container", "codec"), [("ogg", "vp8"), ("asf", "wmv2"), ("vob", "mpeg2")]
)
def test_bytes_that_are_lost_in_the_middle_are_missed(container, codec):
    data = maker.clip(rate=25, container=container, codec=codec)
    at = len(data) // 2
    with pytest.raises(vispipe.InputError, match="damaged"):
        run(data[:at] + data[at + 100 :], frames=1)


def followed_by(packets, *contents):
    """Return some packets, and after them new ones that go on in time."""
    last, step = packets[-1], packets[-1].dts - packets[-2].dts
    added = [av.Packet(content) for content in contents]
    for number, packet in enumerate(added, 1):
        packet.time_base = last.time_base
        packet.pts = packet.dts = last.dts + number * step
    return packets + added


@pytest.mark.parametrize("count", [1, 3])
def test_an_avi_may_end_in_frames_that_are_not_coded(count):
    # A P picture with its time in five bits, whose flag says that nothing is coded.
    heads = [0b0101_00000_100_1111 | tick << 7 for tick in range(20, 20 + count)]
    uncoded = [b"\0\0\1\xb6" + head.to_bytes(2) for head in heads]
    whole = maker.clip(20, rate=25, codec="mpeg4", container="avi")
    data = maker.remuxed(whole, "avi", lambda packets: followed_by(packets, *uncoded))
    assert len(maker.packets(data)) == 20 + count
    check(data)


def test_a_packet_of_headers_is_no_frame():
    whole = maker.clip(tuning="bframes=0")
    data = maker.remuxed(whole, "mp4", lambda packets: followed_by(packets, b"\0\0\0\2\x09\xf0"))
    check(data, maker.decoded(whole))


def test_a_hidden_picture_of_vp8_is_no_frame():
    def hide(packets):
        content = bytes(packets[5])
        hidden = av.Packet(bytes([content[0] & ~0x10]) + content[1:])
        hidden.time_base, hidden.pts = packets[5].time_base, packets[5].pts
        return [*packets[:5], hidden, *packets[6:]]

    data = maker.remuxed(maker.clip(codec="vp8", container="webm"), "webm", hide)
    assert len(check(data)) == 29
