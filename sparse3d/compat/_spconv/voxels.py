"""spconv's voxel generators, which keep the first points of each voxel."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from sparse3d_shared._core.checks import MAX_KEYS, checked_int
from sparse3d_shared._tensors.sample_math import take_repeatedly

from ..._arrays.bridge import from_numpy as share_with_torch
from ..._arrays.framework import TORCH
from ..._compile.tracing import untraced
from .leniency import warn_of_refusal
from .windowed import family


class PointToVoxel:
    """Points to zero-padded (M, P, F) voxels, int32 zyx cells and counts.

    Voxels come in the order of their first points. Points outside the range are dropped.
    """

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
        device: Any = "cpu",
    ) -> None:
        # In float32, as spconv computes: a point on a border must fall on the same side.
        sizes, limits = (np.array(v, np.float32) for v in (vsize_xyz, coors_range_xyz))
        self.ndim = len(sizes)
        if limits.shape != (2 * self.ndim,) or not (
            (sizes > 0).all()
            and np.isfinite(limits).all()
            and (limits[self.ndim :] > limits[: self.ndim]).all()
        ):
            raise ValueError(
                "vsize_xyz must be positive, and coors_range_xyz the lower corner followed by the "
                f"upper one; got {vsize_xyz} and {coors_range_xyz}."
            )
        lows, highs = limits.reshape(2, -1)[:, ::-1]
        self.vsize, self.coors_range = sizes[::-1].tolist(), lows.tolist() + highs.tolist()
        self.grid_size = [math.floor(float(n) + 0.5) for n in (highs - lows) / sizes[::-1]]
        if math.prod(self.grid_size) >= MAX_KEYS or max(self.grid_size) >= 2**31:
            raise ValueError(
                f"The grid {self.grid_size} must stay under 2^62 cells, and 2^31 along each axis. "
                "Use larger voxels."
            )
        self.num_point_features = checked_int("num_point_features", num_point_features, self.ndim)
        self.max_num_voxels = checked_int("max_num_voxels", max_num_voxels)
        self.max_num_points_per_voxel = checked_int(
            "max_num_points_per_voxel", max_num_points_per_voxel
        )
        self.device = torch.device(device)

    def __call__(
        self, pc: torch.Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[torch.Tensor, ...]:
        return self.generate_voxel_with_id(pc, clear_voxels, empty_mean)[:3]

    @untraced
    def generate_voxel_with_id(
        self, pc: torch.Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[torch.Tensor, ...]:
        """Also returns each point's int64 voxel, or -1. `empty_mean` pads with a voxel's mean."""
        TORCH.check_array("pc", pc)
        if pc.ndim != 2 or pc.shape[1] != self.num_point_features:
            raise ValueError(
                f"pc must have shape (N, {self.num_point_features}), got {tuple(pc.shape)}."
            )
        if TORCH.is_integer(pc):
            warn_of_refusal(f"pc must hold floats, got {pc.dtype}.")
            pc = pc.float()
        TORCH.check_floating("A voxel generator", pc)
        exact = TORCH.widened((pc if pc.is_cuda else pc.cpu()).detach())
        (rows, cells), points = self._cells(exact), exact.float()
        keys = cells[:, 0]
        for axis in range(1, self.ndim):
            keys = keys * self.grid_size[axis] + cells[:, axis]
        keys, order = keys.sort(stable=True)
        _, run, lengths = keys.unique_consecutive(return_inverse=True, return_counts=True)
        starts = lengths.cumsum(0) - lengths
        slot = torch.arange(len(keys), device=keys.device) - starts[run]

        chosen = order[starts].argsort()[: self.max_num_voxels]
        voxel_of_run = torch.full_like(starts, -1)
        voxel_of_run[chosen] = torch.arange(len(chosen), device=keys.device)
        voxel, rows, capacity = voxel_of_run[run], rows[order], self.max_num_points_per_voxel
        stored = (voxel >= 0) & (slot < capacity)
        voxels = points.new_zeros(len(chosen), capacity, points.shape[1])
        voxels[voxel[stored], slot[stored]] = points[rows[stored]]
        counts = lengths[chosen].clamp(max=capacity)
        if empty_mean:
            is_padding = torch.arange(capacity, device=keys.device) >= counts[:, None]
            means = voxels.sum(1, keepdim=True) / counts[:, None, None]
            voxels = torch.where(is_padding[:, :, None], means, voxels)
        ids = keys.new_full((len(points),), -1)
        ids[rows] = voxel
        results = voxels, cells[order[starts[chosen]]].int(), counts.int(), ids
        return tuple(result.to(pc.device) for result in results)

    def _cells(self, points: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The rows of the points inside the grid, and their cells."""
        lows, sizes = (points.new_tensor(v[: self.ndim]) for v in (self.coors_range, self.vsize))
        cells = ((points[:, : self.ndim].flip(1) - lows) / sizes).floor()
        rows = ((cells >= 0) & (cells < points.new_tensor(self.grid_size))).all(1).nonzero()[:, 0]
        return rows, cells[rows].long()


def gather_features_by_pc_voxel_id(
    seg_res_features: torch.Tensor, pc_voxel_id: torch.Tensor, invalid_value: float = 0
) -> torch.Tensor:
    """Each point's voxel's features, or `invalid_value` where it has none."""
    filler = seg_res_features.new_full((1, *seg_res_features.shape[1:]), invalid_value)
    count, ids = len(seg_res_features), pc_voxel_id.to(filler.device)
    # Through a range, which refuses the filler's own row.
    rows = torch.arange(count, device=ids.device)[ids[ids != -1]]
    rows = ids.long().masked_scatter(ids != -1, rows) % (count + 1)
    picked = take_repeatedly(TORCH, torch.cat([seg_res_features, filler]), rows.flatten())
    return picked.reshape(*rows.shape, *filler.shape[1:])


class Tensor:
    """The part of `cumm.tensorview.Tensor` that carries arrays to and from a generator."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array
        self.shape = list(array.shape)

    def numpy(self) -> np.ndarray:
        return self._array.copy()

    def numpy_view(self) -> np.ndarray:
        return self._array


def from_numpy(array: np.ndarray) -> Tensor:
    return Tensor(array)


class _Point2Voxel:
    """`PointToVoxel` over `cumm.tensorview` tensors."""

    ndim: int

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
    ) -> None:
        if len(vsize_xyz) != self.ndim:
            raise ValueError(f"vsize_xyz must have {self.ndim} sizes, got {vsize_xyz}.")
        self._generator = PointToVoxel(
            vsize_xyz, coors_range_xyz, num_point_features, max_num_voxels, max_num_points_per_voxel
        )
        self.grid_size = self._generator.grid_size

    def point_to_voxel(self, points: Any, clear_voxels: bool = True) -> tuple[Tensor, ...]:
        return self._generate(points, empty_mean=False)

    def point_to_voxel_empty_mean(
        self, points: Any, clear_voxels: bool = True
    ) -> tuple[Tensor, ...]:
        return self._generate(points, empty_mean=True)

    def _generate(self, points: Any, empty_mean: bool) -> tuple[Tensor, ...]:
        array = points if isinstance(points, np.ndarray) else points.numpy()
        results = self._generator(share_with_torch(array, torch.device("cpu")), True, empty_mean)
        return tuple(Tensor(result.numpy()) for result in results)


GENERATORS = family("Point2VoxelCPU", _Point2Voxel)
globals().update(GENERATORS)  # Where pickles of release 0.1.0 look for them.
