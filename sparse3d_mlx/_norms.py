"""Group, instance and layer normalisation, with PyTorch's arguments and channel grouping."""

import math
from collections.abc import Sequence

import mlx.core as mx
from mlx import nn

from sparse3d_shared._core.checks import checked_int
from sparse3d_shared._layers.layer import SparseLayer
from sparse3d_shared._ops.normalisation import LAYER, Normalisation
from sparse3d_shared._ops.norms import (
    check_groups,
    check_row_shape,
    checked_row_shape,
    group_normalise,
    scale_and_shift,
)

from ._arrays.framework import MLX, on_cpu
from ._autograd.normalisation import find_kernels, run_kernels
from ._tensors import Batch, MlxVarLenTensor


class MlxSparseGroupNorm(nn.Module, SparseLayer):
    """Group norm over all rows of each sample. See `sparse3d.SparseGroupNorm`."""

    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True
    ) -> None:
        super().__init__()
        check_groups(num_groups, num_channels)
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps
        self.weight = mx.ones(num_channels) if affine else None
        self.bias = mx.zeros(num_channels) if affine else None

    def __call__(self, input: Batch) -> Batch:
        MlxVarLenTensor._check_instance("x", input)
        settings = self.num_groups, self.num_channels, self.weight, self.bias, self.eps
        return input.replace(group_normalise(input, *settings).astype(input.dtype))


class MlxSparseGroupNorm32(MlxSparseGroupNorm):
    """`MlxSparseGroupNorm`, which already computes half-precision features in float32."""


class MlxSparseInstanceNorm(MlxSparseGroupNorm):
    """Normalises each channel over the rows of each sample. See `sparse3d.SparseInstanceNorm`."""

    def __init__(self, num_features: int, eps: float = 1e-5, *, affine: bool = False) -> None:
        self.num_features = checked_int("num_features", num_features)
        super().__init__(self.num_features, self.num_features, eps, affine)


class MlxSparseLayerNorm(nn.Module, SparseLayer):
    """Layer norm on each row. See `sparse3d.SparseLayerNorm`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
    ) -> None:
        super().__init__()
        self.normalized_shape = checked_row_shape(normalized_shape)
        self.eps = eps
        self.weight = mx.ones(self.normalized_shape) if elementwise_affine else None
        self.bias = mx.zeros(self.normalized_shape) if elementwise_affine else None

    def __call__(self, input: Batch) -> Batch:
        MlxVarLenTensor._check_instance("x", input)
        check_row_shape(input, self.normalized_shape)
        return input.replace(self._normalise(input.feats).astype(input.dtype))

    def _normalise(self, feats: mx.array) -> mx.array:
        width = math.prod(self.normalized_shape)
        weight, bias = (p if p is None else p.reshape(width) for p in (self.weight, self.bias))
        rows = feats.reshape(feats.size // width, width)
        if on_cpu():
            call = Normalisation(MLX, LAYER, self.eps)
            if find_kernels(call, operands := call.operands(rows, weight, bias)):
                return run_kernels(call, operands).reshape(feats.shape)
        if rows.dtype == mx.float64:  # MLX's layer norm always computes in float32.
            centred = rows - rows.sum(1, keepdims=True) / width
            out = centred * mx.rsqrt(mx.square(centred).sum(1, keepdims=True) / width + self.eps)
        elif on_cpu():  # There it would sum the parameters' gradients row by row.
            out = mx.fast.layer_norm(MLX.widened(rows), None, None, self.eps)
        else:
            return mx.fast.layer_norm(rows, weight, bias, self.eps).reshape(feats.shape)
        return scale_and_shift(MLX, out, weight, bias).reshape(feats.shape)


class MlxSparseLayerNorm32(MlxSparseLayerNorm):
    """`MlxSparseLayerNorm` computed in float32 and cast back, whatever its parameters' dtype."""

    def _normalise(self, feats: mx.array) -> mx.array:
        return super()._normalise(MLX.widened(feats))
