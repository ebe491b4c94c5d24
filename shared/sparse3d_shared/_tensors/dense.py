"""Between sparse sites and dense grids."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._core.checks import (
    INT32_MIN,
    MAX_AXES,
    Sizes,
    check_dense_size,
    check_row_count,
    checked_int,
    checked_sizes,
)
from .._core.framework import Array, Framework
from .._core.plan_ops import HOST
from .._geometry.keys import Box
from .._geometry.sites import SiteSet


def to_grid(framework: Framework, feats: Array, sites: SiteSet, shape: Any = None) -> Array:
    """The (B, *C, *grid) array of `feats` on `sites`."""
    check_non_negative("to_dense", sites)
    channels = tuple(feats.shape[1:])
    extent = sites.spatial_shape if shape is None else _checked_extent(shape, sites, channels)
    grid = (sites.batch_size, *extent)
    check_dense_size((grid[0], *channels, *grid[1:]))
    # Through the index, which refuses duplicates: one would overwrite the other.
    cells = Box((0,) * len(grid), grid).keys(sites.ops, sites.index.coords)
    dense = framework.place(feats, framework.from_plan(cells, feats), math.prod(grid))
    dense = dense.reshape((*grid, *channels))
    for _ in range(sites.axes):
        dense = framework.xp.moveaxis(dense, 1, -1)
    return dense


def check_non_negative(method: str, sites: SiteSet) -> None:
    lowest = min(sites.bounds()[0])
    if lowest < 0:
        raise ValueError(
            f"{method} needs non-negative coords, got {lowest}. Subtract each axis's minimum first."
        )


def _checked_extent(shape: Any, sites: SiteSet, channels: Sizes) -> Sizes:
    """The grid that `shape` asks for, alone or after (B, *C)."""
    leading = (sites.batch_size, *channels)
    shape = shape.tolist() if hasattr(shape, "tolist") else shape
    if isinstance(shape, (tuple, list)) and len(shape) == len(leading) + sites.axes:
        if tuple(shape[: len(leading)]) != leading:
            raise ValueError(
                f"shape must be the grid's {sites.axes} sizes, alone or after the tensor's shape "
                f"{leading}; got {tuple(shape)}."
            )
        shape = shape[len(leading) :]
    extent = checked_sizes("shape", shape, sites.axes, 0, 2**31)
    needed = tuple(high + 1 for high in sites.bounds()[1][1:])
    if any(least > size for least, size in zip(needed, extent, strict=True)):
        raise ValueError(
            f"shape {extent} does not hold every site; they need {needed}. Enlarge it, or drop "
            "the sites outside it with sparse_prune."
        )
    return extent


def from_grid(
    framework: Framework, dense: Array, mask: Array | None, axes: int
) -> tuple[Array, Array]:
    """The features and sorted coordinates of the chosen cells of a (B, *C, *grid) array."""
    framework.check_array("dense", dense)
    if dense.ndim <= axes:
        raise ValueError(
            f"dense must have shape (B, *C, *grid) with a {axes}D grid, got {tuple(dense.shape)}. "
            "Pass axes= for another number of axes."
        )
    channels, grid = tuple(dense.shape[1:-axes]), (dense.shape[0], *dense.shape[-axes:])
    if mask is None:
        mask = (dense != 0).reshape((grid[0], math.prod(channels), *grid[1:])).any(1)
    framework.check_array("mask", mask)
    framework.check_same_device("mask", mask, "dense", dense)
    if tuple(mask.shape) != grid:
        raise ValueError(
            f"mask must have shape (B, *grid) = {grid}, got {tuple(mask.shape)}. "
            f"Pass axes= if the grid is not {axes}D."
        )
    ops = framework.plan_ops(dense)
    cells = ops.nonzero(framework.to_plan(mask != 0).reshape(-1))
    for _ in range(axes):
        dense = framework.xp.moveaxis(dense, -1, 1)
    rows = dense.reshape((math.prod(grid), *channels))
    coords = Box((0,) * len(grid), grid).coords(ops, cells)
    feats = framework.take(rows, framework.from_plan(cells, dense))
    return feats, framework.from_plan(coords, dense)


def box_coords(aabb: Sequence[int], batch_size: int) -> np.ndarray:
    """Every cell of an inclusive box in every sample, the last axis fastest."""
    axes, odd = divmod(len(aabb), 2)
    if odd or not 1 <= axes <= MAX_AXES:
        raise ValueError(
            f"aabb must be two corners of 1 to {MAX_AXES} axes, as (x0, y0, z0, x1, y1, z1) is "
            f"in 3D; got {aabb!r}."
        )
    corners = [checked_int("aabb", corner, INT32_MIN) for corner in aabb]
    lows, highs = corners[:axes], corners[axes:]
    if any(low > high for low, high in zip(lows, highs, strict=True)):
        raise ValueError(f"aabb must give its low corner first, got {aabb!r}.")
    box = Box.spanning(batch_size, lows, highs)
    check_row_count("The box", box.volume)
    return box.coords(HOST, HOST.arange(box.volume))
