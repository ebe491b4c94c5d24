"""The modules of spconv 2.3 that its users import."""

import sys

from sparse3d_shared._core.naming import publish

from .._importer import Modules, named, under, union
from . import containers, convolution, pooling, tensor, voxels
from .activation import Activation
from .sites import restore_sites
from .windowed import ConvAlgo

_LAYERS = {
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
        containers.assign_name_for_sparse_modules,
        convolution.is_sparse_conv,
    ),
    "pool": pooling.POOLS | named(pooling.SparseGlobalMaxPool, pooling.SparseGlobalAvgPool),
    "tables": named(containers.AddTable, containers.ConcatTable, containers.JoinTable),
}
_TOP_LEVEL = union(_LAYERS.values()) | named(containers.ToDense, containers.RemoveGrid)

PICKLED = {name: value for name, value in _TOP_LEVEL.items() if isinstance(value, type)} | named(
    Activation,
    tensor.IndiceData,
    restore_sites,
    voxels.PointToVoxel,
    voxels.Point2VoxelCPU3d,
    voxels.Tensor,
)
publish("sparse3d.compat.spconv", PICKLED)


def modules() -> Modules:
    pytorch = _LAYERS | {
        "": _TOP_LEVEL,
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
    tensorview = {"": named(voxels.Tensor, voxels.from_numpy), "gemm": named(Activation)}
    return provided | {"cumm": {}} | under("cumm.tensorview", tensorview)
