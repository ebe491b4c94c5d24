"""spconv's pooling layers."""

from collections.abc import Hashable
from typing import Any

import torch

from sparse3d_shared._geometry.row_maps import RowMap
from sparse3d_shared._ops.convolution import plan_convolution

from ... import _pooling
from ..._arrays.framework import TORCH
from ..._autograd.row_reduce import reduce_rows
from ..._backends import backend_for
from ..._compile.tracing import untraced
from ..._private import refuse_recorded_backward
from .containers import SparseModule
from .duplicates import distinct, duplicates_of
from .symbolic import Leaf
from .tensor import SparseConvTensor, check_tensor
from .windowed import LINK, ConvAlgo, Windowed, described, family


class _Pool(Windowed):
    _op: str

    def __init__(
        self,
        ndim: int,
        kernel_size: Any = 3,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        indice_key: Hashable = None,
        subm: bool = False,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.subm = subm
        sizes = kernel_size, kernel_size if stride is None else stride, padding, dilation
        self._configure(ndim, sizes, indice_key, algo, record_voxel_count)

    @untraced
    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        check_tensor(input, self.ndim)
        if self.subm:
            raise ValueError("A pool cannot be submanifold. Leave its subm at False.")
        (sites, x), geometry = input._native(), self._window
        features, merged = x.feats, distinct(sites.rows)
        x = x._on(features.new_empty(len(merged), 0), merged)
        conv = described("forward", geometry)
        plan = plan_convolution(x, conv, geometry.kernel, backend_for(features).search, LINK)
        windows = RowMap.of_table(plan.neighbours.table)
        if duplicates := duplicates_of(sites.rows):
            windows = duplicates.by_row(windows)
        if self._op == "max":
            pooled = _Maximum.apply(features, windows)
        else:
            TORCH.check_floating("A mean", features)
            pooled = reduce_rows("sum", windows.averaged(), features)
        return self._on_new_sites(input, sites, plan.output(x, pooled), "strided")


class SparseMaxPool(_Pool):
    _op = "max"


class SparseAvgPool(_Pool):
    _op = "mean"


def _init_fixed(
    self: _Pool,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    indice_key: Hashable = None,
    algo: ConvAlgo | None = None,
    record_voxel_count: bool = False,
    name: str | None = None,
) -> None:
    """The constructor of a pool whose class gives its number of axes."""
    sizes = kernel_size, stride, padding, dilation
    _Pool.__init__(self, self.ndim, *sizes, indice_key, False, algo, record_voxel_count, name)


class _Maximum(torch.autograd.Function):
    """Each of the rows that tie gets the whole gradient, where a native layer shares it out."""

    @staticmethod
    def forward(ctx: Any, features: torch.Tensor, windows: RowMap) -> torch.Tensor:
        ctx.save_for_backward(features)  # Never the result, which may be edited in place.
        ctx.windows = windows
        return reduce_rows("max", windows, features)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        refuse_recorded_backward()
        features, windows = ctx.saved_tensors[0].detach(), ctx.windows
        sources, targets = windows.cache.get_or_build(
            "ends",
            lambda: (
                RowMap.picking(windows.ops, windows.sources, windows.source_count),
                RowMap.picking(windows.ops, windows.targets(), windows.target_count),
            ),
        )
        greatest = reduce_rows("sum", targets, reduce_rows("max", windows, features))
        ties = reduce_rows("sum", sources, features) == greatest
        passed = reduce_rows("sum", targets, grad).where(ties, 0)
        return reduce_rows("sum", sources.transposed(), passed), None


class SparseGlobalMaxOrAvgPool(SparseModule, Leaf):
    def __init__(self, is_mean: bool, name: str | None = None) -> None:
        super().__init__(name)
        self.is_mean = is_mean

    @untraced
    def forward(self, input: SparseConvTensor) -> torch.Tensor:
        check_tensor(input)
        pool = _pooling.SparseGlobalAvgPool if self.is_mean else _pooling.SparseGlobalMaxPool
        return pool()(input._native()[1])


class SparseGlobalMaxPool(SparseGlobalMaxOrAvgPool):
    is_mean = False  # For released pickles, which lack it.

    def __init__(self, name: str | None = None) -> None:
        super().__init__(False, name)


class SparseGlobalAvgPool(SparseGlobalMaxOrAvgPool):
    is_mean = True

    def __init__(self, name: str | None = None) -> None:
        super().__init__(True, name)


POOLS = {
    **family("SparseMaxPool", SparseMaxPool, __init__=_init_fixed),
    **family("SparseAvgPool", SparseAvgPool, __init__=_init_fixed),
}
globals().update(POOLS)  # Where pickles of release 0.1.0 look for them.
