"""Convolution in stock PyTorch operations, on any device."""

from collections.abc import Iterator

import torch

from sparse3d_shared._neighbours import NeighbourTable, search_sorted

from .._framework import TORCH

# Bounds scratch memory. Some AMD cards also return NaN from products over far more rows.
_CHUNK_ROWS = 1 << 15

_Pairs = list[tuple[int, torch.Tensor, torch.Tensor]]


class _Portable:
    name = "portable"
    search = staticmethod(search_sorted)

    def gather_multiply(
        self,
        feats: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        table: NeighbourTable,
        mirrored: bool,
    ) -> torch.Tensor:
        groups, group_out = weight.shape[:2]
        by_tap = TORCH.widened(weight).permute(2, 0, 3, 1)
        out = feats.new_empty((table.target_count, groups * group_out))
        for rows, pairs in _chunks(table, feats):
            sums = by_tap.new_zeros(out[rows].shape)
            for tap, sources, targets in pairs:
                product = _gathered(feats, sources, groups) @ by_tap[~tap if mirrored else tap]
                # A tap has each target once, so even atomic adds have a fixed order.
                sums.index_add_(0, targets, product.transpose(0, 1).flatten(1))
            out[rows] = sums if bias is None else sums.add_(bias)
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
        for rows, pairs in _chunks(table, source_feats):
            for tap, sources, targets in pairs:
                left = _gathered(target_feats[rows], targets, groups).transpose(1, 2)
                sums[:, :, tap] += left @ _gathered(source_feats, sources, groups)
        return sums.to(source_feats.dtype)


def _gathered(feats: torch.Tensor, rows: torch.Tensor, groups: int) -> torch.Tensor:
    """(G, rows, C / G), in the precision that sums are kept in."""
    return TORCH.widened(feats.index_select(0, rows)).unflatten(1, (groups, -1)).transpose(0, 1)


def _chunks(table: NeighbourTable, like: torch.Tensor) -> Iterator[tuple[slice, _Pairs]]:
    """Runs of target rows, each with the (tap, sources, targets within the run) of its taps."""
    for start in range(0, table.target_count, _CHUNK_ROWS):
        rows = slice(start, start + _CHUNK_ROWS)
        key = ("pairs", like.device, start)
        if key not in table.cache:
            table.cache[key] = _pairs(table, rows, like)
        yield rows, table.cache[key]


def _pairs(table: NeighbourTable, rows: slice, like: torch.Tensor) -> _Pairs:
    ops, by_tap = table.ops, table.entries[rows].T
    present = by_tap >= 0
    counts, slots = present.sum(1).tolist(), ops.nonzero(present.reshape(-1))
    sources = TORCH.from_plan(by_tap.reshape(-1)[slots], like).split(counts)
    targets = TORCH.from_plan(slots % by_tap.shape[1], like).split(counts)
    return [(tap, sources[tap], targets[tap]) for tap, count in enumerate(counts) if count]


PORTABLE = _Portable()
