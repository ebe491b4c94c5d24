"""Pooling over the voxels present in a window, or in a whole sample."""

from sparse3d_shared._layers.weightless import GlobalPoolBase, PoolBase

from ._tensors import SparseTensor
from ._weightless import Weightless


class SparseMaxPool3d(PoolBase[SparseTensor], Weightless):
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


class SparseAvgPool3d(PoolBase[SparseTensor], Weightless):
    """The mean of the voxels present in each window. The arguments are `SparseMaxPool3d`'s."""

    _op = "mean"


class SparseMaxPool1d(PoolBase[SparseTensor], Weightless):
    """`SparseMaxPool3d` for coords of shape (N, 2)."""

    _op = "max"
    _axes = 1


class SparseMaxPool2d(PoolBase[SparseTensor], Weightless):
    """`SparseMaxPool3d` for coords of shape (N, 3)."""

    _op = "max"
    _axes = 2


class SparseMaxPool4d(PoolBase[SparseTensor], Weightless):
    """`SparseMaxPool3d` for coords of shape (N, 5)."""

    _op = "max"
    _axes = 4


class SparseAvgPool1d(PoolBase[SparseTensor], Weightless):
    """`SparseAvgPool3d` for coords of shape (N, 2)."""

    _op = "mean"
    _axes = 1


class SparseAvgPool2d(PoolBase[SparseTensor], Weightless):
    """`SparseAvgPool3d` for coords of shape (N, 3)."""

    _op = "mean"
    _axes = 2


class SparseAvgPool4d(PoolBase[SparseTensor], Weightless):
    """`SparseAvgPool3d` for coords of shape (N, 5)."""

    _op = "mean"
    _axes = 4


class SparseGlobalMaxPool(GlobalPoolBase, Weightless):
    """Each sample's greatest values, as a plain (B, *C) array. An empty sample gives 0."""

    _op = "max"


class SparseGlobalAvgPool(GlobalPoolBase, Weightless):
    """Each sample's mean, as a plain (B, *C) array. An empty sample gives 0."""

    _op = "mean"


class SparseGlobalSumPool(GlobalPoolBase, Weightless):
    """Each sample's sum, as a plain (B, *C) array."""

    _op = "sum"
