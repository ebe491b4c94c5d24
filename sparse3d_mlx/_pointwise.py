"""Layers that treat each row alone. They take PyTorch's arguments, so one config serves both.

MLX's own activations are not used: they are compiled, which on a CPU needs a C++ compiler.
"""

import math
from collections.abc import Callable

import mlx.core as mx
from mlx import nn

from sparse3d_shared._core.checks import check_choice
from sparse3d_shared._core.naming import publish
from sparse3d_shared._layers.layer import SparseLayer

from ._arrays.framework import MLX
from ._autograd.products import linear
from ._tensors import Batch, MlxVarLenTensor


def on_feats(x: Batch, function: Callable[[mx.array], mx.array]) -> Batch:
    MlxVarLenTensor._check_instance("x", x)
    return x._mapped(function)


def relu(feats: mx.array) -> mx.array:
    return mx.maximum(feats, 0)


def silu(feats: mx.array) -> mx.array:
    return feats * mx.sigmoid(feats)


class Linear(nn.Linear):
    """`nn.Linear`, whose own gradients lose digits over many rows."""

    def __call__(self, x: mx.array) -> mx.array:
        return linear(x, self.weight, self.get("bias"))


publish("sparse3d_mlx.inner", {"Linear": Linear})


class MlxSparseLinear(Linear, SparseLayer):
    """`nn.Linear` on each row."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__(in_features, out_features, bias)
        self.in_features, self.out_features = in_features, out_features

    def __call__(self, input: Batch) -> Batch:  # type: ignore[override]
        MlxVarLenTensor._check_instance("x", input)
        input._check_channels(-1, self.in_features)
        return on_feats(input, super().__call__)


class MlxSparseReLU(nn.Module, SparseLayer):
    """ReLU on the features. `inplace` has no effect: MLX reuses memory by itself."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()

    def __call__(self, input: Batch) -> Batch:
        return on_feats(input, relu)


class MlxSparseSiLU(nn.Module, SparseLayer):
    """SiLU on the features. `inplace` has no effect: MLX reuses memory by itself."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()

    def __call__(self, input: Batch) -> Batch:
        return on_feats(input, silu)


class MlxSparseGELU(nn.Module, SparseLayer):
    """GELU on the features; `approximate` is "none" or "tanh"."""

    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        check_choice("approximate", approximate, ("none", "tanh"))
        self.approximate = approximate

    def __call__(self, input: Batch) -> Batch:
        return on_feats(input, self._gelu)

    def _gelu(self, feats: mx.array) -> mx.array:
        MLX.check_floating("This layer", feats)
        x = MLX.widened(feats)
        if self.approximate == "tanh":
            gate = mx.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
        else:
            gate = mx.erf(x / math.sqrt(2))
        return (0.5 * x * (1 + gate)).astype(feats.dtype)


class MlxSparseActivation(nn.Module, SparseLayer):
    """Any module or function that keeps the rows, on the features.

    Args:
        activation: Maps (N, *C) features to N rows.
    """

    def __init__(self, activation: Callable[[mx.array], mx.array]) -> None:
        super().__init__()
        self.activation = activation

    def __call__(self, input: Batch) -> Batch:
        return on_feats(input, self.activation)
