"""Pooling over the voxels present in a window, or in a whole sample."""

from collections.abc import Hashable

import torch
from torch import nn

from sparse3d_shared._checks import Size
from sparse3d_shared._pooling import PoolSettings, pool_samples

from ._backends import backend_for
from ._rows import fold
from ._tensors import SparseTensor, VarLenTensor


class _Pool(nn.Module, PoolSettings):
    _op: str

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size | None = 0,
        dilation: Size = 1,
        indice_key: Hashable = None,
        *,
        site_rule: str = "covering",
    ) -> None:
        super().__init__()
        self._configure(kernel_size, stride, padding, dilation, indice_key, site_rule)

    def forward(self, x: SparseTensor) -> SparseTensor:
        SparseTensor._check_instance("x", x)
        return self._pool(fold, x, self._op, backend_for(x.feats).search)

    def extra_repr(self) -> str:
        return self._describe()


class SparseMaxPool3d(_Pool):
    """The greatest value among the voxels present in each window, even if it is negative.

    Windows and output sites are those of `SparseConv3d`, so `SparseInverseConv3d` can undo the
    layer. Tied voxels share the gradient evenly.

    Args:
        kernel_size: An int or three, as are `stride`, `padding` and `dilation`.
        stride: The step between windows. Default: `kernel_size`.
        padding: None means the convolution's default, which at stride 1 keeps the input's sites.
        dilation: The step between taps.
        indice_key: A name that the matching inverse layer can check.
        site_rule: As in `SparseConv3d`.
    """

    _op = "max"


class SparseAvgPool3d(_Pool):
    """The mean of the voxels present in each window. The arguments are `SparseMaxPool3d`'s."""

    _op = "mean"


class _GlobalPool(nn.Module):
    _op: str

    def __init__(self) -> None:
        super().__init__()

    def forward(self, x: VarLenTensor) -> torch.Tensor:
        VarLenTensor._check_instance("x", x)
        return pool_samples(fold, x, self._op)


class SparseGlobalMaxPool(_GlobalPool):
    """Each sample's greatest values, as a plain (B, *C) array. An empty sample gives 0."""

    _op = "max"


class SparseGlobalAvgPool(_GlobalPool):
    """Each sample's mean, as a plain (B, *C) array. An empty sample gives 0."""

    _op = "mean"


class SparseGlobalSumPool(_GlobalPool):
    """Each sample's sum, as a plain (B, *C) array."""

    _op = "sum"
