"""The tensor classes as containers that PyTorch can open: pytrees, and dataclasses."""

from typing import Any

import torch

from sparse3d_shared._tensors.varlen import VarLenBase

from .._private import register_one_leaf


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
    register_one_leaf(cls, "feats", Structure, Structure.around)
