"""TRELLIS.2's four resampling layers."""

from sparse3d_shared._layers.weightless import (
    Channel2SpatialBase,
    DownsampleBase,
    Spatial2ChannelBase,
    UpsampleBase,
)

from ._tensors import SparseTensor
from ._weightless import Weightless


class SparseDownsample(DownsampleBase[SparseTensor], Weightless):
    """Merges the voxels present in each block into the voxel `coords // factor`.

    The output is sorted, and no border voxel is dropped: a declared extent becomes
    `ceil(extent / factor)`. Its cache entry `"subdivision"` is the bool (M, factor^D) mask of the
    children present, in the slots `x + factor * y + factor^2 * z` in 3D.

    Args:
        factor: The side of a block: an int, or one for each axis.
        mode: "mean" or "max".
    """


class SparseUpsample(UpsampleBase[SparseTensor], Weightless):
    """Copies each voxel's features to its children.

    After a `SparseDownsample` of the same factor it restores that layer's input sites, in their
    order, and ignores `subdivision`. Otherwise `subdivision`, a bool (M, factor^D) array or tensor
    on the sites of `x`, chooses the children. They come by parent and then by slot, with no link.

    Args:
        factor: The side of a block: an int, or one for each axis.
    """


class SparseSpatial2Channel(Spatial2ChannelBase[SparseTensor], Weightless):
    """Lays the voxels of each block side by side in the channels of one, with zeros for the absent.

    `out[parent, slot * C + c] = x[child, c]`. Sites, slots and the `"subdivision"` entry are those
    of `SparseDownsample`.

    Args:
        factor: The side of a block: an int, or one for each axis.
    """


class SparseChannel2Spatial(Channel2SpatialBase[SparseTensor], Weightless):
    """Gives each child the `C / factor^D` channels of its slot, undoing `SparseSpatial2Channel`.

    After that layer it restores the input sites. Otherwise it takes `subdivision` as
    `SparseUpsample` does.

    Args:
        factor: The side of a block: an int, or one for each axis.
    """
