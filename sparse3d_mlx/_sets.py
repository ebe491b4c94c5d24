"""Choosing, joining, finding and reordering sites."""

from collections.abc import Sequence

import mlx.core as mx

from sparse3d_shared._ops import sets

from ._arrays.framework import MLX
from ._autograd.row_reduce import reduce_rows
from ._tensors import MlxSparseTensor


def mlx_sparse_prune(x: MlxSparseTensor, mask: MlxSparseTensor | mx.array) -> MlxSparseTensor:
    """The rows where a mask is true, in their order. See `sparse3d.sparse_prune`."""
    MlxSparseTensor._check_instance("x", x)
    return sets.prune(x, reduce_rows, mask)


def mlx_sparse_union(inputs: Sequence[MlxSparseTensor]) -> list[MlxSparseTensor]:
    """Each input on the sorted union of their sites, with zeros where it had none.

    See `sparse3d.sparse_union`.
    """
    return sets.union(MLX, reduce_rows, sets.checked_list(MlxSparseTensor, inputs))


def mlx_sparse_add(x: MlxSparseTensor, y: MlxSparseTensor) -> MlxSparseTensor:
    """The sum of two tensors on the sites of `sparse_union`. See `sparse3d.sparse_add`."""
    MlxSparseTensor._check_instance("x", x)
    MlxSparseTensor._check_instance("y", y)
    return sets.add(x, reduce_rows, y)


def mlx_sparse_lookup(x: MlxSparseTensor, coords: mx.array) -> mx.array:
    """The int64 row of `x` at each (batch, *axes) row of `coords`, or -1.

    See `sparse3d.sparse_lookup`.
    """
    MlxSparseTensor._check_instance("x", x)
    return sets.lookup(x, coords)


def mlx_sparse_sort(x: MlxSparseTensor) -> MlxSparseTensor:
    """The tensor with its rows sorted by (batch, *axes). See `sparse3d.sparse_sort`."""
    MlxSparseTensor._check_instance("x", x)
    return sets.sort(x, reduce_rows)
