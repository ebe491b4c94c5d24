"""Pooling over the voxels present in a window, or in a whole sample."""

from collections.abc import Hashable

import mlx.core as mx
from mlx import nn

from sparse3d_shared._checks import Size
from sparse3d_shared._pooling import PoolSettings, pool_samples

from ._backends import backend_for
from ._rows import fold
from ._tensors import MlxSparseTensor, MlxVarLenTensor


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

    def __call__(self, x: MlxSparseTensor) -> MlxSparseTensor:
        MlxSparseTensor._check_instance("x", x)
        return self._pool(fold, x, self._op, backend_for(x.feats).search)

    def _extra_repr(self) -> str:
        return self._describe()


class MlxSparseMaxPool3d(_Pool):
    """The greatest value among the voxels present in each window, even if it is negative.

    See `sparse3d.SparseMaxPool3d`.
    """

    _op = "max"


class MlxSparseAvgPool3d(_Pool):
    """The mean of the voxels present in each window. See `sparse3d.SparseAvgPool3d`."""

    _op = "mean"


class _GlobalPool(nn.Module):
    _op: str

    def __init__(self) -> None:
        super().__init__()

    def __call__(self, x: MlxVarLenTensor) -> mx.array:
        MlxVarLenTensor._check_instance("x", x)
        return pool_samples(fold, x, self._op)


class MlxSparseGlobalMaxPool(_GlobalPool):
    """Each sample's greatest values, as a plain (B, *C) array. An empty sample gives 0.

    See `sparse3d.SparseGlobalMaxPool`.
    """

    _op = "max"


class MlxSparseGlobalAvgPool(_GlobalPool):
    """Each sample's mean, as a plain (B, *C) array. An empty sample gives 0.

    See `sparse3d.SparseGlobalAvgPool`.
    """

    _op = "mean"


class MlxSparseGlobalSumPool(_GlobalPool):
    """Each sample's sum, as a plain (B, *C) array. See `sparse3d.SparseGlobalSumPool`."""

    _op = "sum"
