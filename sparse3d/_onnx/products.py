"""Convolution and pooling over a neighbour table, in ONNX operators and bounded pieces."""

import math
from collections.abc import Sequence

from .graph import DOUBLE, FLOAT, INT64, Value
from .sites import SortedKeys, sorting_order

# How many features are gathered, or summed, at once.
_AT_ONCE = 1 << 19
_SAMPLED = 13  # One row in so many is counted, to tell how well each tap is filled.


def convolve(feats: Value, weight: Value, shape: Sequence[int], table: Value) -> Value:
    """The product with a weight of `shape` (G, C_out / G, K, C_in / G), with no bias."""
    return (_by_taps if shape[0] == 1 else _by_windows)(feats, weight, shape, table)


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


def _by_taps(feats: Value, weight: Value, shape: Sequence[int], table: Value) -> Value:
    """In each piece, the well-filled taps share one product, and the others add theirs to it."""
    graph, (_, outputs, taps, inputs) = feats.graph, shape
    matrices = weight.transpose(0, 2, 3, 1).reshape(taps, inputs, outputs)
    rows = feats.padded(1, 0)  # Which is where -1 points.

    def multiply(entries: Value) -> Value:
        count, by_tap = entries.rows(), entries.transpose(1, 0)
        sample = entries.take(graph.arange((count - 1) / _SAMPLED + 1) * _SAMPLED)
        is_full = (sample > -1).to(FLOAT).reduce("Mean", 0) > _least_fill(inputs, outputs)
        full, others = (graph.arange(graph.value(taps)).keep(each) for each in (is_full, ~is_full))
        sums = graph.choose(
            full.rows() > 0,
            lambda: _window_product(rows, by_tap.take(full), matrices.take(full), shape),
            lambda: graph.full([count, outputs], 0, feats.dtype),
        )
        every = graph.arange(count)

        def add_tap(sums: Value, sources: Value, matrix: Value) -> Value:
            targets = every.keep(sources > -1)
            products = rows.take(sources.pick(targets)).op("MatMul", matrix)
            # No target repeats, so a runtime's threads cannot race.
            return sums.op("ScatterND", targets.unsqueeze(1), products, reduction="add")

        return graph.choose(
            others.rows() > 0,
            lambda: graph.scan(add_tap, [by_tap.take(others), matrices.take(others)], sums),
            lambda: sums,
        )

    most = max(1, _AT_ONCE // max(inputs, outputs, taps))
    return graph.in_chunks(multiply, table, most, -1, outputs)


def _window_product(rows: Value, by_tap: Value, matrices: Value, shape: Sequence[int]) -> Value:
    """One product for several taps, with zeros for the absent."""
    width, outputs = by_tap.rows() * shape[3], shape[1]
    matrix = matrices.reshape(-1, outputs)

    def multiply(entries: Value) -> Value:
        return rows.take(entries).op("Flatten").op("MatMul", matrix)

    most = (width.like(_AT_ONCE) / width).at_least(1)
    return rows.graph.in_chunks(multiply, by_tap.transpose(1, 0), most, -1, outputs)


def _least_fill(inputs: int, outputs: int) -> float:
    """The share of rows above which multiplying a tap's zeros beats listing and adding its pairs.

    The costs are for one row, in multiply-adds, fitted to onnxruntime's CPU provider. Listing and
    adding weigh half as much again, since they gain little from threads.
    """
    product = inputs * (outputs + 27)  # The gather included.
    listing, adding = 340 + 10 * outputs, 40 * outputs
    return max(0.0, (product - listing) / (product + adding))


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
