"""MLX's parts for the modules that the shared layer defines."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
from mlx import nn

from sparse3d_shared._core.framework import Framework

from ._arrays.framework import MLX
from ._norms import MlxSparseLayerNorm32
from ._pointwise import MlxSparseGELU, MlxSparseLinear


class _SiLU(nn.Module):
    """`nn.SiLU` is compiled, which on a CPU needs a C++ compiler."""

    def __call__(self, x: mx.array) -> mx.array:
        return x * mx.sigmoid(x)


class _MlxParts:
    """Sequences are plain lists: `nn.Sequential` would put `layers.` in the parameter paths."""

    framework: Framework = MLX

    def linear(self, in_features: int, out_features: int, bias: bool = True) -> nn.Module:
        return nn.Linear(in_features, out_features, bias)

    def layer_norm(self, channels: int, affine: bool, eps: float) -> nn.Module:
        return MlxSparseLayerNorm32(channels, eps, affine)

    def feed_forward(self, channels: int, hidden: int) -> list[nn.Module]:
        widen, narrow = MlxSparseLinear(channels, hidden), MlxSparseLinear(hidden, channels)
        return [widen, MlxSparseGELU("tanh"), narrow]

    def modulation(self, channels: int, outputs: int) -> list[nn.Module]:
        return [_SiLU(), nn.Linear(channels, outputs)]

    def parameter(self, shape: Sequence[int], mean: float, std: float) -> mx.array:
        return mx.random.normal(shape) * std + mean

    def checkpoint(
        self, module: nn.Module, function: Callable[..., mx.array], *arrays: mx.array
    ) -> mx.array:
        def with_parameters(parameters: dict[str, Any], *arrays: mx.array) -> mx.array:
            # Put back afterwards, or the module would keep the recomputation's stand-ins.
            current = module.trainable_parameters()
            module.update(parameters)
            try:
                return function(*arrays)
            finally:
                module.update(current)

        return mx.checkpoint(with_parameters)(module.trainable_parameters(), *arrays)


PARTS = _MlxParts()
