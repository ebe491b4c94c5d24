"""Submanifold, strided, inverse and transposed convolution."""

from collections.abc import Hashable

import mlx.core as mx

from sparse3d_shared._core.checks import Size
from sparse3d_shared._layers.convolution import (
    ConvBase,
    ConvSettings,
    InverseConvBase,
    TransposedConvBase,
    initial_bound,
)
from sparse3d_shared._ops.convolution import (
    Convolution,
    describe,
    grouped_weight,
    plan_convolution,
)

from ._arrays.framework import MLX
from ._autograd.products import gather_multiply
from ._backends import backend_for
from ._forwarding import Forwarding
from ._tensors import MlxSparseTensor


def mlx_sparse_conv3d(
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
) -> MlxSparseTensor:
    """`MlxSparseConv3d` with a given (C_out, Kx, Ky, Kz, C_in / groups) weight."""
    conv = describe(MLX, "forward", stride, dilation, padding, site_rule, groups)
    return convolve(x, weight, bias, conv, indice_key, onto)


def mlx_sparse_inverse_conv3d(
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
) -> MlxSparseTensor:
    """`MlxSparseInverseConv3d` with a given (C_in, Kx, Ky, Kz, C_out / groups) weight."""
    conv = describe(MLX, "inverse", stride, dilation, padding, site_rule, groups)
    return convolve(x, weight, bias, conv, indice_key, onto)


def mlx_sparse_conv_transpose3d(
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
) -> MlxSparseTensor:
    """`MlxSparseConvTranspose3d` with a given (C_in, Kx, Ky, Kz, C_out / groups) weight."""
    conv = describe(
        MLX, "transposed", stride, dilation, padding, groups=groups, output_padding=output_padding
    )
    return convolve(x, weight, bias, conv, indice_key, onto)


def mlx_backend_name(x: MlxSparseTensor) -> str:
    """The name of the backend that a convolution of `x` would use now."""
    MlxSparseTensor._check_instance("x", x)
    return backend_for(x.feats).name


def convolve(
    x: MlxSparseTensor,
    weight: mx.array,
    bias: mx.array | None,
    conv: Convolution,
    indice_key: Hashable = None,
    onto: MlxSparseTensor | mx.array | None = None,
) -> MlxSparseTensor:
    MlxSparseTensor._check_instance("x", x)
    feats = x.feats
    grouped = grouped_weight(x, feats, weight, bias, conv)
    backend = backend_for(feats, grouped, bias)
    plan = plan_convolution(x, conv, weight.shape[1:-1], backend.search, indice_key, onto)
    return plan.output(x, gather_multiply(feats, grouped, bias, plan.neighbours, backend))


class _Convolution(ConvSettings, Forwarding):
    _framework = MLX
    _convolve = staticmethod(convolve)

    def _make_parameters(self, bias: bool, inverse: bool) -> None:
        shape = self._weight_shape(inverse)
        bound = initial_bound(shape)
        self.weight = mx.random.uniform(-bound, bound, shape)
        self.bias = mx.random.uniform(-bound, bound, (self.out_channels,)) if bias else None

    def _extra_repr(self) -> str:
        return self._describe(self.bias is not None)


class MlxSparseConv3d(ConvBase[MlxSparseTensor], _Convolution):
    """Dense convolution, read at the active sites. See `sparse3d.SparseConv3d` for the rules."""


class MlxSparseInverseConv3d(InverseConvBase[MlxSparseTensor], _Convolution):
    """Undoes the latest strided layer's change of sites. See `sparse3d.SparseInverseConv3d`."""


class MlxSparseConvTranspose3d(TransposedConvBase[MlxSparseTensor], _Convolution):
    """Dense `conv_transpose3d`, on every site that it reaches.

    See `sparse3d.SparseConvTranspose3d`.
    """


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
