"""Between sparse sites and dense grids."""

import math
from collections.abc import Sequence

import numpy as np

from .._core.checks import INT32_MIN, check_dense_size, check_row_count, checked_int
from .._core.framework import Array, Framework
from .._core.plan_ops import HOST
from .._geometry.keys import Box
from .._geometry.sites import SiteSet


def to_grid(framework: Framework, feats: Array, sites: SiteSet) -> Array:
    """The (B, *C, X, Y, Z) array of `feats` on `sites`."""
    lowest = min(sites.bounds()[0])
    if lowest < 0:
        raise ValueError(
            f"to_dense needs non-negative coords, got {lowest}. Subtract each axis's minimum first."
        )
    channels, grid = tuple(feats.shape[1:]), (sites.batch_size, *sites.spatial_shape)
    check_dense_size((grid[0], *channels, *grid[1:]))
    # Through the index, which refuses duplicates: one would overwrite the other.
    cells = Box((0, 0, 0, 0), grid).keys(sites.ops, sites.index.coords)
    dense = framework.place(feats, framework.from_plan(cells, feats), math.prod(grid))
    dense = dense.reshape((*grid, *channels))
    for _ in range(3):
        dense = framework.xp.moveaxis(dense, 1, -1)
    return dense


def from_grid(framework: Framework, dense: Array, mask: Array | None) -> tuple[Array, Array]:
    """The features and sorted coordinates of the chosen cells of a (B, *C, X, Y, Z) array."""
    framework.check_array("dense", dense)
    if dense.ndim < 4:
        raise ValueError(f"dense must have shape (B, *C, X, Y, Z), got {tuple(dense.shape)}.")
    channels, grid = tuple(dense.shape[1:-3]), (dense.shape[0], *dense.shape[-3:])
    if mask is None:
        mask = (dense != 0).reshape((grid[0], math.prod(channels), *grid[1:])).any(1)
    framework.check_array("mask", mask)
    framework.check_same_device("mask", mask, "dense", dense)
    if tuple(mask.shape) != grid:
        raise ValueError(f"mask must have shape (B, X, Y, Z) = {grid}, got {tuple(mask.shape)}.")
    ops = framework.plan_ops(dense)
    cells = ops.nonzero(framework.to_plan(mask != 0).reshape(-1))
    for _ in range(3):
        dense = framework.xp.moveaxis(dense, -1, 1)
    rows = dense.reshape((math.prod(grid), *channels))
    coords = Box((0, 0, 0, 0), grid).coords(ops, cells)
    feats = framework.take(rows, framework.from_plan(cells, dense))
    return feats, framework.from_plan(coords, dense)


def box_coords(aabb: Sequence[int], batch_size: int) -> np.ndarray:
    """Every cell of an inclusive box in every sample, z fastest."""
    if len(aabb) != 6:
        raise ValueError(f"aabb must be (x0, y0, z0, x1, y1, z1), got {aabb!r}.")
    corners = [checked_int("aabb", corner, INT32_MIN) for corner in aabb]
    lows, highs = corners[:3], corners[3:]
    if any(low > high for low, high in zip(lows, highs, strict=True)):
        raise ValueError(f"aabb must give its low corner first, got {aabb!r}.")
    box = Box.spanning(batch_size, lows, highs)
    check_row_count("The box", box.volume)
    return box.coords(HOST, HOST.arange(box.volume))
