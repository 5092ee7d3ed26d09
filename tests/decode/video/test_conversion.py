"""How a clip's frames are shown: by the display matrix, and with HDR mapped to sRGB."""

import io

import numpy as np
import pytest
from support import assert_same_bits, on_cpu, pixel_config, values
from support import video_maker as maker
from support.video_maker import av

from vispipe.decode.video import tone_map

VIDEO = pixel_config() | {"input": {"kind": "video"}}
SIGNS = [(1, 1), (1, -1), (-1, 1), (-1, -1)]
MATRICES = [(x, 0, 0, y) for x, y in SIGNS] + [(0, x, y, 0) for x, y in SIGNS]
# From BT.2087.
TO_BT2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]


def shown(frames, a, b, c, d):
    """Put each pixel where a matrix of signs says."""
    y, x = np.indices(frames.shape[1:3])
    columns, rows = a * x + c * y, b * x + d * y
    result = np.empty((len(frames), np.ptp(rows) + 1, np.ptp(columns) + 1, 3), np.uint8)
    result[:, rows - rows.min(), columns - columns.min()] = frames
    return result


@pytest.mark.parametrize("pixels", ["yuv420p", "yuv444p"])
def test_all_eight_orientations(build, pixels):
    pipe, data = build(VIDEO), maker.clip(2, (46, 62), pixels=pixels)
    for matrix in MATRICES:
        expected = shown(maker.decoded(data), *matrix)
        assert_same_bits(values(pipe([maker.with_matrix(data, *matrix)])), expected, matrix)


@pytest.mark.parametrize(
    ("matrix", "nearest"),
    [
        ((-2, 0, 0, 0.5), (-1, 0, 0, 1)),
        ((0, 0.25, -3, 0), (0, 1, -1, 0)),
        ((0.17, 0.98, 0.98, -0.17), (0, 1, 1, 0)),
        ((0, 0, 0, 0), (1, 0, 0, 1)),
        ((-1, 0, 0, 0), (1, 0, 0, 1)),
    ],
    ids=str,
)
def test_any_other_matrix_gives_the_nearest(matrix, nearest):
    data = maker.clip(2)
    expected = shown(maker.decoded(data), *nearest)
    assert_same_bits(on_cpu(VIDEO, [maker.with_matrix(data, *matrix)]), expected)


def test_matroska_and_the_stream_itself_may_carry_the_matrix():
    plain = maker.clip(2, container="mpegts")
    in_matroska = maker.remuxed(maker.with_matrix(maker.clip(2), -1, 0, 0, 1), "matroska", list)
    # An SEI message of H.264 whose only flag that is set is that of a horizontal flip.
    message = b"\0\0\0\1\x06\x2f\x03\x40\x00\x09\x80"
    first, *others = maker.packets(plain)
    at = first.index(b"\0\0\1\x65")
    in_stream = b"".join([first[:at], message, first[at:], *others])
    for data in in_matroska, in_stream:
        assert_same_bits(on_cpu(VIDEO, [data]), maker.decoded(plain)[:, :, ::-1])


def signal_of(light, transfer):
    """Return the 16-bit signal in BT.2020 of linear BT.709 light, whose white is 1."""
    light = light @ np.transpose(TO_BT2020)
    if transfer == tone_map.PQ:
        power = (light * 0.0203) ** 0.1593017578125
        signal = ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    else:
        scene = 12 * 0.26496 * light
        bright = 0.17883277 * np.log(np.maximum(scene, 1) - 0.28466892) + 0.55991073
        signal = np.where(scene < 1, np.sqrt(scene) / 2, bright)
    return np.rint(65535 * signal).astype(np.uint16)


def linear(levels):
    value = levels / 255
    return np.where(value < 0.04045, value / 12.92, ((value + 0.055) / 1.055) ** 2.4)


@pytest.mark.parametrize("transfer", [tone_map.PQ, tone_map.HLG])
def test_colours_within_sdr_stay_and_highlights_roll_off(transfer):
    levels = np.random.default_rng(0).integers(0, 216, (64, 64, 3))
    mapped = tone_map.to_srgb(signal_of(linear(levels), transfer), transfer, 9)
    assert np.abs(mapped - levels).max() <= 1
    greys = np.array([0.8, 1, 1.5, 2, 3.7])[None, :, None].repeat(3, 2)
    mapped = tone_map.to_srgb(signal_of(greys, transfer), transfer, 9)[0].astype(int)
    assert (np.diff(mapped, axis=0) > 0).all()
    assert mapped[1].tolist() == [237] * 3
    red, green, blue = linear(
        tone_map.to_srgb(signal_of(greys * (1, 0.5, 0.1), transfer), transfer, 9)[0, -1]
    )
    assert (green / red, blue / red) == pytest.approx((0.5, 0.1), abs=0.01)


def hdr_clip(picture, transfer):
    frame = av.VideoFrame.from_ndarray(signal_of(linear(picture), transfer), "rgb48le")
    frame = frame.reformat(format="yuv420p10le", dst_colorspace="bt2020", dst_color_range=1)
    with av.open(file := io.BytesIO(), "w", "matroska") as output:
        stream = output.add_stream("ffv1", 25, width=frame.width, height=frame.height)
        context = stream.codec_context
        context.pix_fmt, context.color_range = "yuv420p10le", 1
        context.colorspace, context.color_primaries, context.color_trc = 9, 9, transfer
        output.mux(stream.encode(frame) + stream.encode())
    return file.getvalue()


@pytest.mark.parametrize("transfer", [tone_map.PQ, tone_map.HLG])
def test_an_hdr_clip_is_mapped_unless_it_is_kept(build, transfer):
    colours = np.random.default_rng(1).integers(30, 216, (4, 4, 3))
    data = hdr_clip(colours.repeat(16, 0).repeat(16, 1), transfer)
    assert np.abs(values(build(VIDEO)([data]))[0, 8::16, 8::16] - colours).max() <= 5
    keeping = build(VIDEO | {"input": {"kind": "video", "hdr": "keep"}})
    assert_same_bits(values(keeping([data])), maker.decoded(data))
