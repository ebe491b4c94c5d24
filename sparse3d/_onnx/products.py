"""Convolution and pooling over a neighbour table, in ONNX operators and bounded pieces."""

import math
from collections.abc import Sequence

from .graph import DOUBLE, INT64, Value
from .sites import SortedKeys, sorting_order

import os
# How many features are gathered at once.
_GATHERED = int(os.environ.get("G", 1 << 19))
# How many are summed at once, tap by tap.
_SUMMED = int(os.environ.get("S", 1 << 17))
_MODE = os.environ.get("M")


def convolve(feats: Value, weight: Value, shape: Sequence[int], table: Value) -> Value:
    """The product with a weight of `shape` (G, C_out / G, K, C_in / G), with no bias."""
    groups, outputs, taps, inputs = shape
    if groups > 1 or _MODE == "windows":
        return _by_windows(feats, weight, shape, table)
    if _MODE == "slots":
        return _by_slots(feats, weight, shape, table)
    return _by_pairs(feats, weight, shape, table)


def _by_windows(feats: Value, weight: Value, shape: Sequence[int], table: Value) -> Value:
    """Gather whole windows, with zeros for the absent, and multiply once."""
    groups, outputs, taps, inputs = shape
    rows = feats.padded(1, 0)  # Which is where -1 points.
    matrices = weight.transpose(0, 2, 3, 1).reshape(*[groups] * (groups > 1), taps * inputs, outputs)

    def multiply(entries: Value) -> Value:
        windows = rows.take(entries)
        if groups == 1:
            return windows.reshape(-1, taps * inputs).op("MatMul", matrices)
        by_group = windows.reshape(-1, taps, groups, inputs).transpose(2, 0, 1, 3)
        return by_group.reshape(groups, -1, taps * inputs).op("MatMul", matrices).transpose(1, 0, 2)

    most = max(1, _GATHERED // (groups * taps * inputs))
    return feats.graph.in_chunks(multiply, table, most, -1, groups * outputs)


def _by_pairs(feats: Value, weight: Value, shape: Sequence[int], table: Value) -> Value:
    """For each tap, multiply only the rows that exist, and add them to their outputs."""
    graph, (_, outputs, taps, inputs) = feats.graph, shape
    matrices = weight.transpose(0, 2, 3, 1).reshape(taps, inputs, outputs)

    def add_tap(sums: Value, sources: Value, matrix: Value) -> Value:
        targets = (sources > -1).op("NonZero", dtype=INT64).reshape(-1)
        products = feats.take(sources.pick(targets)).op("MatMul", matrix)
        return sums.op("ScatterND", targets.unsqueeze(1), products, reduction="add")

    def multiply(entries: Value) -> Value:
        zeros = graph.full([entries.rows(), outputs], 0, feats.dtype)
        return graph.scan(add_tap, [entries.transpose(1, 0), matrices], zeros)

    return graph.in_chunks(multiply, table, max(1, _SUMMED // outputs), -1, outputs)


def _by_slots(feats: Value, weight: Value, shape: Sequence[int], table: Value) -> Value:
    graph, (_, outputs, taps, inputs) = feats.graph, shape
    matrices = weight.transpose(0, 2, 3, 1).reshape(taps, inputs, outputs)
    matrices = [matrices.take(k) for k in range(taps)]

    def multiply(entries: Value) -> Value:
        sums = graph.full([entries.rows(), outputs], 0, feats.dtype)
        cols = entries.transpose(1, 0)
        for k in range(taps):
            sources = cols.take(k)
            targets = (sources > -1).op("NonZero", dtype=INT64).reshape(-1)
            products = feats.take(sources.pick(targets)).op("MatMul", matrices[k])
            sums = sums.op("ScatterND", targets.unsqueeze(1), products, reduction="add")
        return sums

    return graph.in_chunks(multiply, table, max(1, _SUMMED // outputs), -1, outputs)


def pool_windows(feats: Value, op: str, channels: int, table: Value, taps: int) -> Value:
    """The "max" or "mean" of the (N, C) rows in each window; 0 where there are none."""
    rows = feats.padded(1, -math.inf if op == "max" else 0)

    def pool(entries: Value) -> Value:
        counts = (entries > -1).to(feats.dtype).reduce("Sum", 1).unsqueeze(1)
        if op == "max":
            return rows.take(entries).reduce("Max", 1).where(counts > 0, 0)
        return rows.take(entries).reduce("Sum", 1) / counts.at_least(1)

    return feats.graph.in_chunks(pool, table, max(1, _GATHERED // (taps * channels)), -1, channels)


def pool_samples(feats: Value, op: str, channels: int, batch: Value, count: Value) -> Value:
    """The "max", "mean" or "sum" of each sample's (N, C) rows; 0 where there are none."""
    graph, order = feats.graph, sorting_order(batch)
    bounds = SortedKeys(batch.pick(order)).ranks(graph.arange(count.at_least(1) + 1))
    rows = feats.padded(1, -math.inf if op == "max" else 0)
    most = max(1, _GATHERED // channels)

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
