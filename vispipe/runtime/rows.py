"""A batch's loaded inputs, as the rows (along the batch axis) that the program reads."""

import itertools
from collections.abc import Sequence
from typing import Any, Protocol

from vispipe.backends.interface import Run
from vispipe.base.errors import InputError, attempt, shape_text
from vispipe.base.pixel_format import PixelFormat
from vispipe.base.timings import Timings
from vispipe.decode import host
from vispipe.expr.graph import BATCH
from vispipe.geometry.batch_layout import BatchLayout
from vispipe.inputs.arrays import DeviceArray
from vispipe.plan.batches import unlike_formats
from vispipe.plan.plan import Plan
from vispipe.plan.ragged import RaggedBatch
from vispipe.runtime.call import Source, TensorSpec
from vispipe.runtime.masks import Masks


class Loaded(Protocol):
    """A batch's inputs, which are known by their indices in it. The defaults suit tensors."""

    plan: Plan
    run: Run
    masks: Masks | None = None

    def errors(self) -> dict[int, InputError]:
        """Return a new mapping with the error of each input that has failed so far."""

    def roi_errors(self) -> dict[int, dict[int, InputError]]:
        """Return the error of each bad ROI, by its input and its number there."""
        return {}

    def specs(self, inputs: list[int]) -> Sequence[TensorSpec]:
        """Return the spec of each input's rows, or none if no spec could fail or split them."""

    def unlike(self, inputs: list[int]) -> dict[int, InputError]:
        """Return the errors of the inputs whose pixel format is not that of the first."""
        return {}

    def incompatible(self, inputs: list[int], anew: bool) -> dict[int, InputError]:
        """Return the inputs that cannot join those before them, whatever their spec."""
        return {}

    def layout(self, inputs: list[int]) -> BatchLayout | None:
        """Return where some inputs' images go in the outputs."""
        return None

    def source(
        self, inputs: list[int], positions: list[int], layout: Any, branch: str | None = None
    ) -> Source:
        """Return the rows of at least one input, given their `layout`."""


class ImageRows(Loaded):
    """Images or clips, whose rows are made of the resized images of their crops."""

    def __init__(self, plan: Plan, run: Run, batch: RaggedBatch) -> None:
        self.plan = plan
        self.run = run
        self.batch = batch

    def errors(self) -> dict[int, InputError]:
        errors = self.batch.errors()
        return self.masks.errors() | errors if self.masks else errors

    def roi_errors(self) -> dict[int, dict[int, InputError]]:
        return self.batch.roi_errors()

    def specs(self, inputs: list[int]) -> Sequence[TensorSpec]:
        collation = self.plan.collation
        if self.plan.keeps_samples:
            return self._specs_of_samples(inputs)
        if collation.mixes_sizes:
            return []
        if collation.size:
            # The plan has checked this spec against all but the per-call tensors.
            return [collation.spec(collation.size)] * len(inputs) if self.plan.passed else []
        return list(map(collation.spec, self.plan.batches.row_sizes(self.batch, inputs).tolist()))

    def _specs_of_samples(self, inputs: list[int]) -> Sequence[TensorSpec]:
        collation = self.plan.collation
        is_settled = collation.size or collation.mixes_sizes
        if is_settled and not self.plan.passed:
            return []
        sizes = [collation.size or (1, 1)] * len(inputs)  # a size of 1 suits any operand
        if not is_settled:
            sizes = self.plan.batches.row_sizes(self.batch, inputs).tolist()
        formats = self.batch.images.pixel_formats(inputs, once_resized=True)
        return list(map(collation.spec, sizes, formats))

    def unlike(self, inputs: list[int]) -> dict[int, InputError]:
        if not self.plan.keeps_samples:
            return {}
        return unlike_formats(self.batch.images, inputs, anew=False)

    def kept_format(self, index: int) -> PixelFormat:
        """Return the pixel format of an input's resized images, if its samples are kept."""
        return self.batch.images.pixel_formats([index], once_resized=True)[0]

    def incompatible(self, inputs: list[int], anew: bool) -> dict[int, InputError]:
        return self.plan.batches.incompatible(self.batch, inputs, anew)

    def layout(self, inputs: list[int]) -> BatchLayout:
        return self.plan.batches.layout(self.batch, inputs)

    def source(
        self,
        inputs: list[int],
        positions: list[int],
        layout: BatchLayout,
        branch: str | None = None,
    ) -> Source:
        if layout.crop_rows is None:
            resized = self.run.resized_images(inputs)
        elif self.batch.rois is None:
            resized = self.run.resized_images(layout.crop_rows.tolist())
        else:
            images, picks, counts = self.batch.locate_resized(layout.crop_rows)
            resized = self.run.resized_images(images).regrouped(picks, counts)
        collation = self.plan.collation
        branch_layout = layout.branches[branch] if branch else layout
        if collation.is_direct:
            rows = collation.rows(resized, branch_layout)
        else:
            rows = collation.derived_rows(resized, branch_layout, branch)
        if branch:
            collation = collation.branches[branch]
        kept = self.kept_format(inputs[0]) if self.plan.keeps_samples else None
        spec = collation.spec(branch_layout.size, kept)
        row_offsets = layout.by_input(branch_layout.row_offsets(of_images=True))
        return Source(rows, spec, positions, row_offsets, branch_layout)


class TensorRows(Loaded):
    """Tensors, which are read and put in the back end's memory."""

    def __init__(self, plan: Plan, run: Run, timings: Timings) -> None:
        self.plan = plan
        self.run = run
        self._axes = plan.config.input.item_axes
        self._has_batch_axis = BATCH in self._axes
        self._errors: dict[int, InputError] = {}
        tensors = {}
        with timings.span("read"):
            for index, content in enumerate(run.contents):
                outcome = attempt(self._read, content)
                if isinstance(outcome, InputError):
                    self._errors[index] = outcome
                else:
                    tensors[index] = outcome
        self._tensors = dict(zip(tensors, run.adopt(list(tensors.values()), timings), strict=True))

    def _read(self, content: Any) -> Any:
        tensor = content if isinstance(content, DeviceArray) else host.tensor(content)
        if len(tensor.shape) != len(self._axes):
            raise InputError(
                f"shape {shape_text(tensor.shape)} does not suit axes {shape_text(self._axes)}"
            )
        return tensor

    def errors(self) -> dict[int, InputError]:
        return dict(self._errors)

    def specs(self, inputs: list[int]) -> Sequence[TensorSpec]:
        first_axis = 1 if self._has_batch_axis else 0
        tensors = map(self._tensors.__getitem__, inputs)
        return [(tensor.dtype, tensor.shape[first_axis:]) for tensor in tensors]

    def source(
        self, inputs: list[int], positions: list[int], layout: None, branch: str | None = None
    ) -> Source:
        tensors = [self._tensors[index] for index in inputs]
        (spec,) = self.specs(inputs[:1])
        if not self._has_batch_axis:
            return Source(tensors, spec, positions, range(len(tensors) + 1))
        row_offsets = [0, *itertools.accumulate(tensor.shape[0] for tensor in tensors)]
        if len(tensors) == 1:
            return Source(tensors[0], spec, positions, row_offsets)
        rows = [tensor[row] for tensor in tensors for row in range(tensor.shape[0])]
        return Source(rows, spec, positions, row_offsets)


class StackRows(Loaded):
    """Inputs that lie in one array and need no geometry, so that a row costs nothing by itself."""

    def __init__(self, plan: Plan, run: Run, count: int, timings: Timings) -> None:
        self.plan = plan
        self.run = run
        self._count = count
        self._adopted = attempt(run.adopt, run.contents, timings)

    def errors(self) -> dict[int, InputError]:
        if isinstance(self._adopted, InputError):
            return dict.fromkeys(range(self._count), self._adopted)
        return {}

    def specs(self, inputs: list[int]) -> Sequence[TensorSpec]:
        if isinstance(self._adopted, InputError):
            return []
        (stack,) = self._adopted
        return [(stack.dtype, stack.shape[1:])] * len(inputs)

    def layout(self, inputs: list[int]) -> BatchLayout | None:
        if isinstance(self._adopted, InputError) or not self.plan.is_image:
            return None
        return self.plan.stack_layout(len(inputs), self._adopted[0].shape[1:3])

    def source(
        self, inputs: list[int], positions: list[int], layout: Any, branch: str | None = None
    ) -> Source:
        assert not isinstance(self._adopted, InputError)
        (stack,) = self._adopted
        spec = stack.dtype, stack.shape[1:]
        return Source(stack, spec, range(self._count), range(self._count + 1))
