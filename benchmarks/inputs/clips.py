"""Long clips for the benchmarks, made quickly: a few seconds are encoded, and then repeated."""

import functools
import io
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image

RATE = 30
KEYFRAME_SECONDS = 5
BITS_PER_PIXEL = 0.08  # 5 Mbit/s at 1080p, as video sites serve it
PHOTOGRAPH = Path(__file__).parents[2] / "sample_images" / "coffee.jpg"


def long_clip(seconds: int = 60, size: tuple[int, int] = (1080, 1920)) -> bytes:
    """Return an MP4 of H.264 with x264's usual B-frames. `size` is its height and width."""
    file, step = io.BytesIO(), RATE * KEYFRAME_SECONDS
    with av.open(file, "w", "mp4") as output:
        for first in range(0, seconds * RATE, step):
            with av.open(io.BytesIO(_scene(size))) as scene:
                source = scene.streams.video[0]
                if not first:
                    stream = output.add_stream_from_template(source)
                shift = int(Fraction(first, RATE) / source.time_base)
                for packet in scene.demux(source):
                    if packet.size:
                        packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                        packet.stream = stream
                        output.mux(packet)
    return file.getvalue()


@functools.cache
def _scene(size: tuple[int, int]) -> bytes:
    """Return one keyframe's worth of a pan across a photograph, with a camera's grain."""
    (height, width), count = size, RATE * KEYFRAME_SECONDS
    picture = Image.open(PHOTOGRAPH).resize((width + 4 * count, height + 2 * count))
    rng = np.random.default_rng(0)
    grainy = np.asarray(picture) + rng.integers(-6, 7, (picture.height, picture.width, 1))
    pixels = grainy.clip(0, 255).astype(np.uint8)
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as output:
        stream = output.add_stream("libx264", RATE, {"preset": "veryfast", "g": str(count)})
        context = stream.codec_context
        context.height, context.width, context.thread_type = height, width, "FRAME"
        context.bit_rate = int(BITS_PER_PIXEL * height * width * RATE)
        for i in range(count):
            view = np.ascontiguousarray(pixels[2 * i : 2 * i + height, 3 * i : 3 * i + width])
            output.mux(stream.encode(av.VideoFrame.from_ndarray(view, "rgb24")))
        output.mux(stream.encode())
    return file.getvalue()
