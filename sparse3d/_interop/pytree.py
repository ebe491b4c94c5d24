"""The tensor classes as containers that PyTorch can open: pytrees, and dataclasses."""

from typing import Any

import torch

from sparse3d_shared._tensors.sparse import SparseBase
from sparse3d_shared._tensors.varlen import VarLenBase

from .._private import register_one_leaf


class Structure:
    """A tensor without its features. Equal to another whose rows line up with its own."""

    def __init__(self, x: VarLenBase) -> None:
        feats = x.feats
        # No columns, so it keeps the row count and device but no memory or graph. `make_fx`
        # opens its inputs before it can record an operation.
        is_plain = isinstance(feats, torch.Tensor) and not x._framework.is_recording()
        hollow = feats.new_empty((feats.shape[0], 0)) if is_plain else feats
        self.shell = x._with_feats(hollow)
        # What a graph traced now would hold. An edit of `coords` may go to another array.
        self.traced_coords = x._coordinates.traced_coords if isinstance(x, SparseBase) else None

    def around(self, feats: Any) -> VarLenBase:
        shell = self.shell
        _check_replayable(shell)
        are_tensors = isinstance(feats, torch.Tensor) and isinstance(shell.feats, torch.Tensor)
        if are_tensors and feats.device != shell.device:
            return shell._transferred(feats)
        return shell._with_feats(feats)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Structure):
            return False
        ours, theirs = self.shell, other.shell
        # `make_fx` puts a placeholder where the features were.
        if not isinstance(ours.feats, torch.Tensor):
            ours = ours._with_feats(theirs.feats)
        elif not isinstance(theirs.feats, torch.Tensor):
            theirs = theirs._with_feats(ours.feats)
        try:
            ours._aligned(theirs)
        except ValueError:
            return False
        return self._is_current() and other._is_current()

    def _is_current(self) -> bool:
        """Whether the array that a graph holds still has the tensor's coords."""
        shell, traced = self.shell, self.traced_coords
        if not isinstance(shell, SparseBase) or traced is shell._coordinates.traced_coords:
            return True
        if shell._framework.is_tracing() or shell._framework.is_recording():
            return True
        sites = shell._coordinates.sites()
        return sites.ops.equal(sites.coords, sites.ops.adopt(shell._framework.to_plan(traced)))

    def __hash__(self) -> int:
        return hash(type(self.shell))


def _check_replayable(shell: VarLenBase) -> None:
    """Refuse to wrap a graph's output in the coords that it was traced with."""
    is_recorded = isinstance(shell, SparseBase) and shell._coordinates.is_recorded
    if is_recorded and not (shell._framework.is_tracing() or shell._framework.is_recording()):
        raise RuntimeError(
            "A traced program cannot return a sparse tensor that it built, since the coords would "
            "be those it was traced with. Return its feats and coords."
        )


def register_pytree(cls: type) -> None:
    register_one_leaf(cls, "feats", Structure, Structure.around)
