"""Layers that treat each row alone."""

from collections.abc import Callable

import torch
from torch import nn

from sparse3d_shared._core.checks import check_choice, dtype_mismatch

from ._arrays.framework import TORCH
from ._autograd.products import is_autocasting
from ._layer import Layer
from ._linear import Linear
from ._tensors import Batch, VarLenTensor

_HALVES = (torch.float16, torch.bfloat16)


def on_feats(x: Batch, function: Callable[[torch.Tensor], torch.Tensor]) -> Batch:
    VarLenTensor._check_instance("x", x)
    return x.replace(function(x.feats))


def check_weight(weight: torch.Tensor | None, feats: torch.Tensor, mixes: bool = False) -> None:
    """With `mixes`, a float32 weight also suits half-precision features."""
    if weight is None:
        return
    TORCH.check_same_device("weight", weight, "feats", feats)
    is_mixed = mixes and feats.dtype in _HALVES and weight.dtype == torch.float32
    if weight.dtype != feats.dtype and not is_mixed and not is_autocasting(feats.device):
        raise dtype_mismatch("weight", weight, feats)


class SparseLinear(Layer, Linear):
    """`nn.Linear` on each row."""

    def forward(self, input: Batch) -> Batch:  # type: ignore[override]
        VarLenTensor._check_instance("x", input)
        input._check_channels(-1, self.in_features)
        check_weight(self.weight, input.feats)
        return on_feats(input, super().forward)


class SparseReLU(Layer, nn.ReLU):
    """`nn.ReLU` on the features."""

    def forward(self, input: Batch) -> Batch:  # type: ignore[override]
        return on_feats(input, super().forward)


class SparseLeakyReLU(Layer, nn.LeakyReLU):
    """`nn.LeakyReLU` on the features."""

    def forward(self, input: Batch) -> Batch:  # type: ignore[override]
        return on_feats(input, super().forward)


class SparseSiLU(Layer, nn.SiLU):
    """`nn.SiLU` on the features."""

    def forward(self, input: Batch) -> Batch:  # type: ignore[override]
        return on_feats(input, super().forward)


class SparseGELU(Layer, nn.GELU):
    """`nn.GELU` on the features."""

    def __init__(self, approximate: str = "none") -> None:
        check_choice("approximate", approximate, ("none", "tanh"))
        super().__init__(approximate)

    def forward(self, input: Batch) -> Batch:  # type: ignore[override]
        return on_feats(input, super().forward)


class SparseDropout(Layer, nn.Dropout):
    """`nn.Dropout` on the features. Each value is dropped alone, and the sites stay."""

    def forward(self, input: Batch) -> Batch:  # type: ignore[override]
        return on_feats(input, super().forward)


class SparseActivation(Layer):
    """Any module or function that keeps the rows, on the features.

    Args:
        activation: Maps (N, *C) features to N rows.
    """

    def __init__(self, activation: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, input: Batch) -> Batch:
        return on_feats(input, self.activation)
