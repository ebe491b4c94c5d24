"""The tensor classes as pytrees, with `feats` as their one leaf."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree

from sparse3d_shared._varlen import VarLenBase


@dataclass(frozen=True, eq=False)
class _Structure:
    """A tensor without its features. Equal to another whose rows line up with its own."""

    shell: VarLenBase

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Structure):
            return False
        try:
            self.shell._aligned(other.shell)
        except ValueError:
            return False
        return True

    def __hash__(self) -> int:
        return hash(type(self.shell))


def _flatten(x: VarLenBase) -> tuple[list[Any], _Structure]:
    feats = x.feats
    # No columns, so the structure keeps the row count and device but no memory or graph.
    hollow = feats.new_empty((feats.shape[0], 0)) if isinstance(feats, torch.Tensor) else feats
    return [feats], _Structure(x._with_feats(hollow))


def _unflatten(leaves: Any, structure: _Structure) -> VarLenBase:
    (feats,), shell = leaves, structure.shell
    are_tensors = isinstance(feats, torch.Tensor) and isinstance(shell.feats, torch.Tensor)
    if are_tensors and feats.device != shell.device:
        return shell._transferred(feats)
    return shell._with_feats(feats)


def _flatten_with_keys(x: VarLenBase) -> tuple[list[tuple[Any, Any]], _Structure]:
    (feats,), structure = _flatten(x)
    return [(_pytree.GetAttrKey("feats"), feats)], structure


def register_pytree(cls: type) -> None:
    _pytree.register_pytree_node(
        cls,
        _flatten,
        _unflatten,
        serialized_type_name=f"{cls.__module__}.{cls.__qualname__}",
        flatten_with_keys_fn=_flatten_with_keys,
    )
