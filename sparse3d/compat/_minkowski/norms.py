"""Batch and instance normalisation."""

from typing import Any

import torch
from torch import nn

from ..._arrays.framework import TORCH
from ..._batch_norm import run_batch_norm
from ..._compile.tracing import untraced
from .maps import reduce
from .rows import Self, Tensor, checked
from .windowed import MinkowskiModuleBase

_INSTANCE_EPS = 1e-8


class MinkowskiBatchNorm(nn.Module):
    """`nn.BatchNorm1d`, as the child `bn`, over the rows of all samples."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__()
        self.bn: Any = nn.BatchNorm1d(num_features, eps, momentum, affine, track_running_stats)

    def forward(self, input: Self) -> Self:
        feats = checked(input, Tensor)._F
        return input._with(run_batch_norm(self.bn, feats, self.bn.training))


class MinkowskiSyncBatchNorm(MinkowskiBatchNorm):
    """The same over all ranks, with an `nn.SyncBatchNorm`."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self.bn = nn.SyncBatchNorm.convert_sync_batchnorm(self.bn, process_group)

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """`module`, with each `MinkowskiBatchNorm` replaced. Parameters and statistics are kept."""
        if isinstance(module, MinkowskiBatchNorm):
            converted = MinkowskiSyncBatchNorm(module.bn.num_features).train(module.training)
            converted.bn = nn.SyncBatchNorm.convert_sync_batchnorm(module.bn, process_group)
            return converted
        for name, child in module.named_children():
            module.add_module(name, cls.convert_sync_batchnorm(child, process_group))
        return module


class MinkowskiInstanceNorm(MinkowskiModuleBase):
    """Standardises each channel within each sample. `weight` and `bias` are (1, C)."""

    def __init__(self, num_features: int, *, dimension: int | None = None) -> None:
        """`dimension` is not needed, but models from before version 0.5 pass it."""
        super().__init__()
        self.num_features = num_features
        self.weight = nn.Parameter(torch.ones(1, num_features))
        self.bias = nn.Parameter(torch.zeros(1, num_features))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return f"nchannels={self.num_features}"

    @untraced
    def forward(self, input: Self) -> Self:
        rows = checked(input, Tensor)._checked_list()
        to_rows = input._manager._from_origin(rows)[1]
        to_samples, feats = to_rows.transposed(), TORCH.widened(input._F)
        centred = feats - reduce("sum", to_rows, reduce("avg", to_samples, feats))
        scale = (reduce("avg", to_samples, centred.square()) + _INSTANCE_EPS).rsqrt() * self.weight
        return input._with((centred * reduce("sum", to_rows, scale) + self.bias).to(input.dtype))
