"""Initialisers that know the convolution layers' directions and groups."""

import math
from typing import TypeVar

import mlx.core as mx
from mlx import nn

from sparse3d_shared._layers.initialisation import fans, kaiming_deviations

Module = TypeVar("Module", bound=nn.Module)


def mlx_conv_fans(layer: nn.Module) -> tuple[int, int]:
    """A convolution layer's (fan_in, fan_out): its taps times C_in / groups and C_out / groups."""
    return fans(layer)


def mlx_kaiming_normal_(
    module: Module, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Module:
    """Redraw the weight of each sparse convolution in `module`. See `sparse3d.kaiming_normal_`."""
    for layer, deviation in kaiming_deviations(module, nn.Module, a, mode, nonlinearity):
        weight = layer.weight
        layer.weight = mx.random.normal(weight.shape, scale=deviation).astype(weight.dtype)
    return module


def mlx_kaiming_uniform_(
    module: Module, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Module:
    """`mlx_kaiming_normal_`, from a uniform distribution of the same deviation."""
    for layer, deviation in kaiming_deviations(module, nn.Module, a, mode, nonlinearity):
        weight, bound = layer.weight, math.sqrt(3) * deviation
        layer.weight = mx.random.uniform(-bound, bound, weight.shape).astype(weight.dtype)
    return module
