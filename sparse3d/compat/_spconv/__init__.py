"""The modules of spconv 2.3 that its users import."""

import contextlib
import sys
from typing import NoReturn

from sparse3d_shared._core.naming import publish

from .._importer import Modules, named, unavailable, under, union
from . import containers, convolution, functional, pooling, tensor, voxels
from .activation import Activation, StoredActivation
from .sites import restore_sites
from .timer import CUDAKernelTimer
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
    "pool": pooling.POOLS
    | named(
        pooling.SparseMaxPool,
        pooling.SparseAvgPool,
        pooling.SparseGlobalMaxOrAvgPool,
        pooling.SparseGlobalMaxPool,
        pooling.SparseGlobalAvgPool,
    ),
    "tables": named(
        containers.AddTable,
        containers.ConcatTable,
        containers.JoinTable,
        functional.AddTableMisaligned,
    ),
}
_TOP_LEVEL = union(_LAYERS.values()) | named(containers.ToDense, containers.RemoveGrid)

_SUMS = named(functional.sparse_add, functional.sparse_add_hash_based)
_LAYOUT = {"ALL_WEIGHT_IS_KRSC": True, "FILTER_HWIO": False, "SAVED_WEIGHT_LAYOUT": ""}
# Switches that set-up code assigns. None has an effect here.
_SWITCHES = {
    "SPCONV_USE_DIRECT_TABLE": True,
    "SPCONV_ALLOW_TF32": False,
    "SPCONV_FX_TRACE_MODE": False,
    "SPCONV_DO_SORT": True,
    "SPCONV_DEBUG_WEIGHT": False,
    "SPCONV_DEBUG_SAVE_PATH": "",
}
_BOX_OPERATIONS = (
    "rbbox_iou",
    "rbbox_intersection",
    "rbbox_iou_loss",
    "non_max_suppression_cpu",
    "rotate_non_max_suppression_cpu",
)

PICKLED = (
    {name: value for name, value in _TOP_LEVEL.items() if isinstance(value, type)}
    | named(Activation, CUDAKernelTimer, tensor.IndiceData, restore_sites)
    | named(voxels.PointToVoxel, voxels.Tensor)
    | voxels.GENERATORS
    # What a traced graph calls.
    | named(containers.features_in, containers.with_features, tensor.from_dense)
    | _SUMS
)
publish("sparse3d.compat.spconv", PICKLED)


def _missing_from_package(name: str) -> NoReturn:
    hint = " That is its place in spconv 1.x; 2.x has it in spconv.pytorch." * (name in _TOP_LEVEL)
    raise AttributeError(f"sparse3d does not provide spconv.{name}.{hint}")


def modules() -> Modules:
    # spconv's files import these, so its users find them in each.
    common = _LAYERS["core"] | named(containers.SparseModule, functional.expand_nd)
    pytorch = {name: common | contents for name, contents in _LAYERS.items()} | {
        "": _TOP_LEVEL,
        "functional": _SUMS,
        "ops": named(ConvAlgo, functional.get_conv_output_size, functional.get_deconv_output_size),
        "utils": named(voxels.PointToVoxel, voxels.gather_features_by_pc_voxel_id),
    }
    pytorch["conv"] |= _LAYOUT
    pytorch["conv"]["DEFAULT_SPARSE_CONV_TYPES"] = set(convolution.CONVOLUTIONS.values())
    pytorch["pool"]["ALL_POOL_LAYERS"] = {
        *pooling.POOLS.values(),
        pooling.SparseMaxPool,
        pooling.SparseAvgPool,
    }
    pytorch["core"] |= named(functional.scatter_nd)
    pytorch["core"] |= dict.fromkeys(("IndiceData", "ImplicitGemmIndiceData"), tensor.IndiceData)
    provided = under("spconv.pytorch", pytorch) | {
        "spconv": {"__version__": "2.3.8", "SPCONV_VERSION_NUMBERS": [2, 3, 8]} | named(ConvAlgo),
        "spconv.algo": named(ConvAlgo),
        "spconv.core": named(ConvAlgo),
        "spconv.constants": _LAYOUT | _SWITCHES,
        "spconv.tools": named(CUDAKernelTimer),
        "spconv.utils": voxels.GENERATORS | named(contextlib.nullcontext),
    }
    provided["spconv"]["__getattr__"] = _missing_from_package
    provided["spconv.utils"] |= unavailable("spconv.utils", *_BOX_OPERATIONS)
    if sys.modules.get("cumm") is not None:  # The generator takes the real one's tensors too.
        return provided
    cumm: Modules = {
        "": {},
        "tensorview": named(voxels.Tensor, voxels.from_numpy),
        "tensorview.gemm": named(Activation),
        # Where spconv's pickles look for the class of `act_type`.
        "core_cc": {},
        "core_cc.tensorview_bind": {"Activation": StoredActivation},
    }
    return provided | under("cumm", cumm)
