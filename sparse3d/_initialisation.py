"""Initialisers that know the convolution layers' weight layouts."""

import math
from typing import TypeVar

from torch import nn

from sparse3d_shared._layers.initialisation import fans, kaiming_deviations

Module = TypeVar("Module", bound=nn.Module)


def conv_fans(layer: nn.Module) -> tuple[int, int]:
    """A convolution layer's (fan_in, fan_out): its taps times C_in / groups and C_out / groups."""
    return fans(layer)


def kaiming_normal_(
    module: Module, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Module:
    """Redraw the weight of each sparse convolution in `module`, with deviation gain / sqrt(fan).

    `nn.init.kaiming_normal_` takes a weight's second axis for channels, where ours have the kernel.

    Args:
        module: A convolution layer, or a model. Biases and other layers stay as they are.
        a: The negative slope, for "leaky_relu".
        mode: "fan_in" or "fan_out", as `conv_fans` gives them.
        nonlinearity: "linear", "sigmoid", "tanh", "relu", "leaky_relu" or "selu", for the gain.
    """
    for layer, deviation in kaiming_deviations(module, nn.Module, a, mode, nonlinearity):
        nn.init.normal_(layer.weight, 0, deviation)
    return module


def kaiming_uniform_(
    module: Module, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Module:
    """`kaiming_normal_`, from a uniform distribution of the same deviation."""
    for layer, deviation in kaiming_deviations(module, nn.Module, a, mode, nonlinearity):
        bound = math.sqrt(3) * deviation
        nn.init.uniform_(layer.weight, -bound, bound)
    return module
