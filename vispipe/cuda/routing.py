"""Decides what the GPU does for an image of a given kind and size. The answers are cached."""

from functools import lru_cache
from typing import NamedTuple

from vispipe.cuda.jpeg import pack_frame
from vispipe.cuda.resample import Packed, pack
from vispipe.decode import jpeg, pillow, sources
from vispipe.dtypes import DType
from vispipe.errors import InputError
from vispipe.plan import Plan
from vispipe.views import Cut

_CACHED = 8192


class Work(NamedTuple):
    cut: Cut
    views: tuple[Packed, ...]
    scratch_bytes: int
    frame: bytes = b""  # for the JPEG decoder
    blocks: int = 0

    @property
    def is_crop(self) -> bool:
        return len(self.views) == 1 and self.views[0].parent is None and self.cut.views[0].is_crop


class Routing:
    def __init__(self, plan: Plan, max_scratch_bytes: int) -> None:
        self.plan, self.limit = plan, max_scratch_bytes
        self.jpeg = lru_cache(_CACHED)(self._jpeg)
        self.pixels = lru_cache(_CACHED)(self._pixels)

    def _jpeg(self, signature: jpeg.Signature | str) -> Work | str:
        """Or why the file goes to the CPU, which also words any error."""
        if isinstance(signature, str):
            return signature
        coding, header, turn = signature
        frame = jpeg.read_frame(header) if coding == "sequential" else coding
        if isinstance(frame, str):
            return frame
        try:
            pillow.check_size(frame.height, frame.width, self.plan.config.input)
            cut = self.plan.framing.cut(*(frame[1::-1] if turn > 4 else frame[:2]))
        except InputError:
            return "unusable size"
        _, views, for_views, _, _ = work_for(cut)
        window = views[0].window
        if len(views) > 1:
            tops, bottoms, lefts, rights = zip(*(view.window for view in views), strict=True)
            window = min(tops), max(bottoms), min(lefts), max(rights)
        record, blocks, scratch_bytes = pack_frame(frame, turn, window)
        return Work(cut, views, for_views + scratch_bytes, record, blocks)

    def _pixels(self, shape: tuple[int, ...], dtype: DType) -> Work:
        """Raises InputError for an array that cannot be used."""
        sources.check_pixels(shape, dtype, self.plan.config.input)
        return work_for(self.plan.cut(*shape[:2]))


def work_for(cut: Cut) -> Work:
    views = tuple(map(pack, cut.views))
    return Work(cut, views, sum([view.scratch_bytes for view in views]))
