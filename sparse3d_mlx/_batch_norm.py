"""Batch normalisation over all rows of a batch, with PyTorch's numbers and state keys."""

from typing import Any

import mlx.core as mx
from mlx import nn

from sparse3d_shared._core.checks import checked_int
from sparse3d_shared._core.naming import publish
from sparse3d_shared._layers.layer import SparseLayer
from sparse3d_shared._layers.rectified import Rectifying
from sparse3d_shared._ops.normalisation import BATCH, Normalisation, on_channels
from sparse3d_shared._ops.norms import scale_and_shift

from ._arrays.framework import MLX, on_cpu
from ._autograd.normalisation import find_kernels, run_kernels
from ._pointwise import MlxSparseReLU, on_feats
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
        if self.track_running_stats and not (self.training and len(feats) > 1):
            return on_channels(MLX, feats, self._by_running_statistics)
        return on_channels(MLX, feats, self._by_batch)

    def _by_running_statistics(self, rows: mx.array) -> mx.array:
        scale = mx.rsqrt(MLX.widened(self.running_var) + self.eps)
        factors = (scale * self.weight, self.bias) if self.affine else (scale, None)
        centred = MLX.widened(rows) - self.running_mean
        return scale_and_shift(MLX, centred, *factors).astype(rows.dtype)

    def _by_batch(
        self, rows: mx.array, rectifies: bool = False, residual: mx.array | None = None
    ) -> mx.array:
        call = Normalisation(MLX, BATCH, self.eps, rectifies)
        weight, bias = (self.weight, self.bias) if self.affine else (None, None)
        operands = call.operands(rows, weight, bias, residual)
        out = (
            run_kernels(call, operands) if find_kernels(call, operands) else call.formula(*operands)
        )
        if self.track_running_stats:
            self.num_batches_tracked = self.num_batches_tracked + 1
            rate = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
            tracked = call.tracked((self.running_mean, self.running_var), rate, len(rows))
            self.running_mean, self.running_var = map(mx.stop_gradient, tracked)
        return out

    def _extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}, momentum={self.momentum}"


publish("sparse3d_mlx.inner", {"BatchNorm": _BatchNorm, "FrozenKeys": _FrozenKeys})


class MlxSparseBatchNorm(nn.Module, SparseLayer, Rectifying):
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
        self._check(x)
        return on_feats(x, self.bn)

    def _check(self, x: MlxVarLenTensor) -> None:
        MlxVarLenTensor._check_instance("x", x)
        x._check_channels(1, self.bn.num_features)
        MLX.check_floating("This layer", x)  # In a fused model, `x.feats` would compute them.

    def _absorbs(self, relu: Any, x: Any) -> bool:
        return (
            type(self) is MlxSparseBatchNorm
            and type(self.bn) is _BatchNorm
            and type(relu) in (MlxSparseReLU, nn.ReLU)
            and self.bn.training
            and isinstance(x, MlxVarLenTensor)
            and on_cpu()
            and x.feats.ndim == 2
            and len(x.feats) > 1
        )

    def _rectified(self, x: Batch, residual: mx.array | None = None) -> Batch:
        self._check(x)
        return x.replace(self.bn._by_batch(x.feats, True, residual))
