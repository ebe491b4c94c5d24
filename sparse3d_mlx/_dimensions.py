"""Functions for any number of axes, and removing an axis."""

from collections.abc import Hashable

import mlx.core as mx

from sparse3d_shared._core.checks import Size
from sparse3d_shared._layers.weightless import CollapseBase
from sparse3d_shared._ops.collapsing import collapse
from sparse3d_shared._ops.convolution import describe, kernel_settings

from ._arrays.framework import MLX
from ._autograd.row_reduce import reduce_rows
from ._convolution import convolve
from ._tensors import MlxSparseTensor
from ._weightless import Weightless


def mlx_sparse_conv(
    x: MlxSparseTensor,
    weight: mx.array,
    bias: mx.array | None = None,
    stride: Size = 1,
    dilation: Size = 1,
    padding: Size | None = None,
    indice_key: Hashable = None,
    *,
    groups: int = 1,
    site_rule: str = "covering",
    onto: MlxSparseTensor | mx.array | None = None,
    kernel_shape: str = "box",
    kernel_size: Size | None = None,
) -> MlxSparseTensor:
    """`MlxSparseConv3d` for any D, with a (C_out, *kernel, C_in / groups) weight.

    A cross needs `kernel_size`, since its weight has one axis for all the taps.
    """
    kernel = kernel_settings(MlxSparseTensor, x, kernel_shape, kernel_size)
    conv = describe(MLX, "forward", stride, dilation, padding, site_rule, groups, **kernel)
    return convolve(x, weight, bias, conv, indice_key, onto)


def mlx_sparse_inverse_conv(
    x: MlxSparseTensor,
    weight: mx.array,
    bias: mx.array | None = None,
    stride: Size = 1,
    dilation: Size = 1,
    indice_key: Hashable = None,
    *,
    groups: int = 1,
    site_rule: str = "covering",
    padding: Size | None = None,
    onto: MlxSparseTensor | mx.array | None = None,
    kernel_shape: str = "box",
    kernel_size: Size | None = None,
) -> MlxSparseTensor:
    """`MlxSparseInverseConv3d` for any D, with a (C_in, *kernel, C_out / groups) weight.

    A cross needs `kernel_size`, since its weight has one axis for all the taps.
    """
    kernel = kernel_settings(MlxSparseTensor, x, kernel_shape, kernel_size)
    conv = describe(MLX, "inverse", stride, dilation, padding, site_rule, groups, **kernel)
    return convolve(x, weight, bias, conv, indice_key, onto)


def mlx_sparse_conv_transpose(
    x: MlxSparseTensor,
    weight: mx.array,
    bias: mx.array | None = None,
    stride: Size = 1,
    dilation: Size = 1,
    padding: Size | None = None,
    indice_key: Hashable = None,
    *,
    groups: int = 1,
    onto: MlxSparseTensor | mx.array | None = None,
    output_padding: Size = 0,
    kernel_shape: str = "box",
    kernel_size: Size | None = None,
) -> MlxSparseTensor:
    """`MlxSparseConvTranspose3d` for any D, with a (C_in, *kernel, C_out / groups) weight.

    A cross needs `kernel_size`, since its weight has one axis for all the taps.
    """
    kernel = kernel_settings(MlxSparseTensor, x, kernel_shape, kernel_size)
    conv = describe(
        MLX,
        "transposed",
        stride,
        dilation,
        padding,
        groups=groups,
        output_padding=output_padding,
        **kernel,
    )
    return convolve(x, weight, bias, conv, indice_key, onto)


def mlx_sparse_collapse(
    x: MlxSparseTensor, axis: int = -1, reduce: str = "max", *, size: int | None = None
) -> MlxSparseTensor:
    """The tensor without one spatial axis. See `sparse3d.sparse_collapse`."""
    MlxSparseTensor._check_instance("x", x)
    return collapse(x, reduce_rows, axis, reduce, size)


class MlxSparseCollapse(CollapseBase[MlxSparseTensor], Weightless):
    """`mlx_sparse_collapse` as a layer, with the same arguments."""
