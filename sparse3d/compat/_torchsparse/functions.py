"""torchsparse's functions of a sparse tensor, apart from convolution."""

from typing import Any

import torch
from torch import nn

from sparse3d_shared._geometry.merges import Merge
from sparse3d_shared._ops.norms import group_normalise
from sparse3d_shared._ops.pooling import pool_samples

from ... import _tensors
from ..._autograd.row_reduce import reduce_rows
from ..._compile.tracing import untraced
from .sites import Sites, remember, sites_of
from .tensors import SparseTensor, SparseTensor14, Voxels, check_tensor, fapply


def relu(input: Voxels, inplace: bool = True) -> Any:
    return fapply(input, nn.functional.relu, inplace)


def silu(input: Voxels, inplace: bool = True) -> Any:
    return fapply(input, nn.functional.silu, inplace)


def leaky_relu(input: Voxels, negative_slope: float = 0.1, inplace: bool = True) -> Any:
    return fapply(input, nn.functional.leaky_relu, negative_slope, inplace)


@untraced
def _native(x: Voxels) -> _tensors.SparseTensor:
    check_tensor(x)
    return _tensors.SparseTensor._from_sites(x.feats, sites_of(x).rows)


def global_avg_pool(inputs: Voxels) -> torch.Tensor:
    return pool_samples(_native(inputs), reduce_rows, "mean")


def global_max_pool(inputs: Voxels) -> torch.Tensor:
    return pool_samples(_native(inputs), reduce_rows, "max")


def group_norm(x: Voxels, norm: nn.GroupNorm) -> Any:
    settings = norm.num_groups, norm.num_channels, norm.weight, norm.bias, norm.eps
    feats = group_normalise(_native(x), *settings)
    return x._with_feats(feats.to(x.feats.dtype))


def spcrop(input: Voxels, coords_min: Any = None, coords_max: Any = None) -> Any:
    """A half-open box in the first three columns, even where the first is the batch."""
    check_tensor(input)
    cells = input.coords[:, :3]
    inside = torch.ones_like(cells, dtype=torch.bool)
    if coords_min is not None:
        inside &= cells >= cells.new_tensor(coords_min)
    if coords_max is not None:
        inside &= cells < cells.new_tensor(coords_max)
    kept, kind = inside.all(1), SparseTensor14 if input._is_batch_last else SparseTensor
    return kind(input.feats[kept], input.coords[kept], input.stride)


@untraced
def generative_add(a: SparseTensor, b: SparseTensor) -> SparseTensor:
    """The sum over the sorted union, with the caches of the tensor that has more rows."""
    for x in (a, b):
        check_tensor(x, SparseTensor)
    if len(a.feats) < len(b.feats):
        a, b = b, a
    feats, rows = torch.cat([a.feats, b.feats]), [sites_of(x).rows for x in (a, b)]
    ops = rows[0].ops
    merge = Merge(ops, ops.xp.concatenate([each.coords for each in rows]))
    out, sites = a._with_feats(reduce_rows("sum", merge.rows, feats)), Sites(merge.sites, None)
    if len(merge.sites) != len(rows[0]) or not ops.equal(merge.sites.coords, rows[0].coords):
        out.coords = sites.coords(feats)
        remember(out, sites, out.stride)
    return out
