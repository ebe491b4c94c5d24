"""Version 1's convolutions and resampling."""

import itertools
from typing import Any

import sparse3d

from ..._layer import Layer
from .._trellis_convolution import ByBackend

PACKAGE = "trellis.modules.sparse"


class SparseConv3d(ByBackend, sparse3d.SparseConv3d):
    _setting = PACKAGE, "BACKEND"


class SparseInverseConv3d(ByBackend, sparse3d.SparseInverseConv3d):
    _setting = PACKAGE, "BACKEND"


class SparseDownsample(sparse3d.SparseDownsample):
    """The sum of a block over its count plus one, which version 1's weights were trained with."""

    def __init__(self, factor: Any) -> None:
        super().__init__(factor)

    def forward(self, x: sparse3d.SparseTensor) -> sparse3d.SparseTensor:
        mean = super().forward(x)
        counts = mean.get_spatial_cache("subdivision").sum(1).reshape(-1, *(1,) * (x.ndim - 1))
        wide = mean._framework.widened(mean.feats)
        return mean.replace((wide * counts / (counts + 1)).to(x.dtype))


class SparseSubdivide(Layer):
    """Copies each voxel to its eight children, z fastest."""

    def forward(self, x: sparse3d.SparseTensor) -> sparse3d.SparseTensor:
        sparse3d.SparseTensor._check_instance("x", x)
        parents, feats = x.coords.long()[:, None], x.feats[:, None]
        corners = parents.new_tensor(list(itertools.product([0], *[(0, 1)] * 3)))
        coords = (parents * parents.new_tensor([1, 2, 2, 2]) + corners).flatten(0, 1)
        feats = feats.expand(-1, 8, *feats.shape[2:]).flatten(0, 1)
        return type(x)(feats, coords, x.shape, scale=[size / 2 for size in x._scale])
