"""Attention on PyTorch's fused kernel. The logic is in the shared layer."""

from dataclasses import replace
from typing import Any

from sparse3d_shared._core.checks import Size
from sparse3d_shared._layers.attention import AttentionBase, RMSNormBase, RotaryBase
from sparse3d_shared._ops.attention import (
    full_attention,
    windowed_cross_attention,
    windowed_self_attention,
)

from ._arrays.framework import TORCH
from ._layer import Layer
from ._parts import PARTS
from ._tensors import SparseTensor


def sparse_scaled_dot_product_attention(*args: Any, **kwargs: Any) -> Any:
    """`softmax(q k^T / sqrt(D)) v` within each sample.

    Takes `(qkv)`, `(q, kv)` or `(q, k, v)`, by position or name, with features (T, 3, H, D),
    (T, 2, H, D) and (T, H, D). Either side may be a dense array with (B, L) in place of T. The
    result is of the query's kind. A sample with no keys gets zeros.
    """
    return full_attention(TORCH, args, kwargs)


def sparse_windowed_scaled_dot_product_self_attention(
    qkv: SparseTensor, window_size: Size, shift_window: Size = (0, 0, 0)
) -> SparseTensor:
    """Attention among the rows of a sample that share `(coord + shift_window) // window_size`."""
    return windowed_self_attention(TORCH, qkv, window_size, shift_window)


def sparse_windowed_scaled_dot_product_cross_attention(
    q: SparseTensor,
    kv: SparseTensor,
    q_window_size: Size,
    kv_window_size: Size,
    q_shift_window: Size = (0, 0, 0),
    kv_shift_window: Size = (0, 0, 0),
) -> SparseTensor:
    """Attention from the n-th non-empty window of `q`, in sorted order, to the n-th of `kv`."""
    sizes, shifts = (q_window_size, kv_window_size), (q_shift_window, kv_shift_window)
    return windowed_cross_attention(TORCH, q, kv, *sizes, *shifts)


class SparseMultiHeadRMSNorm(RMSNormBase, Layer):
    __doc__ = RMSNormBase.__doc__
    _parts = PARTS


class SparseRotaryPositionEmbedder(RotaryBase, Layer):
    __doc__ = RotaryBase.__doc__
    _parts = PARTS


class SparseMultiHeadAttention(AttentionBase, Layer):
    __doc__ = AttentionBase.__doc__
    _parts = replace(PARTS, rms_norm=SparseMultiHeadRMSNorm, rotary=SparseRotaryPositionEmbedder)
