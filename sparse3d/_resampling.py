"""TRELLIS.2's four resampling layers."""

import torch
from torch import nn

from sparse3d_shared import _subdivision
from sparse3d_shared._checks import Size, check_choice

from ._rows import fold
from ._tensors import SparseTensor


class _Resampling(nn.Module):
    def __init__(self, factor: Size) -> None:
        super().__init__()
        _subdivision.checked_factor(factor)
        self.factor = factor

    def extra_repr(self) -> str:
        return f"factor={self.factor}"


class SparseDownsample(_Resampling):
    """Merges the voxels present in each block into the voxel `coords // factor`.

    The output is sorted, and no border voxel is dropped: a declared extent becomes
    `ceil(extent / factor)`. Its cache entry `"subdivision"` is the bool (M, factor^3) mask of the
    children present, in the slots `x + factor * y + factor^2 * z`.

    Args:
        factor: The side of a block: an int or three.
        mode: "mean" or "max".
    """

    def __init__(self, factor: Size, mode: str = "mean") -> None:
        super().__init__(factor)
        check_choice("mode", mode, _subdivision.DOWNSAMPLING_MODES)
        self.mode = mode

    def forward(self, x: SparseTensor) -> SparseTensor:
        SparseTensor._check_instance("x", x)
        return _subdivision.downsample(fold, x, self.factor, self.mode)


class SparseUpsample(_Resampling):
    """Copies each voxel's features to its children.

    After a `SparseDownsample` of the same factor it restores that layer's input sites, in their
    order, and ignores `subdivision`. Otherwise `subdivision`, a bool (M, factor^3) array or tensor
    on the sites of `x`, chooses the children. They come by parent and then by slot, with no link.

    Args:
        factor: The side of a block: an int or three.
    """

    def forward(
        self, x: SparseTensor, subdivision: SparseTensor | torch.Tensor | None = None
    ) -> SparseTensor:
        SparseTensor._check_instance("x", x)
        return _subdivision.upsample(fold, x, self.factor, subdivision)


class SparseSpatial2Channel(_Resampling):
    """Lays the voxels of each block side by side in the channels of one, with zeros for the absent.

    `out[parent, slot * C + c] = x[child, c]`. Sites, slots and the `"subdivision"` entry are those
    of `SparseDownsample`.

    Args:
        factor: The side of a block: an int or three.
    """

    def __init__(self, factor: Size = 2) -> None:
        super().__init__(factor)

    def forward(self, x: SparseTensor) -> SparseTensor:
        SparseTensor._check_instance("x", x)
        return _subdivision.spatial_to_channel(fold, x, self.factor)


class SparseChannel2Spatial(_Resampling):
    """Gives each child the `C / factor^3` channels of its slot, undoing `SparseSpatial2Channel`.

    After that layer it restores the input sites. Otherwise it takes `subdivision` as
    `SparseUpsample` does.

    Args:
        factor: The side of a block: an int or three.
    """

    def __init__(self, factor: Size = 2) -> None:
        super().__init__(factor)

    def forward(
        self, x: SparseTensor, subdivision: SparseTensor | torch.Tensor | None = None
    ) -> SparseTensor:
        SparseTensor._check_instance("x", x)
        return _subdivision.channel_to_spatial(fold, x, self.factor, subdivision)
