"""Batching sparse tensors, and building their maps ahead of time, in a `DataLoader`."""

import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from ._private import collate_with
from ._tensors import SparseTensor, VarLenTensor, varlen_cat

__all__ = ["collate", "prepare_maps"]

_Sparse = TypeVar("_Sparse", bound=SparseTensor)


def collate(samples: Sequence[Any]) -> Any:
    """PyTorch's default collate function, which here also joins sparse and variable-length tensors.

    They may be nested in tuples, lists and dicts. Give per-voxel labels as `x.replace(labels)` or
    `VarLenTensor(labels)`, so that they are joined and not stacked.
    """
    return collate_with(list(samples), VarLenTensor, _join)


def _join(tensors: Sequence[VarLenTensor], **_: Any) -> VarLenTensor:
    return varlen_cat(tensors)


def prepare_maps(x: _Sparse, model: nn.Module) -> _Sparse:
    """Build every map that `model(x)` will use, without computing any feature. Returns `x`.

    The model runs on the `meta` device, so its sites must not depend on feature values. Its
    parameters and statistics are untouched, but no other thread may use it meanwhile. Maps travel
    with `x` from a DataLoader worker. A GPU builds its own.
    """
    SparseTensor._check_instance("x", x)
    state = itertools.chain(model.named_parameters(), model.named_buffers())
    hollow = {name: torch.empty_like(value, device="meta") for name, value in state}
    with torch.no_grad():
        torch.func.functional_call(model, hollow, (x.to("meta"),))
    return x
