"""Dense grids as sparse tensors with every site, so that the dense models share our layers."""

from typing import Any

import mlx.core as mx

from sparse3d_shared._tensors.dense import box_coords

from .._arrays.framework import MLX
from .._tensors import MlxSparseTensor


def check_grid(x: Any, channels: int, side: int | None = None) -> None:
    MLX.check_array("x", x)
    MLX.check_floating("x", x)
    fits = x.ndim == 5 and x.shape[1] == channels and 0 not in x.shape[2:]
    if not fits or (side is not None and x.shape[2:] != (side,) * 3):
        sides = "X, Y, Z" if side is None else f"{side}, {side}, {side}"
        raise ValueError(
            f"x must have shape (B, {channels}, {sides}), with its channels first; got {x.shape}."
        )


def on_every_site(grid: mx.array) -> MlxSparseTensor:
    """A (B, X, Y, Z, C) array, with the last axis of its sites running fastest."""
    batch_size, *sides, channels = grid.shape
    coords = box_coords([0, 0, 0, *(side - 1 for side in sides)], batch_size)
    feats = grid.reshape(len(coords), channels)
    return MlxSparseTensor(feats, mx.array(coords), (batch_size,), spatial_shape=sides)


def as_grid(x: MlxSparseTensor) -> mx.array:
    """The inverse of `on_every_site`."""
    return x.feats.reshape(len(x), *x.spatial_shape, x.feats.shape[1])
