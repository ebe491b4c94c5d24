"""TRELLIS.2's four resampling layers."""

from sparse3d_shared._layers.weightless import (
    Channel2SpatialBase,
    DownsampleBase,
    Spatial2ChannelBase,
    UpsampleBase,
)

from ._tensors import MlxSparseTensor
from ._weightless import Weightless


class MlxSparseDownsample(DownsampleBase[MlxSparseTensor], Weightless):
    """Merges the voxels present in each block into the voxel `coords // factor`.

    See `sparse3d.SparseDownsample`.
    """


class MlxSparseUpsample(UpsampleBase[MlxSparseTensor], Weightless):
    """Copies each voxel's features to its children. See `sparse3d.SparseUpsample`."""


class MlxSparseSpatial2Channel(Spatial2ChannelBase[MlxSparseTensor], Weightless):
    """Lays the voxels of each block side by side in the channels of one, with zeros for the absent.

    See `sparse3d.SparseSpatial2Channel`.
    """


class MlxSparseChannel2Spatial(Channel2SpatialBase[MlxSparseTensor], Weightless):
    """Gives each child the `C / factor^3` channels of its slot, undoing `SparseSpatial2Channel`.

    See `sparse3d.SparseChannel2Spatial`.
    """
