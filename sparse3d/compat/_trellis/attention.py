"""Attention and transformer blocks that take version 1's arguments."""

import dataclasses
import enum
import inspect
from typing import Any

from torch import nn

import sparse3d

from ... import transformer


class SerializeMode(enum.Enum):
    Z_ORDER = 0
    Z_ORDER_TRANSPOSED = 1
    HILBERT = 2
    HILBERT_TRANSPOSED = 3


def sparse_serialized_scaled_dot_product_self_attention(*args: Any, **kwargs: Any) -> Any:
    raise _unsupported("Serialized attention")


def _unsupported(option: str) -> NotImplementedError:
    return NotImplementedError(f"{option} is not supported. No released TRELLIS model uses it.")


def _with_old_arguments(native: Any) -> Any:
    """A subclass of an attention module or block that takes version 1's arguments."""
    parameters = []
    for parameter in inspect.signature(native).parameters.values():
        if parameter.name == "shift_window":
            for name in ("shift_sequence", "shift_window", "serialize_mode"):
                parameters.append(parameter.replace(name=name, annotation=parameter.empty))
        elif parameter.name != "rope_freq":
            parameters.append(parameter)
    signature = inspect.Signature(parameters)

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        settings = signature.bind(*args, **kwargs).arguments
        if settings.get("attn_mode") == "serialized":
            raise _unsupported("attn_mode='serialized'")
        if settings.get("use_rope"):
            raise _unsupported("use_rope=True")
        unused = {name: settings.pop(name, None) for name in ("shift_sequence", "serialize_mode")}
        native.__init__(self, **settings)
        vars(self).update(unused)
        if settings.get("share_mod"):  # Version 1 adds no parameter to a shared modulation.
            del self.modulation
            self.modulation = 0

    namespace = {"__init__": __init__, "__module__": __name__, "__signature__": signature}
    if native._parts.attention is not None:
        namespace["_parts"] = dataclasses.replace(native._parts, attention=_attention_of_block)
    return type(native.__name__, (native,), namespace)


def _attention_of_block(rope_freq: Any = None, **settings: Any) -> nn.Module:
    return SparseMultiHeadAttention(**settings)


SparseMultiHeadAttention = _with_old_arguments(sparse3d.SparseMultiHeadAttention)
SparseTransformerBlock = _with_old_arguments(transformer.SparseTransformerBlock)
SparseTransformerCrossBlock = _with_old_arguments(transformer.SparseTransformerCrossBlock)
ModulatedSparseTransformerBlock = _with_old_arguments(transformer.ModulatedSparseTransformerBlock)
ModulatedSparseTransformerCrossBlock = _with_old_arguments(
    transformer.ModulatedSparseTransformerCrossBlock
)
