"""Submanifold, strided, inverse and transposed convolution."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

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

from ._arrays.framework import TORCH
from ._autograd.products import gather_multiply, is_autocasting
from ._backends import backend_for
from ._compile import layers as in_graph
from ._compile.operators import cross_product, submanifold_product
from ._compile.tracing import is_traced, traces_sites, untraced
from ._layer import Layer
from ._private import is_plain_call
from ._tensors import SparseTensor


def sparse_conv3d(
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
) -> SparseTensor:
    """`SparseConv3d` with a given (C_out, Kx, Ky, Kz, C_in / groups) weight."""
    conv = describe(TORCH, "forward", stride, dilation, padding, site_rule, groups)
    return convolve(x, weight, bias, conv, indice_key, onto)


def sparse_inverse_conv3d(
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
) -> SparseTensor:
    """`SparseInverseConv3d` with a given (C_in, Kx, Ky, Kz, C_out / groups) weight."""
    conv = describe(TORCH, "inverse", stride, dilation, padding, site_rule, groups)
    return convolve(x, weight, bias, conv, indice_key, onto)


def sparse_conv_transpose3d(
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
) -> SparseTensor:
    """`SparseConvTranspose3d` with a given (C_in, Kx, Ky, Kz, C_out / groups) weight."""
    conv = describe(
        TORCH, "transposed", stride, dilation, padding, groups=groups, output_padding=output_padding
    )
    return convolve(x, weight, bias, conv, indice_key, onto)


def backend_name(x: SparseTensor) -> str:
    """The name of the backend that a convolution of `x` would use now."""
    SparseTensor._check_instance("x", x)
    return backend_for(x.feats).name


def convolve(
    x: SparseTensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    conv: Convolution,
    indice_key: Hashable = None,
    onto: SparseTensor | torch.Tensor | None = None,
) -> SparseTensor:
    if is_plain_call():
        return _convolve_eagerly(x, weight, bias, conv, indice_key, onto)
    if not (is_traced() and _is_submanifold(conv, indice_key, onto)):
        if traces_sites():
            operands = checked_operands(x, weight, bias, conv)
            sizes = tuple(int(n) for n in weight.shape[1:-1])
            if (planned := in_graph.plan(x, conv, sizes, indice_key, onto)) is not None:
                step, scale = planned
                return in_graph.moved(x, step.multiply(*operands), step.outputs, scale)
        return _convolve_between_graphs(x, weight, bias, conv, indice_key, onto)
    operands = checked_operands(x, weight, bias, conv)
    kernel = [int(n) for n in conv.cross or weight.shape[1:-1]]
    where = x._coordinates.traced_coords, kernel, list(conv.dilation)
    product = submanifold_product if conv.cross is None else cross_product
    return x._with_feats(product(*operands, *where, conv.kind == "inverse"))


def _is_submanifold(conv: Convolution, indice_key: Hashable, onto: Any) -> bool:
    may_undo = conv.kind == "inverse" and indice_key is not None
    return conv.keeps_sites and conv.site_rule == "covering" and onto is None and not may_undo


def _convolve_eagerly(
    x: SparseTensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    conv: Convolution,
    indice_key: Hashable,
    onto: SparseTensor | torch.Tensor | None,
) -> SparseTensor:
    feats, grouped, bias = checked_operands(x, weight, bias, conv)
    backend = backend_for(feats)
    plan = plan_convolution(x, conv, weight.shape[1:-1], backend.search, indice_key, onto)
    return plan.output(x, gather_multiply(feats, grouped, bias, plan.neighbours, backend))


_convolve_between_graphs = untraced(_convolve_eagerly)


def checked_operands(
    x: SparseTensor, weight: torch.Tensor, bias: torch.Tensor | None, conv: Convolution
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """The checked features, grouped weight and bias, in the dtype that autocast asks for."""
    SparseTensor._check_instance("x", x)
    feats, weight, bias = autocast_operands(x._feats, weight, bias)
    return feats, grouped_weight(x, feats, weight, bias, conv), bias


def autocast_operands(
    feats: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    if not is_autocasting(feats.device):
        return feats, weight, bias
    dtype = torch.get_autocast_dtype(feats.device.type)
    return _autocast(feats, dtype), _autocast(weight, dtype), _autocast(bias, dtype)


def _autocast(operand: Any, dtype: torch.dtype) -> Any:
    is_float = isinstance(operand, torch.Tensor) and operand.is_floating_point()
    return operand.to(dtype) if is_float and operand.dtype != torch.float64 else operand


class _Convolution(ConvSettings, Layer):
    _framework = TORCH
    _convolve = staticmethod(convolve)

    def _make_parameters(self, bias: bool, inverse: bool) -> None:
        self.weight = nn.Parameter(torch.empty(self._weight_shape(inverse)))
        self.bias: nn.Parameter | None
        self.register_parameter(
            "bias", nn.Parameter(torch.empty(self.out_channels)) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = initial_bound(tuple(self.weight.shape))
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        return self._describe(self.bias is not None)


class SparseConv3d(ConvBase[SparseTensor], _Convolution):
    """Dense `conv3d`, read at the active sites.

    Per axis, `y[o] = bias + sum_k weight[:, k, :] @ x[o * stride - padding + k * dilation]`.
    With stride 1 and no padding given, the layer is submanifold: it keeps the input's sites and
    order. Otherwise it outputs every site whose window holds an input, sorted.

    Called with `onto`, a tensor or (M, 4) coordinates in output voxels, the layer is read at those
    sites instead. The result then takes a tensor's order, extent, scale and link.

    Args:
        in_channels: C_in.
        out_channels: C_out.
        kernel_size: An int or three, as are `stride`, `dilation` and `padding`.
        stride: The step between windows.
        dilation: The step between taps.
        padding: Default: `(K // 2) * dilation` if submanifold, else `((K - 1) // 2) * dilation`.
        bias: Whether to add a learned (C_out,) `bias`.
        indice_key: A name that the matching inverse layer can check. Never needed for caching.
        groups: Independent groups of channels. `weight` is (C_out, Kx, Ky, Kz, C_in / groups).
        site_rule: "covering", as above, or "minkowski" for MinkowskiEngine's geometry: the sites
            are `floor(coords / stride)`, and the default padding is 0 on even axes.
        kernel_shape: "box", or "cross" for only the taps on the lines through the centre of an odd
            kernel. `weight` is then (C_out, taps, C_in / groups), with the taps in the box's order.
    """


class SparseInverseConv3d(InverseConvBase[SparseTensor], _Convolution):
    """Dense `conv_transpose3d`, read at the sites that the latest strided layer started from.

    Per axis, `y[o * stride - padding + k * dilation] += x[o] @ weight[:, k, :]`, then the bias.
    The kernel size, stride and dilation must be that layer's, and the padding is taken from it.
    With stride 1 the sites stay, unless `indice_key` names a layer that changed them.

    Called with `onto`, the layer is read at those finer sites instead. That needs no link, so it
    works after pruning.

    Args:
        in_channels: C_in.
        out_channels: C_out.
        kernel_size: An int or three, as are `stride` and `dilation`.
        stride: The step between windows.
        dilation: The step between taps.
        bias: Whether to add a learned (C_out,) `bias`.
        indice_key: If given, the layer that is undone must have the same one.
        groups: Independent groups of channels. `weight` is (C_in, Kx, Ky, Kz, C_out / groups).
        site_rule: Whose default padding applies where the sites stay; see `SparseConv3d`.
        kernel_shape: "box" or "cross", as in the layer that is undone.
        padding: That layer's, for when `x` has no link to take it from. Default: as in that layer.
    """


class SparseConvTranspose3d(TransposedConvBase[SparseTensor], _Convolution):
    """Dense `conv_transpose3d`, on every site that it reaches.

    Per axis, `y[o * stride - padding + k * dilation] += x[o] @ weight[:, k, :]`, then the bias.
    The new sites are sorted. If `x` declares an extent, they are clipped to the dense output shape.
    Called with `onto`, the layer is read at those sites instead, as `SparseConv3d` is.

    Args:
        in_channels: C_in.
        out_channels: C_out.
        kernel_size: An int or three, as are `stride`, `dilation` and `padding`.
        stride: The step between windows.
        dilation: The step between taps.
        padding: Default: `((K - 1) // 2) * dilation`.
        bias: Whether to add a learned (C_out,) `bias`.
        indice_key: A name that the matching inverse layer can check.
        groups: Independent groups of channels. `weight` is (C_in, Kx, Ky, Kz, C_out / groups).
        kernel_shape: "box" or "cross"; see `SparseConv3d`.
        output_padding: Cells added at the far end of the dense output shape, as in PyTorch. Without
            a declared extent nothing is clipped, so it changes nothing.
    """


class SparseConv1d(ConvBase[SparseTensor], _Convolution):
    """`SparseConv3d` for coords of shape (N, 2)."""

    _axes = 1


class SparseConv2d(ConvBase[SparseTensor], _Convolution):
    """`SparseConv3d` for coords of shape (N, 3)."""

    _axes = 2


class SparseConv4d(ConvBase[SparseTensor], _Convolution):
    """`SparseConv3d` for coords of shape (N, 5)."""

    _axes = 4


class SparseInverseConv1d(InverseConvBase[SparseTensor], _Convolution):
    """`SparseInverseConv3d` for coords of shape (N, 2)."""

    _axes = 1


class SparseInverseConv2d(InverseConvBase[SparseTensor], _Convolution):
    """`SparseInverseConv3d` for coords of shape (N, 3)."""

    _axes = 2


class SparseInverseConv4d(InverseConvBase[SparseTensor], _Convolution):
    """`SparseInverseConv3d` for coords of shape (N, 5)."""

    _axes = 4


class SparseConvTranspose1d(TransposedConvBase[SparseTensor], _Convolution):
    """`SparseConvTranspose3d` for coords of shape (N, 2)."""

    _axes = 1


class SparseConvTranspose2d(TransposedConvBase[SparseTensor], _Convolution):
    """`SparseConvTranspose3d` for coords of shape (N, 3)."""

    _axes = 2


class SparseConvTranspose4d(TransposedConvBase[SparseTensor], _Convolution):
    """`SparseConvTranspose3d` for coords of shape (N, 5)."""

    _axes = 4
