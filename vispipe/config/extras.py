"""The outputs that models take beside the pixels: sizes, grids, counts and masks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from vispipe.base import dtypes
from vispipe.base.dtypes import F32, F64, I64, Array, DType
from vispipe.base.errors import ConfigError, unknown
from vispipe.base.schema import bind, parameters
from vispipe.config import token_maps
from vispipe.geometry.batch_layout import BatchLayout, Sample
from vispipe.stages.registry import Side

SideIndex = Annotated[int, msgspec.Meta(ge=0, le=1)]


def _positions(layout: BatchLayout) -> Array:
    """Return each patch's (x, y) in its grid as [pictures, pad_to, 2], with -1 for padding."""
    down, across = np.divmod(np.arange(layout.pad_to), layout.grids[:, 1:])
    return np.where(layout.is_real()[..., None], np.stack([across, down], -1), -1)


def _constant(layout: BatchLayout, *, value: Side) -> Array:
    """Return i64 [images], all `value`."""
    return np.full(len(layout.sizes), value, I64)


def _scales(layout: BatchLayout) -> Array:
    """Return the resized height and width over the original ones, as f32 [pictures, 2]."""
    return np.asarray(layout.lengths / layout.sizes.repeat(layout.pictures or 1, 0), F32)


def _pairs(pairs: Sequence[Any]) -> Array:
    return np.array(pairs, I64).reshape(-1, 2)


def _grids(layout: BatchLayout) -> Array:
    """Return the tiles down and across, as i64 [images, 2]."""
    return _pairs([tiles.grid for tiles in layout.tilings()])


def _grid_number(layout: BatchLayout) -> Array:
    """Return each grid's number [images], from 1, among those that fit: by rows, then columns."""
    earlier = np.cumsum([0, *(layout.pad_to // rows for rows in range(1, layout.pad_to))])
    return np.asarray(earlier[_grids(layout)[:, 0] - 1] + _grids(layout)[:, 1])


def _row_ends(layout: BatchLayout) -> Array:
    """Return bool [images, most tiles]: whether a tile ends a row of its grid and is not last."""
    numbers = np.arange(1, layout.counts.max(initial=0) + 1)
    return np.asarray((numbers % _grids(layout)[:, 1:] == 0) & (numbers < layout.counts[:, None]))


class ExtraKind(NamedTuple):
    """A kind of extra output. The keyword arguments of `make` are keys of its table."""

    needs: str  # "patches" or "tiles", "stacked" or not; or nothing
    make: Callable[..., Array | list[Array]] | None  # a list has the rows of each image
    of_pictures: bool = False  # whether it has a row for each picture, and not for each image
    of_batch: bool = False  # whether it depends on the other images of a batch
    is_pair: bool = False
    of_clips: bool = False  # whether its rows are for each clip, and not for each frame
    options: tuple[str, ...] = ("dtype", "nested")  # which keys of `table` suit it


EXTRAS = {
    "original_size": ExtraKind("", lambda layout: layout.sizes, is_pair=True),
    "resized_size": ExtraKind("", lambda layout: layout.lengths, of_pictures=True, is_pair=True),
    "scale": ExtraKind("", _scales, of_pictures=True, is_pair=True),
    "count": ExtraKind("", lambda layout: layout.counts, of_pictures=True),
    "crops": ExtraKind("", lambda layout: layout.counts - 1, of_pictures=True),
    "pictures": ExtraKind("", lambda layout: np.diff(layout.picture_offsets())),
    "most_pictures": ExtraKind(
        "", lambda layout: np.diff(layout.picture_offsets()).max(initial=0), of_batch=True
    ),
    "constant": ExtraKind("", _constant),
    "pixel_mask": ExtraKind("", None, options=("dtype",)),
    "pixels": ExtraKind("", None, options=("stages",)),
    "tile_grid": ExtraKind("", _grids, is_pair=True),
    "split_grid": ExtraKind(
        "",
        lambda layout: _grids(layout) * (_grids(layout).prod(1, keepdims=True) > 1),
        is_pair=True,
    ),
    "overview_size": ExtraKind(
        "", lambda layout: _pairs([t.overview for t in layout.tilings()]), is_pair=True
    ),
    "canvas_size": ExtraKind("tiles", lambda layout: _grids(layout) * layout.size, is_pair=True),
    "row_ends": ExtraKind("tiles", _row_ends, of_batch=True),
    "tile_mask": ExtraKind("stacked tiles", lambda layout: layout.is_real().astype(I64)),
    "grid_number": ExtraKind("stacked tiles", _grid_number),
    "tile_patch_mask": ExtraKind("stacked tiles", token_maps.tile_patch_mask),
    "tile_tokens": ExtraKind("stacked tiles", token_maps.tile_tokens),
    "grid": ExtraKind("patches", lambda layout: layout.grids, of_pictures=True, is_pair=True),
    "grid_thw": ExtraKind(
        "patches", lambda layout: np.insert(layout.grids, 0, 1, axis=1), of_pictures=True
    ),
    "tokens": ExtraKind(
        "patches", lambda layout: layout.counts // layout.merge**2, of_pictures=True
    ),
    "patch_mask": ExtraKind(
        "stacked patches", lambda layout: layout.is_real().astype(np.int32), of_pictures=True
    ),
    "patch_positions": ExtraKind("stacked patches", _positions, of_pictures=True),
    "pooling": ExtraKind("stacked patches", token_maps.pooling),
    "pooled_grids": ExtraKind("stacked patches", token_maps.pooled_grids),
}


def _of_clips(
    needs: str, make: Callable[..., Array | list[Array]], is_pair: bool = False
) -> ExtraKind:
    return ExtraKind(needs, make, is_pair=is_pair, of_clips=True)


def _picture_offsets(layout: BatchLayout) -> Array:
    """Return offsets [clips + 1]: each clip's first picture, and then the number of pictures."""
    assert layout.region_starts is not None
    return np.asarray(np.take(layout.picture_offsets(), np.append(layout.region_starts, -1)))


def _clip_grids(layout: BatchLayout) -> Array:
    """Return each clip's patches in time, down and across, as [clips, 3]."""
    offsets = _picture_offsets(layout)
    return np.column_stack([np.diff(offsets), layout.grids[offsets[:-1]]])


def _clip_tokens(layout: BatchLayout) -> Array:
    """Return the number of tokens in each clip, as [clips]."""
    patch_offsets = np.append(0, layout.counts.cumsum())[_picture_offsets(layout)]
    return np.diff(patch_offsets) // layout.merge**2


def _each_clip(dtype: DType, value: Callable[[Sample], Any]) -> ExtraKind:
    return _of_clips("", lambda layout: np.array([value(clip) for clip in layout.clips], dtype))


# These are for clips alone, where they take the place of any kind above that has their name.
CLIP_EXTRAS = {
    "frame_indices": _of_clips(
        "", lambda layout: [np.empty(0, I64), *(c.indices for c in layout.clips)]
    ),
    "frames": _each_clip(I64, lambda clip: len(clip.indices)),
    "total_frames": _each_clip(I64, lambda clip: clip.total_frames),
    "fps": _each_clip(F64, lambda clip: clip.fps or np.nan),
    "original_size": _of_clips("", lambda layout: layout.sizes[layout.region_starts], is_pair=True),
    "resized_size": _of_clips(
        "", lambda layout: layout.lengths[_picture_offsets(layout)[:-1]], is_pair=True
    ),
    "grid_thw": _of_clips("patches", _clip_grids),
    "tokens": _of_clips("patches", _clip_tokens),
    "frame_tokens": _of_clips(
        "patches", lambda layout: layout.counts[_picture_offsets(layout)[:-1]] // layout.merge**2
    ),
}


class Extra(NamedTuple):
    """One entry of `extra`."""

    name: str  # of its kind
    kind: ExtraKind
    keys: Mapping[str, Any]
    of: str | None
    take: Any
    dtype: DType | None
    nested: bool

    def values(self, layout: BatchLayout) -> tuple[Array, Sequence[int] | None]:
        """Return the output, and the offsets [images or clips + 1] into its first axis.

        A scalar output has no offsets.
        """
        assert self.kind.make
        made = self.kind.make(layout, **self.keys)
        offsets: Sequence[int]
        if isinstance(made, list):  # its first entry is empty, and gives an empty batch its shape
            offsets = np.cumsum(list(map(len, made))).tolist()
            made = np.concatenate(made)
        elif self.kind.of_pictures and layout.pictures:
            offsets = layout.picture_offsets()
        elif self.kind.of_clips:
            offsets = range(len(layout.clips) + 1)
        else:
            offsets = range(len(layout.sizes) + 1)
        if self.take is not None:
            made = made[:, self.take]
        if self.nested and made.ndim:
            made = made[:, None]
        return np.array(made, self.dtype, order="C"), offsets if made.ndim else None


def table(
    *,
    kind: str,
    stages: list[object] | None = None,
    of: str | None = None,
    take: SideIndex | list[SideIndex] | None = None,
    dtype: str | None = None,
    nested: bool = False,
) -> None:
    """An extra output with options.

    `kind` says what it holds; or `stages` make a second output of pixels. `of` names such an output
    for this one to describe. `take` picks from a height and width by index. `dtype` is its type.
    `nested` adds an axis of length 1 after the first.
    """


def parse(spec: str | Mapping[str, Any], is_video: bool = False) -> Extra:
    """Read a kind's name, or a table."""
    spec = {"kind": spec} if isinstance(spec, str) else spec
    kinds = EXTRAS | CLIP_EXTRAS if is_video else EXTRAS
    name = spec.get("kind")
    if not isinstance(name, str) or name not in kinds:
        if isinstance(name, str) and name in CLIP_EXTRAS:
            raise ConfigError(f'{name!r} needs [input] kind = "video"')
        raise unknown("kind", name, kinds)
    kind = kinds[name]
    common = bind(table, spec, also=tuple(parameters(kind.make)) if kind.make else ())
    allowed = {"kind", "of", *kind.options}
    if kind.is_pair:
        allowed.add("take")
    if odd := set(common) - allowed:
        raise ConfigError(f"key {min(odd)!r} does not suit the kind {name!r}")
    if "stages" in kind.options and "stages" not in common:
        raise ConfigError(f"the kind {name!r} needs the key 'stages'")
    keys = bind(kind.make, spec, also=tuple(spec)) if kind.make else {}
    dtype = dtypes.parse(common["dtype"]) if "dtype" in common else None
    return Extra(
        name, kind, keys, common.get("of"), common.get("take"), dtype, common.get("nested", False)
    )
