"""Convolution in ordinary PyTorch operations, on any device."""

import functools
from collections.abc import Iterator

import numpy as np
import torch

from sparse3d_shared._backends.host_search import search_on_host
from sparse3d_shared._core.plan_ops import HOST, PlanArray
from sparse3d_shared._geometry.kernel_geometry import KernelGeometry
from sparse3d_shared._geometry.keys import SiteIndex
from sparse3d_shared._geometry.neighbours import NeighbourTable, search_sorted

from .._arrays.framework import TORCH
from .._arrays.narrow import NARROW, RUN, runs_and_rest

# Bounds scratch memory. Some AMD cards also return NaN from products over far more rows.
_CHUNK_ROWS = 1 << 15
_GPU_CHUNK_ROWS = 100_000
_IM2COL_ELEMENTS = 1 << 26
_LEAST_PADDED_ROWS = 64

_Pairs = list[tuple[int, torch.Tensor, torch.Tensor]]


class _Portable:
    name = "portable"

    def search(self, sources: SiteIndex, targets: SiteIndex, geometry: KernelGeometry) -> PlanArray:
        find = search_on_host if sources.ops == HOST else search_sorted
        return find(sources, targets, geometry)

    def gather_multiply(
        self,
        feats: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        table: NeighbourTable,
        mirrored: bool,
    ) -> torch.Tensor:
        groups, group_out = weight.shape[:2]
        if _uses_im2col(feats, groups):
            return _im2col_multiply(feats, weight.flip(2) if mirrored else weight, bias, table)
        by_tap = TORCH.widened(weight).permute(2, 0, 3, 1)
        out = feats.new_empty((table.target_count, groups * group_out))
        feats = _padded(feats)
        for rows, pairs in _chunks(table, feats):
            count = len(out[rows])
            sums = by_tap.new_zeros((_padded_count(count, feats), out.shape[1]))
            for tap, sources, targets in pairs:
                product = _gathered(feats, sources, groups) @ by_tap[~tap if mirrored else tap]
                # A tap has each real target once, so even atomic adds have a fixed order.
                sums.index_add_(0, targets, product.transpose(0, 1).flatten(1))
            out[rows] = (sums if bias is None else sums.add_(bias)).to(out.dtype)[:count]
        return out

    def weight_gradient(
        self,
        target_feats: torch.Tensor,
        source_feats: torch.Tensor,
        table: NeighbourTable,
        groups: int,
    ) -> torch.Tensor:
        sums = TORCH.widened(source_feats[:0]).new_zeros(
            (groups, target_feats.shape[1] // groups, table.taps, source_feats.shape[1] // groups)
        )
        if _uses_im2col(source_feats, groups):
            for rows, columns in _im2col(source_feats, table):
                sums += wide_product(target_feats[rows].T, columns).view_as(sums)
            return sums.to(source_feats.dtype)
        source_feats = _padded(source_feats)
        for rows, pairs in _chunks(table, source_feats):
            chunk = _padded(target_feats[rows])
            for tap, sources, targets in pairs:
                left = _gathered(chunk, targets, groups)
                sums[:, :, tap] += _outer_sums(left, _gathered(source_feats, sources, groups))
        return sums.to(source_feats.dtype)


def _outer_sums(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """The sum over rows of the outer products of (G, rows, A) and (G, rows, B)."""
    # A product with a vector adds its terms in one long chain, and `sum` does not.
    if 1 in (left.shape[2], right.shape[2]):
        return (left[..., None] * right[:, :, None]).sum(1)
    if left.is_cpu and left.shape[1] > RUN and min(left.shape[2], right.shape[2]) < NARROW:
        (lefts, left), (rights, right) = runs_and_rest(left), runs_and_rest(right)
        return (lefts.mT @ rights).sum(1) + left.mT @ right
    return left.mT @ right


def _uses_im2col(feats: torch.Tensor, groups: int) -> bool:
    """Whether to multiply all taps at once, absent ones too: tensor cores repay that."""
    return feats.is_cuda and feats.itemsize == 2 and groups == 1


def _im2col_multiply(
    feats: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, table: NeighbourTable
) -> torch.Tensor:
    matrix = weight[0].flatten(1).T
    out = feats.new_empty((table.target_count, matrix.shape[1]))
    for rows, columns in _im2col(feats, table):
        sums = wide_product(columns, matrix)
        out[rows] = sums if bias is None else sums.add_(bias)
    return out


def _im2col(feats: torch.Tensor, table: NeighbourTable) -> Iterator[tuple[slice, torch.Tensor]]:
    """Runs of target rows, each with the (rows, K * C) features that it reads."""
    padded = torch.nn.functional.pad(feats, (0, 0, 0, 1))
    width = table.taps * feats.shape[1]
    step = max(1, min(_GPU_CHUNK_ROWS, _IM2COL_ELEMENTS // width))
    for start in range(0, table.target_count, step):
        rows = slice(start, start + step)
        entries = TORCH.from_plan(table.entries[rows], feats).flatten()
        yield rows, padded.index_select(0, entries.where(entries >= 0, len(feats))).view(-1, width)


def wide_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """The product of two matrices, in float32 at least."""
    if left.itemsize > 2:
        return left @ right
    if _has_wide_product(left.device, left.dtype):
        return torch.mm(left, right, out_dtype=torch.float32)
    return (left @ right).float()  # Summed in float32 too, but rounded once more.


@functools.cache
def _has_wide_product(device: torch.device, dtype: torch.dtype) -> bool:
    probe = torch.ones(8, 8, device=device, dtype=dtype)
    try:
        torch.mm(probe, probe, out_dtype=torch.float32)
    except (TypeError, RuntimeError):  # It came with PyTorch 2.8, and not for every card.
        return False
    return True


def _gathered(feats: torch.Tensor, rows: torch.Tensor, groups: int) -> torch.Tensor:
    """(G, rows, C / G), in the precision that sums are kept in."""
    return TORCH.widened(feats.index_select(0, rows)).unflatten(1, (groups, -1)).transpose(0, 1)


def _pads_shapes(like: torch.Tensor) -> bool:
    """MPS compiles a graph for each shape that an operation meets, and never frees one."""
    return like.is_mps


def _padded_count(count: int, like: torch.Tensor) -> int:
    """Where shapes are padded, a larger count: one of four sizes to each power of two."""
    if not _pads_shapes(like):
        return count
    step = max(_LEAST_PADDED_ROWS, (1 << count.bit_length()) // 8)
    return (count // step + 1) * step


def _padded(feats: torch.Tensor) -> torch.Tensor:
    """With rows of zeros up to `_padded_count`, by copies that need no graph."""
    if not _pads_shapes(feats):
        return feats
    padded = feats.new_zeros((_padded_count(len(feats), feats), feats.shape[1]))
    padded[: len(feats)] = feats
    return padded


def _chunks(table: NeighbourTable, like: torch.Tensor) -> Iterator[tuple[slice, _Pairs]]:
    """Runs of target rows, each with the (tap, sources, targets within the run) of its taps."""
    step = _GPU_CHUNK_ROWS if like.is_cuda else _CHUNK_ROWS
    for start in range(0, table.target_count, step):
        rows = slice(start, start + step)
        key = ("pairs", like.device, start)
        if key not in table.cache:
            table.cache[key] = _pairs(table, rows, like)
        yield rows, table.cache[key]


def _pairs(table: NeighbourTable, rows: slice, like: torch.Tensor) -> _Pairs:
    ops, by_tap = table.ops, table.entries[rows].T
    present = by_tap >= 0
    counts, slots = present.sum(1).tolist(), ops.nonzero(present.reshape(-1))
    sides = [by_tap.reshape(-1)[slots], slots % by_tap.shape[1]]
    if _pads_shapes(like):  # Extra pairs join the first spare rows of both sides.
        lengths = [count and _padded_count(count, like) for count in counts]
        ends = np.repeat(np.cumsum(counts), np.subtract(lengths, counts))
        spare_rows = table.source_count, by_tap.shape[1]
        sides = [np.insert(side, ends, row) for side, row in zip(sides, spare_rows, strict=True)]
        counts = lengths
    sources, targets = (TORCH.from_plan(side, like).split(counts) for side in sides)
    return [(tap, sources[tap], targets[tap]) for tap, count in enumerate(counts) if count]


PORTABLE = _Portable()
