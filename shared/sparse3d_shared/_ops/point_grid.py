"""Where voxels lie among points. Voxel i spans [i, i + 1) times its size, from the origin."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._core.checks import per_axis
from .._core.plan_ops import PlanArray, PlanOps
from .._geometry.sites import SiteSet
from .._tensors.storage import Scale

# Positions beyond this are as far from every int32 site as any, and still fit an integer.
FAR = 2.0**32
# In voxels. 0.9 / 0.03 is a little over 30, and means 30.
_ROUNDING = 1e-3


@dataclass(frozen=True, eq=False)
class PointGrid:
    """Float64 lengths for each axis. A voxel's size is `voxel_size * scale`."""

    voxel_size: np.ndarray
    origin: np.ndarray
    scale: Scale
    end: np.ndarray | None = None  # The high corner of a bounded grid.

    @classmethod
    def checked(cls, voxel_size: Any, origin: Any, scale: Scale, bounds: Any = None) -> "PointGrid":
        axes = len(scale)
        sizes, corner = _lengths("voxel_size", voxel_size, axes), _lengths("origin", origin, axes)
        if not (np.isfinite(sizes).all() and (sizes > 0).all()):
            raise ValueError(f"voxel_size must be positive and finite, got {voxel_size!r}.")
        if not np.isfinite(corner).all():
            raise ValueError(f"origin must be finite, got {origin!r}.")
        if bounds is None:
            return cls(sizes, corner, scale)
        low, high = checked_bounds(bounds, axes)
        if corner.any() and (corner != low).any():
            raise ValueError(
                f"The low corner of bounds, {low.tolist()}, is the origin; got origin {origin!r} "
                "as well. Leave origin out."
            )
        return cls(sizes, low, scale, high)

    @property
    def sizes(self) -> np.ndarray:
        return self.voxel_size * np.array(self.scale, np.float64)

    @property
    def extent(self) -> Any:
        """How many voxels cover the bounds along each axis, or None without bounds."""
        if self.end is None:
            return None
        counts = ((self.end - self.origin) / self.sizes).tolist()
        if max(counts) > 2**31:
            raise ValueError(
                f"bounds span {max(counts):.3g} voxels along an axis; the limit is 2^31. "
                "Narrow them, or use a larger voxel_size."
            )
        return tuple(max(math.ceil(count - _ROUNDING), 1) for count in counts)

    def positions(self, ops: PlanOps, points: PlanArray) -> PlanArray:
        """Float64 points in voxels."""
        positions = (points - ops.adopt(self.origin)) / ops.adopt(self.voxel_size)
        if all(factor == 1 for factor in self.scale):
            return positions
        # Not one division by `sizes`, whose rounding could part a point from its finer voxel.
        ratios = np.array([factor.as_integer_ratio() for factor in self.scale], np.float64)
        return positions * ops.adopt(ratios[:, 1]) / ops.adopt(ratios[:, 0])

    def cells(self, ops: PlanOps, points: PlanArray) -> PlanArray:
        """Each point's voxel, in float64. Meaningless for a point outside the bounds."""
        cells = ops.xp.floor(self.positions(ops, points))
        if self.end is None:
            return cells
        last = ops.adopt(np.array(self.extent, np.float64) - 1)
        return ops.xp.minimum(ops.xp.clip(cells, 0, None), last)

    def holds(self, ops: PlanOps, points: PlanArray, is_float32: bool) -> PlanArray:
        """Which points lie within the bounds, as a comparison in their own precision says."""
        corners = np.array([self.origin, self.end], np.float32 if is_float32 else np.float64)
        low, high = ops.adopt(corners.astype(np.float64))
        return ((points >= low) & (points < high)).all(1)

    def warn_if_origin_is_missed(self, sites: SiteSet, points: PlanArray, stacklevel: int) -> None:
        """A tensor does not store its origin, but a declared grid has no negative cell."""
        if sites.extent is None or self.end is not None or self.origin.any():
            return
        below = int((points < sites.ops.adopt(-self.sizes)).any(1).sum())
        if 10 * below > len(points):
            warnings.warn(
                f"{below} of {len(points)} points lie below the tensor's grid, which is taken to "
                "start at 0. Pass the bounds= or origin= that it was voxelized with.",
                stacklevel=stacklevel + 1,
            )


def _lengths(name: str, value: Any, axes: int) -> np.ndarray:
    return np.array(per_axis(name, value, axes), np.float64)


def checked_bounds(bounds: Any, axes: int) -> tuple[np.ndarray, np.ndarray]:
    corners = bounds.tolist() if hasattr(bounds, "tolist") else bounds
    if not isinstance(corners, (tuple, list)) or len(corners) != 2:
        raise ValueError(
            f"bounds must be two corners (low, high), each one number or {axes}; got {bounds!r}."
        )
    low, high = (_lengths("Each corner of bounds", corner, axes) for corner in corners)
    if not (np.isfinite([low, high]).all() and (low < high).all()):
        raise ValueError(
            f"bounds must be finite corners (low, high), with low < high on every axis; got "
            f"{bounds!r}."
        )
    return low, high
