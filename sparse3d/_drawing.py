"""Seeing a tensor."""

from typing import Any

from sparse3d_shared._ops import drawing

from ._tensors import SparseTensor


def draw_voxels(
    x: SparseTensor,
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
    """Draw one sample's voxels, coloured by a channel. Needs matplotlib.

    Voxels are cubes in 3D and 4D, and squares in 1D and 2D. Each measures `x.scale`, so the levels
    of a network line up.

    Args:
        x: The voxels, on any device.
        channel: Which feature gives the colour, counted through all of (*C). NaN is grey.
        sample: Which sample of the batch.
        frame: For a 4D tensor, the coordinate on its last axis. Default: the sample's lowest.
        ax: The matplotlib axes to draw on, with `projection="3d"` for cubes. Default: those of a
            new pyplot figure.
        cmap: A matplotlib colour map, or its name.
        vmin: The value at the low end of the colour map. Default: the least finite one drawn.
        vmax: The value at the high end. Default: the greatest finite one drawn.
        colorbar: Whether to add a colour bar.

    Returns:
        The axes. Call `matplotlib.pyplot.show()`, or `ax.figure.savefig(path)`.
    """
    SparseTensor._check_instance("x", x)
    return drawing.draw_voxels(x, channel, sample, frame, ax, cmap, vmin, vmax, colorbar)
