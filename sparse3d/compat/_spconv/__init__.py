"""The modules of spconv 2.3 that its users import."""

import sys

from .._importer import Modules, named, under, union
from . import containers, convolution, pooling, tensor, voxels
from .windowed import ConvAlgo


def modules() -> Modules:
    layers = {
        "conv": convolution.CONVOLUTIONS | named(convolution.SparseConvolution),
        "core": named(tensor.SparseConvTensor, ConvAlgo),
        "identity": named(containers.Identity),
        "modules": named(
            containers.SparseModule,
            containers.SparseSequential,
            containers.SparseBatchNorm,
            containers.SparseSyncBatchNorm,
            containers.SparseReLU,
            containers.SparseIdentity,
            containers.is_spconv_module,
        ),
        "pool": pooling.POOLS | named(pooling.SparseGlobalMaxPool, pooling.SparseGlobalAvgPool),
        "tables": named(containers.AddTable, containers.ConcatTable, containers.JoinTable),
    }
    pytorch = layers | {
        "": union(layers.values()) | named(containers.ToDense, containers.RemoveGrid),
        "utils": named(voxels.PointToVoxel, voxels.gather_features_by_pc_voxel_id),
    }
    provided = under("spconv.pytorch", pytorch) | {
        "spconv": {"__version__": "2.3.8", "SPCONV_VERSION_NUMBERS": [2, 3, 8]} | named(ConvAlgo),
        "spconv.core": named(ConvAlgo),
        # Switches that set-up code assigns. None has an effect here.
        "spconv.constants": {"SPCONV_USE_DIRECT_TABLE": True, "SPCONV_ALLOW_TF32": False},
        "spconv.utils": named(voxels.Point2VoxelCPU3d),
    }
    if sys.modules.get("cumm") is not None:  # The generator takes the real one's tensors too.
        return provided
    return provided | {"cumm": {}, "cumm.tensorview": named(voxels.Tensor, voxels.from_numpy)}
