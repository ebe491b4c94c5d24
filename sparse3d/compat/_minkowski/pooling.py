"""Pooling over windows and over samples, and broadcasting back."""

from typing import Any

import torch

from ..._arrays.framework import TORCH
from ..._compile.tracing import untraced
from .kernels import KernelGenerator, generator_for
from .maps import pooling_rows, reduce
from .options import PoolingMode
from .rows import Tensor, checked
from .tensors import SparseTensor, attached
from .windowed import MinkowskiModuleBase, Windowed, _get_coordinate_map_key


def _reduction(mode: PoolingMode) -> str:
    return mode.name.split("_")[1].lower()


class MinkowskiPoolingBase(Windowed):
    """Pooling over a convolution's windows, or over whole cells if the size equals the stride."""

    def __init__(
        self,
        kernel_size: Any,
        stride: Any = 1,
        dilation: Any = 1,
        kernel_generator: KernelGenerator | None = None,
        is_transpose: bool = False,
        pooling_mode: PoolingMode = PoolingMode.LOCAL_AVG_POOLING,
        dimension: Any = -1,
    ) -> None:
        super().__init__()
        generator = generator_for(kernel_generator, kernel_size, stride, dilation, dimension)
        self.kernel_generator, self.dimension = generator, dimension
        self.is_transpose, self.pooling_mode = is_transpose, PoolingMode(pooling_mode)

    @untraced
    def forward(self, input: SparseTensor, coordinates: Any = None) -> SparseTensor:
        expands = self.is_transpose and self.kernel_generator.expand_coordinates
        key, route = self._route(input, coordinates, 1, expands)
        op, rows = _reduction(self.pooling_mode), pooling_rows(*route)
        feats = reduce(op, rows, input._F)
        if op == "max" and rows.cache.get_or_build("has empty", lambda: not rows.counts().all()):
            is_empty = TORCH.from_plan(rows.counts() == 0, feats)
            limits = torch.finfo if feats.is_floating_point() else torch.iinfo
            feats = feats.masked_fill(is_empty[:, None], limits(feats.dtype).min)
        return attached(feats, key, input._manager)


class _Pooling(MinkowskiPoolingBase):
    def __init__(
        self,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        kernel_generator: KernelGenerator | None = None,
        dimension: int | None = None,
    ) -> None:
        sizes = kernel_size, stride, dilation
        super().__init__(*sizes, kernel_generator, self.is_transpose, self.pooling_mode, dimension)


class MinkowskiAvgPooling(_Pooling):
    """The mean of the inputs that are present."""

    pooling_mode = PoolingMode.LOCAL_AVG_POOLING


class MinkowskiSumPooling(_Pooling):
    pooling_mode = PoolingMode.LOCAL_SUM_POOLING


class MinkowskiMaxPooling(_Pooling):
    """An empty window gives the most negative number."""

    pooling_mode = PoolingMode.LOCAL_MAX_POOLING


class MinkowskiPoolingTranspose(_Pooling):
    """The adjoint of sum pooling, onto a transposed convolution's sites."""

    is_transpose = True
    pooling_mode = PoolingMode.LOCAL_SUM_POOLING

    def __init__(
        self,
        kernel_size: Any,
        stride: Any,
        dilation: Any = 1,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        dimension: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, dilation, kernel_generator, dimension)
        if kernel_generator is None:
            self.kernel_generator.expand_coordinates = expand_coordinates


class MinkowskiGlobalPooling(MinkowskiModuleBase):
    """A row (b, 0, ...) for each sample, ascending, at tensor stride 0. The default is the mean."""

    pooling_mode = PoolingMode.GLOBAL_AVG_POOLING_PYTORCH_INDEX

    def __init__(self, mode: PoolingMode | None = None) -> None:
        super().__init__()
        if mode is not None:
            self.pooling_mode = PoolingMode(mode)

    @untraced
    def forward(self, input: Tensor, coordinates: Any = None) -> SparseTensor:
        manager = checked(input, Tensor)._manager
        key, samples = manager._from_origin(input._checked_list())
        if coordinates is not None:  # It only renames the rows.
            key = _get_coordinate_map_key(checked(input, SparseTensor), coordinates)
        feats = reduce(_reduction(self.pooling_mode), samples.transposed(), input._F)
        return attached(feats, key, manager)

    def extra_repr(self) -> str:
        return f"mode={self.pooling_mode.name}"


class MinkowskiGlobalAvgPooling(MinkowskiGlobalPooling):
    pass


class MinkowskiGlobalSumPooling(MinkowskiGlobalPooling):
    pooling_mode = PoolingMode.GLOBAL_SUM_POOLING_PYTORCH_INDEX


class MinkowskiGlobalMaxPooling(MinkowskiGlobalPooling):
    pooling_mode = PoolingMode.GLOBAL_MAX_POOLING_PYTORCH_INDEX


class MinkowskiBroadcast(MinkowskiModuleBase):
    """Gives each row its sample's row of a globally pooled tensor."""

    @untraced
    def forward(self, input: Tensor, input_glob: SparseTensor) -> Tensor:
        rows = checked(input, Tensor)._checked_list()
        pooled = checked(input_glob, SparseTensor)
        samples = input._manager._from_origin(rows)[1]
        TORCH.check_same_device("input_glob", pooled._F, "input", input._F)
        return input._with(self._combine(input._F, reduce("sum", samples, pooled._F)))

    def _combine(self, feats: torch.Tensor, pooled: torch.Tensor) -> torch.Tensor:
        return pooled


class MinkowskiBroadcastAddition(MinkowskiBroadcast):
    def _combine(self, feats: torch.Tensor, pooled: torch.Tensor) -> torch.Tensor:
        return feats + pooled


class MinkowskiBroadcastMultiplication(MinkowskiBroadcast):
    def _combine(self, feats: torch.Tensor, pooled: torch.Tensor) -> torch.Tensor:
        return feats * pooled


class MinkowskiBroadcastConcatenation(MinkowskiBroadcast):
    def _combine(self, feats: torch.Tensor, pooled: torch.Tensor) -> torch.Tensor:
        return torch.cat([feats, pooled], 1)
