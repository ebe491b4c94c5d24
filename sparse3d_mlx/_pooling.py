"""Pooling over the voxels present in a window, or in a whole sample."""

from sparse3d_shared._layers.weightless import GlobalPoolBase, PoolBase

from ._tensors import MlxSparseTensor
from ._weightless import Weightless


class MlxSparseMaxPool3d(PoolBase[MlxSparseTensor], Weightless):
    """The greatest value among the voxels present in each window, even if it is negative.

    See `sparse3d.SparseMaxPool3d`.
    """

    _op = "max"


class MlxSparseAvgPool3d(PoolBase[MlxSparseTensor], Weightless):
    """The mean of the voxels present in each window. See `sparse3d.SparseAvgPool3d`."""

    _op = "mean"


class MlxSparseMaxPool1d(PoolBase[MlxSparseTensor], Weightless):
    """`MlxSparseMaxPool3d` for coords of shape (N, 2)."""

    _op = "max"
    _axes = 1


class MlxSparseMaxPool2d(PoolBase[MlxSparseTensor], Weightless):
    """`MlxSparseMaxPool3d` for coords of shape (N, 3)."""

    _op = "max"
    _axes = 2


class MlxSparseMaxPool4d(PoolBase[MlxSparseTensor], Weightless):
    """`MlxSparseMaxPool3d` for coords of shape (N, 5)."""

    _op = "max"
    _axes = 4


class MlxSparseAvgPool1d(PoolBase[MlxSparseTensor], Weightless):
    """`MlxSparseAvgPool3d` for coords of shape (N, 2)."""

    _op = "mean"
    _axes = 1


class MlxSparseAvgPool2d(PoolBase[MlxSparseTensor], Weightless):
    """`MlxSparseAvgPool3d` for coords of shape (N, 3)."""

    _op = "mean"
    _axes = 2


class MlxSparseAvgPool4d(PoolBase[MlxSparseTensor], Weightless):
    """`MlxSparseAvgPool3d` for coords of shape (N, 5)."""

    _op = "mean"
    _axes = 4


class MlxSparseGlobalMaxPool(GlobalPoolBase, Weightless):
    """Each sample's greatest values, as a plain (B, *C) array. An empty sample gives 0.

    See `sparse3d.SparseGlobalMaxPool`.
    """

    _op = "max"


class MlxSparseGlobalAvgPool(GlobalPoolBase, Weightless):
    """Each sample's mean, as a plain (B, *C) array. An empty sample gives 0.

    See `sparse3d.SparseGlobalAvgPool`.
    """

    _op = "mean"


class MlxSparseGlobalSumPool(GlobalPoolBase, Weightless):
    """Each sample's sum, as a plain (B, *C) array. See `sparse3d.SparseGlobalSumPool`."""

    _op = "sum"
