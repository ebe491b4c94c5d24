"""Running a model over a scene in pieces."""

from collections.abc import Callable
from typing import TypeVar

import mlx.core as mx
from mlx import nn

from sparse3d_shared._core.checks import Size
from sparse3d_shared._tiling import applying
from sparse3d_shared._tiling.runner import Runner

from ._tensors import MlxSparseTensor

Result = TypeVar("Result")


def mlx_apply_in_tiles(
    model: Callable[[MlxSparseTensor], Result],
    x: MlxSparseTensor,
    max_voxels: int,
    *,
    halo: Size | None = None,
    progress: bool = False,
) -> Result:
    """What `model(x)` gives, from pieces of the scene. See `sparse3d.apply_in_tiles`.

    One process runs all the pieces.
    """
    MlxSparseTensor._check_instance("x", x)
    return applying.apply_in_tiles(x, _Runner(model), max_voxels, halo, progress, None)


class _Runner(Runner):
    module_type = nn.Module
    entry = "__call__"

    def settled(self, array: mx.array) -> mx.array:
        mx.eval(array)
        return array
