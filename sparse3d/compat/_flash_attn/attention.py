"""Attention within sequences, which flash_attn gives as a batch or by their bounds."""

from collections import defaultdict
from itertools import pairwise

import torch
from torch import Tensor

from sparse3d_shared._core.checks import type_name

from ..._arrays.framework import TORCH
from ..._attention import sparse_scaled_dot_product_attention
from ..._tensors import VarLenTensor
from .scoring import Scoring

# Fused kernels put the batch on a grid axis that ends at 65,535.
_MAX_SEQUENCES = 1 << 15


def attend_dense(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
    _check_operands(q, k, v, ("B", "L"))
    lengths = [[each.shape[1]] * len(each) for each in (q, k)]
    out = _attend(
        q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), lengths[0], lengths[1], scoring
    )
    return out.reshape(q.shape)


def attend_ragged(
    q: Tensor, k: Tensor, v: Tensor, query_bounds: Tensor, key_bounds: Tensor, scoring: Scoring
) -> Tensor:
    """Rows outside every sequence get zeros."""
    _check_operands(q, k, v, ("T",))
    queries, query_lengths = _sequences(query_bounds, len(q))
    is_same = key_bounds is query_bounds and len(k) == len(q)
    keys, key_lengths = (queries, query_lengths) if is_same else _sequences(key_bounds, len(k))
    out = _attend(q[queries], k[keys], v[keys], query_lengths, key_lengths, scoring)
    if len(out) == len(q):
        return out
    return torch.nn.functional.pad(out, (0, 0, 0, 0, queries.start, len(q) - queries.stop))


def _check_operands(q: Tensor, k: Tensor, v: Tensor, leading: tuple[str, ...]) -> None:
    fits = q.ndim == k.ndim == len(leading) + 2 and k.shape == v.shape
    if not fits or q.shape[-1] != k.shape[-1] or not k.shape[-2] or q.shape[-2] % k.shape[-2]:
        raise ValueError(
            f"q, k and v must have shape ({', '.join(leading)}, H, D) with one D. k and v must be "
            f"alike, and their H must divide q's; got {[tuple(each.shape) for each in (q, k, v)]}."
        )
    if not q.dtype == k.dtype == v.dtype or not q.is_floating_point():
        raise TypeError(
            f"q, k and v need one floating-point dtype, got {q.dtype}, {k.dtype} and {v.dtype}."
        )


def _sequences(bounds: Tensor, rows: int) -> tuple[slice, list[int]]:
    """The rows that are in a sequence, and each sequence's length."""
    if not isinstance(bounds, Tensor) or bounds.dtype not in (torch.int32, torch.int64):
        raise TypeError(
            f"cu_seqlens must be int32, got {getattr(bounds, 'dtype', type_name(bounds))}."
        )
    edges = bounds.tolist() if bounds.ndim == 1 else []
    if not edges or any(start > stop for start, stop in pairwise([0, *edges, rows])):
        raise ValueError(
            f"cu_seqlens must be a vector that never decreases, from 0 to the {rows} rows at most; "
            f"got {bounds}."
        )
    return slice(edges[0], edges[-1]), [stop - start for start, stop in pairwise(edges)]


def _attend(
    q: Tensor, k: Tensor, v: Tensor, queries: list[int], keys: list[int], scoring: Scoring
) -> Tensor:
    """Takes (T, H, D), with the lengths of the sequences on each side."""
    if len(queries) != len(keys):
        raise ValueError(
            f"Queries and keys need as many sequences, got {len(queries)} and {len(keys)}."
        )
    dtype, (_, heads, depth) = q.dtype, q.shape
    # Most CPUs are slow in half precision, and a bias in it would be coarse on any device.
    if q.is_cpu or scoring.slopes is not None:
        q, k, v = map(TORCH.widened, (q, k, v))
    if k.shape[1] != heads:
        k, v = (each.repeat_interleave(heads // each.shape[1], 1) for each in (k, v))
    with torch.autocast(q.device.type, enabled=False):
        if scoring.is_plain(depth) or not any(map(min, queries, keys)):
            out = _attend_plainly(q, k, v, queries, keys)
        else:
            out = _attend_by_length(q, k, v, queries, keys, scoring)
    return out.to(dtype).contiguous()


def _attend_plainly(q: Tensor, k: Tensor, v: Tensor, queries: list[int], keys: list[int]) -> Tensor:
    query = VarLenTensor(q, VarLenTensor.layout_from_seqlen(queries))
    key = query.replace(k) if keys == queries else VarLenTensor(k, query.layout_from_seqlen(keys))
    return sparse_scaled_dot_product_attention(query, key, key.replace(v)).feats


def _attend_by_length(
    q: Tensor, k: Tensor, v: Tensor, queries: list[int], keys: list[int], scoring: Scoring
) -> Tensor:
    """Batches only sequences of equal lengths, since padding would move the places in a mask."""
    slopes, shape = scoring.slopes, (len(queries), q.shape[1])
    if slopes is not None and slopes.shape not in (shape, shape[1:]):
        raise ValueError(
            f"alibi_slopes must have shape {shape[1:]} or {shape}, got {tuple(slopes.shape)}."
        )
    alike = defaultdict(list)
    for number, lengths in enumerate(zip(queries, keys, strict=True)):
        if min(lengths):
            alike[lengths].append(number)
    sequences = q.split(queries), k.split(keys), v.split(keys)
    outs = list(torch.zeros_like(q).split(queries))
    for numbers in alike.values():
        for start in range(0, len(numbers), _MAX_SEQUENCES):
            batch = numbers[start : start + _MAX_SEQUENCES]
            q, k, v = (torch.stack([side[n] for n in batch]).transpose(1, 2) for side in sequences)
            out = scoring.attend(q, k, v, None if slopes is None else slopes.expand(shape)[batch])
            for number, rows in zip(batch, out.transpose(1, 2), strict=True):
                outs[number] = rows
    return torch.cat(outs)
