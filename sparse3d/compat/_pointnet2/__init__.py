"""The PointNet++ extension of VoteNet and Mask3D. Only its sampling of points is provided."""

import numpy as np
import torch
from torch import Tensor

from .._importer import Modules, named, unavailable

_UNAVAILABLE = (
    "ball_query",
    "gather_points",
    "gather_points_grad",
    "group_points",
    "group_points_grad",
    "three_interpolate",
    "three_interpolate_grad",
    "three_nn",
)
_PADDING_SQUARED_NORM = 1e-3  # The original takes a point this near the origin for padding.
_MAX_THREAD_BITS = 9


def furthest_point_sampling(points: Tensor, count: int) -> Tensor:
    """(B, count) rows of (B, N, 3) points: row 0, then always the furthest from those chosen."""
    if points.ndim != 3 or points.shape[1] == 0 or points.shape[2] != 3:
        raise ValueError(f"points must have shape (B, N, 3), N > 0; got {tuple(points.shape)}.")
    order = torch.from_numpy(_tie_order(points.shape[1])).to(points.device)
    points = points.detach()[:, order].mT.contiguous()
    gaps = torch.where(points.square().sum(1) > _PADDING_SQUARED_NORM, 1e10, -1.0)
    chosen = order.new_zeros(len(points), count)
    for step in range(1, count):
        latest = points.take_along_dim(chosen[:, step - 1, None, None], 2)
        gaps = torch.minimum(gaps, (points - latest).square().sum(1))
        chosen[:, step] = gaps.argmax(1)
    return order[chosen].int()


def _tie_order(count: int) -> np.ndarray:
    """The rows as the original's reduction prefers them, since voxels are often equally far.

    Row r goes to thread r % threads. The thread with the lower bit-reversed number wins.
    """
    rows, bits = np.arange(count), min(count.bit_length() - 1, _MAX_THREAD_BITS)
    return np.lexsort([rows, *(rows >> bit & 1 for bit in reversed(range(bits)))])


def modules() -> Modules:
    functions = named(furthest_point_sampling) | unavailable("pointnet2._ext", *_UNAVAILABLE)
    return {"pointnet2._ext": functions}
