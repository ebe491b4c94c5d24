"""He initialisation for the convolution layers, whose weight layouts a framework would misread."""

import math
from typing import Any

from .._core.checks import check_choice, type_name
from .convolution import ConvSettings

_MODES = ("fan_in", "fan_out")
_GAINS = {"linear": 1.0, "sigmoid": 1.0, "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4}


def fans(layer: Any) -> tuple[int, int]:
    if not isinstance(layer, ConvSettings):
        raise TypeError(f"layer must be a sparse convolution layer, got {type_name(layer)}.")
    if not hasattr(layer, "weight"):
        raise ValueError(
            f"layer must have a weight of its own, but this {type_name(layer)} keeps another "
            "library's. Use its reset_parameters()."
        )
    # From the size alone, which is the same for every order of axes and shape of kernel.
    size = math.prod(layer.weight.shape)
    return size // layer.out_channels, size // layer.in_channels


def kaiming_deviations(
    module: Any, module_type: type, a: float, mode: str, nonlinearity: str
) -> list[tuple[Any, float]]:
    """Each convolution layer in `module`, and the standard deviation for its weight."""
    if not isinstance(module, module_type):
        raise TypeError(
            f"module must be a layer or a model, got {type_name(module)}. Pass the layer and not "
            "its weight, whose shape shows neither its direction nor its groups."
        )
    gains = _GAINS | {"leaky_relu": math.sqrt(2 / (1 + a**2))}
    check_choice("mode", mode, _MODES)
    check_choice("nonlinearity", nonlinearity, tuple(gains))
    members = module.modules()  # type: ignore[attr-defined]
    layers = [layer for layer in members if isinstance(layer, ConvSettings)]
    if not layers:
        raise ValueError(
            f"module must be or hold a sparse convolution layer, got {type_name(module)}. "
            "The framework's own initialisers suit other layers."
        )
    gain, side = gains[nonlinearity], _MODES.index(mode)
    return [(layer, gain / math.sqrt(fans(layer)[side])) for layer in layers]
