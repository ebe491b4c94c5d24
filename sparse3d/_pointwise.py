"""Layers that treat each row alone."""

from collections.abc import Callable

import torch
from torch import nn

from sparse3d_shared._core.checks import check_choice, dtype_mismatch

from ._arrays.framework import TORCH
from ._autograd.products import is_autocasting
from ._layer import Layer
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


class SparseLinear(Layer, nn.Linear):
    """`nn.Linear` on each row."""

    def forward(self, input: Batch) -> Batch:  # type: ignore[override]
        VarLenTensor._check_instance("x", input)
        input._check_channels(-1, self.in_features)
        check_weight(self.weight, input.feats)
        if 1 in self.weight.shape and input.feats.is_cpu and torch.is_grad_enabled():
            return on_feats(input, self._with_one_channel)
        return on_feats(input, super().forward)

    def _with_one_channel(self, feats: torch.Tensor) -> torch.Tensor:
        """PyTorch would sum these gradients in one chain for each thread."""
        if is_autocasting(feats.device):
            out = nn.functional.linear(feats, self.weight)
        else:
            rows = TORCH.widened(feats)[..., None, :]
            out = (rows * TORCH.shared(self.weight, rows)).sum(-1)
        if self.bias is not None:
            out = out + TORCH.shared(self.bias.to(out.dtype), out)
        return out if is_autocasting(feats.device) else out.to(feats.dtype)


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
