"""Compiles a config into a Plan: a size rule for the pixels and a program for the values."""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache, partial

import numpy as np

from vispipe.base.dtypes import BOOL, F32, I64, U8, DType
from vispipe.base.errors import ConfigError, InputError, attempt
from vispipe.base.pixel_format import PixelFormat
from vispipe.base.schema import located
from vispipe.config import extras, reader
from vispipe.config.model import Config, Output
from vispipe.expr.graph import BATCH, COLUMN, ROW, Inside, Leaf
from vispipe.expr.program import Program
from vispipe.expr.shapes import PartialShape, Shapes
from vispipe.geometry.batch_layout import BatchLayout
from vispipe.plan.batches import BatchPlanner
from vispipe.plan.masks import mask_config
from vispipe.plan.mixed import Padded
from vispipe.plan.rules import branches_of, collation_of
from vispipe.plan.samples import SampleGeometry
from vispipe.plan.trace import Trace
from vispipe.stages.layout import FRAME


class Plan:
    """A compiled config. It holds nothing of any batch, so any number of threads may share it."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.is_image = config.input.kind != "tensor"  # a clip's frames are images too
        self.is_video = config.input.kind == "video"
        self.keeps_samples = config.input.samples == "keep"
        self.passed = {name: t for name, t in config.tensors.items() if t.value is None}
        self.axes = (BATCH, *(axis for axis in config.input.item_axes if axis != BATCH))
        with located(config.name):
            self.collation = collation_of(config)
            self.branches = {name: Plan(branch) for name, branch in branches_of(config).items()}
        if self.collation.depth > 1:
            self.axes = (BATCH, FRAME, *self.axes[1:])
        specs = config.output.extra.items()
        self.extras = {name: extras.parse(spec, self.is_video) for name, spec in specs}
        has_clip_axis = config.output.nested or self.collation.depth > 1
        has_clip_extras = any(extra.kind.of_clips for extra in self.extras.values())
        self.batches = BatchPlanner(config, self.collation, has_clip_axis or has_clip_extras)
        self.has_padding_rows = self.collation.is_stacked or config.output.pad_frames
        self.program = lru_cache(maxsize=64)(self._program)
        self.stack_layout = lru_cache(maxsize=16)(self._stack_layout)
        self.shape: PartialShape = (None,) * len(self.axes)
        if self.is_image:
            self.shape = (None, *self.collation.spec(self.collation.size or (None, None))[1])
        # This finds the config's faults now. f32 stands in for types that only a call will tell.
        self.example = self.program(self.collation.dtype if self.is_image else F32)
        self.fault_of = lru_cache(maxsize=256)(partial(attempt, self._check_format))
        bands = self.collation.geometry.channels
        if self.keeps_samples and bands and (unlike := self._stage_unlike(bands)):
            raise ConfigError(f"{config.name}: [input] bands picks {bands:,}, but {unlike}")

    @cached_property
    def _listed_bands(self) -> dict[int, str]:
        return self.trace(F32, {}).listed_bands()

    @property
    def example_bands(self) -> int:
        """The number of bands that the config asks for, or else any."""
        return self.collation.geometry.channels or next(iter(self._listed_bands), 1)

    def _stage_unlike(self, bands: int) -> str | None:
        """Say which stage is for another number of bands. The program would repeat a lone band."""
        for length, place in self._listed_bands.items():
            if length != bands:
                return f"{place} has values for {length:,} bands"
        return None

    def _check_format(self, pixels: PixelFormat) -> None:
        """Raise InputError unless the stages can take kept samples of this format."""
        if unlike := self._stage_unlike(pixels.bands):
            raise InputError(f"it has {pixels}, but {unlike}")
        geometry = self.collation.geometry
        assert isinstance(geometry, SampleGeometry)
        geometry.check_fills(pixels)
        program = self.program(self.source_type(pixels.dtype))
        program.shapes((program.source, (*self.shape[:-1], pixels.bands)))
        for branch in self.branches.values():
            branch._check_format(pixels)

    @cached_property
    def bare(self) -> "Plan":
        """The plan that only decodes this one's images, to the order that its arrays have."""
        policy = self.config.input
        if self.keeps_samples and policy.order == "bgr":
            raise ConfigError('decode cannot give kept samples in [input] order = "bgr"')
        stages = [{"op": "channel_order", "order": "bgr"}] if policy.order == "bgr" else []
        return Plan(Config(self.config.name, policy, {}, reader.stage_calls(stages), Output()))

    @cached_property
    def masks(self) -> "Plan":
        """The plan that takes labels through this one's geometry."""
        return Plan(mask_config(self.config))

    def takes_stacks_of(self, shape: Sequence[int]) -> bool:
        """Return whether inputs of this shape need no check or change before the program."""
        collation = self.collation
        policy = self.config.input
        if collation.geometry.calls or collation.mixes_sizes or self.extras or collation.is_nested:
            return False
        if self.is_video or BATCH in policy.item_axes or len(shape) != len(policy.item_axes):
            return False
        if self.keeps_samples or (policy.order, policy.layout) != ("rgb", "hwc"):
            return False
        return not self.is_image or (shape[2] == 3 and 0 < shape[0] * shape[1] <= policy.max_pixels)

    def _stack_layout(self, count: int, size: tuple[int, ...]) -> BatchLayout:
        sizes = np.full((count, 2), size, I64)
        return self.collation.layout(sizes, sizes, np.ones(count, I64))

    def source_type(self, given: DType) -> DType:
        """Return the type that the program reads, for tensors or kept samples of this type."""
        collation = self.collation
        if not self.is_image or (self.keeps_samples and not collation.geometry.is_in_floats):
            return given
        return collation.dtype

    def takes_type(self, dtype: DType) -> bool:
        return not self.is_image or dtype == U8

    def _program(self, dtype: DType, *passed: tuple[str, DType]) -> Program:
        """Return the program for these types of the input and of the per-call tensors."""
        with located(self.config.name):
            return self.trace(dtype, dict(passed)).finish(self.has_padding_rows)

    def trace(self, dtype: DType, passed: Mapping[str, DType]) -> Trace:
        """Run the stages on an input of this type, given the types of the per-call tensors."""
        padded = {}
        if isinstance(self.collation, Padded):
            for axis in (ROW, COLUMN):
                padded[axis] = Leaf("the padding", (BATCH, axis), BOOL, recipe=Inside(axis))
        source = Leaf(
            "the image" if self.is_image else "the input", self.axes, dtype, padded=padded
        )
        trace = Trace(self.config, source, Shapes({source: self.shape}, source), passed)
        for call in self.config.calls:
            with located(call.place):
                trace.run(call)
        return trace
