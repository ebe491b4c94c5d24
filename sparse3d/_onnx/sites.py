"""Sorting sites, making a layer's output sites, and neighbour search, in ONNX operators."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from sparse3d_shared._core.checks import INT32_MAX, INT32_MIN, MAX_KEYS, Sizes
from sparse3d_shared._geometry.kernel_geometry import KernelGeometry
from sparse3d_shared._geometry.site_rules import SiteRule

from .graph import DOUBLE, END, INT32, INT64, Value

# How many keys are searched for at once.
_QUERIES = 1 << 17
_MARKED = 16  # One row in so many gets a whole search.
_NEAR = (16, 8, 4, 2, 1)  # The steps that take most other rows from a marked row's rank to theirs.
_POWERS = [1 << power for power in reversed(range(31))]


class Box:
    """A box of (batch, *axes) cells, whose size the data decides. A key is a cell's rank in it."""

    def __init__(self, lows: Sequence[Value], highs: Sequence[Value], is_used: Value) -> None:
        self.lows = lows
        self.sizes = [(high - low + 1).at_least(1) for low, high in zip(lows, highs, strict=True)]
        graph = is_used.graph
        volume = graph.vector(self.sizes).to(DOUBLE).reduce("Prod", 0)
        message = "Batch size times bounding-box volume must stay under 2^62."
        self.pitches = [graph.value(1).unless(is_used & ~(volume < MAX_KEYS), message)]
        for size in self.sizes[:0:-1]:
            self.pitches.insert(0, self.pitches[0] * size)

    def term(self, column: int, cells: Value) -> Value:
        return (cells - self.lows[column]) * self.pitches[column]

    def keys(self, columns: Sequence[Value]) -> Value:
        return functools.reduce(Value.__add__, map(self.term, range(len(columns)), columns))

    def columns(self, keys: Value) -> list[Value]:
        columns = []
        for pitch, low in zip(self.pitches, self.lows, strict=True):
            cells = keys / pitch
            columns.append(cells + low)
            keys = keys - cells * pitch
        return columns


class Sites:
    """The rows of a coords array, as int64 columns."""

    def __init__(self, columns: list[Value], is_sorted: bool = False) -> None:
        self.columns, self.is_sorted = columns, is_sorted
        self.graph, self.count = columns[0].graph, columns[0].rows()
        some = [each.to(INT32).padded(1, 0).slice(0, self.count.at_least(1)) for each in columns]
        self.lows = [each.reduce("Min", 0).to(INT64) for each in some]
        self.highs = [each.reduce("Max", 0).to(INT64) for each in some]

    @classmethod
    def of(cls, coords: Value, axes: int) -> "Sites":
        columns = coords.to(INT64).transpose(1, 0)
        return cls([columns.take(column) for column in range(1 + axes)])

    def coords(self) -> Value:
        return self.graph.join([each.to(INT32).unsqueeze(0) for each in self.columns]).transpose(
            1, 0
        )

    @functools.cached_property
    def order(self) -> Value:
        """The rows in the order of their keys, which is the same in every box."""
        keys = Box(self.lows, self.highs, self.count > 0).keys(self.columns)
        order = sorting_order(keys)
        ordered = keys.pick(order)
        repeats = (ordered.slice(1) == ordered.slice(0, -1)).any()
        return order.unless(repeats, "coords must be distinct. Merge the rows that repeat a site.")

    @functools.cached_property
    def places(self) -> Value:
        """Where each row comes in `order`."""
        return self.order.op("ScatterElements", self.order, self.graph.arange(self.count))

    def in_order(self, values: Value) -> Value:
        return values if self.is_sorted else values.pick(self.order)

    def check_inside(self, extent: Sizes, batch_size: Value | int | None) -> Value:
        """True, or a failure unless the sites are distinct and lie in this grid."""
        lows, highs = (self.graph.vector(each[1:]) for each in (self.lows, self.highs))
        faults = {
            f"coords must lie inside spatial_shape {tuple(extent)}.": (lows < 0) | ~(highs < extent)
        }
        if batch_size is not None:
            limit = batch_size if isinstance(batch_size, int) else "batch_size"
            faults[f"Batch indices must be under {limit}."] = ~(self.highs[0] < batch_size)
        count = self.count if self.is_sorted else self.order.rows()  # Sorting refuses duplicates.
        for message, is_bad in faults.items():
            count = count.unless(is_bad.any() & (self.count > 0), message)
        return count == self.count

    def after(self, rule: SiteRule, extent: Sizes | None) -> "Sites":
        """The sorted sites that `rule` makes, inside the output's `extent` if it has one."""
        lows, highs = self.lows[:1], self.highs[:1]
        for axis in range(len(self.columns) - 1):
            span: Any = self.lows[axis + 1], self.highs[axis + 1]
            span = rule._span(axis, *span)
            lows.append(span[0] if extent is None else span[0].at_least(0))
            highs.append(span[1] if extent is None else span[1].at_most(extent[axis] - 1))
        is_far = (self.graph.vector(lows) < INT32_MIN) | (self.graph.vector(highs) > INT32_MAX)
        lows[0] = lows[0].unless(is_far.any(), "Output coordinates must fit in int32.")
        box = Box(lows, highs, self.count > 0)
        parts = [self._output_keys(part, box, extent) for part in rule._parts()]
        keys = self.graph.join(parts)
        return Sites(box.columns(_without_repeats(keys.pick(sorting_order(keys)))), is_sorted=True)

    def _output_keys(self, rule: SiteRule, box: Box, extent: Sizes | None) -> Value:
        """The keys that the inputs lead to, with repeats."""
        graph, (batch, *columns) = self.graph, map(self.in_order, self.columns)
        keys = box.term(0, batch).unsqueeze(0)
        present = keys == keys
        for axis, cells in enumerate(columns):
            terms, masks = [], []
            for outputs, exists in rule._candidates(axis, cells):
                if extent is not None:
                    exists = (outputs > -1) & (outputs < extent[axis]) & exists
                terms.append(box.term(axis + 1, outputs).unsqueeze(0, 1))
                mask: Any = outputs == outputs if exists is True else exists
                masks.append(mask.unsqueeze(0, 1))
            keys = (keys + graph.join(terms)).op("Flatten", axis=2)
            present = (present & graph.join(masks)).op("Flatten", axis=2)
        # Sorted inputs lead to runs of equal keys, which need not all be sorted.
        return _without_repeats(
            keys.op("Flatten", axis=0).take(0).keep(present.op("Flatten", axis=0).take(0))
        )


def sorting_order(keys: Value) -> Value:
    graph, count = keys.graph, keys.rows()

    def by_sorting() -> Value:
        return graph.node("TopK", [keys, count.unsqueeze(0)], [keys.dtype, INT64], largest=0)[1]

    is_unsorted = (keys.slice(1) < keys.slice(0, -1)).any()
    return graph.choose(is_unsorted, by_sorting, lambda: graph.arange(count))


def _without_repeats(keys: Value) -> Value:
    """Keys, which are not negative, less each that equals the one before."""
    return keys.keep(~(keys == keys.padded(0, -1, before=1).slice(0, -1)))


class SortedKeys:
    """Ascending int64 keys. A rank may lie up to `spare` past the last."""

    def __init__(self, keys: Value, spare: int = 0) -> None:
        self._count = keys.rows()
        # At each rank, less one.
        self._before = keys.padded(self._count + (spare + _NEAR[0] + 1), END, before=1)
        self._ahead = {step: self._before.slice(step, self._count + (step + 1)) for step in _NEAR}
        self.at_rank = self._before.slice(1)

    def ranks(self, queries: Value) -> Value:
        """For each of a vector of queries, the int32 count of keys below it."""
        return self._search(queries, queries.graph.full([queries.rows()], 0, INT32), self._count)

    def ranks_of_ascending(self, queries: Value, columns: int) -> Value:
        """The flat `ranks` of a matrix whose columns ascend.

        A few rows get a whole search. The others start from those, and take a few short steps
        unless the next marked row's rank is far ahead.
        """
        graph, rows, flat = queries.graph, queries.rows(), queries.reshape(-1)
        marks = (graph.arange((rows - 1) / _MARKED + 2) * _MARKED).at_most(rows - 1)
        known = self.ranks(queries.take(marks).reshape(-1)).reshape(-1, columns)
        ranks = known.take(graph.arange(rows) / _MARKED).reshape(-1)
        for step, ahead in self._ahead.items():
            ranks = ranks + (ahead.pick(ranks) < flat).to(INT32) * step
        gaps = (known.slice(1) - known.slice(0, -1)).reshape(-1)
        far = graph.arange(gaps.rows()).keep(gaps > sum(_NEAR)).unsqueeze(1)
        far_rows = (far / columns * _MARKED + np.arange(_MARKED)).op("Min", rows - 1)
        places = (far_rows * columns + far % columns).reshape(-1)
        found = self._search(flat.pick(places), ranks.pick(places), gaps.reduce("Max", 0).to(INT64))
        # The last row may repeat, which the reduction makes lawful.
        return ranks.op("ScatterElements", places, found, reduction="max")

    def _search(self, queries: Value, least: Value, width: Value) -> Value:
        """A binary search for ranks from `least` to `least + width`."""
        graph = queries.graph

        def halve(ranks: Value, step: Value) -> Value:
            return ranks + (self._before.pick(ranks + step) < queries).to(INT32) * step

        powers = graph.value(_POWERS)
        return graph.scan(halve, [powers.keep(powers < width.at_least(1) + 1).to(INT32)], least)


def neighbour_table(fine: Sites, coarse: Sites, geometry: KernelGeometry) -> Value:
    """For each coarse row and tap, the int32 fine row or -1."""
    graph, run, taps = fine.graph, geometry.run, geometry.taps
    # A box that holds every window too, so that no query wraps round to another line.
    lows, highs, corners = coarse.lows[:1], coarse.highs[:1], coarse.columns[:1]
    for column, (kernel, stride, padding, dilation) in enumerate(geometry.axes(), start=1):
        lows.append(coarse.lows[column] * stride - padding)
        highs.append(coarse.highs[column] * stride + ((kernel - 1) * dilation - padding))
        corners.append(coarse.columns[column] * stride - padding)
    lows, highs = [*map(Value.at_most, lows, fine.lows)], [*map(Value.at_least, highs, fine.highs)]
    box = Box(lows, highs, (fine.count > 0) & (coarse.count > 0))
    keys = SortedKeys(fine.in_order(box.keys(fine.columns)), run)
    starts = np.array(geometry.positions()[::run]) * geometry.dilation
    steps = [graph.value(starts[:, axis]) * pitch for axis, pitch in enumerate(box.pitches[1:])]
    lines = functools.reduce(Value.__add__, steps)
    order = None if fine.is_sorted else fine.order.to(INT32).padded(1, -1)

    def search(corner_keys: Value) -> Value:
        """One search for each line of taps, whose others follow it among the keys."""
        queries = corner_keys + lines
        ranks, queries = keys.ranks_of_ascending(queries, len(starts)), queries.reshape(-1)
        entries = []
        for tap in range(run):
            found = (keys.at_rank.pick(ranks) == queries + tap).to(INT32)
            rows = (ranks + 1) * found - 1
            entries.append((rows if order is None else order.pick(rows)).unsqueeze(0))
            ranks = ranks + found if tap < run - 1 else ranks
        return graph.join(entries).transpose(1, 0).reshape(-1, taps)

    most = max(1, _QUERIES // len(starts))
    corner_keys = coarse.in_order(box.keys(corners)).unsqueeze(1)
    table = graph.in_chunks(search, corner_keys, most, MAX_KEYS - 1, taps)
    return table if coarse.is_sorted else table.take(coarse.places)


def transposed_table(table: Value, fine: Sites, coarse: Sites, taps: int) -> Value:
    """For each fine row and tap, the coarse row that reads it there, or -1."""
    graph = table.graph
    readers = graph.arange(coarse.count).to(INT32).unsqueeze(1).op("Expand", [1, taps])
    # Absent entries index a spare last row. The reduction makes it lawful that they repeat.
    empty = graph.full([fine.count + 1, taps], -1, INT32)
    return empty.op("ScatterElements", table, readers, reduction="max").slice(0, -1)
