"""Decodes chosen frames of clips with PyAV."""

from collections.abc import Sequence

from vispipe.base.errors import InputError, attempt
from vispipe.base.threads import Workers
from vispipe.decode import demux, orientation
from vispipe.decode.clips import Clip
from vispipe.decode.inputs import Content

Picks = Sequence[Sequence[int]]
Frames = list[list[Content] | InputError]


def decode(clips: Sequence[Clip], picks: Picks, workers: Workers) -> Frames:
    """Return each clip's frames at some ascending indices, or its error."""
    return workers.map(lambda i: attempt(_frames, clips[i], picks[i]), range(len(clips)))


def _frames(clip: Clip, picks: Sequence[int]) -> list[Content]:
    found, wanted = dict[int, Content](), set(picks)
    height, width = clip.stored_size
    with demux.file_of(clip.source) as file, demux.video_stream(file, height * width) as stream:
        for index, frame in enumerate(stream.container.decode(stream)):
            if frame.is_corrupt:
                raise demux.damaged(f"frame {index:,} has errors")
            if (frame.height, frame.width) != clip.stored_size:
                raise InputError("its frames change size")
            if index in wanted:
                found[index] = orientation.upright(frame.to_ndarray(format="rgb24"), clip.turn)
            if len(found) == len(wanted):
                return [found[index] for index in picks]
    raise demux.damaged("some frames are missing")
