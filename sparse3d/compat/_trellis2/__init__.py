"""`trellis2.modules.sparse`, which the native layers follow, and what its pipeline imports."""

import os
import sys

import torch

import sparse3d
from sparse3d_shared._core.naming import publish

from ... import transformer
from .. import _cumesh, _o_voxel
from .._importer import ORIGIN, Modules, find_with, named, other_finders, setter, under
from .._redirect.patching import Target
from .._trellis_convolution import ByBackend
from .._trellis_modules import attention_setting, chosen, common_modules, natives, with_packages
from .flex_gemm import flex_gemm_modules
from .pipeline import ADJUSTMENTS

_PACKAGE = "trellis2.modules.sparse"
_CONFIG = f"{_PACKAGE}.config"

AFTER_IMPORT = ADJUSTMENTS


class SparseConv3d(ByBackend, sparse3d.SparseConv3d):
    _setting = _CONFIG, "CONV"


class SparseInverseConv3d(ByBackend, sparse3d.SparseInverseConv3d):
    _setting = _CONFIG, "CONV"


PICKLED = named(SparseConv3d, SparseInverseConv3d)
publish("sparse3d.compat.trellis2", PICKLED)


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
    provided = under(_PACKAGE, sparse) | flex_gemm_modules()
    for name, adapter in (("o_voxel", _o_voxel), ("cumesh", _cumesh)):
        if not _real_serves(name):
            provided |= adapter.modules()
    return provided


def _real_serves(package: str) -> bool:
    """Whether the user has a real one to keep. On a GPU it can do more, such as bake textures."""
    if sys.modules.get(package) is not None:
        return True
    spec = find_with(other_finders(), package, None)
    if spec is None or spec.origin in (None, ORIGIN):
        return False
    return not Target.is_active and torch.cuda.device_count() > 0
