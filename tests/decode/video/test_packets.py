"""What the native core reads in a packet's headers, against FFmpeg and on random bytes."""

import io

import numpy as np
import pytest
from support import video_maker as maker
from support.video_maker import av

from vispipe.base import _native
from vispipe.config.model import Input
from vispipe.decode.video.clips import open_clip


@pytest.mark.parametrize("settings", [{}, {"container": "mpegts"}, {"codec": "hevc"}], ids=str)
def test_the_dispensable_packets_are_those_that_ffmpeg_skips(settings):
    data = maker.clip(**settings)
    with av.open(io.BytesIO(data)) as container:
        container.streams.video[0].codec_context.skip_frame = "NONREF"
        kept = [frame.pts for frame in container.decode(video=0)]
    packets = open_clip(data, Input()).packets
    assert sorted(packets.times[~packets.dispensable()]) == kept
    assert len(kept) < 25
    assert np.array_equal(packets.have(_native.PACKET_FRESH), packets.is_key)


@pytest.mark.parametrize(
    ("settings", "is_usual"),
    [
        ({"tuning": "cqm=jvt:8x8dct=1"}, True),
        ({"tuning": "cqm4=" + ",".join(map(str, range(9, 41, 2)))}, True),
        ({"tuning": "bframes=0:cabac=0:8x8dct=0:weightp=0"}, True),
        ({"codec": "vp9"}, True),
        ({"tuning": "interlaced=1"}, False),
        ({"tuning": "fake-interlaced=1"}, False),
        ({"tuning": "qp=0"}, False),
        ({"codec": "vp9", "pixels": "yuv444p"}, False),
    ],
    ids=str,
)
def test_only_usual_streams_have_a_format(settings, is_usual):
    clip = open_clip(maker.clip(6, **settings), Input())
    assert clip.packets.have(_native.PACKET_BROKEN).sum() == 0
    assert (clip.format is not None) == is_usual


def test_a_picture_with_wiped_bytes_or_a_wrong_length_is_broken():
    packet = maker.packets(maker.clip())[1]
    wiped, longer = packet[:20] + bytes(3) + b"\7" + packet[24:], packet[:-1]
    all_traits = [
        _native.inspect_packet(variant, "h264", 4)[0] for variant in (packet, wiped, longer)
    ]
    assert [bool(traits & _native.PACKET_BROKEN) for traits in all_traits] == [False, True, True]


@pytest.mark.parametrize(
    ("codec", "container", "prefix"),
    [
        ("h264", "mp4", 4),
        ("h264", "mpegts", 0),
        ("hevc", "mpegts", 0),
        ("vp9", "webm", 0),
        ("mpeg4", "avi", 0),
        ("mpeg2", "mpegts", 0),
    ],
)
def test_any_bytes_are_safe(codec, container, prefix):
    rng, alphabet = np.random.default_rng(0), np.array([0, 0, 0, 1, 3, 0x67, 0xC1, 0xFF], np.uint8)
    packets = maker.packets(maker.clip(6, codec=codec, container=container))
    for turn in range(1500):
        data = np.frombuffer(packets[turn % 3], np.uint8)[: rng.integers(1, 80)].copy()
        data[rng.integers(-len(data), 0, 4)] = rng.choice(alphabet, 4)
        traits, header = _native.inspect_packet(data.tobytes(), codec, prefix)
        assert 0 <= traits < 8 * _native.PACKET_LAYER
        assert codec == "vp9" or len(header) <= len(data)
