"""A stand-in for PyNvVideoCodec, with the habits that the real one showed on an H100.

It takes only bare streams, reuses its pictures' memory, hides damage, and keeps to its first size.
"""

import contextlib
import ctypes
from types import SimpleNamespace

import numpy as np
import pytest

av = pytest.importorskip("av")

cudaVideoCodec = SimpleNamespace(H264="h264", HEVC="hevc", VP9="vp9")
cudaVideoChromaFormat = SimpleNamespace(**{"420": 1})
PacketData = SimpleNamespace


def GetDecoderCaps(gpuid, codec, chromaformat, bitdepth):
    return {"supported": 1, "num_decoder_engines": 3}


class CreateDecoder:
    def __init__(self, gpuid, codec, cudacontext, cudastream, usedevicememory):
        self._context, self._size, self._lent = av.CodecContext.create(codec, "r"), None, []
        self._context.thread_count = 1

    def Decode(self, data):
        for memory in self._lent:
            memory[...] = 0xA5
        packet, frames = None, []
        if data.bsl:
            packet = av.Packet(ctypes.string_at(data.bsl_data, data.bsl))
            packet.pts = data.pts
        with contextlib.suppress(av.InvalidDataError):
            frames = self._context.decode(packet)
        if packet is None:
            self._context.flush_buffers()
        self._lent = [self._surface(frame) for frame in frames]
        return [_picture(*pair) for pair in zip(self._lent, frames, strict=True)]

    def _surface(self, frame):
        self._size = self._size or (frame.width, frame.height)
        if self._size[0] < 48:
            raise Exception("Resolution not supported on this GPU")
        y, u, v = (
            np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, : plane.width]
            for plane in frame.reformat(*self._size).planes
        )
        return np.concatenate([y, np.stack([u, v], -1).reshape(len(u), -1)])


def _picture(memory, frame):
    return SimpleNamespace(
        shape=memory.shape,
        framesize=lambda: memory.nbytes,
        getPTS=lambda: frame.pts,
        GetPtrToPlane=lambda plane: memory.ctypes.data,
    )
