"""spconv's pooling layers."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from ... import _pooling
from ..._compile.tracing import untraced
from .containers import SparseModule
from .tensor import SparseConvTensor, check_tensor
from .windowed import LINK, ConvAlgo, Windowed, family


class _Pool(Windowed):
    ndim: int
    _native_class: type[nn.Module]

    def __init__(
        self,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        indice_key: Hashable = None,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        sizes = kernel_size, kernel_size if stride is None else stride, padding, dilation
        self._configure(self.ndim, sizes, indice_key, algo, record_voxel_count)
        geometry = self._window
        self._pool = self._native_class(
            geometry.kernel, geometry.stride, geometry.padding, geometry.dilation, LINK
        )

    @untraced
    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        check_tensor(input, self.ndim)
        sites, x = input._native()
        return self._on_new_sites(input, sites, self._pool(x), "strided")


class SparseGlobalMaxPool(SparseModule):
    @untraced
    def forward(self, input: SparseConvTensor) -> torch.Tensor:
        check_tensor(input)
        return _pooling.SparseGlobalMaxPool()(input._native()[1])


class SparseGlobalAvgPool(SparseModule):
    @untraced
    def forward(self, input: SparseConvTensor) -> torch.Tensor:
        check_tensor(input)
        return _pooling.SparseGlobalAvgPool()(input._native()[1])


POOLS = {
    **family("SparseMaxPool", _Pool, _native_class=_pooling.SparseMaxPool3d),
    **family("SparseAvgPool", _Pool, _native_class=_pooling.SparseAvgPool3d),
}
globals().update(POOLS)  # Where pickles of release 0.1.0 look for them.
