"""TRELLIS.2's four resampling layers."""

import mlx.core as mx
from mlx import nn

from sparse3d_shared import _subdivision
from sparse3d_shared._checks import Size, check_choice

from ._rows import fold
from ._tensors import MlxSparseTensor


class _Resampling(nn.Module):
    def __init__(self, factor: Size) -> None:
        super().__init__()
        _subdivision.checked_factor(factor)
        self.factor = factor

    def _extra_repr(self) -> str:
        return f"factor={self.factor}"


class MlxSparseDownsample(_Resampling):
    """Merges the voxels present in each block into the voxel `coords // factor`.

    See `sparse3d.SparseDownsample`.
    """

    def __init__(self, factor: Size, mode: str = "mean") -> None:
        super().__init__(factor)
        check_choice("mode", mode, _subdivision.DOWNSAMPLING_MODES)
        self.mode = mode

    def __call__(self, x: MlxSparseTensor) -> MlxSparseTensor:
        MlxSparseTensor._check_instance("x", x)
        return _subdivision.downsample(fold, x, self.factor, self.mode)


class MlxSparseUpsample(_Resampling):
    """Copies each voxel's features to its children. See `sparse3d.SparseUpsample`."""

    def __call__(
        self, x: MlxSparseTensor, subdivision: MlxSparseTensor | mx.array | None = None
    ) -> MlxSparseTensor:
        MlxSparseTensor._check_instance("x", x)
        return _subdivision.upsample(fold, x, self.factor, subdivision)


class MlxSparseSpatial2Channel(_Resampling):
    """Lays the voxels of each block side by side in the channels of one, with zeros for the absent.

    See `sparse3d.SparseSpatial2Channel`.
    """

    def __init__(self, factor: Size = 2) -> None:
        super().__init__(factor)

    def __call__(self, x: MlxSparseTensor) -> MlxSparseTensor:
        MlxSparseTensor._check_instance("x", x)
        return _subdivision.spatial_to_channel(fold, x, self.factor)


class MlxSparseChannel2Spatial(_Resampling):
    """Gives each child the `C / factor^3` channels of its slot, undoing `SparseSpatial2Channel`.

    See `sparse3d.SparseChannel2Spatial`.
    """

    def __init__(self, factor: Size = 2) -> None:
        super().__init__(factor)

    def __call__(
        self, x: MlxSparseTensor, subdivision: MlxSparseTensor | mx.array | None = None
    ) -> MlxSparseTensor:
        MlxSparseTensor._check_instance("x", x)
        return _subdivision.channel_to_spatial(fold, x, self.factor, subdivision)
