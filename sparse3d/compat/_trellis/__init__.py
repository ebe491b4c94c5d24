"""`trellis.modules.sparse`: where the first TRELLIS differs from the native layers."""

import os
from typing import Any

import torch

import sparse3d
from sparse3d_shared._core.naming import publish

from ... import transformer
from .._importer import Modules, named, setter, under
from .._trellis_convolution import WEIGHTS
from .._trellis_modules import attention_setting, chosen, common_modules, natives, with_packages
from .attention import (
    ModulatedSparseTransformerBlock,
    ModulatedSparseTransformerCrossBlock,
    SerializeMode,
    SparseMultiHeadAttention,
    SparseTransformerBlock,
    SparseTransformerCrossBlock,
    sparse_serialized_scaled_dot_product_self_attention,
)
from .kaolin import kaolin_modules
from .layers import PACKAGE, SparseConv3d, SparseDownsample, SparseInverseConv3d, SparseSubdivide
from .tensor import SparseTensor, sparse_batch_broadcast, sparse_batch_op

_BLOCKS = (
    SparseTransformerBlock,
    SparseTransformerCrossBlock,
    ModulatedSparseTransformerBlock,
    ModulatedSparseTransformerCrossBlock,
)

PICKLED = WEIGHTS | named(
    SparseTensor,
    SparseConv3d,
    SparseInverseConv3d,
    SparseDownsample,
    SparseSubdivide,
    SerializeMode,
    SparseMultiHeadAttention,
    *_BLOCKS,
)
publish("sparse3d.compat.trellis", PICKLED)


class _ReleasedTensor:
    """Allows `torch.load` the private path that release 0.1.0 stored, on PyTorch 2.5 too."""

    def __new__(cls) -> Any:
        return object.__new__(SparseTensor)


_ReleasedTensor.__name__ = _ReleasedTensor.__qualname__ = "SparseTensor"
torch.serialization.add_safe_globals([SparseTensor, _ReleasedTensor])


def modules() -> Modules:
    sparse = with_packages(
        common_modules()
        | {
            "basic": named(SparseTensor, sparse_batch_broadcast, sparse_batch_op)
            | natives("sparse_cat", "sparse_unbind"),
            "conv": named(SparseConv3d, SparseInverseConv3d),
            "spatial": named(SparseDownsample, sparse3d.SparseUpsample, SparseSubdivide),
            "attention.serialized_attn": {"SerializeModes": list(SerializeMode)}
            | named(SerializeMode, sparse_serialized_scaled_dot_product_self_attention),
            "attention.windowed_attn": natives("sparse_windowed_scaled_dot_product_self_attention"),
            "attention.modules": named(SparseMultiHeadAttention, sparse3d.SparseMultiHeadRMSNorm),
            "transformer.blocks": named(transformer.SparseFeedForwardNet, *_BLOCKS[:2]),
            "transformer.modulated": named(*_BLOCKS[2:]),
        }
    )
    sparse[""] |= {
        "BACKEND": chosen(["SPARSE_BACKEND"], ["torchsparse"], "spconv"),
        "ATTN": attention_setting(),
        "DEBUG": os.environ.get("SPARSE_DEBUG") == "1",
        "set_backend": setter(PACKAGE, "BACKEND"),
        "set_attn": setter(PACKAGE, "ATTN"),
        "set_debug": setter(PACKAGE, "DEBUG"),
    }
    return under(PACKAGE, sparse) | kaolin_modules()
