"""Draws one step: its keys, its picture, its type, shape and range, and a histogram."""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from vispipe.base import dtypes
from vispipe.base.dtypes import Array
from vispipe.expr.graph import BATCH, CHANNEL
from vispipe.geometry.views import Colour
from vispipe.tools.drawing import paint, values
from vispipe.tools.drawing.layout import MAX_PANES, Pane
from vispipe.tools.drawing.values import Range, number
from vispipe.tools.preview import text
from vispipe.tools.preview.steps import Snapshot, Value
from vispipe.tools.preview.text import ALARM, CARD, FAINT, INK, RULE, WELL, write

LOW, HIGH = (30, 110, 255), (255, 45, 30)
MARGIN = 12
_CHANNELS = ((226, 56, 56), (30, 160, 80), (40, 105, 235))
_LINE = 17  # the height of a line of notes, in pixels
_BARS = 46  # the height of the histogram
_BINS = 64
_SAMPLED_ABOVE = 4_000_000
_LISTED = 6  # so few values are given as numbers


class Note(NamedTuple):
    words: str
    colour: Colour | None = None


class Card(NamedTuple):
    """The three parts of a step's card, drawn apart so that the cards of a row can line them up."""

    head: Image.Image
    picture: Image.Image
    foot: Image.Image


def card(step: Snapshot, side: int) -> Card:
    keys = [f"{key} = {value}" for key, value in step.keys.items()]
    lines = text.wrapped(keys, 12, side, 4, ",  ")
    head = _lines([Note(line) for line in lines], side, top=26)
    write(head, (0, 0), step.title, 17, bold=True)
    if isinstance(step.value, str):
        lines = text.wrapped(step.value.split(), 12, side, 8)
        reason = _lines([Note(line) for line in lines], side, colour=ALARM)
        return Card(head, reason, _lines([], side))
    array, layout, _ = step.value
    if 0 < array.size <= _LISTED:
        return Card(head, _numbers(array, side), _foot(step, step.value, side))
    masks = zip(step.clipped, (LOW, HIGH), strict=False)
    marks = [paint.Mark([p.values for p in layout.panes(m)], colour, 170) for m, colour in masks]
    picture = paint.picture(layout.panes(array), values.shown_range(array), side, marks)
    return Card(head, picture, _foot(step, step.value, side))


def _numbers(array: Array, side: int) -> Image.Image:
    image = Image.new("RGB", (side, side), WELL)
    for row, value in enumerate(array.flat):
        words = text.fitted(number(value.item(), 6), 22, side)
        corner = (side - text.width_of(words, 22)) // 2, (side - 32 * array.size) // 2 + 32 * row
        write(image, corner, words, 22)
    return image


def _foot(step: Snapshot, value: Value, side: int) -> Image.Image:
    sizes = dict(zip(value.layout.axes, value.array.shape, strict=True))
    if sizes.get(BATCH) == 1:
        del sizes[BATCH]
    top = 42 + _BARS
    foot = _lines(notes(step, value), side, top + 22, INK)
    shape = " x ".join(map(str, sizes.values())) or "one value"
    kind = f"{dtypes.NAMES[value.array.dtype]}   {shape}"
    write(foot, (0, 0), text.fitted(kind, 15, side), 15, bold=True)
    write(foot, (0, 20), text.fitted(", ".join(sizes), 12, side), 12, FAINT)
    if value.array.size > 1 and (ends := values.extremes(value.array)):
        foot.paste(_histogram(value, values.widened(*ends), side), (0, top - _BARS))
        low, high = f"min {number(ends[0])}", f"max {number(ends[1])}"
        write(foot, (0, top + 3), low, 12)
        write(foot, (side - text.width_of(high, 12), top + 3), high, 12)
    return foot


def notes(step: Snapshot, value: Value) -> list[Note]:
    """Return what the picture alone does not tell."""
    array, layout, extras = value
    counted = []
    if dtypes.is_float(array.dtype):
        counted.append((np.isnan(array), "NaN", paint.NAN))
        counted.append((np.isinf(array), "infinite", paint.INFINITE))
    sides = "clipped from below", "clipped from above"
    counted += zip(step.clipped, sides, (LOW, HIGH), strict=False)
    remarks = []
    for mask, what, colour in counted:
        if count := np.count_nonzero(mask):
            remarks.append(Note(f"{count:,} {what} ({100 * count / array.size:.3g}%)", colour))
    if layout.kind:
        frame_grids = layout.grids[: len(layout.grids) // layout.runs]
        grids = " + ".join(f"{down} x {across}" for (down, across), _ in frame_grids)
        grids = f"{layout.runs:,} times {grids}" if layout.runs > 1 else grids
        tokens = sum(math.prod(image_grid.grid) for image_grid in layout.grids) // layout.merge**2
        merged = f", {tokens:,} tokens" if layout.merge > 1 else ""
        remarks.append(Note(f"{grids} {layout.kind}{merged}", paint.GRID))
    panes = layout.panes(array)
    if share := _padding(panes):
        remarks.append(Note(f"{100 * share:.3g}% padding", paint.PADDING))
    if len(panes) == MAX_PANES:
        remarks.append(Note(f"the first {MAX_PANES} slices"))
    for name, extra in extras.items():
        if extra.size <= _LISTED:
            remarks.append(
                Note(f"{name}: {', '.join(number(entry.item()) for entry in extra.flat)}")
            )
        else:
            remarks.append(Note(f"{name}: {' x '.join(map(str, extra.shape))}"))
    return remarks


def _padding(panes: list[Pane]) -> float:
    """Return the share of the panes' area that is padding."""
    whole = image = 0.0
    for pane in panes:
        if pane.content:
            whole += math.prod(pane.values.shape[:2])
            image += math.prod(max(high - low, 0) for low, high in pane.content)
    return round(1 - image / whole, 6) if whole else 0


def _lines(lines: list[Note], width: int, top: int = 0, colour: Colour = FAINT) -> Image.Image:
    image = Image.new("RGB", (width, top + _LINE * len(lines)), CARD)
    for row, (words, mark) in enumerate(lines):
        y = top + _LINE * row
        indent = 15 if mark else 0
        if mark:
            ImageDraw.Draw(image).rectangle((0, y + 3, 9, y + 12), mark)
        write(image, (indent, y), text.fitted(words, 12, width - indent), 12, colour)
    return image


def counts(array: Array, span: Range) -> Array:
    """Return i64 [_BINS]: the finite values in each bin; of a large array, an even sample."""
    total = np.zeros(_BINS, np.int64)
    step = array.size // _SAMPLED_ABOVE * 6 + 1  # it must not fall in with the channels
    for chunk in values.finite_chunks(array.reshape(-1)[::step]):
        total += np.histogram(values.shares(chunk, span), _BINS, (0, 1))[0]
    return total


def _histogram(value: Value, span: Range, width: int) -> Image.Image:
    array = value.array
    axes = value.layout.axes
    series = {FAINT: array}
    if CHANNEL in axes and array.shape[axes.index(CHANNEL)] == 3:
        series = dict(zip(_CHANNELS, np.moveaxis(array, axes.index(CHANNEL), 0), strict=True))
    # Square roots keep the rest readable beside the spike that padding or a mask makes.
    heights = {colour: np.sqrt(counts(plane, span)) for colour, plane in series.items()}
    tallest = max(max(bars.max() for bars in heights.values()), 1)
    wide, high = 3 * width, 3 * _BARS  # drawn large and reduced, for smooth lines
    image = Image.new("RGB", (wide, high), WELL)
    pen = ImageDraw.Draw(image, "RGBA")
    edges = np.linspace(0, wide, _BINS + 1).repeat(2)[1:-1]
    for colour, bars in heights.items():
        outline = list(zip(edges, (high - bars / tallest * (high - 8)).repeat(2), strict=True))
        pen.polygon([(0, high), *outline, (wide, high)], (*colour, 60))
        pen.line(outline, (*colour, 220), 3)
    pen.line((0, high - 1, wide, high - 1), RULE, 3)
    return image.reduce(3)
