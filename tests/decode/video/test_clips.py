"""Opening clips: their counts and rates, what is refused, and what FFmpeg may touch."""

import os
import tracemalloc

import numpy as np
import pytest
from support import encode
from support import video_maker as maker
from support.servers import web_server

from vispipe import InputError
from vispipe.config.model import Input
from vispipe.decode.video import demux, packets
from vispipe.decode.video.clips import open_clip

CONTAINERS = [
    {"container": "mp4"},
    {"container": "mp4", "flags": "frag_keyframe+empty_moov"},
    {"container": "matroska", "sound": True},
    {"container": "mpegts"},
    {"container": "flv"},
    {"container": "avi"},
]


def opened(data, **policy):
    return open_clip(data, Input(**policy))


@pytest.mark.parametrize("settings", CONTAINERS, ids=str)
def test_the_count_the_rate_and_the_size(settings, tmp_path):
    (path := tmp_path / "clip.m3u8").write_bytes(data := maker.clip(rate=25, **settings))
    for clip in (opened(data), opened(path)):
        assert (clip.count, clip.size) == (30, (48, 64))
        assert (clip.rate, clip.duration) == pytest.approx((25, 1.2), rel=1e-12)


def test_a_variable_rate_is_the_count_over_the_time_that_the_frames_span():
    clip = opened(maker.clip(6, times=(0, 1, 2, 10, 11, 19), container="matroska", rate=10))
    assert (clip.count, clip.rate, clip.duration) == (6, 3, 2)


def test_frames_that_an_edit_list_hides_do_not_count():
    clip = opened(maker.clip(skip=5))
    assert (clip.count, clip.rate, len(maker.packets(maker.clip(skip=5)))) == (25, 30, 30)


def test_the_size_is_upright_unless_orientation_is_off():
    data = maker.clip(rotation=90)
    assert (opened(data).size, opened(data, orientation=False).size) == ((64, 48), (48, 64))


def test_a_name_that_is_not_utf8_and_a_trailer_do_no_harm():
    data = maker.clip().replace(b"VideoHandler", b"Vid\xe9oHandler")
    assert opened(data + b"\xff" * 4 + b"a phone's own data").count == 30


@pytest.mark.parametrize("settings", CONTAINERS, ids=str)
def test_a_cut_clip_is_refused(settings):
    data = maker.clip(rate=25, **settings)
    for length in np.random.default_rng(0).integers(0, len(data) - 200, 25).tolist():
        if length % 188:  # MPEG-TS states no length
            with pytest.raises(InputError, match=r"damaged|no video stream"):
                opened(data[:length])


def test_a_cut_is_seen_by_the_index_where_the_data_states_no_length(tmp_path):
    with maker.av.open(
        path := tmp_path / "a.mp4", "w", options={"movflags": "faststart"}
    ) as output:
        stream = output.add_stream("mjpeg", 30, width=16, height=16, pix_fmt="yuvj420p")
        for picture in maker.pictures(4, (16, 16)):
            output.mux(stream.encode(maker.av.VideoFrame.from_ndarray(picture, "rgb24")))
    data = bytearray(path.read_bytes())
    data[data.index(b"mdat") - 4 : data.index(b"mdat")] = bytes(4)
    assert opened(bytes(data)).count == 4
    with pytest.raises(InputError, match="3 of the 4 packets"):
        opened(bytes(data[: -len(maker.packets(bytes(data))[-1])]))


@pytest.mark.parametrize("settings", CONTAINERS, ids=str)
def test_a_hole_is_refused(settings):
    data = maker.clip(rate=25, **settings)
    at = data.index(maker.packets(data)[15][-12:-4])
    with pytest.raises(InputError, match="damaged"):
        opened(data[:at] + bytes(400) + data[at + 400 :])


def test_a_frame_that_the_demuxer_would_pass_over_is_missed():
    data = maker.clip(container="mpegts")
    starts = [at for at in range(0, len(data), 188) if data[at + 1 : at + 3] == b"\x41\0"]
    lost = data[: starts[14]] + data[starts[16] :]
    data = maker.clip(container="matroska")
    at = data.index(maker.packets(data)[15]) - 4
    for broken in (lost, data[:at] + b"\x85" + data[at + 1 :]):  # there is no track 5
        with pytest.raises(InputError, match="container is broken"):
            opened(broken)


def test_what_is_no_clip_has_its_cause(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for content, cause in [
        (maker.sound_only(), "no video stream"),
        (b"", "not in one of these containers: MP4"),
        (encode(maker.pictures(1)[0], "PNG"), "not in one of these containers"),
        (encode(maker.pictures(1)[0], "JPEG"), "not in one of these containers"),
        (tmp_path / "absent.mp4", "No such file"),
        (tmp_path / "pipe", "a pipe or a device"),
    ]:
        with pytest.raises(InputError, match=cause):
            opened(content)


def test_a_playlist_opens_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.ts").write_bytes(data := maker.clip(container="mpegts"))
    with web_server() as server:
        server.files["/a.ts"], url = data, f"{server.url}/a.ts"
        hls = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
        lists = {"a.m3u8": hls.format(url), "b.m3u8": hls.format("a.ts")}
        lists["a.ffconcat"] = "ffconcat version 1.0\nfile a.ts\n"
        for name, text in lists.items():
            (tmp_path / name).write_text(text)
            for content in (name, text.encode()):
                with pytest.raises(InputError, match="not in one of these containers"):
                    opened(content)
        for name in (url, "concat:a.ts|a.ts", "file:a.ts"):
            with pytest.raises(InputError, match="No such file"):
                opened(name)
        assert server.requests == []
    for name in ("b.m3u8", "a.ffconcat"):  # left to itself, FFmpeg follows them
        with maker.av.open(name) as container:
            assert len(list(container.decode(video=0))) == 30


def test_a_reference_in_a_movie_opens_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mov").write_bytes(data := maker.clip(container="mov"))
    # An alias names the file that has the samples, and the movie's own are wiped.
    path = b"/other.mov"
    fields = bytes(10) + bytes(28) + bytes(12) + b"\x09other.mov".ljust(64, b"\0") + bytes(16)
    fields += b"\0\1\0\1" + bytes(16) + b"\0\2" + len(path).to_bytes(2) + path + b"\xff\xff\0\0"
    alias = (12 + len(fields)).to_bytes(4) + b"alis" + bytes(4) + fields
    at, start = data.index(b"dref") + 12, data.index(b"mdat") + 4
    movie = bytearray(data[:at] + alias + data[at + 12 :])
    movie[start : data.index(b"moov") - 4] = bytes(data.index(b"moov") - 4 - start)
    for name in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        box = slice(movie.index(name) - 4, movie.index(name))
        movie[box] = (int.from_bytes(movie[box]) + len(alias) - 12).to_bytes(4)
    (tmp_path / "a.mov").write_bytes(movie)
    with maker.av.open("a.mov", options={"enable_drefs": "1"}) as container:
        assert len(list(container.decode(video=0))) == 30
    with pytest.raises(InputError, match="damaged"):
        opened("a.mov")


@pytest.mark.parametrize("container", ["mp4", "mpegts"])
def test_the_limits_come_before_any_decoding(container, monkeypatch):
    data = maker.clip(container=container)
    monkeypatch.setattr(demux, "shown", lambda packet: pytest.fail("it was decoded"))
    with pytest.raises(InputError, match=r"64x48 pixels exceed \[input\] max_pixels = 3,071"):
        opened(data, max_pixels=48 * 64 - 1)
    monkeypatch.setattr(packets, "MAX_FRAMES", 29)
    with pytest.raises(InputError, match="more than 29 frames"):
        opened(data)


def test_a_file_is_never_read_whole(tmp_path):
    with (path := tmp_path / "clip.mp4").open("wb") as file:
        file.write(maker.clip() + (1 << 26).to_bytes(4) + b"free")
        file.truncate(len(maker.clip()) + (1 << 26))
    tracemalloc.start()
    try:
        assert opened(path).count == 30
        assert tracemalloc.get_traced_memory()[1] < 1 << 22
    finally:
        tracemalloc.stop()
