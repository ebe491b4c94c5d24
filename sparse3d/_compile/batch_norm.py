"""Batch norm over a number of rows that only the data decides.

PyTorch's own asks whether there are none, or one, which a tracer cannot answer.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .._arrays.framework import TORCH
from .._private import is_known
from .tracing import traces_sites


def has_unknown_rows(feats: torch.Tensor) -> bool:
    return traces_sites() and not is_known(feats.shape[0] > 1)


def count_rows(feats: torch.Tensor) -> torch.Tensor:
    return feats.new_ones(feats.shape[0], dtype=torch.int64).sum()


class OnAnyRows(TorchFunctionMode):
    """With fewer than two rows, batch norm reads its running statistics and leaves them alone."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        function = _batch_norm if func is torch.nn.functional.batch_norm else func
        return function(*args, **(kwargs or {}))


def _batch_norm(
    feats: torch.Tensor,
    running_mean: Any,
    running_var: Any,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> torch.Tensor:
    values, mean, variance = TORCH.widened(feats), running_mean, running_var
    per_channel = (-1, *[1] * (feats.ndim - 2))
    if training:
        axes, rows = (0, *range(2, feats.ndim)), count_rows(feats)
        count = (rows * feats.shape[2:].numel()).clamp(min=1)
        mean = values.sum(axes) / count
        variance = (values - mean.view(per_channel)).square().sum(axes) / count
        if running_mean is not None:
            found = mean.detach(), variance.detach() * count / (count - 1).clamp(min=1)
            mean, variance = (
                mean.where(rows > 1, running_mean),
                variance.where(rows > 1, running_var),
            )
            for running, new in zip((running_mean, running_var), found, strict=True):
                running.copy_((running + momentum * (new - running)).where(rows > 1, running))
    scale = torch.rsqrt(TORCH.widened(variance) + eps)
    scale = scale if weight is None else scale * weight
    if not training:  # In two passes over the rows, as PyTorch's own kernel has it.
        shift = -mean * scale if bias is None else bias - mean * scale
        return (values * scale.view(per_channel) + shift.view(per_channel)).to(feats.dtype)
    out = (values - mean.view(per_channel)) * scale.view(per_channel)
    return (out if bias is None else out + bias.view(per_channel)).to(feats.dtype)
