"""Between sparse tensors and PyTorch's COO tensors, which keep the channels as dense axes."""

from typing import Any

import torch

from sparse3d_shared._core.checks import MAX_AXES, type_name
from sparse3d_shared._tensors.dense import check_non_negative
from sparse3d_shared._tensors.sparse import SparseBase

from .._arrays.framework import TORCH


def to_coo(x: SparseBase) -> torch.Tensor:
    sites, feats = x._sites, x.feats
    check_non_negative("to_sparse_coo", sites)
    index = sites.index  # It refuses duplicates, so sorted rows are coalesced.
    coords = TORCH.from_plan(index.coords, feats)
    if index.order is not None:
        order = TORCH.from_plan(index.order, feats)
        coords, feats = TORCH.take(coords, order), TORCH.take(feats, order)
    shape = (sites.batch_size, *sites.spatial_shape, *feats.shape[1:])
    indices = coords.T.long().contiguous()
    return torch.sparse_coo_tensor(indices, feats, shape, check_invariants=False, is_coalesced=True)


def from_coo(cls: Any, tensor: torch.Tensor) -> Any:
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.sparse_coo:
        found = tensor.layout if isinstance(tensor, torch.Tensor) else type_name(tensor)
        raise TypeError(
            f"tensor must have the layout torch.sparse_coo, got {found}. Use from_dense for a "
            "dense tensor, and tensor.to_sparse_coo() for another sparse layout."
        )
    if not 2 <= tensor.sparse_dim() <= 1 + MAX_AXES:
        raise ValueError(
            f"tensor must have shape (B, *spatial, *C), sparse in the batch and 1 to {MAX_AXES} "
            f"spatial axes; got {tuple(tensor.shape)} with sparse_dim() = {tensor.sparse_dim()}. "
            "For D spatial axes, use dense.to_sparse(1 + D)."
        )
    batch_size, *extent = tensor.shape[: tensor.sparse_dim()]
    tensor = tensor.coalesce()
    coords = tensor.indices().T.contiguous()
    return cls(tensor.values(), coords, (batch_size,), spatial_shape=tuple(extent))
