"""Batch normalisation over all rows of a batch."""

import torch
from torch import nn

from sparse3d_shared._core.checks import checked_int

from ._layer import Layer
from ._pointwise import check_weight, on_feats
from ._tensors import Batch, VarLenTensor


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
