"""sparse3d's operators in standard ONNX ones."""

import functools
import math
from collections.abc import Callable
from typing import Any

from sparse3d_shared._core.checks import MAX_SAMPLES, Sizes
from sparse3d_shared._geometry.kernel_geometry import KernelGeometry

from .._compile.site_operators import geometry_of, rule_named
from . import products
from .graph import BOOL, FLOAT, INT32, INT64, Graph, Value
from .sites import Sites, neighbour_table, transposed_table

OPERATORS = (
    "cross_gather_multiply",
    "gather_multiply",
    "gather_multiply_between",
    "output_sites",
    "pool_between",
    "pool_samples",
    "provided",
    "restore",
    "same_sites",
    "samples",
    "snapshot",
    "spconv_gather_multiply",
    "valid_sites",
    "with_unknown_rows",
)


class Lowering:
    """Has a method for each of `OPERATORS`. Each set of sites and each table is built once."""

    def __init__(self) -> None:
        self.graph = Graph()
        self.shapes: dict[str, Any] = {}
        self._sites: dict[str, Sites] = {}
        self._built: dict[Any, Any] = {}

    def snapshot(self, coords: Value) -> Value:
        return self._standing_for(coords.to(INT32).reshape(-1), self._sites_of(coords))

    def restore(self, snapshot: Value, axes: int) -> Value:
        return self._standing_for(snapshot.reshape(-1, 1 + axes), self._sites_of(snapshot))

    def output_sites(self, coords: Value, name: str, *rest: Any) -> Value:
        *window, _, extent = rest
        rule, sites = rule_named(name, window), self._sites_of(coords)
        outputs = self._once((sites, rule, *extent), lambda: sites.after(rule, extent or None))
        return self._standing_for(outputs.coords(), outputs)

    def with_unknown_rows(self, array: Value) -> Value:
        """Both inputs of the file pass through this, so it checks the coords."""
        if array.name != "coords":
            return array
        batch, rows = array.take(0, axis=1), Value(self.graph, "feats", FLOAT).rows()
        faults = {
            "feats and coords must have the same number of rows.": ~(batch.rows() == rows),
            "Batch indices must not be negative.": (batch < 0).any(),
            "Batch indices must be under 2^20.": (batch > MAX_SAMPLES - 1).any(),
        }
        for message, is_bad in faults.items():
            array = array.unless(is_bad, message)
        return array

    def valid_sites(self, coords: Value, extent: Sizes, batch_size: Any) -> Value:
        sites = self._sites_of(coords)
        key = sites, batch_size.name if isinstance(batch_size, Value) else batch_size, *extent
        return self._once(key, lambda: sites.check_inside(extent, batch_size))

    def provided(self, array: Value, condition: Value) -> Value:
        shape = array.op("Shape", dtype=INT64).unless(
            ~condition, "An assertion of the model failed."
        )
        return array.op("Reshape", shape, allowzero=1)

    def samples(self, coords: Value, axes: int, least: int) -> Value:
        sites = self._sites_of(coords)
        count = (sites.highs[0] + 1).where(sites.count > 0, 0).at_least(least)
        return self.graph.full([count], 0, INT32)

    def same_sites(self, first: Value, second: Value) -> Value:
        ours, theirs = self._sites_of(first), self._sites_of(second)
        if ours is theirs:
            return self.graph.value(True, BOOL)
        rows = ours.count.at_most(theirs.count)
        differ = (~(first.to(INT32).slice(0, rows) == second.to(INT32).slice(0, rows))).any()
        message = "Sparse tensors combined row by row need the same coords in the same order."
        return self.graph.value(0).unless(differ | ~(ours.count == theirs.count), message) == 0

    def gather_multiply(self, *arguments: Any, is_cross: bool = False) -> Value:
        *operands, coords, kernel, dilation, backwards = arguments
        geometry, sites = (
            KernelGeometry.submanifold(kernel, dilation, is_cross),
            self._sites_of(coords),
        )
        return self._multiply(*operands, sites, sites, geometry, backwards)

    def cross_gather_multiply(self, *arguments: Any) -> Value:
        return self.gather_multiply(*arguments, is_cross=True)

    def spconv_gather_multiply(self, *arguments: Any) -> Value:
        return self.gather_multiply(*arguments)

    def gather_multiply_between(
        self, feats: Value, weight: Value, bias: Any, fine: Value, coarse: Value, *rest: Any
    ) -> Value:
        where = self._sites_of(fine), self._sites_of(coarse), geometry_of(rest[:-1])
        return self._multiply(feats, weight, bias, *where, rest[-1])

    def pool_between(
        self, feats: Value, op: str, fine: Value, coarse: Value, *window: Any
    ) -> Value:
        geometry = geometry_of(window)
        table = self._table(self._sites_of(fine), self._sites_of(coarse), geometry)
        return self._on_matrix(products.pool_windows, feats, op, table, geometry.taps)

    def pool_samples(self, feats: Value, op: str, coords: Value, axes: int, count: Any) -> Value:
        batch, count = self._sites_of(coords).columns[0], self.graph.value(count).reshape()
        return self._on_matrix(products.pool_samples, feats, op, batch, count)

    def _on_matrix(self, pool: Callable[..., Value], feats: Value, op: str, *rest: Any) -> Value:
        channels = self.shapes[feats.name][1:]
        width = math.prod(channels)
        return pool(feats.reshape(-1, width), op, width, *rest).reshape(-1, *channels)

    def _multiply(self, feats: Value, weight: Value, bias: Value | None, *where: Any) -> Value:
        fine, coarse, geometry, backwards = where
        shape = tuple(self.shapes[weight.name])
        if fine is coarse and geometry.taps == shape[0] == 1 and geometry.is_centred:
            out = feats.op("MatMul", weight.reshape(shape[1], shape[3]).transpose(1, 0))
        else:
            table = forwards = self._table(fine, coarse, geometry)
            if backwards:
                build = functools.partial(transposed_table, forwards, fine, coarse, geometry.taps)
                table = self._once(("transposed", forwards.name), build)
            out = products.convolve(feats, weight, shape, table)
        return out if bias is None else out + bias

    def _table(self, fine: Sites, coarse: Sites, geometry: KernelGeometry) -> Value:
        return self._once((fine, coarse, geometry), lambda: neighbour_table(fine, coarse, geometry))

    def _once(self, key: Any, build: Callable[[], Any]) -> Any:
        if key not in self._built:
            self._built[key] = build()
        return self._built[key]

    def _sites_of(self, coords: Value) -> Sites:
        if coords.name not in self._sites:
            self._sites[coords.name] = Sites.of(coords, self.shapes[coords.name][1] - 1)
        return self._sites[coords.name]

    def _standing_for(self, array: Value, sites: Sites) -> Value:
        self._sites[array.name] = sites
        return array
