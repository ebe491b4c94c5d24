"""Layers that treat each row alone."""

from collections.abc import Callable

import torch
from torch import nn

from ._tensors import Batch, VarLenTensor


def on_feats(x: Batch, function: Callable[[torch.Tensor], torch.Tensor]) -> Batch:
    VarLenTensor._check_instance("x", x)
    return x.replace(function(x.feats))


class SparseLinear(nn.Linear):
    """`nn.Linear` on each row."""

    def forward(self, input: Batch) -> Batch:  # type: ignore[override]
        VarLenTensor._check_instance("x", input)
        input._check_channels(-1, self.in_features)
        input._framework.check_same_device("weight", self.weight, "feats", input.feats)
        return on_feats(input, super().forward)


class SparseReLU(nn.ReLU):
    """`nn.ReLU` on the features."""

    def forward(self, input: Batch) -> Batch:  # type: ignore[override]
        return on_feats(input, super().forward)


class SparseSiLU(nn.SiLU):
    """`nn.SiLU` on the features."""

    def forward(self, input: Batch) -> Batch:  # type: ignore[override]
        return on_feats(input, super().forward)


class SparseGELU(nn.GELU):
    """`nn.GELU` on the features."""

    def forward(self, input: Batch) -> Batch:  # type: ignore[override]
        return on_feats(input, super().forward)


class SparseActivation(nn.Module):
    """Any module or function that keeps the rows, on the features.

    Args:
        activation: Maps (N, *C) features to N rows.
    """

    def __init__(self, activation: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, input: Batch) -> Batch:
        return on_feats(input, self.activation)
