"""Layers that treat each row alone. They take PyTorch's arguments, so one config serves both.

MLX's own activations are not used: they are compiled, which on a CPU needs a C++ compiler.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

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


def unchanged(feats: mx.array) -> mx.array:
    return feats


@dataclass(frozen=True)
class LeakyReLU:
    """A function whose slope a fused model can read."""

    negative_slope: float

    def __call__(self, feats: mx.array) -> mx.array:
        return mx.where(feats > 0, feats, feats * self.negative_slope)


class Linear(nn.Linear):
    """`nn.Linear`, whose own gradients lose digits over many rows."""

    def __call__(self, x: mx.array) -> mx.array:
        return linear(x, self.weight, self.get("bias"))

    def to_quantized(self, *args: Any, **kwargs: Any) -> Any:
        """MLX's quantized layer, or this one if whole groups do not make up its input's width."""
        try:
            return super().to_quantized(*args, **kwargs)
        except ValueError:
            # Find the group size from a layer that any size fits. A bad argument raises here.
            group_size = nn.Linear(128, 1).to_quantized(*args, **kwargs).group_size
            if (width := self.weight.shape[1]) % group_size == 0:
                raise
        warnings.warn(
            f"Linear layers with {width} inputs stay unquantized: that is not a multiple of the "
            f"group size, {group_size}.",
            stacklevel=2,
        )
        return self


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

    def to_quantized(self, *args: Any, **kwargs: Any) -> Any:
        """What `mlx.nn.quantize` puts in this layer's place: MLX's own layer, on each row."""
        if (layer := super().to_quantized(*args, **kwargs)) is self:
            return self
        layer.__class__ = QQLinear if isinstance(layer, nn.QQLinear) else QuantizedLinear
        layer.in_features, layer.out_features = self.in_features, self.out_features
        return layer


class _QuantizedRows(SparseLayer):
    in_features: int

    def __call__(self, input: Any) -> Any:
        product = super().__call__  # type: ignore[misc]
        if isinstance(input, mx.array):  # As MLX's class takes it, after global pooling for one.
            return product(input)
        MlxVarLenTensor._check_instance("x", input)
        input._check_channels(-1, self.in_features)
        return on_feats(input, product)


class QuantizedLinear(_QuantizedRows, nn.QuantizedLinear):
    """An `MlxSparseLinear` with quantized weights."""


class QQLinear(_QuantizedRows, nn.QQLinear):
    """An `MlxSparseLinear` with quantized weights and inputs."""


publish("sparse3d_mlx.inner", {"QuantizedLinear": QuantizedLinear, "QQLinear": QQLinear})


class MlxSparseReLU(nn.Module, SparseLayer):
    """ReLU on the features. `inplace` has no effect: MLX reuses memory by itself."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()

    def __call__(self, input: Batch) -> Batch:
        return on_feats(input, relu)


class MlxSparseLeakyReLU(nn.Module, SparseLayer):
    """Leaky ReLU on the features. `inplace` has no effect: MLX reuses memory by itself."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__()
        self.negative_slope = negative_slope

    def __call__(self, input: Batch) -> Batch:
        return on_feats(input, LeakyReLU(float(self.negative_slope)))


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


class MlxSparseDropout(nn.Module, SparseLayer):
    """In training, zeroes each value with probability `p` and divides the rest by 1 - p.

    The sites stay. `inplace` has no effect: MLX reuses memory by itself.
    """

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        if not 0 <= p <= 1:
            raise ValueError(f"p must be a probability between 0 and 1, got {p}.")
        self.p = p

    def __call__(self, input: Batch) -> Batch:
        return on_feats(input, self._dropped if self.training and self.p else unchanged)

    def _dropped(self, feats: mx.array) -> mx.array:
        MLX.check_floating("This layer", feats)
        share = 1 - float(self.p)
        if share == 0:
            return feats * 0
        kept = MLX.widened(feats) * mx.random.bernoulli(share, feats.shape)
        return (kept / share).astype(feats.dtype)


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
