"""Batch normalisation over all rows of a batch, with PyTorch's numbers and state keys."""

import mlx.core as mx
from mlx import nn

from sparse3d_shared._core.checks import checked_int
from sparse3d_shared._core.naming import publish
from sparse3d_shared._layers.layer import SparseLayer
from sparse3d_shared._ops.norms import scale_and_shift

from ._arrays.framework import MLX
from ._pointwise import on_feats
from ._private import set_frozen_keys
from ._tensors import Batch, MlxVarLenTensor

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class _FrozenKeys(set[str]):
    """Keeps the statistics from the optimiser, even after a parent's `unfreeze()`."""

    def __contains__(self, key: object) -> bool:
        return key in _STATISTICS or super().__contains__(key)


class _BatchNorm(nn.Module):
    """Unlike `mlx.nn.BatchNorm`, it tracks the unbiased variance and counts its batches."""

    def __init__(
        self, num_features: int, eps: float, momentum: float | None, affine: bool, track: bool
    ) -> None:
        super().__init__()
        set_frozen_keys(self, _FrozenKeys())
        self.num_features = checked_int("num_features", num_features)
        self.eps, self.momentum, self.affine, self.track_running_stats = (
            eps,
            momentum,
            affine,
            track,
        )
        if affine:
            self.weight, self.bias = mx.ones(num_features), mx.zeros(num_features)
        if track:
            self.running_mean, self.running_var = mx.zeros(num_features), mx.ones(num_features)
            self.num_batches_tracked = mx.array(0, mx.int64)

    def __call__(self, feats: mx.array) -> mx.array:
        values = mx.moveaxis(MLX.widened(feats), 1, -1)
        if self.track_running_stats and not (self.training and len(feats) > 1):
            centred, variance = values - self.running_mean, MLX.widened(self.running_var)
        else:
            axes, count = tuple(range(values.ndim - 1)), max(1, values.size // self.num_features)
            mean = MLX.reduce("sum", values, axes) / count
            centred = values + MLX.shared(-mean, values)
            variance = MLX.reduce("sum", mx.square(centred), axes) / count
            if self.track_running_stats:
                self._track(mean, variance * (count / max(1, count - 1)))
        scale = mx.rsqrt(variance + self.eps)
        factors = (scale * self.weight, self.bias) if self.affine else (scale, None)
        values = scale_and_shift(MLX, centred, *factors)
        return mx.moveaxis(values, -1, 1).astype(feats.dtype)

    def _track(self, mean: mx.array, variance: mx.array) -> None:
        self.num_batches_tracked = self.num_batches_tracked + 1
        rate = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
        for name, value in (("running_mean", mean), ("running_var", variance)):
            old = self[name]
            blended = (1 - rate) * MLX.widened(old) + rate * mx.stop_gradient(value)
            self[name] = blended.astype(old.dtype)

    def _extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}, momentum={self.momentum}"


publish("sparse3d_mlx.inner", {"BatchNorm": _BatchNorm, "FrozenKeys": _FrozenKeys})


class MlxSparseBatchNorm(nn.Module, SparseLayer):
    """Batch normalisation over the rows of all samples. See `sparse3d.SparseBatchNorm`."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__()
        self.bn = _BatchNorm(num_features, eps, momentum, affine, track_running_stats)

    def __call__(self, x: Batch) -> Batch:
        MlxVarLenTensor._check_instance("x", x)
        x._check_channels(1, self.bn.num_features)
        MLX.check_floating("This layer", x.feats)
        return on_feats(x, self.bn)
