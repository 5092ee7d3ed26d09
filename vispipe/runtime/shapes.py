"""`Pipeline.shapes`: what each input would give, from a batch that stops once it is planned."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any, cast

import numpy as np

from vispipe.backends.cpu.backend import HostBackend
from vispipe.backends.limits import Limits
from vispipe.base.errors import InputError, attempt
from vispipe.base.pixel_format import PixelFormat
from vispipe.base.table import Rois
from vispipe.expr.program import Shape
from vispipe.geometry.batch_layout import BatchLayout
from vispipe.inputs import arrays
from vispipe.inputs.items import Content, content_of, name_of
from vispipe.inputs.rois import RoiArgument
from vispipe.inputs.video import FrameReference, VideoInput
from vispipe.plan.plan import Plan
from vispipe.runtime import collate
from vispipe.runtime.call import output_shape
from vispipe.runtime.executor import PendingBatch, Phase
from vispipe.runtime.intake import default_rois, take_all
from vispipe.runtime.rows import ImageRows, Loaded
from vispipe.runtime.work import Work


def shapes_of(
    plan: Plan, items: Iterable[Any], rois: RoiArgument | None
) -> Iterator[dict[str, Any]]:
    """Yield the entry of each input, or raise InputError for a bad one.

    It needs no device, so it also serves a forked process. One file at a time is read.
    """
    inputs: Iterable[tuple[Any, Content, Sequence[Rois] | None]]
    if rois:  # only the number of inputs tells how to read these
        whole = take_all(plan, items, rois)
        entries = ([entry] for entry in whole.rois or ())
        inputs = zip(whole.items, whole.contents, entries, strict=True)
    else:
        policy = plan.config.input
        inputs = ((item, content_of(item, policy), default_rois(plan, 1)) for item in items)
    backend = HostBackend(Limits(threads=1))
    for position, (item, content, entry_rois) in enumerate(inputs):
        work = Work([item], [_without_pixels(content)], entry_rois)
        with closing(PendingBatch(plan, backend, work, collate.batches)) as pending:
            pending.advance(Phase.PLANNED)
        entry = attempt(_entry, pending.loaded)
        if isinstance(entry, InputError):
            raise entry.named(name_of(item, position))
        yield entry


def _without_pixels(content: Content) -> Content:
    """Return an input whose arrays on a GPU, and frames of a video, have only their shapes."""
    if isinstance(content, FrameReference):
        return np.broadcast_to(np.uint8(0), (*content.video.clip.size, 3))
    if isinstance(content, VideoInput):
        return content._replace(parts=list(map(_without_pixels, content.parts)))
    if arrays.on_device(content):
        return attempt(arrays.each, arrays.placeholder_of, content)
    return content


def _entry(loaded: Loaded) -> dict[str, Any]:
    """Return the entry of a planned batch's one input."""
    plan = loaded.plan
    errors = loaded.errors() or loaded.roi_errors().get(0) or loaded.incompatible([0], anew=False)
    if errors:
        raise errors[min(errors)]
    layout = loaded.layout([0])
    assert layout
    kept = cast(ImageRows, loaded).kept_format(0) if plan.keeps_samples else None
    size = layout.size if len(layout.sizes) else plan.shape[-3:-1]
    outputs = {plan.config.output.name: _main_shape(plan, layout, size, kept)}
    entry: dict[str, Any] = {"shapes": outputs | _extra_shapes(plan, layout, kept), "tokens": None}
    if plan.collation.piece:
        entry["tokens"] = int(layout.counts.sum()) // layout.merge**2
    if layout.samples:
        entry["clip"] = layout.samples[0]
    return entry


def _main_shape(
    plan: Plan, layout: BatchLayout, size: Sequence[int | None], kept: PixelFormat | None
) -> Shape:
    """Return the shape of a plan's own output, if its rows have this height and width."""
    program = plan.example
    _, row_shape = plan.collation.spec(size, kept)
    return output_shape(program, program.shapes((program.source, (1, *row_shape))), layout)


def _extra_shapes(plan: Plan, layout: BatchLayout, kept: PixelFormat | None) -> dict[str, Shape]:
    """Return the shapes of the extra outputs. An empty one of other stages is left out."""
    shapes = {}
    for name, extra in plan.extras.items():
        described = layout.branches[extra.of] if extra.of else layout
        if extra.kind.make:
            shape = extra.values(described)[0].shape
        elif extra.name == "pixels":
            shape = _main_shape(plan.branches[name], described, described.size, kept)
        else:
            shape = (*described.lead, *described.size)
        is_absent = extra.of and not all(shape)
        if not is_absent or (extra.kind.make and not len(layout.sizes)):
            shapes[name] = shape
    return shapes
