"""Pooling over the voxels present in a window, or in a whole sample."""

from typing import Any

from sparse3d_shared._core.checks import Sizes
from sparse3d_shared._layers.weightless import GlobalPoolBase, PoolBase
from sparse3d_shared._ops.convolution import Convolution

from ._compile import layers as in_graph
from ._compile.tracing import traces_sites
from ._tensors import SparseTensor
from ._weightless import Weightless


class _Pool(PoolBase[SparseTensor], Weightless):
    def _pooled(self, x: SparseTensor, conv: Convolution, kernel: Sizes) -> SparseTensor:
        is_in_graph = traces_sites() and x.feats.is_floating_point()
        planned = in_graph.plan(x, conv, kernel, self.indice_key) if is_in_graph else None
        if planned is None:
            return super()._pooled(x, conv, kernel)
        step, scale = planned
        return in_graph.moved(x, step.pool(x.feats, self._op), step.outputs, scale)


class _GlobalPool(GlobalPoolBase, Weightless):
    def _pooled(self, x: Any) -> Any:
        if not (traces_sites() and isinstance(x, SparseTensor) and x.feats.is_floating_point()):
            return super()._pooled(x)
        coords, count = x._coordinates.traced_coords, in_graph.batch_size(x._coordinates)
        return in_graph.pool_samples(x.feats, self._op, coords, count)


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


class SparseMaxPool1d(_Pool):
    """`SparseMaxPool3d` for coords of shape (N, 2)."""

    _op = "max"
    _axes = 1


class SparseMaxPool2d(_Pool):
    """`SparseMaxPool3d` for coords of shape (N, 3)."""

    _op = "max"
    _axes = 2


class SparseMaxPool4d(_Pool):
    """`SparseMaxPool3d` for coords of shape (N, 5)."""

    _op = "max"
    _axes = 4


class SparseAvgPool1d(_Pool):
    """`SparseAvgPool3d` for coords of shape (N, 2)."""

    _op = "mean"
    _axes = 1


class SparseAvgPool2d(_Pool):
    """`SparseAvgPool3d` for coords of shape (N, 3)."""

    _op = "mean"
    _axes = 2


class SparseAvgPool4d(_Pool):
    """`SparseAvgPool3d` for coords of shape (N, 5)."""

    _op = "mean"
    _axes = 4


class SparseGlobalMaxPool(_GlobalPool):
    """Each sample's greatest values, as a plain (B, *C) array. An empty sample gives 0."""

    _op = "max"


class SparseGlobalAvgPool(_GlobalPool):
    """Each sample's mean, as a plain (B, *C) array. An empty sample gives 0."""

    _op = "mean"


class SparseGlobalSumPool(_GlobalPool):
    """Each sample's sum, as a plain (B, *C) array."""

    _op = "sum"
