"""Which requests are slow, by the times that the probe predicts from their headers."""

import math
from enum import Enum, auto
from functools import cached_property

from vispipe.backends.cpu.pixels import cpu_times, unpostponed
from vispipe.backends.interface import Postponed
from vispipe.base import _native
from vispipe.base.table import Table
from vispipe.decode.probe import native_policy
from vispipe.runtime.engine import Engine

# These are nanoseconds of one image.
MAX_QUICK_TIME = 500_000  # on a GPU, a whole batch of small JPEGs takes about as long
MAX_MERGED_TIME = 10_000_000  # if the CPU needs longer, it gets a thread and a batch of its own
_MAX_TIME_BEFORE_GPU_MODEL = 10_000_000  # a request waits about as long for the model anyway
_MAX_TIME_BEFORE_CPU_MODEL = 160_000_000  # a model on the CPU takes longer than any but the largest
_FURTHER_DECODER_TIME = 500_000  # of Python and launches, however small its file is
_PROGRESSIVE_FRAME = b"\xff\xc2\x00"
_HEAD_BYTES = 256  # in which a JPEG's frame header stands, unless it has metadata


class Pace(Enum):
    """The kinds of slow request. Each has a lane."""

    SLOW = auto()  # some milliseconds, on the GPU or the CPU
    SLOWEST = auto()  # longer, on the GPU
    APART = auto()  # longer, on the CPU


class Predictions:
    """Sorts the requests of one engine."""

    def __init__(self, engine: Engine) -> None:
        plan = engine.plan
        self._has_gpu = engine.backend.merges_many
        self._has_function = bool(engine.function_steps)
        self.applies = plan.is_image and not plan.is_video  # all the requests for clips are slow
        self._reads_files = self.applies and not plan.keeps_samples
        if self._reads_files:
            self._probe_arguments = native_policy(plan.config.input)

    @cached_property
    def max_quick_time(self) -> float:
        """The most that an image may take if it is to stay in a batch of the main queue."""
        if not self.applies:
            return math.inf
        if self._has_gpu:
            return _MAX_TIME_BEFORE_GPU_MODEL if self._has_function else MAX_QUICK_TIME
        return _MAX_TIME_BEFORE_CPU_MODEL if self._has_function else MAX_MERGED_TIME

    def of_file(self, file: bytes) -> Pace | None:
        """Return a file's pace if it is plainly slow, which spares the main queue the finding."""
        # Most files are sequential JPEGs, whose requests a second probe would slow by a sixth.
        is_plain = (
            file.startswith(b"\xff\xd8") and file.find(_PROGRESSIVE_FRAME, 0, _HEAD_BYTES) < 0
        )
        if is_plain or not self._reads_files:
            return None
        table = Table([file])
        unprobed, _ = _native.probe(table.cells, [file], *self._probe_arguments, 1)
        if unprobed:
            return None
        overhead = _FURTHER_DECODER_TIME if self._has_gpu else 0
        return self._pace(table.gpu_time.item(), table.cpu_time.item(), overhead)

    def postpone_for_gpu(self, table: Table) -> None:
        """Postpone the rows that the GPU's decoders would be slow on, and the CPU too."""
        on_gpu = table.gpu_time.tolist()
        limit = self.max_quick_time
        if self._has_gpu and max(on_gpu) > limit:
            unpostponed(table, [row for row in table.alive() if on_gpu[row] > limit], limit)

    def of_postponed(self, table: Table) -> dict[int, Pace]:
        """Return the pace of each table row that has been postponed."""
        rows = sorted(row for row, error in table.errors.items() if isinstance(error, Postponed))
        if not rows:
            return {}
        times = zip(rows, table.gpu_time[rows].tolist(), cpu_times(table, rows), strict=True)
        # A file that the GPU would be quick on is here because it has declined it.
        return {row: self._pace(on_gpu, on_cpu) or Pace.SLOW for row, on_gpu, on_cpu in times}

    def _pace(self, gpu_time: int, cpu_time: int, overhead: int = 0) -> Pace | None:
        """Return None for a quick image. `gpu_time` is 0 if the GPU has no decoder for it."""
        least = min(gpu_time, cpu_time) if gpu_time and self._has_gpu else cpu_time
        if least + overhead <= self.max_quick_time:
            return None
        if self._has_gpu and least <= MAX_MERGED_TIME:
            return Pace.SLOW
        return Pace.SLOWEST if least < cpu_time else Pace.APART
