"""Convolution in stock MLX operations, on any device and under any transformation."""

from collections.abc import Iterator

import mlx.core as mx

from sparse3d_shared._neighbours import NeighbourTable, search_sorted

from .._bridge import from_numpy
from .._framework import MLX

_CHUNK_ELEMENTS = 1 << 22


class _Portable:
    name = "portable"
    search = staticmethod(search_sorted)

    def gather_multiply(
        self,
        feats: mx.array,
        weight: mx.array,
        bias: mx.array | None,
        table: NeighbourTable,
        mirrored: bool,
    ) -> mx.array:
        groups, group_out = weight.shape[:2]
        by_tap = MLX.widened(weight[:, :, ::-1] if mirrored else weight).transpose(0, 2, 3, 1)
        parts = [mx.zeros((0, groups * group_out), feats.dtype)]
        for _, block in _gathered(feats, table, groups, group_out, parts):
            sums = (block @ by_tap).sum(1).swapaxes(0, 1).flatten(1)
            parts.append((sums if bias is None else sums + bias).astype(feats.dtype))
        return mx.concatenate(parts)

    def weight_gradient(
        self, target_feats: mx.array, source_feats: mx.array, table: NeighbourTable, groups: int
    ) -> mx.array:
        group_out, group_in = target_feats.shape[1] // groups, source_feats.shape[1] // groups
        totals = [MLX.zeros((groups, table.taps, group_out, group_in), MLX.widened(source_feats))]
        for rows, block in _gathered(source_feats, table, groups, group_out, totals):
            left = MLX.widened(target_feats[rows]).reshape(-1, groups, 1, group_out)
            totals.append(totals.pop() + left.transpose(1, 2, 3, 0) @ block)
        return totals[0].swapaxes(1, 2).astype(source_feats.dtype)


def _gathered(
    feats: mx.array, table: NeighbourTable, groups: int, group_out: int, results: list[mx.array]
) -> Iterator[tuple[slice, mx.array]]:
    """Runs of target rows with their (G, K, rows, C / G) neighbours, absent ones as zeros.

    Each run waits for the latest of `results`, or lazy evaluation would gather them all at once.
    """
    entries = table.cache.get_or_build("mlx entries", lambda: from_numpy(table.entries))
    padded = mx.concatenate([feats, mx.zeros((1, feats.shape[1]), feats.dtype)])  # Row -1.
    width = table.taps * max(feats.shape[1], groups * group_out)
    step = max(1, _CHUNK_ELEMENTS // width)
    for start in range(0, table.target_count, step):
        rows = slice(start, start + step)
        (source,) = mx.depends([padded], results[-1:])
        block = MLX.widened(mx.take(source, entries[rows].T, axis=0))
        yield rows, block.reshape(*block.shape[:2], groups, -1).transpose(2, 0, 1, 3)


PORTABLE = _Portable()
