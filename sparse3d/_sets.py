"""Choosing, joining, finding and reordering sites."""

from collections.abc import Sequence

import torch

from sparse3d_shared._ops import sets

from ._arrays.framework import TORCH
from ._autograd.row_reduce import reduce_rows
from ._compile import layers as in_graph
from ._compile.tracing import traces_sites
from ._tensors import SparseTensor


def sparse_prune(x: SparseTensor, mask: SparseTensor | torch.Tensor) -> SparseTensor:
    """The rows where a mask is true, in their order.

    The result keeps the batch size, extent and scale, and has no link.

    Args:
        x: The tensor.
        mask: A bool (N,) or (N, 1) array, or a tensor of one on the sites of `x`.
    """
    SparseTensor._check_instance("x", x)
    return in_graph.prune(x, mask) if traces_sites() else sets.prune(x, reduce_rows, mask)


def sparse_union(inputs: Sequence[SparseTensor]) -> list[SparseTensor]:
    """Each input on the sorted union of their sites, with zeros where it had none.

    The results can be combined row by row, and have no link. They declare the largest extent if
    every input declares one.

    Args:
        inputs: Tensors of one batch size and scale, with any channels.
    """
    return sets.union(TORCH, reduce_rows, sets.checked_list(SparseTensor, inputs))


def sparse_add(x: SparseTensor, y: SparseTensor) -> SparseTensor:
    """The sum of two tensors on the sites of `sparse_union`.

    For tensors on the same sites, `x + y` keeps their order and link.
    """
    SparseTensor._check_instance("x", x)
    SparseTensor._check_instance("y", y)
    return sets.add(x, reduce_rows, y)


def sparse_lookup(x: SparseTensor, coords: torch.Tensor) -> torch.Tensor:
    """The int64 row of `x` at each (batch, *axes) row of `coords`, or -1."""
    SparseTensor._check_instance("x", x)
    return sets.lookup(x, coords)


def sparse_sort(x: SparseTensor) -> SparseTensor:
    """The tensor with its rows sorted by (batch, *axes).

    If that moves a row, the result has no link.
    """
    SparseTensor._check_instance("x", x)
    return sets.sort(x, reduce_rows)
