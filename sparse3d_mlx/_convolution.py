"""Submanifold, strided, inverse and transposed convolution."""

from collections.abc import Callable, Hashable

import mlx.core as mx

from sparse3d_shared._core.checks import Size
from sparse3d_shared._geometry.neighbours import Search
from sparse3d_shared._layers.convolution import (
    ConvBase,
    ConvSettings,
    InverseConvBase,
    TransposedConvBase,
    initial_bound,
)
from sparse3d_shared._ops.convolution import (
    ConvPlan,
    grouped_weight,
    plan_convolution,
    plan_inverse,
    plan_transposed,
)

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

    def plan(search: Search) -> ConvPlan:
        settings = weight.shape[1:4], stride, dilation, padding, indice_key
        return plan_convolution(x, *settings, search, site_rule, onto)

    return _convolve(x, weight, bias, groups, False, plan)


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
) -> MlxSparseTensor:
    """`MlxSparseInverseConv3d` with a given (C_in, Kx, Ky, Kz, C_out / groups) weight."""

    def plan(search: Search) -> ConvPlan:
        return plan_inverse(x, weight.shape[1:4], stride, dilation, indice_key, search, site_rule)

    return _convolve(x, weight, bias, groups, True, plan)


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
) -> MlxSparseTensor:
    """`MlxSparseConvTranspose3d` with a given (C_in, Kx, Ky, Kz, C_out / groups) weight."""

    def plan(search: Search) -> ConvPlan:
        settings = weight.shape[1:4], stride, dilation, padding, indice_key
        return plan_transposed(x, *settings, search, onto)

    return _convolve(x, weight, bias, groups, True, plan)


def mlx_backend_name(x: MlxSparseTensor) -> str:
    """The name of the backend that a convolution of `x` would use now."""
    MlxSparseTensor._check_instance("x", x)
    return backend_for(x.feats).name


def _convolve(
    x: MlxSparseTensor,
    weight: mx.array,
    bias: mx.array | None,
    groups: int,
    inverse: bool,
    make_plan: Callable[[Search], ConvPlan],
) -> MlxSparseTensor:
    MlxSparseTensor._check_instance("x", x)
    weight = grouped_weight(x, x.feats, weight, bias, groups, inverse)
    backend = backend_for(x.feats, weight, bias)
    plan = make_plan(backend.search)
    return plan.output(x, gather_multiply(x.feats, weight, bias, plan.neighbours, backend))


class _Convolution(Forwarding, ConvSettings):
    def _make_parameters(self, bias: bool, inverse: bool) -> None:
        shape = self._weight_shape(inverse)
        bound = initial_bound(shape)
        self.weight = mx.random.uniform(-bound, bound, shape)
        self.bias = mx.random.uniform(-bound, bound, (self.out_channels,)) if bias else None

    def _extra_repr(self) -> str:
        return self._describe(self.bias is not None)


class MlxSparseConv3d(ConvBase, _Convolution):
    """Dense convolution, read at the active sites. See `sparse3d.SparseConv3d` for the rules."""

    _function = staticmethod(mlx_sparse_conv3d)


class MlxSparseInverseConv3d(InverseConvBase, _Convolution):
    """Undoes the latest strided layer's change of sites. See `sparse3d.SparseInverseConv3d`."""

    _function = staticmethod(mlx_sparse_inverse_conv3d)


class MlxSparseConvTranspose3d(TransposedConvBase, _Convolution):
    """Dense `conv_transpose3d`, on every site that it reaches.

    See `sparse3d.SparseConvTranspose3d`.
    """

    _function = staticmethod(mlx_sparse_conv_transpose3d)
