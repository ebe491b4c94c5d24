"""Functions for any number of axes, and removing an axis."""

from collections.abc import Hashable

import torch

from sparse3d_shared._core.checks import Size
from sparse3d_shared._layers.weightless import CollapseBase
from sparse3d_shared._ops.collapsing import collapse
from sparse3d_shared._ops.convolution import describe, kernel_settings

from ._arrays.framework import TORCH
from ._autograd.row_reduce import reduce_rows
from ._convolution import convolve
from ._tensors import SparseTensor
from ._weightless import Weightless


def sparse_conv(
    x: SparseTensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Size = 1,
    dilation: Size = 1,
    padding: Size | None = None,
    indice_key: Hashable = None,
    *,
    groups: int = 1,
    site_rule: str = "covering",
    onto: SparseTensor | torch.Tensor | None = None,
    kernel_shape: str = "box",
    kernel_size: Size | None = None,
) -> SparseTensor:
    """`SparseConv3d` for any D, with a (C_out, *kernel, C_in / groups) weight.

    A cross needs `kernel_size`, since its weight has one axis for all the taps.
    """
    kernel = kernel_settings(SparseTensor, x, kernel_shape, kernel_size)
    conv = describe(TORCH, "forward", stride, dilation, padding, site_rule, groups, **kernel)
    return convolve(x, weight, bias, conv, indice_key, onto)


def sparse_inverse_conv(
    x: SparseTensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Size = 1,
    dilation: Size = 1,
    indice_key: Hashable = None,
    *,
    groups: int = 1,
    site_rule: str = "covering",
    padding: Size | None = None,
    onto: SparseTensor | torch.Tensor | None = None,
    kernel_shape: str = "box",
    kernel_size: Size | None = None,
) -> SparseTensor:
    """`SparseInverseConv3d` for any D, with a (C_in, *kernel, C_out / groups) weight.

    A cross needs `kernel_size`, since its weight has one axis for all the taps.
    """
    kernel = kernel_settings(SparseTensor, x, kernel_shape, kernel_size)
    conv = describe(TORCH, "inverse", stride, dilation, padding, site_rule, groups, **kernel)
    return convolve(x, weight, bias, conv, indice_key, onto)


def sparse_conv_transpose(
    x: SparseTensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Size = 1,
    dilation: Size = 1,
    padding: Size | None = None,
    indice_key: Hashable = None,
    *,
    groups: int = 1,
    onto: SparseTensor | torch.Tensor | None = None,
    output_padding: Size = 0,
    kernel_shape: str = "box",
    kernel_size: Size | None = None,
) -> SparseTensor:
    """`SparseConvTranspose3d` for any D, with a (C_in, *kernel, C_out / groups) weight.

    A cross needs `kernel_size`, since its weight has one axis for all the taps.
    """
    kernel = kernel_settings(SparseTensor, x, kernel_shape, kernel_size)
    conv = describe(
        TORCH,
        "transposed",
        stride,
        dilation,
        padding,
        groups=groups,
        output_padding=output_padding,
        **kernel,
    )
    return convolve(x, weight, bias, conv, indice_key, onto)


def sparse_collapse(
    x: SparseTensor, axis: int = -1, reduce: str = "max", *, size: int | None = None
) -> SparseTensor:
    """The tensor without one spatial axis, such as a bird's-eye view of a 3D one.

    Voxels that differ only along `axis` become one. The result is sorted, keeps the scale and any
    declared extent of the other axes, and has no link. Differentiable.

    Args:
        x: A tensor of two or more axes.
        axis: 0 for x, 1 for y, and so on; the batch column does not count. -1 is the last.
        reduce: "max", "mean" or "sum" of the voxels present, or "concat" to fold the axis into the
            channels: `out[row, c * size + cell] = x[voxel, c]`, with zeros for the absent.
        size: For "concat", the cells along the axis. Default: the declared `spatial_shape`'s.
    """
    SparseTensor._check_instance("x", x)
    return collapse(x, reduce_rows, axis, reduce, size)


class SparseCollapse(CollapseBase[SparseTensor], Weightless):
    """`sparse_collapse` as a layer, with the same arguments."""
