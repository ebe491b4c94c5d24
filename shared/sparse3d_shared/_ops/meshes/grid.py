"""The grid that a mesh is laid on."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._core.checks import Sizes, checked_sizes
from ..._core.plan_ops import HOST
from ..._tensors.sparse import checked_scale
from ..point_grid import PointGrid, checked_bounds

MAX_GRID_SIZE = 2**20 - 1  # So that an edge's key fits 62 bits.

Bounds = tuple[tuple[float, ...], tuple[float, ...]]


@dataclass(frozen=True, eq=False)
class MeshGrid:
    """Voxel c spans `origin + c * voxel_size` to `origin + (c + 1) * voxel_size`, in float64."""

    origin: np.ndarray
    voxel_size: np.ndarray
    sizes: Sizes

    @classmethod
    def checked(cls, origin: Any, voxel_size: Any, grid_size: Any) -> "MeshGrid":
        lengths = _point_grid(voxel_size, origin)
        return cls(lengths.origin, lengths.voxel_size, checked_grid_size(grid_size))

    @classmethod
    def dividing(cls, bounds: Any, grid_size: Any) -> "MeshGrid":
        (low, high), sizes = checked_bounds(bounds, 3), checked_grid_size(grid_size)
        return cls.checked(low, (high - low) / sizes, sizes)

    @classmethod
    def for_mesh(
        cls, points: np.ndarray, grid_size: Any, voxel_size: Any, bounds: Any
    ) -> "MeshGrid":
        """The grid of the public `mesh_to_voxels`."""
        if (grid_size is None) == (voxel_size is None):
            raise ValueError(
                "Pass one of grid_size and voxel_size; got "
                f"grid_size={grid_size!r} and voxel_size={voxel_size!r}."
            )
        if bounds is not None and voxel_size is None:
            return cls.dividing(bounds, grid_size)
        if bounds is not None:
            covered = _point_grid(voxel_size, 0, bounds)
            return cls.checked(covered.origin, covered.voxel_size, counted(covered.extent))
        low, high = np.array(HOST.column_bounds(points)) if len(points) else np.zeros((2, 3))
        # Half a voxel to spare on each side keeps the outermost faces within the grid.
        if voxel_size is None:
            sizes = np.array(checked_grid_size(grid_size, minimum=2))
            lengths = np.full(3, ((high - low) / (sizes - 1)).max() or 1.0)
        else:
            lengths = _point_grid(voxel_size, 0).voxel_size
            sizes = np.array(counted(np.ceil((high - low) / lengths) + 1))
        return cls.checked((low + high - sizes * lengths) / 2, lengths, sizes)

    @property
    def bounds(self) -> Bounds:
        end = self.origin + self.voxel_size * self.sizes
        return tuple(self.origin.tolist()), tuple(end.tolist())


def counted(sizes: Any) -> Sizes:
    """A grid's size, from the whole numbers that a `voxel_size` gave."""
    if not all(1 <= size <= MAX_GRID_SIZE for size in sizes):
        raise ValueError(
            f"voxel_size gives a grid of {' x '.join(f'{size:.0f}' for size in sizes)} voxels; "
            f"each axis may have from 1 to {MAX_GRID_SIZE}. Check that it is in the mesh's units."
        )
    return tuple(map(int, sizes))


def _point_grid(voxel_size: Any, origin: Any, bounds: Any = None) -> PointGrid:
    return PointGrid.checked(voxel_size, origin, checked_scale(1, 3), bounds)


def checked_grid_size(grid_size: Any, minimum: int = 1) -> Sizes:
    return checked_sizes("grid_size", grid_size, 3, minimum, MAX_GRID_SIZE)
