"""Decodes segments of clips on the GPU's video engines, through PyNvVideoCodec.

Its own demuxer is never used, so the containers, the frames' numbers and the packets are those of
the CPU's way. Whatever it cannot do exactly is left to PyAV, whose threads also work beside it.
"""

import itertools
import math
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager, suppress
from functools import cache, partial
from operator import attrgetter
from typing import Any

import numpy as np

from vispipe.backends.cuda.driver import Driver, Memory
from vispipe.backends.cuda.memory import MemoryBudget
from vispipe.backends.limits import CONCURRENT_CALLS
from vispipe.base import _native
from vispipe.base.errors import DeviceError, InputError
from vispipe.base.threads import Workers, checkpoint
from vispipe.decode.video import demux, frames, segments
from vispipe.decode.video.clips import Clip, Format
from vispipe.decode.video.cursor import ENGINE_CORES
from vispipe.decode.video.segments import DecodeTask, Segment
from vispipe.decode.video.streaming import Picture
from vispipe.inputs import planes
from vispipe.inputs.arrays import DeviceArray, dense_strides
from vispipe.inputs.items import Content
from vispipe.inputs.planes import Planes

# The codecs whose standards fix every bit, and whose changes of size the packets show.
CODECS = {"h264": "H264", "hevc": "HEVC", "vp9": "VP9"}
# Opening and closing a session takes 0.1 s, in which a few cores decode so many pixels.
SESSION_PIXELS = 1 << 27
# Freeing memory waits for the whole device, so the frames of a long video share blocks.
_BLOCK_BYTES = 1 << 26
Queue = list[DecodeTask]  # in ascending order of their pixels
_PIXELS = attrgetter("pixels")


@cache
def library() -> Any:
    """Return PyNvVideoCodec, or None if it or the driver's video libraries are missing."""
    try:
        import PyNvVideoCodec
    except (ImportError, OSError, RuntimeError):
        return None
    return PyNvVideoCodec


class _Refused(Exception):
    """The GPU does not decode this format, or gives pictures of another size."""


class _Session:
    """A hardware decoder for one format. Given another size, it would rescale and not say so."""

    def __init__(self, driver: Driver, format: Format) -> None:
        self.format = format
        self._driver = driver
        self._stream = driver.new_stream()
        self._decoder = library().CreateDecoder(
            gpuid=driver.index,
            codec=getattr(library().cudaVideoCodec, CODECS[format.codec]),
            cudacontext=driver.context,
            cudastream=self._stream.ptr,
            usedevicememory=True,
        )

    def decode(self, task: DecodeTask, memory: Memory) -> dict[int, Content] | None:
        """Return a task's frames in this memory, or None if others came than were expected."""
        decoded: dict[int, Content] = {}
        clip = task.clip
        try:
            with demux.video_stream(clip.source, math.prod(self.format.size)) as (stream, _):
                for segment in task.segments:
                    ranks = []
                    wanted = segment.indices_by_rank()
                    for rank, picture in self._pictures(stream, clip, segment):
                        ranks.append(rank)
                        if rank in wanted and wanted[rank] not in decoded:
                            decoded[wanted[rank]] = self._copy(picture, clip, memory, len(decoded))
                    if ranks != segment.expected():
                        return None
        finally:
            self._stream.synchronize()
        return decoded

    def stream(
        self, stream: Any, clip: Clip, segment: Segment, budget: MemoryBudget, block_bytes: int
    ) -> Iterator[Picture]:
        """Yield a segment's pictures as they come. The wanted ones share blocks of this size."""
        size = _frame_bytes(self.format)
        block_frames = max(block_bytes // size, 1)
        count = 0  # of the wanted pictures so far
        memory = Memory(0, 0, None)  # the latest block

        def kept(picture: Any) -> Callable[[], Content]:
            nonlocal count, memory
            if count % block_frames == 0:
                memory = budget.allocate(size * min(block_frames, len(segment.wanted) - count))
            frame = self._copy(picture, clip, memory, count % block_frames)
            count += 1
            self._stream.synchronize()
            return lambda: frame

        for rank, picture in self._pictures(stream, clip, segment):
            checkpoint()
            yield Picture(rank, partial(kept, picture))

    def _pictures(self, stream: Any, clip: Clip, segment: Segment) -> Iterator[tuple[int, Any]]:
        """Yield each picture with its rank. Its memory is reused once the next packet is fed."""
        convert = demux.self_contained(stream)
        stored = segments.packets_of(stream, clip, segment)
        height, width = self.format.size
        layout = height * 3 // 2, width, _frame_bytes(self.format)
        packets = itertools.chain.from_iterable(map(convert, stored))
        for packet in demux.with_end(packets):
            data = library().PacketData()
            if packet is None:  # the end, which flushes the decoder
                data.bsl_data = 0
                data.bsl = 0
                data.pts = 0
            else:
                data.bsl_data = packet.buffer_ptr
                data.bsl = packet.size
                data.pts = packet.pts + 1  # zero stands for no time
            for picture in self._decoder.Decode(data):
                rank = picture.getPTS() - 1
                if rank >= segment.ranks[0]:
                    if (*picture.shape, picture.framesize()) != layout:
                        raise _Refused
                    yield rank, picture

    def _copy(self, picture: Any, clip: Clip, memory: Memory, place: int) -> Planes:
        """Queue a picture's copy to a place in some memory, as NV12: u8 [height * 3 / 2, width]."""
        size = _frame_bytes(self.format)
        address = memory.address + place * size
        self._driver.copy(address, picture.GetPtrToPlane(0), size, self._stream)
        height, width = self.format.size
        colours = self.format.colours
        shape = height * 3 // 2, width
        dtype = np.dtype(np.uint8)
        owner = self._driver.array(address, shape, dtype, memory)
        data = DeviceArray(address, shape, dense_strides(shape, dtype.itemsize), dtype, owner)
        return planes.turned(Planes(data, "nv12", **colours._asdict()), clip.conversion.turn)


def _frame_bytes(format: Format) -> int:
    return math.prod(format.size) * 3 // 2


def _task_bytes(task: DecodeTask) -> int:
    assert task.clip.format
    return _frame_bytes(task.clip.format) * sum(len(segment.wanted) for segment in task.segments)


class Nvdec:
    """A GPU's video engines, with the sessions that one pipeline keeps open on them."""

    def __init__(
        self, driver: Driver, budget: MemoryBudget, cap: int | None, workers: Workers
    ) -> None:
        self._driver = driver
        self._budget = budget
        self._cap = cap
        self._workers = workers
        self._engines: int | None = None
        self._idle: list[_Session] = []
        self._refused: deque[Format] = deque(maxlen=64)
        self._lock = threading.Lock()
        # The frames of long videos, in batches or ahead of them, leave most of a cap to the rest.
        self._streamed = MemoryBudget(budget.allocate, cap and cap // 4, "frames", lambda: None)

    def work(self, shares: Iterable[list[DecodeTask]]) -> None:
        """Do each clip's tasks, on the engines and the CPU. Some may be left."""
        queues = defaultdict[Format | None, Queue](list)
        others: Queue = []  # the tasks that only the CPU does
        fed: set[Format] = set()  # the formats that an engine works on
        free_bytes = self._frame_budget()
        feeders = cache(lambda: Workers(self._count()))
        futures: list[Future[None]] = []
        try:
            for tasks in filter(None, shares):
                format = tasks[0].clip.format
                queue = queues[format]
                for task in tasks:
                    if self._suits(task) and _task_bytes(task) <= free_bytes:
                        free_bytes -= _task_bytes(task)
                        queue.append(task)
                    else:
                        others.append(task)
                queue.sort(key=_PIXELS)
                least_sessions = 1 if format in fed else 0
                for _ in range(max(self._sessions_for(queue), least_sessions)):
                    assert format
                    fed.add(format)
                    futures.append(feeders().submit(self._feed, format, queue))
            if fed:
                for format in queues.keys() - fed:
                    others += queues.pop(format)
                others.sort(key=_PIXELS)
                engines = min(len(futures), self._count())
                help = partial(_help, others, list(queues.values()), engines)
                # A feeder needs little of a core, but if it has to wait, its engine stands still.
                futures += [
                    self._workers.submit(help) for _ in range(self._workers.count - engines)
                ]
            for future in futures:
                future.result()
        finally:
            for queue in (others, *queues.values()):
                queue.clear()
            if fed:
                feeders().close()

    def active(self) -> AbstractContextManager[None]:
        return self._driver.active()

    def count_for(self, clip: Clip, start: int) -> int:
        """Return how many engines could decode a clip from this packet, if it repays a session."""
        is_long = len(clip.packets.times) * math.prod(clip.stored_size) >= SESSION_PIXELS
        return self._count() if is_long and self._takes(clip, [start]) else 0

    def free_bytes(self) -> int:
        """Return how many bytes of frames may wait on the GPU for their batches."""
        return self._frame_budget() // 2

    def pictures(self, stream: Any, clip: Clip, segment: Segment) -> Iterator[Picture]:
        """Yield a segment's pictures from an engine, or raise InputError to leave it to PyAV."""
        format = clip.format
        assert format
        block_bytes = min(_BLOCK_BYTES, self._cap // 64) if self._cap else _BLOCK_BYTES
        try:
            session = self._take(format) or _Session(self._driver, format)
            yield from session.stream(stream, clip, segment, self._streamed, block_bytes)
        except (InputError, DeviceError, MemoryError, CancelledError, demux.pyav().FFmpegError):
            raise
        except Exception:  # its errors have no base class
            self._refused.append(format)
            raise InputError("the GPU does not decode it") from None
        self._keep(session)

    def close(self) -> None:
        with self._lock:
            self._idle.clear()

    def _count(self) -> int:
        """Return the number of the GPU's engines, which may be none."""
        if self._engines is None:
            self._engines = 0
            nvc = library()
            with suppress(Exception):  # it has no base class for its errors
                codec = nvc.cudaVideoCodec.H264
                chroma = getattr(nvc.cudaVideoChromaFormat, "420")
                caps = nvc.GetDecoderCaps(self._driver.index, codec, chroma, 8)
                self._engines = caps["num_decoder_engines"] if caps["supported"] else 0
        return self._engines

    def _frame_budget(self) -> int:
        """Return how many bytes of frames one batch may keep on the GPU."""
        with self._driver.active():
            free_bytes = self._driver.free_bytes() // 2
        return min(free_bytes, self._cap // (2 * CONCURRENT_CALLS)) if self._cap else free_bytes

    def _suits(self, task: DecodeTask) -> bool:
        return self._takes(task.clip, [segment.start for segment in task.segments])

    def _takes(self, clip: Clip, starts: list[int]) -> bool:
        """Return whether the engines decode a clip exactly from each of these packets."""
        format = clip.format
        return (
            format is not None
            and format.codec in CODECS
            and not any(side % 2 for side in format.size)
            and format not in self._refused
            and all(clip.packets.traits[start] & _native.PACKET_FRESH for start in starts)
        )

    def _sessions_for(self, queue: Queue) -> int:
        worth = min(sum(task.pixels for task in queue) // SESSION_PIXELS, len(queue))
        return min(worth, self._count()) if worth else 0

    def _feed(self, format: Format, queue: Queue) -> None:
        """Keep one engine busy. After any surprise its session goes, and PyAV has the task."""
        with self._driver.active():
            session = self._take(format)
            for task in _drained(queue):
                try:
                    if session is None:
                        session = _Session(self._driver, format)
                    # Freeing this waits for the device, so it outlasts the kernels that read it.
                    task.frames = session.decode(task, self._budget.allocate(_task_bytes(task)))
                except (InputError, DeviceError, MemoryError):
                    pass
                except Exception:  # its errors have no base class
                    self._refused.append(format)
                    return
                if task.frames is None:
                    session = None
            if session:
                self._keep(session)

    def _keep(self, session: _Session) -> None:
        with self._lock:
            self._idle.append(session)
            del self._idle[: -self._count()]

    def _take(self, format: Format) -> _Session | None:
        with self._lock:
            for index, session in enumerate(self._idle):
                if session.format == format:
                    return self._idle.pop(index)
        return None


def _drained(queue: Queue) -> Iterator[DecodeTask]:
    """Yield the tasks of a queue from which other threads take too, the largest first."""
    with suppress(IndexError):
        while True:
            yield queue.pop()


def _help(cpu_tasks: Queue, shared: list[Queue], engines: int) -> None:
    """Do the CPU's tasks, and then the engines' smallest while they would not be done sooner."""
    for task in _drained(cpu_tasks):
        frames.work(task)
    while sum(map(len, shared)) > engines * ENGINE_CORES:
        with suppress(IndexError):
            task = max(shared, key=len).pop(0)
            frames.work(task)
