"""Convolving with a (taps, C_in, C_out) `kernel`, as MinkowskiEngine and torchsparse store it."""

import math

import torch
from torch import nn

from sparse3d_shared._core.checks import dtype_mismatch
from sparse3d_shared._core.listening import report_unbounded
from sparse3d_shared._geometry.neighbours import NeighbourMap

from .._arrays.framework import TORCH
from .._autograd.products import gather_multiply
from .._backends import backend_for
from .._convolution import autocast_operands


def multiply_taps(
    feats: torch.Tensor,
    kernel: torch.Tensor,
    bias: torch.Tensor | None,
    neighbours: NeighbourMap,
    order: tuple[int, ...] | None = None,
) -> torch.Tensor:
    """Check the operands and convolve. A (taps, C) kernel works channel by channel.

    `order` gives the kernel's tap for each of the map's, where they differ. That costs a copy.
    """
    if not TORCH.is_tracing():
        report_unbounded("convolves through an adapter that does not report its reach")
    feats, kernel, bias = autocast_operands(feats, kernel, bias)
    _check_operands(feats, kernel, bias, neighbours)
    if order is not None:
        kernel = kernel[list(order)]
    weight = kernel.permute(2, 0, 1)[None] if kernel.ndim == 3 else kernel.T[:, None, :, None]
    bias = None if bias is None else bias.reshape(-1)
    return gather_multiply(feats, weight, bias, neighbours, backend_for(feats))


def _check_operands(
    feats: torch.Tensor, kernel: torch.Tensor, bias: torch.Tensor | None, neighbours: NeighbourMap
) -> None:
    if not feats.is_floating_point() or feats.itemsize < 2:
        raise TypeError(
            f"The features must be float16, bfloat16, float32 or float64, got {feats.dtype}."
        )
    for name, parameter in (("kernel", kernel), ("bias", bias)):
        if parameter is not None:
            TORCH.check_same_device(name, parameter, "feats", feats)
            if parameter.dtype != feats.dtype:
                raise dtype_mismatch(name, parameter, feats)
    table = neighbours.table
    if kernel.ndim not in (2, 3) or len(kernel) != table.taps or 0 in kernel.shape:
        raise ValueError(
            f"kernel must have shape ({table.taps}, C_in, C_out), got {tuple(kernel.shape)}."
        )
    wanted = table.target_count if neighbours.backwards else table.source_count, kernel.shape[1]
    if feats.shape != wanted:
        raise ValueError(
            f"The features must have shape {wanted}, a row for each site and the layer's input "
            f"channels; got {tuple(feats.shape)}."
        )
    if bias is not None and bias.numel() != kernel.shape[-1]:
        raise ValueError(f"bias must have {kernel.shape[-1]} values, got {tuple(bias.shape)}.")


def reset_uniformly(kernel: torch.Tensor, bias: torch.Tensor | None, fan: int) -> None:
    """Draw both within 1 / sqrt(fan) of zero."""
    for parameter in (kernel, bias):
        if parameter is not None:
            nn.init.uniform_(parameter, -1 / math.sqrt(fan), 1 / math.sqrt(fan))
