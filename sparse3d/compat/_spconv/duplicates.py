"""Rows that repeat a site, treated as spconv treats them on one CPU thread."""

import functools
import warnings

import torch

from sparse3d_shared._core.cache import Cache
from sparse3d_shared._geometry.kernel_geometry import KernelGeometry
from sparse3d_shared._geometry.merges import Merge, merge_if_repeated
from sparse3d_shared._geometry.neighbours import NeighbourMap, NeighbourTable, Search
from sparse3d_shared._geometry.row_maps import RowMap, offsets
from sparse3d_shared._geometry.sites import SiteSet
from sparse3d_shared._ops.convolution import describe

from ..._arrays.framework import TORCH
from ..._autograd.products import gather_multiply
from ..._autograd.row_reduce import reduce_rows
from ..._compile.operators import Products, define_convolution
from ..._convolution import checked_operands
from ..._tensors import SparseTensor


class Duplicates:
    """How the rows of a set share sites. It lives in that set's cache, so never refers to it."""

    def __init__(self, merge: Merge) -> None:
        self._merge = merge
        self.rows = merge.rows  # Each site's rows, in their order.
        self._plans = Cache()

    def distinct(self, rows: SiteSet) -> SiteSet:
        return self._merge.sites.variant(rows.extent, None)

    def spread(self, features: torch.Tensor) -> torch.Tensor:
        """Each row's copy of its site's features."""
        return reduce_rows("sum", self.rows.transposed(), features)

    def by_row(self, windows: RowMap) -> RowMap:
        """A map from the distinct sites, with every row of a site in its place."""

        def build() -> RowMap:
            rows, ops = self.rows, self.rows.ops
            starts = offsets(ops, rows.counts()[windows.sources])
            total = int(starts[-1])
            entry = ops.searchsorted(starts, ops.arange(total) + 1) - 1
            places = ops.arange(total) + (rows.starts[windows.sources] - starts[:-1])[entry]
            return RowMap(ops, starts[windows.starts], rows.sources[places], rows.source_count)

        return windows.cache.get_or_build("by row", build)

    def last(self, features: torch.Tensor) -> torch.Tensor:
        """What assigning rows to cells gives: the last stays, and all get the cell's gradient."""
        rows, ops = self.rows, self.rows.ops
        last_rows = TORCH.from_plan(
            ops.astype(rows.sources[rows.starts[1:] - 1], "int64"), features
        )
        cells = features.new_empty((rows.target_count, *features.shape[1:]))
        cells[TORCH.from_plan(self._merge.site_of_row, features)] = features
        with torch.no_grad():  # With several threads, any of the rows may have stayed.
            cells.copy_(features[last_rows])
        return cells

    def convolve(
        self, x: SparseTensor, weight: torch.Tensor, bias: torch.Tensor | None, dilation: object
    ) -> torch.Tensor:
        """A submanifold layer, whose rule follows from how spconv pairs rows.

        Each row has its own centre tap, and reads the first row of a site through the taps after
        the centre. Only a site's first row has the taps before the centre, which read every row.
        """
        conv = describe(TORCH, "forward", 1, dilation, axes=x._sites.axes)
        feats, grouped, bias = checked_operands(x, weight, bias, conv)
        geometry = KernelGeometry.submanifold(weight.shape[1:-1], conv.dilation)
        return _ProductsOnDuplicates(x._sites, geometry, feats, self).multiply(
            feats, grouped, bias, False
        )

    def with_sums(self) -> RowMap:
        """Every row, and then the sum of each site that has several."""
        return self._plans.get_or_build("with sums", self._with_sums)

    def neighbours(self, geometry: KernelGeometry, search: Search) -> NeighbourMap:
        """The map among the rows of `with_sums`. A sum takes the taps that its rows share."""
        return self._plans.get_or_build(geometry, lambda: self._neighbours(geometry, search))

    def _with_sums(self) -> RowMap:
        rows, ops = self.rows, self.rows.ops
        counts, count = rows.counts(), rows.source_count
        shared = ops.astype(rows.sources[(counts > 1)[rows.targets()]], "int64")
        lengths = ops.xp.concatenate([ops.full((count,), 1), counts[counts > 1]])
        sources = ops.xp.concatenate([ops.arange(count), shared])
        return RowMap(ops, offsets(ops, lengths), sources, count)

    def _neighbours(self, geometry: KernelGeometry, search: Search) -> NeighbourMap:
        rows, ops, centre = self.rows, self.rows.ops, geometry.taps // 2
        index = self._merge.sites.index
        of_sites = NeighbourTable.between(index, index, geometry, search).entries
        shared, count = ops.nonzero(rows.counts() > 1), rows.source_count
        # By site, with a spare last entry for absent neighbours to index.
        first = ops.full((rows.target_count + 1,), -1, "int32")
        first[:-1] = rows.sources[rows.starts[:-1]]
        whole = ops.copy(first)
        whole[shared] = ops.astype(ops.arange(len(shared)) + count, "int32")
        entries = ops.full((count + len(shared), geometry.taps), -1, "int32")
        entries[first[:-1], :centre] = whole[of_sites[:, :centre]]
        entries[:count, centre] = ops.astype(ops.arange(count), "int32")
        entries[whole[:-1], centre + 1 :] = first[of_sites[:, centre + 1 :]]
        return NeighbourMap(NeighbourTable(ops, entries, len(entries)))


class _ProductsOnDuplicates(Products):
    """The plain products, between `with_sums` and its transpose. `multiply` is differentiable."""

    def __init__(
        self, rows: SiteSet, geometry: KernelGeometry, like: torch.Tensor, duplicates: Duplicates
    ) -> None:
        super().__init__(rows, geometry, like)
        self._duplicates, self._with_sums = duplicates, duplicates.with_sums()

    def neighbours(self) -> NeighbourMap:
        return self._duplicates.neighbours(self.geometry, self.backend.search)

    def multiply(
        self, feats: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, backwards: bool
    ) -> torch.Tensor:
        neighbours = NeighbourMap(self.neighbours().table, backwards)
        feats = reduce_rows("sum", self._with_sums, feats)
        parts = gather_multiply(feats, weight, None, neighbours, self.backend)
        out = reduce_rows("sum", self._with_sums.transposed(), parts)
        return out if bias is None else out + TORCH.shared(bias, out)

    def weight_gradient(
        self, outputs: torch.Tensor, inputs: torch.Tensor, groups: int
    ) -> torch.Tensor:
        outputs, inputs = (reduce_rows("sum", self._with_sums, side) for side in (outputs, inputs))
        return super().weight_gradient(outputs, inputs, groups)


def _products(rows: SiteSet, geometry: KernelGeometry, like: torch.Tensor) -> Products:
    if duplicates := duplicates_of(rows):
        return _ProductsOnDuplicates(rows, geometry, like, duplicates)
    return Products(rows, geometry, like)


_traced_product = define_convolution("spconv_", _products)


def convolve_in_graph(
    x: SparseTensor, weight: torch.Tensor, bias: torch.Tensor | None, dilation: object
) -> torch.Tensor:
    """A submanifold layer as an operator, which looks for duplicates when it runs."""
    conv = describe(TORCH, "forward", 1, dilation)
    where = x._coordinates.traced_coords, [int(n) for n in weight.shape[1:4]], list(conv.dilation)
    return _traced_product(*checked_operands(x, weight, bias, conv), *where, False)


def duplicates_of(rows: SiteSet) -> Duplicates | None:
    """None if the rows are distinct."""

    def find() -> Duplicates | None:
        merge = merge_if_repeated(rows)
        if merge is None:
            return None
        _warn_of_duplicates()
        return Duplicates(merge)

    return rows.cache.get_or_build("spconv duplicates", find)


def distinct(rows: SiteSet) -> SiteSet:
    duplicates = duplicates_of(rows)
    return rows if duplicates is None else duplicates.distinct(rows)


def summed(x: SparseTensor) -> SparseTensor:
    """The tensor on distinct sites that a layer which changes them sees."""
    rows = x._sites
    duplicates = duplicates_of(rows)
    if duplicates is None:
        return x
    return x._on(reduce_rows("sum", duplicates.rows, x.feats), duplicates.distinct(rows))


def last_of_each_site(x: SparseTensor) -> SparseTensor:
    rows = x._sites
    duplicates = duplicates_of(rows)
    return x if duplicates is None else x._on(duplicates.last(x.feats), duplicates.distinct(rows))


def to_dense(x: SparseTensor) -> torch.Tensor:
    return last_of_each_site(x).to_dense()


def spread(features: torch.Tensor, rows: SiteSet) -> torch.Tensor:
    """Features of `distinct(rows)`, with one row for each of `rows`."""
    duplicates = duplicates_of(rows)
    return features if duplicates is None else duplicates.spread(features)


@functools.cache
def _warn_of_duplicates() -> None:
    warnings.warn(
        "indices has duplicate coordinates. As in spconv, submanifold layers and dense() then "
        "depend on the order of the rows. This is reported once.",
        stacklevel=2,
    )
