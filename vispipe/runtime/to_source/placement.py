"""Where the inputs of a batch lie in its outputs, as matrices from a source's (x, y, 1)."""

from typing import Any, NamedTuple

import numpy as np

from vispipe.base.dtypes import I64, Array
from vispipe.base.errors import InputError
from vispipe.geometry.batch_layout import BatchLayout, Sample
from vispipe.plan.collation import Collation
from vispipe.plan.ragged import offsets_of


class Pictures(NamedTuple):
    """The pictures of a batch in the output's order, and the images that they show."""

    matrices: Array  # [pictures, 3, 3], from the image to each. NaN for a tile that fills a stack.
    centre_matrices: Array  # the same, where a pixel's centre is at a half also under a warp
    spans: Array  # f64 [pictures, 2 axes, 2]: where the image starts and stops within any border
    extents: Array  # [pictures, 2]: the height and width of each, with its padding
    images: Array  # [pictures]: the number of each one's image, or -1
    image_sizes: Array  # [images, 2]: the upright height and width of each input, or of each frame

    @property
    def is_real(self) -> Array:
        """Whether each picture shows an image: bool [pictures]."""
        return np.asarray((self.images >= 0) & ~np.isnan(self.matrices[:, 0, 0]))

    def entries(self, given: Any, name: str) -> list[Any]:
        """Return the entries of an array or a list, which must have one for each picture."""
        is_sequence = isinstance(given, list | tuple) or len(getattr(given, "shape", ())) > 0
        if not is_sequence:
            raise InputError(f"expected an array or a list, not {type(given).__name__}", name)
        if len(given) != len(self.matrices):
            cause = (
                f"it has {len(given):,} entries; give one for each of the {len(self.matrices):,} "
                "images, frames, boxes or tiles of the output"
            )
            raise InputError(cause, name)
        return list(given)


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

    def pictures(self) -> Pictures:
        """Return where each frame, box and tile lies."""
        layout = self.layout
        inputs = self._inputs
        offsets = layout.input_offsets or range(len(layout.sizes) + 1)
        crops = np.arange(offsets[inputs.start], offsets[inputs.stop])
        sources = self._sources(crops)
        by_source = {source: self._tiles(*source) for source in set(sources)}
        parts = [by_source[source] for source in sources]
        owners = crops.repeat([len(part.matrices) for part in parts])
        matrices, spans, extents = map(np.concatenate, zip(_NO_TILES, *parts, strict=True))
        if layout.corners is not None:  # each picture then has a row of its own
            first_pictures = layout.picture_offsets()
            first = first_pictures[offsets[inputs.start]]
            corners = layout.corners[first : first + len(matrices)]
            matrices[:, :2, 2] += corners[:, ::-1]
            spans += corners[..., None]
        centre_matrices = matrices
        if layout.crop_matrices is not None:
            crop_matrices = layout.crop_matrices[owners]
            centre_matrices = matrices @ self._for_centres(crop_matrices)
            matrices = matrices @ crop_matrices
        images, image_sizes = self._images(crops)
        picture_images = images[owners - offsets[inputs.start]]
        return Pictures(matrices, centre_matrices, spans, extents, picture_images, image_sizes)

    def _for_centres(self, crop_matrices: Array) -> Array:
        """Return the same matrices [n, 3, 3] for coordinates with pixels' centres at halves."""
        warp = self.collation.geometry.warp
        shift = np.eye(3)
        shift[:2, 2] = 0.5 - warp.first_centre if warp else 0
        return np.asarray(shift @ crop_matrices @ np.linalg.inv(shift))

    def _images(self, crops: Array) -> tuple[Array, Array]:
        """Return the image of each of these inputs' crops [n], and their sizes [images, 2]."""
        layout = self.layout
        inputs = self._inputs
        if layout.input_sizes is None or layout.steps is None or layout.input_offsets is None:
            return np.arange(len(crops)), layout.sizes[crops]
        counts = np.ones(len(inputs), I64)
        if layout.samples:
            frames = np.array([len(sample.indices) for sample in self.samples()], I64)
            counts = -(-frames // self.collation.depth)
        owners = np.searchsorted(layout.input_offsets, crops, "right") - 1 - inputs.start
        steps = layout.steps[crops]
        # A frame that only pads a clip is of no image.
        images = np.where(steps < counts[owners], offsets_of(counts)[owners] + steps, -1)
        return images, layout.input_sizes[inputs.start : inputs.stop].repeat(counts, axis=0)

    def _sources(self, crops: Array) -> list[tuple[int, int, int]]:
        """Return the height and width of some crops [n], and the frames of each one's input."""
        layout = self.layout
        frames = np.ones(len(crops), int)
        if layout.samples and layout.input_offsets:
            inputs = np.searchsorted(layout.input_offsets, crops, "right") - 1
            frames = np.array([len(sample.indices) for sample in layout.samples])[inputs]
        return list(zip(*layout.sizes[crops].T.tolist(), frames.tolist(), strict=True))

    def _tiles(self, height: int, width: int, frames: int) -> "_Tiles":
        """Return the pictures of a crop, with any that only fill its stack."""
        collation = self.collation
        views = collation.geometry.views(height, width, frames)
        windows = np.array(collation.windows(height, width, frames), I64).reshape(-1, 3)
        numbers = windows[:, 0]
        corners = windows[:, 1:]
        matrices = np.array([view.matrix(height, width) for view in views])[numbers]
        matrices[:, :2, 2] -= corners[:, ::-1]
        extents = np.tile(self.layout.size, (len(windows), 1))
        if collation.piece == "patch":  # a row is only a part of a picture
            extents = np.array([view.size for view in views])[numbers]
        spans = np.array([view.content() for view in views], float)[numbers] - corners[..., None]
        tiles = _Tiles(matrices, spans.clip(0, extents[..., None]), extents)
        if not (self.layout.pad_to and collation.piece == "tile"):
            return tiles
        missing = [(0, self.layout.pad_to - len(windows)), (0, 0), (0, 0)]
        filled = np.pad(matrices, missing, constant_values=np.nan)
        return _Tiles(filled, np.pad(tiles.spans, missing), np.pad(extents, missing[:2]))


class JoinedPlacement(NamedTuple):
    """The placement of several batches in a row. Each comes with its number of inputs."""

    parts: list[tuple["Placement | JoinedPlacement", int]]

    def part(self, start: int, stop: int) -> "JoinedPlacement":
        """Return the placement of some consecutive inputs."""
        parts = []
        for placement, count in self.parts:
            if kept := range(count)[max(start, 0) : max(stop, 0)]:
                parts.append((placement.part(kept.start, kept.stop), len(kept)))
            start -= count
            stop -= count
        return JoinedPlacement(parts)

    def samples(self) -> list[Sample]:
        return [sample for placement, _ in self.parts for sample in placement.samples()]

    def roi_numbers(self) -> list[list[int]]:
        """Beside inputs that have ROIs, one without any counts as its only region."""
        by_part = [(placement.roi_numbers(), count) for placement, count in self.parts]
        if not any(numbers for numbers, _ in by_part):
            return []
        return [x for numbers, count in by_part for x in numbers or [[0] for _ in range(count)]]

    def region_matrices(self) -> Array:
        return np.concatenate([placement.region_matrices() for placement, _ in self.parts])

    def pictures(self) -> Pictures:
        parts = []
        image_count = 0
        for placement, _ in self.parts:
            pictures = placement.pictures()
            images = np.where(pictures.images < 0, -1, pictures.images + image_count)
            parts.append(pictures._replace(images=images))
            image_count += len(pictures.image_sizes)
        return Pictures(*map(np.concatenate, zip(*parts, strict=True)))


class _Tiles(NamedTuple):
    """Three of the fields of `Pictures`, for one crop and from its own corner."""

    matrices: Array
    spans: Array
    extents: Array


_NO_TILES = _Tiles(np.empty((0, 3, 3)), np.empty((0, 2, 2)), np.empty((0, 2), I64))
