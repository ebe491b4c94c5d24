"""Sequences of sparse and ordinary layers."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from .._core.checks import type_name
from .._tensors.varlen import VarLenBase
from .layer import SparseLayer
from .rectified import absorbs


class SequenceBase:
    # The framework's norms that would take each row for a sample, and our layers' prefix.
    _sample_norms: ClassVar[tuple[type, ...]]
    _prefix: ClassVar[str]
    _has_warned = False

    def _run_in_sequence(self, layers: Iterable[Any], x: Any) -> Any:
        waiting = list(layers)
        while waiting:
            layer = waiting.pop(0)
            if waiting and absorbs(layer, waiting[0], x):
                x, waiting = layer._rectified(x), waiting[1:]
                continue
            if not isinstance(x, VarLenBase) or _takes_tensors(layer):
                x = layer(x)
                continue
            if not self._has_warned and not x._framework.is_tracing():
                self._warn_of_sample_norms(layer)
            x = self._on_feats(x, layer)
        return x

    def _on_feats(self, x: Any, layer: Any) -> Any:
        return x.replace(layer(x.feats))

    def _warn_of_sample_norms(self, layer: Any) -> None:
        for module in layer.modules():
            if isinstance(module, self._sample_norms):
                warnings.warn(
                    f"{type(module).__name__} in a {type(self).__name__} gets the (N, C) features, "
                    "so it normalises each row by itself. To normalise over each sample's rows, "
                    f"use {self._prefix}GroupNorm or {self._prefix}InstanceNorm.",
                    stacklevel=4,
                )
                self._has_warned = True
                return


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
