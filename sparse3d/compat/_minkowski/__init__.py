"""The modules of MinkowskiEngine 0.5.4 that its users import."""

from types import ModuleType
from typing import Any

import torch

from sparse3d_shared._core.naming import publish

from .._importer import Modules, named, unavailable, under, union
from .._redirect.patching import Target
from . import (
    blocks,
    collation,
    convolution,
    functions,
    kernels,
    norms,
    operations,
    options,
    pointwise,
    pooling,
    quantization,
    sharing,
)
from .initialisation import kaiming_normal_
from .keys import CoordinateMapKey
from .manager import CoordinateManager
from .rows import Tensor
from .shelves import Family, Shelf
from .site_lists import restore_point_list, restore_site_list
from .summary import summary
from .tensors import SparseTensor, TensorField
from .windowed import MinkowskiModuleBase, _get_coordinate_map_key


def is_cuda_available() -> bool:
    """True under `redirect_cuda` as well, for programs that insist on it."""
    return Target.is_active or torch.cuda.is_available()


def _layers(module: ModuleType, *parts: str) -> dict[str, Any]:
    """The classes named Minkowski... that a file defines; with `parts`, only names with one."""
    return {
        name: value
        for name, value in vars(module).items()
        if name.startswith("Minkowski")
        and value.__module__ == module.__name__
        and any(part in name for part in parts or [""])
    }


_COMPILED = named(
    CoordinateMapKey,
    is_cuda_available,
    options.ConvolutionMode,
    options.CoordinateMapType,
    options.GPUMemoryAllocatorType,
    options.MinkowskiAlgorithm,
    options.PoolingMode,
    options.RegionType,
)
_MODES = named(options.SparseTensorOperationMode, options.SparseTensorQuantizationMode)
_FILES = {
    "MinkowskiBroadcast": _layers(pooling, "Broadcast"),
    "MinkowskiChannelwiseConvolution": _layers(convolution, "Channelwise"),
    "MinkowskiCommon": named(
        MinkowskiModuleBase, kernels.convert_to_int_list, kernels.convert_to_int_tensor
    ),
    "MinkowskiConvolution": _layers(convolution) | _layers(functions, "Convolution"),
    "MinkowskiCoordinateManager": named(CoordinateManager, options.set_gpu_allocator)
    | {"set_memory_manager_backend": options.set_gpu_allocator},
    "MinkowskiInterpolation": named(
        operations.MinkowskiInterpolation, functions.MinkowskiInterpolationFunction
    ),
    "MinkowskiKernelGenerator": named(kernels.KernelGenerator),
    "MinkowskiNetwork": named(blocks.MinkowskiNetwork),
    "MinkowskiNonlinearity": _layers(pointwise, "Nonlinearity", "Sinusoidal")
    | pointwise.NONLINEARITIES,
    "MinkowskiNormalization": _layers(norms),
    "MinkowskiOps": _layers(operations, "Stack", "MinkowskiTo")
    | named(
        pointwise.MinkowskiLinear,
        operations.cat,
        operations.dense_coordinates,
        operations.mean,
        operations.to_sparse,
        operations.to_sparse_all,
        operations.var,
    ),
    "MinkowskiPooling": _layers(pooling, "Pooling") | _layers(functions, "Pooling"),
    "MinkowskiPruning": named(operations.MinkowskiPruning),
    "MinkowskiSparseTensor": named(SparseTensor),
    "MinkowskiTensor": _MODES
    | named(
        Tensor,
        sharing.clear_global_coordinate_manager,
        sharing.global_coordinate_manager,
        sharing.set_global_coordinate_manager,
        sharing.set_sparse_tensor_operation_mode,
        sharing.sparse_tensor_operation_mode,
    ),
    "MinkowskiTensorField": named(TensorField),
    "MinkowskiUnion": named(operations.MinkowskiUnion),
    "sparse_matrix_functions": _layers(functions, "SPMM") | named(functions.spmm),
}
_UTILS = {
    "collation": named(
        collation.SparseCollation,
        collation.batch_sparse_collate,
        collation.batched_coordinates,
        collation.sparse_collate,
    ),
    "init": named(kaiming_normal_),
    "quantization": named(
        quantization.fnv_hash_vec,
        quantization.ravel_hash_vec,
        quantization.sparse_quantize,
        quantization.unique_coordinate_map,
    ),
    "summary": named(summary),
}
_BLOCKS = named(blocks.BasicBlock, blocks.Bottleneck)
# Projects import these in files that their published models never use.
_IMPORTED_ONLY = "convert_region_type", "get_kernel_volume"
_TOP_LEVEL = union([_COMPILED, *_FILES.values()])

# Functions are pickled too: a model may keep one, and spawned workers are sent `collate_fn`.
PICKLED = union([_TOP_LEVEL, *_UTILS.values(), _BLOCKS, pointwise.FUNCTIONAL]) | named(
    Family, Shelf, restore_point_list, restore_site_list, operations._sum, blocks.SELayer
)
del PICKLED["set_memory_manager_backend"]
publish("sparse3d.compat.minkowski", PICKLED)


def modules() -> Modules:
    # Each of MinkowskiEngine's files imports these, and models take them from there.
    common = _COMPILED | _MODES | named(SparseTensor, TensorField, CoordinateManager)
    files = {name: common | contents for name, contents in _FILES.items()}
    files["MinkowskiOps"] |= named(operations._sum)
    files["MinkowskiSparseTensor"] |= named(_get_coordinate_map_key)
    files["MinkowskiFunctional"] = common | pointwise.FUNCTIONAL
    top_level = _TOP_LEVEL | {"__version__": "0.5.4", "sum": operations._sum}
    top_level |= unavailable("MinkowskiEngine", *_IMPORTED_ONLY)
    del top_level["Tensor"]  # A star import must not hide PyTorch's.
    package = files | under("utils", _UTILS | {"": union(_UTILS.values())})
    package |= {"": top_level, "modules": {}, "modules.resnet_block": _BLOCKS}
    # MinkowskiEngine's two blocks here can be imported, but not built.
    broken = unavailable("MinkowskiEngine.modules.senet_block", "SEBasicBlock", "SEBottleneck")
    package["modules.senet_block"] = _BLOCKS | named(blocks.SELayer) | broken
    backend = under("MinkowskiEngineBackend", {"": {}, "_C": _COMPILED})
    # MinkowskiEngine puts its folder on the path, so its files are top-level modules too.
    return under("MinkowskiEngine", package) | backend | files
