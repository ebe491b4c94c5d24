"""Sequences of sparse and ordinary layers."""

from collections.abc import Iterable, Sequence
from typing import Any

from .._core.checks import type_name
from .._tensors.varlen import VarLenBase
from .layer import SparseLayer


def run_in_sequence(layers: Iterable[Any], x: Any) -> Any:
    for layer in layers:
        if isinstance(x, VarLenBase) and not _takes_tensors(layer):
            x = x.replace(layer(x.feats))
        else:
            x = layer(x)
    return x


def _takes_tensors(layer: Any) -> bool:
    return any(isinstance(module, SparseLayer) for module in layer.modules())


def named_layers(arguments: Sequence[Any], module_type: type) -> dict[str, Any]:
    """The children of a sequence, from its positional layers or its one dict of them."""
    is_dict = len(arguments) == 1 and not isinstance(arguments[0], module_type)
    if is_dict and isinstance(arguments[0], dict):
        layers = dict(arguments[0])
    else:
        layers = {str(number): layer for number, layer in enumerate(arguments)}
    for name, layer in layers.items():
        if not isinstance(layer, module_type):
            raise TypeError(
                f"Layer {name} must be a module, got {type_name(layer)}. "
                "Wrap a function in SparseActivation, and unpack a list with *."
            )
    return layers
