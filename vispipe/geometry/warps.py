"""Matrices from a source to an output, as the `Warp` records of kernels/resize/warp.cuh.

Matrices are [n, 3, 3], and act on a column of x, y and 1. One whose last row is exactly 0, 0, 1 is
affine. Each is inverted as its reference would, since the last bits decide pixels.
"""

from collections.abc import Sequence

import numpy as np

from vispipe.base.dtypes import F64, Array

_TAPS = {"nearest": 1, "bilinear": 2, "bicubic": 4}
FILTERS = tuple(_TAPS)
BORDERS = ("constant", "replicate")
# The filters of each match, in the order of `WarpMethod`. Each has both borders. SciPy's cubic is
# a spline through the whole image, which no pixel can compute alone.
MATCHES = {"opencv": FILTERS, "opencv-4": FILTERS, "pillow": FILTERS, "scipy": FILTERS[:2]}
_PILLOW_STEPS = len(MATCHES)
RECORD_FIELDS = 16


def unusable(matrices: Array, match: str) -> Array:
    """Return bool [n]: whether each matrix is not finite, is singular or has no finite inverse."""
    return np.asarray(~np.isfinite(inverses(matrices, match)).all((1, 2)))


def inverses(matrices: Array, match: str) -> Array:
    """Return f64 [n, 3, 3], from output to source. That of an unusable matrix is not finite."""
    matrices = np.asarray(matrices, F64)
    is_affine = _is_affine(matrices)
    is_bad = ~np.isfinite(matrices).all((1, 2))
    with np.errstate(all="ignore"):
        if match.startswith("opencv"):
            inverted = _by_cofactors(matrices, is_affine)
        else:
            # One singular matrix would make NumPy refuse them all.
            is_bad |= np.linalg.slogdet(matrices).sign == 0
            inverted = np.linalg.inv(np.where(is_bad[:, None, None], np.eye(3), matrices))
        inverted[is_affine, 2] = 0, 0, 1
        if match == "pillow":
            inverted = inverted / inverted[:, 2:, 2:]
    inverted[is_bad] = np.nan
    return inverted


def records(
    matrices: Array,
    match: str,
    filter: str,
    border: str,
    fill: Sequence[int],
    size: tuple[int | Array, int | Array],
) -> Array:
    """Return i64 [n, RECORD_FIELDS]: a `Warp` for each matrix.

    `size` is the output's height and width, each a number or an array [n]. The record of an
    unusable matrix is safe to run, but means nothing.
    """
    if filter not in MATCHES.get(match, ()) or border not in BORDERS:
        raise ValueError(f"there is no {filter} warp with a {border} border that matches {match}")
    inverted = inverses(matrices, match)
    is_affine = _is_affine(matrices)
    packed = np.empty((len(inverted), RECORD_FIELDS), np.int64)
    # After the inverse come the method, whether it is a perspective, the taps, the border and the
    # three levels of the fill.
    packed[:, 9:] = list(MATCHES).index(match), 0, _TAPS[filter], border == "replicate", *fill
    packed[:, 10] = ~is_affine
    if (match, filter) == ("pillow", "nearest"):
        with np.errstate(all="ignore"):
            rows, walks = _pillow_nearest(inverted[:, :2], *size)
        inverted[is_affine, :2] = rows[is_affine]
        packed[is_affine & walks, 9] = _PILLOW_STEPS
    packed[:, :9] = inverted.reshape(-1, 9).view(np.int64)
    return packed


def _is_affine(matrices: Array) -> Array:
    return np.asarray((matrices[:, 2] == (0, 0, 1)).all(1))


def _by_cofactors(matrices: Array, is_affine: Array) -> Array:
    """Return the inverses [n, 3, 3] with OpenCV's roundings, which differ for an affine matrix."""
    first, second, third = matrices.swapaxes(0, 1)
    columns = np.cross(second, third), np.cross(third, first), np.cross(first, second)
    terms = first * columns[0]
    determinant = terms[:, 0] + terms[:, 1] + terms[:, 2]
    inverted = np.stack(columns, 2) * (1 / determinant)[:, None, None]
    shifts = -inverted[:, :2, 0] * first[:, 2:] - inverted[:, :2, 1] * second[:, 2:]
    inverted[is_affine, :2, 2] = shifts[is_affine]
    inverted[np.isinf(determinant)] = np.nan
    return np.asarray(inverted)


def _pillow_nearest(rows: Array, height: int | Array, width: int | Array) -> tuple[Array, Array]:
    """Return (coefficients [n, 2, 3], walks: bool [n]) as Pillow's nearest filter has them.

    `rows` are the first two rows of affine inverses, [n, 2, 3]. To walk is to add a step for each
    pixel, which piles up rounding errors.

    Pillow takes 16 fractional bits if the warp is more than a scaling and the output's corners
    fit. Sums of those are exact in f64, so the usual formula serves. Otherwise it walks in f64.
    """
    across, down, shift = rows.transpose(2, 1, 0)
    corners = [x * across + y * down + shift for x in (0, width) for y in (0, height)]
    overflows = (np.abs(corners) >= 32768).any((0, 1))
    only_scales = (down[0] == 0) & (across[1] == 0)
    walks = overflows | only_scales
    fixed = np.floor(np.array([across, down, shift + across / 2 + down / 2]) * 65536 + 0.5) / 65536
    fixed[2] -= (fixed[0] + fixed[1]) / 2
    walked = np.array([across, down, shift + down / 2 + across / 2])
    return np.where(walks, walked, fixed).transpose(2, 1, 0), walks
