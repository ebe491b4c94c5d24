"""Attention on MLX's fused kernel. The logic is in the shared layer."""

from dataclasses import replace
from typing import Any

from sparse3d_shared._core.checks import Size
from sparse3d_shared._layers.attention import AttentionBase, RMSNormBase, RotaryBase
from sparse3d_shared._ops.attention import (
    full_attention,
    windowed_cross_attention,
    windowed_self_attention,
)

from ._arrays.framework import MLX
from ._forwarding import Forwarding
from ._parts import PARTS
from ._tensors import MlxSparseTensor


def mlx_sparse_scaled_dot_product_attention(*args: Any, **kwargs: Any) -> Any:
    """Attention within each sample. See `sparse3d.sparse_scaled_dot_product_attention`."""
    return full_attention(MLX, args, kwargs)


def mlx_sparse_windowed_scaled_dot_product_self_attention(
    qkv: MlxSparseTensor, window_size: Size, shift_window: Size = (0, 0, 0)
) -> MlxSparseTensor:
    """Attention among the rows of a sample that share `(coord + shift_window) // window_size`."""
    return windowed_self_attention(MLX, qkv, window_size, shift_window)


def mlx_sparse_windowed_scaled_dot_product_cross_attention(
    q: MlxSparseTensor,
    kv: MlxSparseTensor,
    q_window_size: Size,
    kv_window_size: Size,
    q_shift_window: Size = (0, 0, 0),
    kv_shift_window: Size = (0, 0, 0),
) -> MlxSparseTensor:
    """Attention from the n-th non-empty window of `q`, in sorted order, to the n-th of `kv`."""
    sizes, shifts = (q_window_size, kv_window_size), (q_shift_window, kv_shift_window)
    return windowed_cross_attention(MLX, q, kv, *sizes, *shifts)


class MlxSparseMultiHeadRMSNorm(RMSNormBase, Forwarding):
    __doc__ = RMSNormBase.__doc__
    _parts = PARTS


class MlxSparseRotaryPositionEmbedder(RotaryBase, Forwarding):
    __doc__ = RotaryBase.__doc__
    _parts = PARTS


class MlxSparseMultiHeadAttention(AttentionBase, Forwarding):
    __doc__ = AttentionBase.__doc__
    _parts = replace(
        PARTS, rms_norm=MlxSparseMultiHeadRMSNorm, rotary=MlxSparseRotaryPositionEmbedder
    )
