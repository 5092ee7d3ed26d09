"""The masks of a batch: read beside its images, and then run as a batch of their own."""

from collections.abc import Callable
from functools import partial
from typing import Any

from vispipe.base.dtypes import Array
from vispipe.base.errors import InputError, attempt
from vispipe.base.table import Table
from vispipe.base.threads import Workers
from vispipe.config.model import Input
from vispipe.decode import labels
from vispipe.inputs.items import PATHS, name_of
from vispipe.plan.masks import MASKS, as_colours
from vispipe.runtime.batch import Batch
from vispipe.runtime.work import Work


class Masks:
    """Reads the masks of some work whose images are in `table`. `run` runs the masks' own plan."""

    def __init__(
        self,
        work: Work,
        table: Table,
        policy: Input,
        workers: Workers,
        run: Callable[[Work], Batch],
    ) -> None:
        assert work.masks is not None
        self._work = work
        self._masks = work.masks
        self._table = table
        self._workers = workers
        self._run = run
        inputs = [index for index in table.alive() if work.masks[index] is not None]
        outcomes = workers.map(partial(attempt, self._read, policy), inputs)
        self._labels = dict(zip(inputs, outcomes, strict=True))

    def _read(self, policy: Input, index: int) -> Array:
        """Return an input's upright labels [height, width]."""
        image = self._table.contents[index]
        if not isinstance(image, bytes):  # the probe may have turned it already
            image = self._work.contents[index]
        mask = self._masks[index]
        assert mask is not None
        return labels.upright_labels(mask, labels.orientation_of(image, policy), policy)

    def errors(self) -> dict[int, InputError]:
        """Return the errors of the bad masks, by the sizes that the decoders have left."""
        errors = {}
        for index, outcome in self._labels.items():
            error = outcome if isinstance(outcome, InputError) else self._mismatch(index, outcome)
            if error:
                mask = self._masks[index]
                name = f" {name_of(mask, index)}" if isinstance(mask, PATHS) else ""
                errors[index] = type(error)(f"its mask{name}: {error.cause}")
        return errors

    def _mismatch(self, index: int, upright: Array) -> InputError | None:
        height, width = self._table.size[index].tolist()
        if upright.shape == (height, width):
            return None
        cause = (
            f"it has {upright.shape[1]}x{upright.shape[0]} pixels, and the image {width}x{height}"
        )
        if upright.shape == (width, height):
            cause += (
                "; a mask is turned by its image's EXIF orientation, "
                "so give one that is upright already with the image that `decode` gives"
            )
        return InputError(cause)

    def batch_of(self, inputs: list[int], out: Any) -> Batch | None:
        """Return the batch of some valid inputs' masks, unless those came without masks."""
        work = self._work
        if any(work.masks and work.masks[index] is None for index in inputs):
            return None
        colours = self._workers.map(as_colours, [self._labels[index] for index in inputs])
        masks_work = Work([work.items[index] for index in inputs], colours, stream=work.stream)
        masks_work.rois = [work.rois[index] for index in inputs] if work.rois else None
        masks_work.out = None if out is None else {MASKS: out}
        masks_work.skips_rois = True
        return self._run(masks_work)
