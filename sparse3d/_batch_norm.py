"""Batch normalisation over all rows of a batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from sparse3d_shared._core.checks import checked_int
from sparse3d_shared._layers.rectified import Rectifying
from sparse3d_shared._ops.normalisation import BATCH, Normalisation, on_channels

from ._arrays.framework import TORCH
from ._autograd.normalisation import is_eager_on_cpu, normalise
from ._compile.batch_norm import OnAnyRows, count_rows, has_unknown_rows
from ._layer import Layer
from ._pointwise import SparseReLU, check_weight, on_feats
from ._private import runs_only_forward
from ._tensors import Batch, VarLenTensor


class SparseBatchNorm(Layer, Rectifying):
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
        self._check(x)
        if has_unknown_rows(x.feats):
            return on_feats(x, self._normalise_any)
        # On the meta device, as in `prepare_maps`, there are no statistics to count or to share.
        if not x.feats.is_meta and (x.feats.shape[0] > 1 or self._is_synchronised()):
            return on_feats(x, lambda feats: run_batch_norm(self.bn, feats, self.bn.training))
        return on_feats(x, self._normalise_few)

    def _check(self, x: VarLenTensor) -> None:
        VarLenTensor._check_instance("x", x)
        x._check_channels(1, self.bn.num_features)
        x._framework.check_floating("This layer", x.feats)
        check_weight(self.bn.weight, x.feats, mixes=True)

    def _absorbs(self, relu: Any, x: Any) -> bool:
        return (
            type(self) is SparseBatchNorm
            and type(self.bn) is nn.BatchNorm1d
            and type(relu) in (SparseReLU, nn.ReLU)
            and self.bn.training
            and isinstance(x, VarLenTensor)
            and is_eager_on_cpu(x.feats)
            and x.feats.ndim == 2
            and len(x.feats) > 1
            and all(map(runs_only_forward, (self, self.bn, relu)))
        )

    def _rectified(self, x: Batch, residual: torch.Tensor | None = None) -> Batch:
        self._check(x)
        with _OwnArithmetic(rectifies=True, residual=residual):
            return on_feats(x, self.bn)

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

    def _normalise_any(self, feats: torch.Tensor) -> torch.Tensor:
        """In a graph, where no branch may depend on the number of rows."""
        bn = self.bn
        with OnAnyRows():
            out = bn(feats)
        if bn.training and bn.num_batches_tracked is not None and not self._is_synchronised():
            bn.num_batches_tracked.sub_((count_rows(feats) < 2).long())
        return out

    def _normalise_few(self, feats: torch.Tensor) -> torch.Tensor:
        bn, mean, variance = self.bn, self.bn.running_mean, self.bn.running_var
        if mean is None or variance is None:
            # Each row twice has the same statistics, and PyTorch refuses a single one.
            doubled = torch.cat([feats, feats])
            normalised = nn.functional.batch_norm(
                doubled, None, None, bn.weight, bn.bias, training=True, eps=bn.eps
            )
            return normalised[: len(feats)]
        if torch.is_grad_enabled() and any(p.requires_grad for p in (feats, *bn.parameters())):
            # The backward pass reads them, and a later batch updates them in place.
            mean, variance = mean.clone(), variance.clone()
        return nn.functional.batch_norm(feats, mean, variance, bn.weight, bn.bias, eps=bn.eps)


def run_batch_norm(
    norm: Callable[[torch.Tensor], torch.Tensor], feats: torch.Tensor, training: bool
) -> torch.Tensor:
    """`norm(feats)` for one of PyTorch's batch norms, with our arithmetic where it trains."""
    if not (training and is_eager_on_cpu(feats)):
        return norm(feats)
    with _OwnArithmetic():
        return norm(feats)


class _OwnArithmetic(TorchFunctionMode):
    """Replaces batch norm's arithmetic, while its module still runs hooks and counts batches.

    On a CPU, PyTorch adds the rows in one float32 chain for each thread. Over many rows with a mean
    of ten deviations, that costs the output up to 1% and the gradients far more.
    """

    def __init__(self, rectifies: bool = False, residual: torch.Tensor | None = None) -> None:
        super().__init__()
        self._rectifies, self._residual = rectifies, residual

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        function = self._batch_norm if func is nn.functional.batch_norm else func
        return function(*args, **(kwargs or {}))

    def _batch_norm(
        self, feats: torch.Tensor, mean: Any, variance: Any, **settings: Any
    ) -> torch.Tensor:
        running = mean, variance
        weight, bias, eps = settings["weight"], settings["bias"], settings["eps"]
        if not (settings["training"] and eps > 0 and _are_ordinary(feats, *running, weight, bias)):
            out = nn.functional.batch_norm(feats, mean, variance, **settings)
            out = out if self._residual is None else out + self._residual
            return out.relu() if self._rectifies else out
        call = Normalisation(TORCH, BATCH, eps, self._rectifies)
        out = on_channels(
            TORCH, feats, lambda rows: normalise(call, rows, weight, bias, self._residual)
        )
        if mean is not None:
            tracked = call.tracked(running, settings["momentum"], feats.numel() // feats.shape[1])
            for statistic, updated in zip(running, tracked, strict=True):
                statistic.data.copy_(updated)  # Unseen by autograd, as PyTorch's own update is.
        return out.contiguous()


def _are_ordinary(feats: torch.Tensor, *vectors: torch.Tensor | None) -> bool:
    """Anything else is PyTorch's to compute or to refuse."""
    return (
        is_eager_on_cpu(feats, *vectors)
        and feats.is_floating_point()
        and feats.numel() > feats.shape[1] > 0
        and (vectors[0] is None) == (vectors[1] is None)
        and all(each is None or each.shape == feats.shape[1:2] for each in vectors)
    )
