"""spconv's functions: sums of tensors on different indices, and arithmetic on shapes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sparse3d_shared._ops.sets import union

from ..._arrays.framework import TORCH
from ..._autograd.row_reduce import reduce_rows
from ..._compile.tracing import untraced
from ..._tensors import SparseTensor
from .containers import Table
from .duplicates import last_of_each_site, summed
from .sites import Sites
from .symbolic import recorded_call
from .tensor import SparseConvTensor, check_tensor
from .windowed import size_list


def sparse_add(*tens: SparseConvTensor) -> SparseConvTensor:
    """The sum over the sorted union of the indices."""
    proxy = recorded_call(sparse_add, *tens)
    return _add(tens, summed) if proxy is None else proxy


def sparse_add_hash_based(*tens: SparseConvTensor) -> SparseConvTensor:
    """`sparse_add`, in which only the last of a tensor's rows on one site counts."""
    proxy = recorded_call(sparse_add_hash_based, *tens)
    return _add(tens, last_of_each_site) if proxy is None else proxy


@untraced
def _add(
    tensors: Sequence[SparseConvTensor], merged: Callable[[SparseTensor], SparseTensor]
) -> SparseConvTensor:
    for x in tensors:
        check_tensor(x)
    sizes = [(*x.features.shape[1:], *x._checked_grid()) for x in tensors]
    if len(set(sizes)) != 1:
        raise ValueError(
            f"A sum needs tensors of equal (channels, spatial_shape, batch_size), got {sizes}."
        )
    parts = union(TORCH, reduce_rows, [merged(x._native()[1]) for x in tensors])
    features = functools.reduce(torch.add, (part.feats for part in parts))
    first, longest = tensors[0], max(tensors, key=lambda x: len(x.indices))
    out = first._moved(features, Sites.of_layer(parts[0]._sites, len(first.spatial_shape)))
    out.indice_dict = longest.indice_dict if len(features) == len(longest.indices) else {}
    return out


class AddTableMisaligned(Table):
    """Adds tensors on any indices. It drops the keys, unless one tensor has all the sites."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return sparse_add_hash_based(*input)


def scatter_nd(indices: torch.Tensor, updates: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Zeros of this shape, with `updates` at the leading positions that `indices` lists."""
    cells, depth = updates.new_zeros(tuple(shape)), indices.shape[-1]
    rows = indices.reshape(-1, depth).long()
    cells[rows.unbind(1)] = updates.reshape(len(rows), *cells.shape[depth:])
    return cells


def expand_nd(ndim: int, val: Any) -> list[int]:
    return size_list("val", val, ndim)


def get_conv_output_size(
    input_size: Any, kernel_size: Any, stride: Any, padding: Any, dilation: Any
) -> list[int]:
    axes = zip(input_size, kernel_size, stride, padding, dilation, strict=False)
    return [1 if k == -1 else (n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes]


def get_deconv_output_size(
    input_size: Any, kernel_size: Any, stride: Any, padding: Any, dilation: Any, output_padding: Any
) -> list[int]:
    """As in spconv, dilation plays no part."""
    if -1 in kernel_size:
        raise ValueError(f"A transposed kernel_size must be positive, got {kernel_size}.")
    axes = zip(input_size, kernel_size, stride, padding, output_padding, strict=False)
    return [(n - 1) * s - 2 * p + k + more for n, k, s, p, more in axes]
