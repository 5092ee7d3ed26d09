"""Encodes small clips with PyAV, and decodes them whole as an oracle."""

import contextlib
import functools
import io
import os
import struct
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest

av = pytest.importorskip("av")
os.environ.setdefault("SVT_LOG", "1")  # the encoder of AV1 then prints only errors

# For each codec: its encoder, and options that make it quick, quiet and repeatable. With AVX-512,
# the `mbtree` of x264 reads memory that it has not written.
ENCODERS = {
    "h264": ("libx264", {"preset": "veryfast", "x264-params": "scenecut=0:b-adapt=0:mbtree=0"}),
    "hevc": ("libx265", {"preset": "ultrafast", "x265-params": "log-level=none:pools=none"}),
    "vp8": ("libvpx", {"cpu-used": "8"}),
    "vp9": ("libvpx-vp9", {"cpu-used": "8"}),
    "av1": ("libsvtav1", {"preset": "12"}),
    "mpeg2": ("mpeg2video", {"bf": "2"}),
    "mpeg4": ("mpeg4", {"bf": "2"}),
    "mjpeg": ("mjpeg", {}),
    "ffv1": ("ffv1", {}),
    "mpeg1": ("mpeg1video", {}),
    "wmv2": ("wmv2", {}),
    "flv": ("flv", {}),
    "gif": ("gif", {}),
    "apng": ("apng", {}),
    "raw": ("rawvideo", {}),
}
MATRICES = {None: 2, "bt709": 1, "bt601": 6, "smpte240m": 7, "bt2020": 9}
# The settings and containers of clips that lose frames in different ways if their start is cut off.
TRIMMABLE = [
    ({"codec": "hevc"}, "mp4"),
    ({"codec": "hevc"}, "hevc"),
    ({"tuning": "open-gop=1"}, "matroska"),
    ({"tuning": "intra-refresh=1", "container": "mpegts"}, "mpegts"),
    ({"codec": "mpeg2"}, "mpegts"),
    ({"codec": "mpeg4", "container": "avi"}, "avi"),
    ({"codec": "vp9"}, "webm"),
]


def pictures(count, size=(48, 64), seed=0):
    """Return count x rows x columns x 3 of a drifting pattern, in which no two frames are alike."""
    height, width = size
    rng = np.random.default_rng(seed)
    coarse = rng.integers(0, 256, (height // 8 + 1, width // 8 + 1, 3), np.uint8)
    scene = coarse.repeat(8, 0).repeat(8, 1)
    frames = np.stack([np.roll(scene, (i, 2 * i), (0, 1))[:height, :width] for i in range(count)])
    frames[:, :8, :8] = rng.integers(0, 256, (count, 1, 1, 3))
    return frames


@functools.cache
def clip(count=30, size=(48, 64), seed=0, **settings):
    """Return the file of a clip with so many frames. The settings are those of `encode`."""
    return encode(pictures(count, size, seed), **settings)


@contextlib.contextmanager
def _keeping_the_scheduler():
    """As root, AV1's encoder leaves its caller a real-time priority, which starves all else."""
    if not hasattr(os, "sched_getscheduler"):
        yield
        return
    before = os.sched_getscheduler(0), os.sched_getparam(0)
    try:
        yield
    finally:
        os.sched_setscheduler(0, *before)


@_keeping_the_scheduler()
def encode(
    frames,
    rate=30,
    codec="h264",
    container="mp4",
    pixels="yuv420p",
    keyframes=12,
    matrix=None,
    full_range=False,
    rotation=0,
    times=None,
    skip=0,
    tuning="",
    flags=None,
    sound=False,
    piped=False,
):
    """Return the file of some RGB frames.

    `keyframes` is their interval, and `rotation` is in degrees against the clock. `times` gives
    each frame's time in frames, for a variable rate. An MP4's edit list hides the first `skip`.
    `tuning` adds to x264's or x265's parameters, and `flags` are an MP4's `movflags`. The muxer
    of a `piped` file cannot go back.
    """
    encoder, options = ENCODERS[codec]
    options = {k: f"{v}:{tuning}" if tuning and "params" in k else v for k, v in options.items()}
    file, rate = io.BytesIO(), Fraction(rate).limit_denominator(1001)
    target = SimpleNamespace(write=file.write) if piped else file
    with av.open(target, "w", container, {"movflags": flags} if flags else {}) as output:
        stream = output.add_stream(encoder, rate, options | {"g": str(keyframes), "threads": "1"})
        context = stream.codec_context
        context.height, context.width = frames[0].shape[:2]
        context.pix_fmt, context.colorspace = pixels, MATRICES[matrix]
        if full_range:
            context.color_range = 2
        if rotation:
            stream.set_display_rotation(rotation)
        if sound:
            _add_silence(output, len(frames) / rate)
        for picture, time in zip(frames, times or range(len(frames)), strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), "rgb24")
            frame = frame.reformat(format=pixels, threads=1)
            frame.pts, frame.time_base = time - skip, 1 / rate
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def sound_only():
    """Return an MP4 with no video stream."""
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as output:
        _add_silence(output, 0.2)
    return file.getvalue()


def decoded(data, rotate=True):
    """Return every frame of a clip in RGB, by PyAV's own decoding and conversion."""
    with av.open(io.BytesIO(data)) as container:
        return np.stack(
            [
                np.rot90(frame.to_ndarray(format="rgb24", threads=1), rotate * frame.rotation // 90)
                for frame in container.decode(video=0)
            ]
        )


def played(data):
    """Return every frame as `ffmpeg` would: past errors, and at the first one's size."""
    frames = []
    with av.open(io.BytesIO(data)) as container:
        stream = container.streams.best("video")
        stream.codec_context.thread_count = 1
        for packet in container.demux(stream):
            with contextlib.suppress(av.InvalidDataError):
                frames += packet.decode()
    size = frames[0].width, frames[0].height
    scaled = [frame.reformat(*size, interpolation="BICUBIC") for frame in frames]
    return np.stack([frame.to_ndarray(format="rgb24") for frame in scaled])


def remuxed(data, container, change):
    """Return a clip with the packets that `change` makes of the list of its own."""
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", container) as output:
        stream = output.add_stream_from_template(source.streams.video[0], True)
        for packet in change([packet for packet in source.demux(video=0) if packet.size]):
            packet.stream = stream
            output.mux(packet)
    return file.getvalue()


def with_matrix(data, a, b, c, d):
    """Return an MP4 whose track is shown with each (x, y) at (a x + c y, b x + d y)."""
    at = data.index(b"tkhd") + 44
    cells = [round(value * 65536) for value in (a, b, 0, c, d, 0, 0, 0, 1 << 14)]
    return data[:at] + struct.pack(">9i", *cells) + data[at + 36 :]


def packets(data):
    """Return the bytes of each video packet, in the order of decoding."""
    with av.open(io.BytesIO(data)) as container:
        return [bytes(packet) for packet in container.demux(video=0) if packet.size]


def joined(*clips, container="matroska"):
    """Return some MPEG-TS or WebM clips of 30 frames a second as one stream, unchanged."""
    file, frames = io.BytesIO(), 0
    with av.open(file, "w", container) as output:
        for data in clips:
            with av.open(io.BytesIO(data)) as source:
                template = source.streams.video[0]
                stream = (
                    output.streams[0] if frames else output.add_stream_from_template(template, True)
                )
                shift = round(Fraction(frames + 9, 30) / template.time_base) - template.start_time
                for packet in filter(lambda packet: packet.size, source.demux(template)):
                    packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                    packet.stream, frames = stream, frames + 1
                    output.mux(packet)
    return file.getvalue()


def _add_silence(output, seconds):
    stream = output.add_stream("aac", 8000, layout="mono")
    silence = np.zeros((1, int(8000 * seconds)), np.float32)
    frame = av.AudioFrame.from_ndarray(silence, "fltp", "mono")
    frame.sample_rate, frame.pts = 8000, 0
    output.mux(stream.encode(frame) + stream.encode())
