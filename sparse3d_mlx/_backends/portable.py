"""Convolution in ordinary MLX operations, on any device and under any transformation.

Both products run in batches of bounded size, and nothing here evaluates an array. MLX keeps the
arrays of its last hundred or so operations alive, and those are the scratch memory.
"""

import mlx.core as mx
import numpy as np

from sparse3d_shared._backends.host_search import search_on_host
from sparse3d_shared._backends.tap_batches import plan_tap_batches, tap_pairs
from sparse3d_shared._geometry.neighbours import NeighbourTable

from .._arrays.bridge import from_numpy
from .._arrays.framework import MLX

_BATCH_ELEMENTS = 1 << 22  # Of a batch's largest array.
_BATCH_TAPS = 8  # Fewer would leave more rows to a batch, and more sums to add.
_CHAIN_ROWS = 32  # On a CPU, a product adds its terms one by one, and errs with their number.

_Runs = list[tuple[slice, list[tuple[mx.array, ...]]]]


class _Portable:
    name = "portable"
    search = staticmethod(search_on_host)

    def gather_multiply(
        self,
        feats: mx.array,
        weight: mx.array,
        bias: mx.array | None,
        table: NeighbourTable,
        mirrored: bool,
    ) -> mx.array:
        groups, group_out, _, group_in = weight.shape
        by_tap = (weight[:, :, ::-1] if mirrored else weight).transpose(2, 0, 1, 3)
        out = mx.zeros((table.target_count, groups * group_out), feats.dtype)
        zeros = MLX.zeros((1, groups * group_out), MLX.widened(feats))
        for rows, batches in _runs(table, groups, max(group_in, group_out)):
            sums = None
            for taps, sources, slots in batches:
                products = _multiply(_rows(feats, sources), _rows(by_tap, taps))
                products[-1:] = zeros  # What absent neighbours read.
                term = _rows(products, slots)
                term = term.sum(0) if len(term) > 1 else term.squeeze(0)
                sums = term if sums is None else sums + term
                # MLX evaluates breadth first, so this keeps the writes to `out` in pace with the
                # batches. Making one wait for `out` instead would turn each write into a copy.
                (out,) = mx.depends([out], [term])
            sums = zeros if sums is None else sums
            out[rows] = sums if bias is None else sums + bias
        return out

    def weight_gradient(
        self, target_feats: mx.array, source_feats: mx.array, table: NeighbourTable, groups: int
    ) -> mx.array:
        group_out, group_in = target_feats.shape[1] // groups, source_feats.shape[1] // groups
        zeros = MLX.zeros((groups, group_out, group_in), MLX.widened(source_feats))
        totals, latest = [], zeros
        for pieces in _pairs(table, groups * max(group_in, group_out)):
            total = None
            for pair in pieces:
                # Or lazy evaluation would gather for every batch at once.
                targets, sources = mx.depends(pair, [latest])
                term = outer_sums(
                    _rows(target_feats, targets), _rows(source_feats, sources), groups
                )
                latest = total = term if total is None else total + term
            totals.append((zeros if total is None else total).astype(source_feats.dtype))
        return mx.stack([total.reshape(zeros.shape) for total in totals], axis=2)


def _rows(array: mx.array, rows: mx.array) -> mx.array:
    """`array[rows]`, in the precision that sums are kept in."""
    return MLX.widened(mx.take(array, rows, axis=0))


def _multiply(block: mx.array, weight: mx.array) -> mx.array:
    """(T, P, C_in) features by a (T, G, C_out / G, C_in / G) weight, as (T * P, C_out)."""
    taps, groups, group_out, group_in = weight.shape
    if groups == 1:
        products = block @ weight.squeeze(1).swapaxes(1, 2)
    elif group_in == 1:
        products = block[..., None] * weight.reshape(taps, 1, groups, group_out)
    else:
        block = block.reshape(taps, -1, groups, group_in).swapaxes(1, 2)
        products = (block @ weight.swapaxes(2, 3)).swapaxes(1, 2)
    return products.reshape(-1, groups * group_out)


def outer_sums(left: mx.array, right: mx.array, groups: int) -> mx.array:
    """The sum of the outer products of paired rows, within each group."""
    left, right = (side.reshape(len(side), groups, -1) for side in (left, right))
    narrower = min(left.shape[2], right.shape[2])
    if groups > 1 and narrower == 1:
        return MLX.reduce("sum", left[..., None] * right[:, :, None], (0,))
    # Wide layers take longer chains, so that their partial sums never outgrow the rows.
    chain = max(_CHAIN_ROWS, narrower)
    if len(left) <= chain:
        return _chain_sums(left, right, len(left)).squeeze(0)
    whole = len(left) // chain * chain
    total = MLX.reduce("sum", _chain_sums(left[:whole], right[:whole], chain), (0,))
    if whole < len(left):
        total = total + _chain_sums(left[whole:], right[whole:], len(left) - whole).squeeze(0)
    return total


def _chain_sums(left: mx.array, right: mx.array, chain: int) -> mx.array:
    """(N, G, A) by (N, G, B), summed over each `chain` rows, as (N / chain, G, A, B)."""
    left, right = (side.reshape(-1, chain, *side.shape[1:]) for side in (left, right))
    return left.transpose(0, 2, 3, 1) @ right.swapaxes(1, 2)


def _rows_per_batch(width: int) -> int:
    """A power of two, so that layers of similar widths share a plan."""
    return max(1, _BATCH_ELEMENTS >> (width - 1).bit_length())


def _runs(table: NeighbourTable, groups: int, group_width: int) -> _Runs:
    """Runs of target rows, each with its tap batches."""
    slots = _rows_per_batch(groups * group_width)
    # A batch's weights are scratch too, so wide layers take few taps and many rows at a time.
    weight_taps = max(1, slots >> group_width.bit_length())
    run_rows = max(1, min(slots // min(weight_taps, _BATCH_TAPS, table.taps), table.target_count))
    most_taps = min(slots // run_rows, weight_taps, table.taps)

    def build() -> _Runs:
        runs: _Runs = []
        for start in range(0, table.target_count, run_rows):
            rows = slice(start, start + run_rows)
            batches = plan_tap_batches(table.entries[rows], most_taps)
            runs.append((rows, [tuple(map(from_numpy, batch)) for batch in batches]))
        return runs

    return table.cache.get_or_build(("mlx runs", run_rows, most_taps), build)


def _pairs(table: NeighbourTable, width: int) -> list[list[list[mx.array]]]:
    """For each tap, its [targets, sources] in pieces."""
    length = max(1, min(_rows_per_batch(width), table.target_count))

    def pieces(column: np.ndarray) -> list[list[mx.array]]:
        pairs = np.array(tap_pairs(column), np.int32)
        starts = range(0, pairs.shape[1], length)
        return [[from_numpy(side) for side in pairs[:, n : n + length]] for n in starts]

    return table.cache.get_or_build(
        ("mlx pairs", length), lambda: [pieces(column) for column in table.entries.T]
    )


PORTABLE = _Portable()
