"""Gives one pipeline the pixels of the inputs that are frames of videos, in bounded memory."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Sequence

from vispipe.base.errors import InputError
from vispipe.decode.video.chosen import Video
from vispipe.decode.video.cursor import Cursor, Engines
from vispipe.inputs.items import Content
from vispipe.inputs.video import FrameReference

MAX_CURSORS = 16  # and one is closed once so many batches have gone by without it
# Decoders work side by side only on different groups of pictures, so each needs memory ahead.
THREAD_BYTES = 128 << 20
ENGINE_BYTES = 640 << 20
MAX_HOST_BYTES = 2 << 30
MAX_DEVICE_BYTES = 4 << 30
_THREAD_FRAMES = 128  # small frames would not need all those bytes
_ENGINE_FRAMES = 256
_GROWTH = 8  # frames ahead for each that a cursor has served, so a lone call decodes none in vain
_Frames = dict[int, Content]  # by their numbers


class FrameReader:
    """The cursors that a pipeline has open. Any number of threads may share it."""

    def __init__(self, threads: int, device: str = "cpu", engines: Engines | None = None) -> None:
        self._threads = threads
        self._device = device
        self._engines = engines
        self._host_bytes = min(threads * THREAD_BYTES, MAX_HOST_BYTES)
        self._lock = threading.Lock()
        self._batches = 0  # of those that had frames to decode
        self._cursors: dict[Cursor, int] = {}  # each with the last batch that it served, in order
        self._latest: list[Content] = []  # kept, since the next batch may overlap this one

    def decoded(self, contents: Sequence[Content]) -> list[Content]:
        """Return the contents with each reference replaced by its frame, or by its error."""
        references = [content for content in contents if type(content) is FrameReference]
        frames = defaultdict[Video, _Frames](dict)
        missing = defaultdict[Video, set[int]](set)
        for reference in references:
            video, number = reference.video, reference.number
            if video.end and number >= video.end[0]:
                frames[video][number] = video.end[1]
            elif (frame := video.decoded.get((self._device, number))) is not None:
                frames[video][number] = frame
            else:
                missing[video].add(number)
        self._latest = []
        requests = ((video, sorted(numbers)) for video, numbers in missing.items())
        while group := dict(itertools.islice(requests, MAX_CURSORS)):
            for video, new_frames in self._read(group).items():
                frames[video] |= new_frames
        most = self._host_bytes // max(video.clip.frame_bytes for video in frames)
        self._latest = [frames[x.video][x.number] for x in references[::-1][:most]]
        return [frames[x.video][x.number] if type(x) is FrameReference else x for x in contents]

    def close(self) -> None:
        self._latest = []
        for cursor in list(self._cursors):
            cursor.close()

    def _read(self, requests: dict[Video, list[int]]) -> dict[Video, _Frames]:
        """Decode some ascending numbers of each video, with all the videos side by side."""
        cursors: list[Cursor] = []
        try:
            with self._lock:
                self._batches += 1
                for video, numbers in requests.items():
                    cursors.append(self._cursor_at(video, numbers[0]))
                self._close_stale()
            for cursor, numbers in zip(cursors, requests.values(), strict=True):
                cursor.request(numbers, self._frames_ahead(cursor, numbers[-1]))
            frames = {cursor.video: cursor.result() for cursor in cursors}
        except BaseException:
            for cursor in cursors:
                cursor.close()
            raise
        finally:
            for cursor in cursors:
                cursor.release()
        for video, by_number in frames.items():
            for number, frame in by_number.items():
                if not isinstance(frame, InputError):
                    video.decoded[self._device, number] = frame
        return frames

    def _cursor_at(self, video: Video, number: int) -> Cursor:
        """Take the free cursor that is nearest before a frame, or else a new one."""
        behind = [c for c in self._cursors if c.video is video and c.position <= number]
        behind.sort(key=lambda cursor: -cursor.position)
        cursor = next(filter(Cursor.acquire, behind), None)
        if cursor is None:
            cursor = Cursor(video, self._threads, self._engines)
        self._cursors.pop(cursor, None)
        self._cursors[cursor] = self._batches
        return cursor

    def _close_stale(self) -> None:
        open_cursors = [cursor for cursor in self._cursors if not cursor.is_closed]
        for age, cursor in enumerate(reversed(open_cursors)):
            if age >= MAX_CURSORS or self._batches - self._cursors[cursor] > MAX_CURSORS:
                cursor.close()
        self._cursors = {c: batch for c, batch in self._cursors.items() if not c.is_closed}

    def _frames_ahead(self, cursor: Cursor, number: int) -> int:
        """Return how many frames a cursor may decode beyond this one. Cursors share a budget."""
        budget = self._host_bytes
        most = self._threads * _THREAD_FRAMES
        if self._engines and cursor.served and (engines := cursor.engine_count(number)):
            budget = max(budget, min(engines * ENGINE_BYTES, MAX_DEVICE_BYTES))
            budget = min(budget, self._engines.free_bytes())
            most += engines * _ENGINE_FRAMES
        most = min(most, budget // cursor.video.clip.frame_bytes)
        return min(most // max(len(self._cursors), 1), _GROWTH * cursor.served)
