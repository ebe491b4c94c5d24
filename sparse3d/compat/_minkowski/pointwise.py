"""PyTorch's layers and functions, applied to the features of a sparse tensor or a field."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .rows import Self, Tensor, checked
from .windowed import MinkowskiModuleBase

_LAYERS = """
    AlphaDropout CELU Dropout ELU GELU Hardshrink Hardsigmoid Hardswish
    Hardtanh LeakyReLU LogSigmoid LogSoftmax PReLU ReLU ReLU6 RReLU SELU Sigmoid SiLU Softmax
    Softmin Softplus Softshrink Softsign Tanh Tanhshrink Threshold
"""
_FUNCTIONS = """
    alpha_dropout batch_norm celu dropout elu gelu glu gumbel_softmax hardshrink hardsigmoid
    hardswish hardtanh leaky_relu linear log_softmax logsigmoid normalize prelu relu relu6 rrelu
    selu sigmoid silu softmax softmin softplus softshrink softsign tanh tanhshrink threshold
"""
_LOSSES = """
    binary_cross_entropy binary_cross_entropy_with_logits cross_entropy hinge_embedding_loss kl_div
    l1_loss mse_loss multi_margin_loss multilabel_margin_loss multilabel_soft_margin_loss nll_loss
    poisson_nll_loss smooth_l1_loss soft_margin_loss
"""


class MinkowskiNonlinearityBase(MinkowskiModuleBase):
    """Holds the class `MODULE`, built from the same arguments, as the child `module`."""

    MODULE: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.module = self.MODULE(*args, **kwargs)

    def forward(self, input: Self) -> Self:
        feats = checked(input, Tensor)._F
        return input._with(self.module(feats))


NONLINEARITIES: dict[str, Any] = {
    f"Minkowski{name}": type(
        f"Minkowski{name}", (MinkowskiNonlinearityBase,), {"MODULE": getattr(nn, name)}
    )
    for name in _LAYERS.split()
}


class MinkowskiLinear(nn.Module):
    """`nn.Linear`, as the child `linear`, on each row."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features, bias)

    def forward(self, input: Self) -> Self:
        feats = checked(input, Tensor)._F
        return input._with(self.linear(feats))


class MinkowskiSinusoidal(MinkowskiModuleBase):
    """`coef * sin(features @ kernel + bias)`."""

    def __init__(self, in_channel: int, out_channel: int) -> None:
        super().__init__()
        self.in_channel, self.out_channel = in_channel, out_channel
        self.kernel, self.bias, self.coef = (
            nn.Parameter(torch.rand(rows, out_channel)) for rows in (in_channel, 1, 1)
        )

    def forward(self, input: Self) -> Self:
        feats = checked(input, Tensor)._F
        return input._with(self.coef * torch.addmm(self.bias, feats, self.kernel).sin())


def _on_features(name: str, is_loss: bool) -> Callable[..., Any]:
    def function(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = getattr(nn.functional, name)(checked(input, Tensor)._F, *args, **kwargs)
        return result if is_loss else input._with(result)

    function.__name__ = name
    return function


FUNCTIONAL = {name: _on_features(name, False) for name in _FUNCTIONS.split()} | {
    name: _on_features(name, True) for name in _LOSSES.split()
}
