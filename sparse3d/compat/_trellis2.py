"""`trellis2.modules.sparse` and `flex_gemm`. The native layers follow them, so little is added."""

import os
from collections.abc import Collection, Sequence
from types import SimpleNamespace
from typing import Any

import torch

import sparse3d

from .. import transformer
from ._importer import Modules, named, setter, under, union
from ._trellis_convolution import ByBackend

_PACKAGE = "trellis2.modules.sparse"
_CONFIG = f"{_PACKAGE}.config"


class SparseConv3d(ByBackend, sparse3d.SparseConv3d):
    _setting = _CONFIG, "CONV"


class SparseInverseConv3d(ByBackend, sparse3d.SparseInverseConv3d):
    _setting = _CONFIG, "CONV"


def sparse_submanifold_conv3d(
    feats: torch.Tensor,
    coords: torch.Tensor,
    shape: Sequence[int],
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    neighbor_cache: Any = None,
    dilation: Any = (1, 1, 1),
) -> tuple[torch.Tensor, Any]:
    """The output features, and a cache of maps that later calls use if their `coords` are equal."""
    if neighbor_cache is None:
        x = sparse3d.SparseTensor(feats, coords, shape)
    else:
        sparse3d.SparseTensor._check_instance("neighbor_cache", neighbor_cache)
        x = neighbor_cache.replace(feats, coords)
    out = sparse3d.sparse_conv3d(x, weight, bias, dilation=dilation).feats
    return out, x.replace(feats.new_empty(len(feats), 0))


def natives(*names: str) -> dict[str, Any]:
    return {name: getattr(sparse3d, name) for name in names}


def chosen(variables: Sequence[str], choices: Collection[str], default: str) -> str:
    """The first of these environment variables that is set, if it holds one of the choices."""
    value = next((os.environ[name] for name in variables if name in os.environ), default)
    return value if value in choices else default


def attention_setting() -> str:
    variables = "SPARSE_ATTN_BACKEND", "ATTN_BACKEND"
    return chosen(variables, ("xformers", "flash_attn_3"), "flash_attn")


def common_modules() -> Modules:
    """The submodules that both versions of TRELLIS share."""
    return {
        "linear": natives("SparseLinear"),
        "nonlinearity": natives("SparseReLU", "SparseSiLU", "SparseGELU", "SparseActivation"),
        "norm": natives(
            "SparseGroupNorm", "SparseLayerNorm", "SparseGroupNorm32", "SparseLayerNorm32"
        ),
        "attention.full_attn": natives("sparse_scaled_dot_product_attention"),
    }


def with_packages(leaves: Modules) -> Modules:
    """Each package offers its submodules' names, but the top one not those of `transformer`."""
    packages = {
        package: union(
            contents for name, contents in leaves.items() if name.split(".")[0] == package
        )
        for package in {name.split(".")[0] for name in leaves}
    }
    top = union(contents for name, contents in packages.items() if name != "transformer")
    return leaves | packages | {"": top}


def modules() -> Modules:
    sparse = with_packages(
        common_modules()
        | {
            "basic": natives("VarLenTensor", "varlen_cat", "varlen_unbind")
            | natives("SparseTensor", "sparse_cat", "sparse_unbind"),
            "conv.conv": named(SparseConv3d, SparseInverseConv3d),
            "spatial.basic": natives("SparseDownsample", "SparseUpsample"),
            "spatial.spatial2channel": natives("SparseSpatial2Channel", "SparseChannel2Spatial"),
            "attention.windowed_attn": natives(
                "sparse_windowed_scaled_dot_product_self_attention",
                "sparse_windowed_scaled_dot_product_cross_attention",
            ),
            "attention.modules": natives("SparseMultiHeadAttention", "SparseMultiHeadRMSNorm"),
            "attention.rope": natives("SparseRotaryPositionEmbedder"),
            "transformer.blocks": named(
                transformer.SparseFeedForwardNet,
                transformer.SparseTransformerBlock,
                transformer.SparseTransformerCrossBlock,
            ),
            "transformer.modulated": named(
                transformer.ModulatedSparseTransformerBlock,
                transformer.ModulatedSparseTransformerCrossBlock,
            ),
        }
    )
    sparse["config"] = {
        "CONV": chosen(["SPARSE_CONV_BACKEND"], ("none", "spconv", "torchsparse"), "flex_gemm"),
        "ATTN": attention_setting(),
        "DEBUG": os.environ.get("SPARSE_DEBUG") == "1",
        "set_conv_backend": setter(_CONFIG, "CONV"),
        "set_attn_backend": setter(_CONFIG, "ATTN"),
        "set_debug": setter(_CONFIG, "DEBUG"),
    }
    sparse["conv.config"] = {
        "SPCONV_ALGO": "auto",
        "FLEX_GEMM_ALGO": "masked_implicit_gemm_splitk",
        "FLEX_GEMM_HASHMAP_RATIO": 2.0,
    }
    return under(_PACKAGE, sparse) | _flex_gemm()


def _flex_gemm() -> Modules:
    spconv, algorithms = "flex_gemm.ops.spconv", ["explicit_gemm"]
    for name in ("implicit_gemm", "masked_implicit_gemm"):
        algorithms += [name, f"{name}_splitk"]
    return {
        "flex_gemm": {},
        "flex_gemm.ops": {},
        "flex_gemm.ops.grid_sample": natives("grid_sample_3d"),
        spconv: named(sparse_submanifold_conv3d)
        | {
            "Algorithm": SimpleNamespace(**{name.upper(): name for name in algorithms}),
            "set_algorithm": setter(spconv, "ALGORITHM"),
            "set_hashmap_ratio": setter(spconv, "HASHMAP_RATIO"),
        },
    }
