"""Convolution and pooling over a neighbour table, in ONNX operators and bounded pieces."""

import math
from collections.abc import Sequence

from .graph import DOUBLE, INT64, Value
from .sites import SortedKeys, sorting_order

# How many features are gathered, or summed, at once.
_AT_ONCE = 1 << 19


def convolve(feats: Value, weight: Value, shape: Sequence[int], table: Value) -> Value:
    """The product with a weight of `shape` (G, C_out / G, K, C_in / G), with no bias."""
    return (_by_pairs if shape[0] == 1 else _by_windows)(feats, weight, shape, table)


def _by_windows(feats: Value, weight: Value, shape: Sequence[int], table: Value) -> Value:
    """Gather whole windows, with zeros for the absent, since a group is too narrow for a tap."""
    groups, outputs, taps, inputs = shape
    rows = feats.padded(1, 0)  # Which is where -1 points.
    matrices = weight.transpose(0, 2, 3, 1).reshape(groups, taps * inputs, outputs)

    def multiply(entries: Value) -> Value:
        by_group = rows.take(entries).reshape(-1, taps, groups, inputs).transpose(2, 0, 1, 3)
        return by_group.reshape(groups, -1, taps * inputs).op("MatMul", matrices).transpose(1, 0, 2)

    most = max(1, _AT_ONCE // (groups * max(taps * inputs, outputs)))
    return feats.graph.in_chunks(multiply, table, most, -1, groups * outputs)


def _by_pairs(feats: Value, weight: Value, shape: Sequence[int], table: Value) -> Value:
    """For each tap, multiply only the rows that exist, and add them to their outputs."""
    graph, (_, outputs, taps, inputs) = feats.graph, shape
    matrices = weight.transpose(0, 2, 3, 1).reshape(taps, inputs, outputs)

    def multiply(entries: Value) -> Value:
        rows = graph.arange(entries.rows())

        def add_tap(sums: Value, sources: Value, matrix: Value) -> Value:
            targets = rows.keep(sources > -1)
            products = feats.take(sources.pick(targets)).op("MatMul", matrix)
            # No target repeats, so a runtime's threads cannot race.
            return sums.op("ScatterND", targets.unsqueeze(1), products, reduction="add")

        zeros = graph.full([entries.rows(), outputs], 0, feats.dtype)
        return graph.scan(add_tap, [entries.transpose(1, 0), matrices], zeros)

    most = max(1, _AT_ONCE // max(inputs, outputs, taps))
    return graph.in_chunks(multiply, table, most, -1, outputs)


def pool_windows(feats: Value, op: str, channels: int, table: Value, taps: int) -> Value:
    """The "max" or "mean" of the (N, C) rows in each window; 0 where there are none."""
    rows = feats.padded(1, -math.inf if op == "max" else 0)

    def pool(entries: Value) -> Value:
        counts = (entries > -1).to(feats.dtype).reduce("Sum", 1).unsqueeze(1)
        if op == "max":
            return rows.take(entries).reduce("Max", 1).where(counts > 0, 0)
        return rows.take(entries).reduce("Sum", 1) / counts.at_least(1)

    return feats.graph.in_chunks(pool, table, max(1, _AT_ONCE // (taps * channels)), -1, channels)


def pool_samples(feats: Value, op: str, channels: int, batch: Value, count: Value) -> Value:
    """The "max", "mean" or "sum" of each sample's (N, C) rows; 0 where there are none."""
    graph, order = feats.graph, sorting_order(batch)
    bounds = SortedKeys(batch.pick(order)).ranks(graph.arange(count.at_least(1) + 1)).to(INT64)
    rows = feats.padded(1, -math.inf if op == "max" else 0)
    most = max(1, _AT_ONCE // channels)

    def reduce(values: Value) -> Value:
        # In float64, since a runtime may add the rows one by one.
        return values.reduce("Max", 0) if op == "max" else values.to(DOUBLE).reduce("Sum", 0)

    def pool(start: Value, end: Value) -> Value:
        pieces = graph.pieces(order.slice(start, end).unsqueeze(1), most, -1)
        result = reduce(graph.scan(lambda piece: reduce(rows.take(piece.reshape(-1))), [pieces]))
        if op == "mean":
            result = result / (end - start).at_least(1).to(DOUBLE)
        return result.to(feats.dtype).where(end > start, 0)

    return graph.scan(pool, [bounds.slice(0, -1), bounds.slice(1)]).slice(0, count)
