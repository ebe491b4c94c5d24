"""Convolution and pooling in one, two and four dimensions, and going from one number to another."""

from collections.abc import Hashable
from typing import Any

import mlx.core as mx

from sparse3d_shared._core.checks import Size
from sparse3d_shared._layers.convolution import ConvBase, InverseConvBase, TransposedConvBase
from sparse3d_shared._layers.weightless import CollapseBase, PoolBase
from sparse3d_shared._ops.collapsing import collapse
from sparse3d_shared._ops.convolution import describe

from ._arrays.framework import MLX
from ._autograd.row_reduce import reduce_rows
from ._convolution import _Convolution, convolve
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
    kernel = _kernel_settings(x, kernel_shape, kernel_size)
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
    kernel = _kernel_settings(x, kernel_shape, kernel_size)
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
    kernel = _kernel_settings(x, kernel_shape, kernel_size)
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


def _kernel_settings(
    x: MlxSparseTensor, kernel_shape: str, kernel_size: Size | None
) -> dict[str, Any]:
    MlxSparseTensor._check_instance("x", x)
    return {"axes": x._coordinates.axes, "kernel_shape": kernel_shape, "kernel_size": kernel_size}


def mlx_sparse_collapse(
    x: MlxSparseTensor, axis: int = -1, reduce: str = "max", *, size: int | None = None
) -> MlxSparseTensor:
    """The tensor without one spatial axis. See `sparse3d.sparse_collapse`."""
    MlxSparseTensor._check_instance("x", x)
    return collapse(x, reduce_rows, axis, reduce, size)


class MlxSparseCollapse(CollapseBase[MlxSparseTensor], Weightless):
    """`mlx_sparse_collapse` as a layer, with the same arguments."""


class MlxSparseConv1d(ConvBase[MlxSparseTensor], _Convolution):
    """`MlxSparseConv3d` for coords of shape (N, 2)."""

    _axes = 1


class MlxSparseConv2d(ConvBase[MlxSparseTensor], _Convolution):
    """`MlxSparseConv3d` for coords of shape (N, 3)."""

    _axes = 2


class MlxSparseConv4d(ConvBase[MlxSparseTensor], _Convolution):
    """`MlxSparseConv3d` for coords of shape (N, 5)."""

    _axes = 4


class MlxSparseInverseConv1d(InverseConvBase[MlxSparseTensor], _Convolution):
    """`MlxSparseInverseConv3d` for coords of shape (N, 2)."""

    _axes = 1


class MlxSparseInverseConv2d(InverseConvBase[MlxSparseTensor], _Convolution):
    """`MlxSparseInverseConv3d` for coords of shape (N, 3)."""

    _axes = 2


class MlxSparseInverseConv4d(InverseConvBase[MlxSparseTensor], _Convolution):
    """`MlxSparseInverseConv3d` for coords of shape (N, 5)."""

    _axes = 4


class MlxSparseConvTranspose1d(TransposedConvBase[MlxSparseTensor], _Convolution):
    """`MlxSparseConvTranspose3d` for coords of shape (N, 2)."""

    _axes = 1


class MlxSparseConvTranspose2d(TransposedConvBase[MlxSparseTensor], _Convolution):
    """`MlxSparseConvTranspose3d` for coords of shape (N, 3)."""

    _axes = 2


class MlxSparseConvTranspose4d(TransposedConvBase[MlxSparseTensor], _Convolution):
    """`MlxSparseConvTranspose3d` for coords of shape (N, 5)."""

    _axes = 4


class MlxSparseMaxPool1d(PoolBase[MlxSparseTensor], Weightless):
    """`MlxSparseMaxPool3d` for coords of shape (N, 2)."""

    _op = "max"
    _axes = 1


class MlxSparseMaxPool2d(PoolBase[MlxSparseTensor], Weightless):
    """`MlxSparseMaxPool3d` for coords of shape (N, 3)."""

    _op = "max"
    _axes = 2


class MlxSparseMaxPool4d(PoolBase[MlxSparseTensor], Weightless):
    """`MlxSparseMaxPool3d` for coords of shape (N, 5)."""

    _op = "max"
    _axes = 4


class MlxSparseAvgPool1d(PoolBase[MlxSparseTensor], Weightless):
    """`MlxSparseAvgPool3d` for coords of shape (N, 2)."""

    _op = "mean"
    _axes = 1


class MlxSparseAvgPool2d(PoolBase[MlxSparseTensor], Weightless):
    """`MlxSparseAvgPool3d` for coords of shape (N, 3)."""

    _op = "mean"
    _axes = 2


class MlxSparseAvgPool4d(PoolBase[MlxSparseTensor], Weightless):
    """`MlxSparseAvgPool3d` for coords of shape (N, 5)."""

    _op = "mean"
    _axes = 4
