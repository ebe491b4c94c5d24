"""Group, instance and layer normalisation."""

import math
from typing import Any

import torch
from torch import nn

from sparse3d_shared._core.checks import checked_int
from sparse3d_shared._ops.normalisation import LAYER, Normalisation
from sparse3d_shared._ops.norms import (
    check_group_operands,
    check_groups,
    check_row_shape,
    checked_row_shape,
    group_normalise,
    scale_and_shift,
    scale_channels,
)

from ._arrays.framework import TORCH
from ._autograd.normalisation import is_eager_on_cpu, normalise
from ._autograd.products import is_autocasting
from ._compile import layers as in_graph
from ._compile.tracing import traces_sites
from ._layer import Layer
from ._pointwise import check_weight
from ._tensors import Batch, SparseTensor, VarLenTensor


class SparseGroupNorm(Layer, nn.GroupNorm):
    """Group norm with biased statistics over all rows of each sample, kept in float32 at least.

    Args:
        num_groups: Divides `num_channels`.
        num_channels: C.
        eps: Added to the variance.
        affine: Whether to learn a (C,) `weight` and `bias`.
    """

    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True
    ) -> None:
        check_groups(num_groups, num_channels)
        super().__init__(num_groups, num_channels, eps, affine)

    def forward(self, input: Batch) -> Batch:  # type: ignore[override]
        VarLenTensor._check_instance("x", input)
        settings = self.num_groups, self.num_channels, self.weight, self.bias, self.eps
        return _group_normalised(input, *settings)


class SparseGroupNorm32(SparseGroupNorm):
    """`SparseGroupNorm`, which already computes half-precision features in float32."""


class SparseInstanceNorm(Layer):
    """Normalises each channel over the rows of each sample, in training and in eval mode alike.

    Args:
        num_features: C.
        eps: Added to the biased variance.
        affine: Whether to learn a (C,) `weight` and `bias`.
    """

    weight: nn.Parameter | None
    bias: nn.Parameter | None

    def __init__(self, num_features: int, eps: float = 1e-5, *, affine: bool = False) -> None:
        super().__init__()
        self.num_features = checked_int("num_features", num_features)
        self.eps, self.affine = eps, affine
        for name in ("weight", "bias"):
            parameter = nn.Parameter(torch.empty(self.num_features)) if affine else None
            self.register_parameter(name, parameter)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Set any `weight` to ones and any `bias` to zeros."""
        if self.weight is not None and self.bias is not None:
            nn.init.ones_(self.weight)
            nn.init.zeros_(self.bias)

    def forward(self, input: Batch) -> Batch:
        VarLenTensor._check_instance("x", input)
        settings = self.num_features, self.num_features, self.weight, self.bias, self.eps
        return _group_normalised(input, *settings)

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}, affine={self.affine}"


class SparseLayerNorm(Layer, nn.LayerNorm):
    """`nn.LayerNorm` on each row.

    Args:
        normalized_shape: The trailing axes of a row that are normalised together.
        eps: Added to the variance.
        elementwise_affine: Whether to learn a `weight` and `bias`.
    """

    def __init__(
        self,
        normalized_shape: int | list[int] | torch.Size,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
    ) -> None:
        super().__init__(list(checked_row_shape(normalized_shape)), eps, elementwise_affine)

    def forward(self, input: Batch) -> Batch:  # type: ignore[override]
        VarLenTensor._check_instance("x", input)
        check_row_shape(input, self.normalized_shape)
        return input.replace(self._normalise(input.feats))

    def _normalise(self, feats: torch.Tensor) -> torch.Tensor:
        check_weight(self.weight, feats, mixes=True)
        return self._in_float32(feats) if _trains_on_cpu(feats) else super().forward(feats)

    def _in_float32(self, feats: torch.Tensor) -> torch.Tensor:
        if torch.is_grad_enabled() and is_eager_on_cpu(feats, self.weight, self.bias):
            width = math.prod(self.normalized_shape)
            parameters = (p if p is None else p.reshape(width) for p in (self.weight, self.bias))
            call = Normalisation(TORCH, LAYER, self.eps)
            out = normalise(call, feats.reshape(feats.numel() // width, width), *parameters)
            return out.view(feats.shape)
        values, shape = TORCH.widened(feats), self.normalized_shape
        weight, bias = (p if p is None else p.to(values.dtype) for p in (self.weight, self.bias))
        if not _trains_on_cpu(feats):
            return nn.functional.layer_norm(values, shape, weight, bias, self.eps).to(feats.dtype)
        out = nn.functional.layer_norm(values, shape, None, None, self.eps)
        return scale_and_shift(TORCH, out, weight, bias).to(feats.dtype)


class SparseLayerNorm32(SparseLayerNorm):
    """`SparseLayerNorm` computed in float32 and cast back, whatever its parameters' dtype."""

    def _normalise(self, feats: torch.Tensor) -> torch.Tensor:
        if is_autocasting(feats.device) and not feats.is_cpu:
            return super()._normalise(feats)
        return self._in_float32(feats)


def _group_normalised(
    x: Batch, groups: int, channels: int, weight: Any, bias: Any, eps: float
) -> Batch:
    if not (traces_sites() and isinstance(x, SparseTensor)):
        return x.replace(group_normalise(x, groups, channels, weight, bias, eps).to(x.dtype))
    check_group_operands(x, channels, weight)
    out = in_graph.group_normalised(x, groups, eps)
    return x.replace(scale_channels(TORCH, out, weight, bias).to(x.dtype))


def _trains_on_cpu(feats: torch.Tensor) -> bool:
    """There PyTorch sums a layer norm's parameter gradients row by row, in the rows' own dtype."""
    # A trace may run in either mode, and `torch.jit.trace` checks that both give one graph.
    return feats.is_cpu and (torch.is_grad_enabled() or TORCH.is_recording())
