"""Batch normalisation over all rows of a batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode, has_torch_function

from sparse3d_shared._core.checks import checked_int

from ._layer import Layer
from ._pointwise import check_weight, on_feats
from ._private import is_intercepting, is_transforming
from ._tensors import Batch, VarLenTensor

# On a CPU, PyTorch adds the rows in one float32 chain for each thread. Over many rows with a mean
# of ten deviations, that costs the output up to 1% and the gradients far more.
_MANY_ROWS = 1 << 14
_PROBED_ROWS = 16


class SparseBatchNorm(Layer):
    """`nn.BatchNorm1d`, as the child `bn`, over the rows of all samples.

    With fewer than two rows it normalises by its running statistics and leaves them unchanged.

    Args:
        num_features: C.
        eps: Added to the variance.
        momentum: The weight of a new batch in the running statistics; None for a plain average.
        affine: Whether to learn `bn.weight` and `bn.bias`.
        track_running_stats: Whether to keep statistics for eval mode.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__()
        num_features = checked_int("num_features", num_features)
        self.bn = nn.BatchNorm1d(num_features, eps, momentum, affine, track_running_stats)

    def forward(self, x: Batch) -> Batch:
        VarLenTensor._check_instance("x", x)
        x._check_channels(1, self.bn.num_features)
        x._framework.check_floating("This layer", x.feats)
        check_weight(self.bn.weight, x.feats, mixes=True)
        # On the meta device, as in `prepare_maps`, there are no statistics to count or to share.
        if not x.feats.is_meta and (x.feats.shape[0] > 1 or self._is_synchronised()):
            if not (self.bn.training and _is_off_centre(x.feats)):
                return on_feats(x, self.bn)
            with _InFloat64():
                return on_feats(x, self.bn)
        return on_feats(x, self._normalise_few)

    def _is_synchronised(self) -> bool:
        """Whether other ranks wait for this one's rows, however few."""
        distributed = torch.distributed
        return (
            isinstance(self.bn, nn.SyncBatchNorm)
            and self.bn.training
            and distributed.is_available()
            and distributed.is_initialized()
            and distributed.get_world_size(self.bn.process_group) > 1
        )

    def _normalise_few(self, feats: torch.Tensor) -> torch.Tensor:
        bn, mean, variance = self.bn, self.bn.running_mean, self.bn.running_var
        if mean is None or variance is None:
            # Each row twice has the same statistics, and PyTorch refuses a single one.
            doubled = torch.cat([feats, feats])
            normalised = nn.functional.batch_norm(
                doubled, None, None, bn.weight, bn.bias, training=True, eps=bn.eps
            )
            return normalised[: len(feats)]
        # Copies, since the backward pass reads them and a later batch updates them in place.
        statistics = mean.clone(), variance.clone()
        return nn.functional.batch_norm(feats, *statistics, bn.weight, bn.bias, eps=bn.eps)


def _is_off_centre(feats: torch.Tensor) -> bool:
    if torch.compiler.is_compiling() or not feats.is_cpu or feats.shape[0] < _MANY_ROWS:
        return False
    if has_torch_function((feats,)) or is_transforming() or is_intercepting():
        return False  # A tracer may have no values to look at.
    lows, highs = feats.detach()[:: feats.shape[0] // _PROBED_ROWS].aminmax(dim=0)
    # The range of so few rows is three or four deviations.
    return bool(highs.sub_(lows).mul_(3).lt_(lows.abs_()).any())


class _InFloat64(TorchFunctionMode):
    """Widens batch norm's arithmetic, while its module still runs hooks and counts batches."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is not nn.functional.batch_norm:
            return func(*args, **(kwargs or {}))

        def widened(value: Any) -> Any:
            return value.double() if isinstance(value, torch.Tensor) else value

        wide = [widened(value) for value in args]
        out = func(*wide, **{name: widened(value) for name, value in kwargs.items()})
        for statistic, updated in zip(args[1:], wide[1:], strict=True):
            if statistic is not updated:
                statistic.data.copy_(updated)  # Unseen by autograd, as PyTorch's own update is.
        return out.to(args[0].dtype)
