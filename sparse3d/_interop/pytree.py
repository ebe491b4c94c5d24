"""The tensor classes as containers that PyTorch can open: pytrees, and dataclasses."""

import dataclasses
from typing import Any

import torch
from torch.utils import _pytree

from sparse3d_shared._tensors.varlen import VarLenBase


class Structure:
    """A tensor without its features. Equal to another whose rows line up with its own."""

    def __init__(self, x: VarLenBase) -> None:
        feats = x.feats
        # No columns, so it keeps the row count and device but no memory or graph.
        hollow = feats.new_empty((feats.shape[0], 0)) if isinstance(feats, torch.Tensor) else feats
        self.shell = x._with_feats(hollow)

    def around(self, feats: Any) -> VarLenBase:
        shell = self.shell
        are_tensors = isinstance(feats, torch.Tensor) and isinstance(shell.feats, torch.Tensor)
        if are_tensors and feats.device != shell.device:
            return shell._transferred(feats)
        return shell._with_feats(feats)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Structure):
            return False
        try:
            self.shell._aligned(other.shell)
        except ValueError:
            return False
        return True

    def __hash__(self) -> int:
        return hash(type(self.shell))


def register_pytree(cls: type) -> None:
    """Make `feats` the class's one leaf."""
    _pytree.register_pytree_node(
        cls,
        lambda x: ([x.feats], Structure(x)),
        lambda leaves, structure: structure.around(*leaves),
        serialized_type_name=f"{cls.__module__}.{cls.__qualname__}",
        flatten_with_keys_fn=lambda x: ([(_pytree.GetAttrKey("feats"), x.feats)], Structure(x)),
    )


def pose_as_dataclass(cls: type, *fields: str) -> None:
    """Name the attributes that hold the class's tensors and that its constructor takes back.

    FSDP and DDP look for a module's tensors in dataclasses but not in pytrees. Finding none, FSDP
    silently leaves each rank with its own gradients.
    """
    model = dataclasses.make_dataclass(cls.__name__, fields, repr=False, eq=False)
    for name in ("__dataclass_fields__", "__dataclass_params__"):
        setattr(cls, name, getattr(model, name))
