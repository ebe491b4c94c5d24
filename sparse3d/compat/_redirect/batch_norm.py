"""`SyncBatchNorm`, which PyTorch refuses to run across ranks that have no GPU."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..._private import SYNC_BATCH_NORM_CHECK
from .patching import Patch


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: torch.Tensor, group: Any) -> torch.Tensor:
        context.group = group
        total = values.to("cpu", copy=True).contiguous()  # Gloo has no MPS.
        dist.all_reduce(total, group=group)
        return total.to(values.device)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        return _SumOverRanks.apply(gradient, context.group), None


def _normalised_over_ranks(layer: Any, input: torch.Tensor) -> torch.Tensor:
    def total(values: torch.Tensor) -> torch.Tensor:
        return _SumOverRanks.apply(values, layer.process_group)

    last = input.movedim(1, -1)
    rows = last.flatten(0, -2).to(torch.promote_types(input.dtype, torch.float32))
    count = int(total(torch.tensor([len(rows)], device="cpu")))
    mean = total(rows.sum(0)) / count
    centred = rows - mean
    squares = total(centred.square().sum(0))
    if layer.track_running_stats:
        with torch.no_grad():
            steps = int(layer.num_batches_tracked.add_(1))
            weight = 1 / steps if layer.momentum is None else layer.momentum
            layer.running_mean.lerp_(mean.to(layer.running_mean), weight)
            layer.running_var.lerp_((squares / max(count - 1, 1)).to(layer.running_var), weight)
    out = centred * (squares / count + layer.eps).rsqrt()
    if layer.weight is not None:
        out = out * layer.weight
    if layer.bias is not None:
        out = out + layer.bias
    return out.to(input.dtype).reshape(last.shape).movedim(-1, 1).contiguous()


def patches() -> Iterator[Patch]:
    if not dist.is_available():
        return
    original = nn.SyncBatchNorm.forward

    @functools.wraps(original)
    def forward(self: Any, input: torch.Tensor) -> torch.Tensor:
        if not (self.training and dist.is_initialized() and (input.is_cpu or input.is_mps)):
            return original(self, input)
        if dist.get_world_size(self.process_group) == 1:
            return nn.BatchNorm1d.forward(self, input)
        return _normalised_over_ranks(self, input)

    yield nn.SyncBatchNorm, "forward", forward
    yield nn.parallel.DistributedDataParallel, SYNC_BATCH_NORM_CHECK, lambda self, module: None
