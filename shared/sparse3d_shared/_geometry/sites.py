"""Site sets: immutable coordinates with everything derived from them."""

import copy
import functools
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from .._core.cache import Cache
from .._core.checks import Sizes, check_batch_size
from .._core.listening import report_unbounded
from .._core.plan_ops import PlanArray, PlanOps, Survey
from .families import derived_cache
from .kernel_geometry import KernelGeometry
from .keys import Box, SiteIndex
from .neighbours import NeighbourMap, NeighbourTable, Search
from .samples import Samples
from .site_rules import SiteRule


@dataclass(frozen=True, eq=False)
class Link:
    """How a site set was made from another."""

    parent: "SiteSet"
    rule: SiteRule
    indice_key: Hashable = None


class SiteSet:
    """Coordinates, a batch size, an optional declared extent, and their caches.

    A set holds its parent strongly and its children weakly, and no cached value refers to a set,
    so reference counting alone frees it.

    Args:
        coords: (N, 1 + D) contiguous int32, which nobody may edit afterwards.
        batch_size: The declared batch size. If None: the largest batch index + 1, and at least
            `min_batch_size`.
    """

    def __init__(
        self,
        ops: PlanOps,
        coords: PlanArray,
        batch_size: int | None = None,
        extent: Sizes | None = None,
        link: Link | None = None,
        min_batch_size: int = 0,
    ) -> None:
        self.ops = ops
        self.coords = coords
        self.axes: int = coords.shape[1] - 1
        self.extent = extent
        self.link = link
        self.cache = Cache()
        self.user_entries: dict[Hashable, dict[Any, Any]] = {}  # By scale.
        self._batch_size = batch_size
        self._min_batch_size = min_batch_size
        self._is_valid = False  # Known to fit the batch size and the extent.
        # A weak dictionary would be most of what a loop's chain of links keeps for each step.
        self._children: dict[SiteRule, weakref.ref[SiteSet]] = {}

    def __len__(self) -> int:
        return len(self.coords)

    @property
    def batch_size(self) -> int:
        if self._batch_size is None:
            self._batch_size = max(self.bounds()[1][0] + 1, self._min_batch_size)
        return self._batch_size

    def bounds(self) -> tuple[list[int], list[int]]:
        """Each column's least and greatest value, once they are found valid."""
        lows, highs, _ = self._survey()
        if self._is_valid or len(self) == 0:
            return lows, highs
        check_batch_indices(lows[0], highs[0], self._batch_size)
        if self.extent is not None:
            for column, size in enumerate(self.extent, start=1):
                if lows[column] < 0 or highs[column] >= size:
                    cells = self.coords[:, column]
                    row = int(self.ops.nonzero((cells < 0) | (cells >= size))[0])
                    raise ValueError(
                        f"coords row {row}, {tuple(self.coords[row].tolist())}, lies outside the "
                        f"declared spatial_shape {self.extent}. Declare a larger one, or none."
                    )
        self._is_valid = True
        return lows, highs

    def _survey(self) -> Survey:
        if len(self) == 0:
            return Survey([0] * (1 + self.axes), [-1] * (1 + self.axes), True)
        return self.cache.get_or_build("survey", lambda: self.ops.survey(self.coords))

    @property
    def spatial_shape(self) -> Sizes:
        if self.extent is None:
            report_unbounded("measures a whole sample, since x declares no spatial_shape")
        return self.extent or tuple(max(high + 1, 0) for high in self.bounds()[1][1:])

    @property
    def index(self) -> SiteIndex:
        if not self._is_valid:
            self.bounds()
        return self.cache.get_or_build("index", self._build_index)

    def _build_index(self) -> SiteIndex:
        lows, highs, is_ascending = self._survey()
        box = Box.spanning(self.batch_size, lows[1:], highs[1:])
        return SiteIndex.build(self.ops, self.coords, box, is_ascending)

    @property
    def samples(self) -> Samples:
        if not self._is_valid:
            self.bounds()
        return self.cache.get_or_build(
            "samples",
            lambda: Samples.from_batch_column(self.ops, self.coords[:, 0], self.batch_size),
        )

    def submanifold_map(self, geometry: KernelGeometry, search: Search) -> NeighbourMap:
        index = self.index
        return self.cache.get_or_build(
            geometry, lambda: NeighbourMap(NeighbourTable.between(index, index, geometry, search))
        )

    def child(self, rule: SiteRule, indice_key: Hashable = None) -> "SiteSet":
        """The set that `rule` makes from this one."""
        known = self._children.get(rule)
        child = None if known is None else known()
        if child is None:
            extent = None if self.extent is None else rule.extent(self.extent)
            # Its index and maps outlive it, for the next pass over these sites.
            key = ("child cache", rule, self.extent)
            cache = derived_cache(
                self.cache, self.cache, key, lambda: rule.output_index(self.index, extent)
            )
            child = self.derived(cache, extent, Link(self, rule, indice_key))
            self._children[rule] = weakref.ref(child)
        if child.link is not None and child.link.indice_key != indice_key:
            return child.variant(child.extent, Link(self, rule, indice_key))
        return child

    def derived(self, cache: Cache, extent: Sizes | None, link: Link | None = None) -> "SiteSet":
        """The set of a `derived_cache`, whose sites are known to fit this batch and `extent`."""
        sites = SiteSet(self.ops, cache["index"].coords, self.batch_size, extent, link)
        sites.cache, sites._is_valid = cache, True
        return sites

    def lineage(self) -> list["SiteSet"]:
        """Its ancestors, earliest first, then itself. They may be too many to recurse over."""
        sets = [self]
        while sets[-1].link is not None:
            sets.append(sets[-1].link.parent)
        return sets[::-1]

    def child_map(self, rule: SiteRule, child: "SiteSet", search: Search) -> NeighbourMap:
        """The map from this set to `child`, which `rule` made from it."""
        return self.cache.get_or_build(
            ("child map", rule, self.extent),
            lambda: self._map_to(child, rule.geometry, rule.refines, search),
        )

    def map_onto(
        self, other: "SiteSet", geometry: KernelGeometry, refines: bool, search: Search
    ) -> NeighbourMap:
        """The map from this set to any other. With `refines`, the kernel reads the other."""
        return self.cache_with(other).get_or_build(
            (geometry, refines), lambda: self._map_to(other, geometry, refines, search)
        )

    def _map_to(
        self, other: "SiteSet", geometry: KernelGeometry, refines: bool, search: Search
    ) -> NeighbourMap:
        sources, targets = (other, self) if refines else (self, other)
        table = NeighbourTable.between(sources.index, targets.index, geometry, search)
        return NeighbourMap(table, backwards=refines)

    def cache_with(self, *others: "SiteSet") -> Cache:
        """A cache for what depends on other sets too, which goes when any of them does."""
        cache = self.cache
        for other in others:
            by_index: weakref.WeakKeyDictionary[SiteIndex, Cache]
            by_index = cache.get_or_build("with other sites", weakref.WeakKeyDictionary)
            cache = by_index.setdefault(other.index, Cache())
        return cache

    def variant(self, extent: Sizes | None, link: Link | None) -> "SiteSet":
        """The same sites and caches under another extent or link."""
        variant = copy.copy(self)
        variant.extent, variant.link = extent, link
        variant._is_valid = self._is_valid and extent == self.extent
        variant._children = {}
        return variant

    def moved(self, ops: PlanOps) -> "SiteSet":
        """This set and its ancestors where `ops` plans. Maps are rebuilt there when needed."""
        if ops == self.ops:
            return self
        moved, coords = self, Cache()  # Ancestors on the same sites share one array.
        for each in self.lineage():
            link = each.link and Link(moved, each.link.rule, each.link.indice_key)
            private = coords.get_or_build(
                id(each.coords), functools.partial(ops.adopt, each.coords)
            )
            moved = SiteSet(ops, private, each._batch_size, each.extent, link, each._min_batch_size)
            moved.user_entries = {scale: dict(kept) for scale, kept in each.user_entries.items()}
        return moved

    def same_sites(self, other: "SiteSet") -> bool:
        """Whether both hold the same rows in the same order, in batches of one size."""
        return self.cache is other.cache or (
            self.batch_size == other.batch_size
            and (self.coords is other.coords or self.ops.equal(self.coords, other.coords))
        )

    def merged(self, other: "SiteSet") -> "SiteSet":
        """A set with the maps, extent and link of either of two equal sets, this one's first."""
        for key, value in list(other.cache.items()):
            # This set may derive from the other, whose cache then holds ours: a cycle.
            if key not in self.cache and not _holds(value, self.cache):
                # The other's index is what `cache_with` waits on, and that cache may hold ours.
                self.cache.setdefault(key, copy.copy(value) if key == "index" else value)
        extent, link = self.extent or other.extent, self.link or other.link
        return self if extent == self.extent and link is self.link else self.variant(extent, link)


def largest_extent(all_sites: Sequence[SiteSet]) -> Sizes | None:
    """The extent that holds every set's, if they all declare one."""
    extents = [sites.extent for sites in all_sites if sites.extent is not None]
    if len(extents) < len(all_sites):
        return None
    return tuple(map(max, zip(*extents, strict=True)))


def _holds(entry: Any, cache: Cache) -> bool:
    """Whether `entry` is `cache`, or has it nested at any depth."""
    if isinstance(entry, (Cache, weakref.WeakKeyDictionary)):
        return entry is cache or _holds(tuple(entry.values()), cache)
    return isinstance(entry, tuple) and any(_holds(item, cache) for item in entry)


def check_batch_indices(low: int, high: int, batch_size: int | None) -> None:
    if low < 0:
        raise ValueError(
            f"Batch indices must not be negative, got {low}. "
            "The columns of coords are (batch, x, y, z), or as many axes as there are."
        )
    check_batch_size(high + 1)
    if batch_size is not None and high >= batch_size:
        raise ValueError(
            f"Batch index {high} does not fit the declared batch size {batch_size}. "
            "Declare a larger one, or none."
        )
