"""Where the inputs of a batch lie in its outputs, as matrices from a source's (x, y, 1)."""

from typing import NamedTuple

import numpy as np

from vispipe.base.dtypes import Array
from vispipe.geometry.batch_layout import BatchLayout, Sample
from vispipe.plan.collation import Collation


class Placement(NamedTuple):
    """The layout of a batch, or of `only` those of its inputs that a result holds."""

    collation: Collation
    layout: BatchLayout
    only: range | None = None

    @property
    def _inputs(self) -> range:
        if self.only is not None:
            return self.only
        offsets = self.layout.input_offsets
        return range(len(self.layout.sizes) if offsets is None else len(offsets) - 1)

    def part(self, start: int, stop: int) -> "Placement":
        """Return the placement of some consecutive inputs."""
        return self._replace(only=self._inputs[start:stop])

    def samples(self) -> list[Sample]:
        """Return the frames that were taken of each input, if those are clips."""
        return list(self.layout.samples or ())[self._inputs.start : self._inputs.stop]

    def roi_numbers(self) -> list[list[int]]:
        """Return, for each input, which of its ROIs have rows. With no ROIs, it is empty."""
        offsets = self.layout.region_offsets
        numbers = self.layout.roi_numbers
        if offsets is None or numbers is None:
            return []
        return [numbers[offsets[index] : offsets[index + 1]].tolist() for index in self._inputs]

    def region_matrices(self) -> Array:
        """Return the matrix to each region's first picture, before it is cut [regions, 3, 3]."""
        layout = self.layout
        inputs = self._inputs
        if layout.region_offsets is None or layout.region_starts is None:
            crops = np.array(inputs, int)
        else:
            offsets = layout.region_offsets
            crops = layout.region_starts[offsets[inputs.start] : offsets[inputs.stop]]
        sources = self._sources(crops)
        views = self.collation.geometry.views
        by_source = {source: views(*source)[0].matrix(*source[:2]) for source in set(sources)}
        matrices = np.array([by_source[source] for source in sources], float).reshape(-1, 3, 3)
        if layout.corners is not None and not layout.pictures:
            matrices[:, :2, 2] += layout.corners[crops, ::-1]
        return matrices if layout.crop_matrices is None else matrices @ layout.crop_matrices[crops]

    def picture_matrices(self) -> Array:
        """Return the matrix to each frame, box and tile, in the output's order [pictures, 3, 3].

        The tiles that only fill a stack have NaN.
        """
        layout = self.layout
        inputs = self._inputs
        offsets = layout.input_offsets or range(len(layout.sizes) + 1)
        crops = np.arange(offsets[inputs.start], offsets[inputs.stop])
        sources = self._sources(crops)
        by_source = {source: self._tile_matrices(*source) for source in set(sources)}
        first_pictures = layout.picture_offsets()
        parts = [np.empty((0, 3, 3))]
        for crop, source in zip(crops.tolist(), sources, strict=True):
            matrices = by_source[source].copy()
            if layout.corners is not None:
                corners = layout.corners[first_pictures[crop] : first_pictures[crop + 1]]
                matrices[:, :2, 2] += corners[:, ::-1]
            if layout.crop_matrices is not None:
                matrices = matrices @ layout.crop_matrices[crop]
            parts.append(matrices)
            if layout.pad_to and self.collation.piece == "tile":
                parts.append(np.full((layout.pad_to - len(matrices), 3, 3), np.nan))
        return np.concatenate(parts)

    def _sources(self, crops: Array) -> list[tuple[int, int, int]]:
        """Return the height and width of some crops [n], and the frames of each one's input."""
        layout = self.layout
        frames = np.ones(len(crops), int)
        if layout.samples and layout.input_offsets:
            inputs = np.searchsorted(layout.input_offsets, crops, "right") - 1
            frames = np.array([len(sample.indices) for sample in layout.samples])[inputs]
        return list(zip(*layout.sizes[crops].T.tolist(), frames.tolist(), strict=True))

    def _tile_matrices(self, height: int, width: int, frames: int) -> Array:
        """Return the matrix to each picture of a crop [pictures, 3, 3]."""
        views = self.collation.geometry.views(height, width, frames)
        windows = self.collation.windows(height, width, frames)
        matrices = np.array([views[number].matrix(height, width) for number, _, _ in windows])
        matrices[:, :2, 2] -= [(left, top) for _, top, left in windows]
        return matrices
