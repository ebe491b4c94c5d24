"""The modules of torchsparse 2.1, 2.0 and 1.4 that their users import."""

import functools
from typing import Any

from sparse3d_shared._core.naming import publish

from .._importer import Modules, named, under, union
from . import backbones, convolution, functions, hashing, layers, loading, points, settings, sizes
from .settings import accessors, clearable
from .sites import KernelMap, read_sites
from .tensors import PointTensor, SparseTensor, SparseTensor14, TensorCache, cat, fapply, to_dense

_LAYERS = {
    "activation": named(layers.ReLU, layers.LeakyReLU, layers.SiLU),
    "crop": named(layers.SparseCrop),
    "norm": named(layers.BatchNorm, layers.GroupNorm, layers.InstanceNorm),
    "pooling": named(layers.GlobalAvgPool, layers.GlobalMaxPool),
}
_FUNCTIONS = {
    "activation": named(functions.relu, functions.leaky_relu, functions.silu),
    "count": named(points.spcount),
    "crop": named(functions.spcrop),
    "hash": named(hashing.sphash),
    "pooling": named(functions.global_avg_pool, functions.global_max_pool),
    "query": named(hashing.sphashquery),
    "voxelize": named(points.spvoxelize),
}
_BLOCKS = named(
    backbones.SparseConvBlock, backbones.SparseConvTransposeBlock, backbones.SparseResBlock
)
_NETWORKS = {
    "resnet": named(backbones.SparseResNet, backbones.SparseResNet21D),
    "unet": named(backbones.SparseResUNet, backbones.SparseResUNet42),
}
_COLLATION = named(loading.sparse_collate, loading.sparse_collate_fn)
# Set-up code assigns these. None has an effect here.
_BACKENDS = {"benchmark": False, "allow_tf32": False, "allow_fp16": False, "hash_rsv_ratio": 2}

PICKLED = (
    union([*_LAYERS.values(), *_NETWORKS.values(), _BLOCKS, _COLLATION])
    | named(layers.Conv3d, layers.Conv3d20, layers.Conv3d14)
    | named(SparseTensor, SparseTensor14, PointTensor)
    | named(TensorCache, KernelMap, read_sites, settings.AttributeDict, settings.Dataflow)
)
publish("sparse3d.compat.torchsparse", PICKLED)
# Registries and printed models use the plain name. Pickles use the qualified one.
layers.Conv3d14.__name__ = layers.Conv3d20.__name__ = "Conv3d"
SparseTensor14.__name__ = "SparseTensor"

_VERSIONS = "2.1", "2.0", "1.4"
_BY_VERSION: dict[str, tuple[Any, Any, Any]] = {
    "SparseTensor": (SparseTensor, SparseTensor14, SparseTensor14),
    "Conv3d": (layers.Conv3d, layers.Conv3d20, layers.Conv3d14),
    "conv3d": (convolution.conv3d, convolution.conv3d_20, convolution.conv3d_14),
    "spdownsample": (
        convolution.spdownsample,
        functools.partial(convolution.spdownsample_14, is_20=True),
        convolution.spdownsample_14,
    ),
    "calc_ti_weights": (
        points.calc_ti_weights,
        points.calc_ti_weights_14,
        points.calc_ti_weights_14,
    ),
    "sparse_quantize": (
        loading.sparse_quantize,
        loading.sparse_quantize,
        loading.sparse_quantize_14,
    ),
}


def _package(name: str, submodules: Modules) -> Modules:
    """A package that has every name of its submodules too."""
    return under(name, submodules | {"": union(submodules.values())})


def modules(version: str = "2.1") -> Modules:
    def chosen(name: str) -> dict[str, Any]:
        return {name: _BY_VERSION[name][_VERSIONS.index(version)]}

    tensor, modules = chosen("SparseTensor"), _LAYERS | {"conv": chosen("Conv3d")}
    functional = _FUNCTIONS | {
        "conv": chosen("conv3d"),
        "devoxelize": named(points.spdevoxelize) | chosen("calc_ti_weights"),
        "downsample": chosen("spdownsample"),
    }
    helpers = named(sizes.make_ntuple, sizes.make_tensor, sizes.make_divisible)
    provided = (
        {
            "": tensor | named(cat, settings.tune) | {"__version__": f"{version}.0"},
            "version": {"__version__": f"{version}.0"},
            "tensor": tensor | named(PointTensor),
            "operators": named(cat),
            "backend": named(hashing.GPUHashTable),
            "backends": _BACKENDS,
            "nn": union(modules.values()),
            "utils.collate": _COLLATION,
            "utils.quantize": named(loading.ravel_hash) | chosen("sparse_quantize"),
            "utils.tune": named(settings.tune),
        }
        | _package("nn.modules", modules)
        | _package("nn.functional", functional)
        | _package("nn.utils", {"apply": named(fapply), "kernel": named(sizes.get_kernel_offsets)})
        | _package("utils", {"utils": helpers})
        | _package("backbones", _NETWORKS)
        | _package("backbones.modules", {"blocks": _BLOCKS})
    )
    more = _only_in_21() if version == "2.1" else {"": named(PointTensor)}
    for name, contents in more.items():
        provided[name] = provided.get(name, {}) | contents
    return under("torchsparse", provided)


def _only_in_21() -> Modules:
    config = named(settings.Dataflow, settings.AttributeDict, settings.get_default_conv_config)
    config |= clearable("global_conv_config")
    modes = named(settings.ConvMode) | accessors("conv_mode", settings.ConvMode)
    modes |= accessors("kmap_mode") | accessors("downsample_mode")
    caches = named(TensorCache, settings.TensorCacheMode) | clearable("global_tensor_cache")
    return {
        "": named(functions.generative_add),
        "operators": named(functions.generative_add),
        "tensor": accessors("allow_negative_coordinates"),
        "utils": named(to_dense),
        "utils.to_dense": named(to_dense),
        "utils.tensor_cache": caches | accessors("tensor_cache_mode", settings.TensorCacheMode),
        "nn.functional": config | modes,
        "nn.functional.conv": config | modes,
        # torchsparse's star imports give each of these modules two paths.
        **dict.fromkeys(("nn.functional.conv.conv_config", "nn.functional.conv_config"), config),
        **dict.fromkeys(("nn.functional.conv.conv_mode", "nn.functional.conv_mode"), modes),
    }
