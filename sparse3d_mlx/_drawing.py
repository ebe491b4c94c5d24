"""Seeing a tensor."""

from typing import Any

from sparse3d_shared._ops import drawing

from ._tensors import MlxSparseTensor


def mlx_draw_voxels(
    x: MlxSparseTensor,
    channel: int = 0,
    *,
    sample: int = 0,
    frame: int | None = None,
    ax: Any = None,
    cmap: Any = None,
    vmin: float | None = None,
    vmax: float | None = None,
    colorbar: bool = True,
) -> Any:
    """Draw one sample's voxels, coloured by a channel. See `sparse3d.draw_voxels`."""
    MlxSparseTensor._check_instance("x", x)
    return drawing.draw_voxels(x, channel, sample, frame, ax, cmap, vmin, vmax, colorbar)
