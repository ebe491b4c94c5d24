"""Coordinates as int64 keys, and finding rows by coordinate."""

import math
from dataclasses import dataclass

from .._core.checks import INT32_MAX, INT32_MIN, MAX_KEYS
from .._core.plan_ops import PlanArray, PlanOps


@dataclass(frozen=True)
class Box:
    """A box of (batch, *axes) cells. A cell's key is its rank in that order."""

    lows: tuple[int, ...]
    sizes: tuple[int, ...]

    def __post_init__(self) -> None:
        if self.volume >= MAX_KEYS:
            raise ValueError(
                f"coords span {self.sizes[0]} samples of {self.sizes[1:]} cells, {self.volume} in "
                "all; batch size times bounding-box volume must stay under 2^62. Move the samples "
                "to a common origin, drop outliers or use larger voxels."
            )

    @classmethod
    def spanning(cls, batch_size: int, lows: list[int], highs: list[int]) -> "Box":
        """Every sample's cells from `lows` to `highs`, both included."""
        sizes = (high - low + 1 for low, high in zip(lows, highs, strict=True))
        return cls((0, *lows), (batch_size, *sizes))

    @property
    def volume(self) -> int:
        return math.prod(self.sizes)

    @property
    def pitches(self) -> tuple[int, ...]:
        """The key's step along each column."""
        return tuple(math.prod(self.sizes[column + 1 :]) for column in range(len(self.sizes)))

    def keys(self, ops: PlanOps, coords: PlanArray) -> PlanArray:
        """The keys of (N, 1 + D) coordinates; meaningless for those outside the box."""
        if (keys := ops.fused_keys(self, coords)) is not None:
            return keys
        if len(coords) > ops.chunk_rows:  # Several passes over each piece, while it is in cache.
            starts = range(0, len(coords), ops.chunk_rows)
            return ops.xp.concatenate([self.keys(ops, coords[n : n + starts.step]) for n in starts])
        keys = ops.astype(coords[:, 0], "int64") * self.sizes[1]
        last = len(self.sizes) - 1
        for column in range(1, last + 1):
            keys += coords[:, column]
            keys -= self.lows[column]
            if column < last:
                keys *= self.sizes[column + 1]
        return keys

    def coords(self, ops: PlanOps, keys: PlanArray) -> PlanArray:
        if (coords := ops.fused_coords(self, keys)) is not None:
            return coords
        coords = ops.full((len(keys), len(self.sizes)), 0, "int32")
        for column in range(len(self.sizes) - 1, 0, -1):
            rest = keys // self.sizes[column]
            coords[:, column] = keys - rest * self.sizes[column] + self.lows[column]
            keys = rest
        coords[:, 0] = keys
        return coords

    def holds(self, column: int, values: PlanArray) -> PlanArray:
        return (values >= self.lows[column]) & (values < self.lows[column] + self.sizes[column])


@dataclass(frozen=True, eq=False)
class SiteIndex:
    """Distinct coordinates in key order."""

    ops: PlanOps
    coords: PlanArray
    box: Box
    keys: PlanArray
    order: PlanArray | None  # The int32 row of each key; None if the rows are sorted already.

    @classmethod
    def build(
        cls, ops: PlanOps, coords: PlanArray, box: Box, is_ascending: bool | None
    ) -> "SiteIndex":
        keys = box.keys(ops, coords)
        if bool((keys[1:] > keys[:-1]).all()) if is_ascending is None else is_ascending:
            return cls(ops, coords, box, keys, None)
        keys, order = ops.sort(keys, box.volume)
        repeats = keys[1:] == keys[:-1]
        if bool(repeats.any()):
            first = int(ops.nonzero(repeats)[0])
            row, twin = order[first : first + 2].tolist()
            raise ValueError(
                f"coords must be distinct, but rows {row} and {twin} are both "
                f"{tuple(coords[row].tolist())}. Merge them first with merge_duplicates(feats, "
                "coords), or mlx_merge_duplicates in MLX."
            )
        return cls(ops, coords, box, keys, ops.astype(order, "int32"))

    def match(self, ranks: PlanArray, keys: PlanArray) -> tuple[PlanArray, PlanArray]:
        """Whether each key is the one at its rank, and the row at that rank."""
        ranks = self.ops.xp.clip(ranks, 0, len(self.keys) - 1)
        return self.keys[ranks] == keys, ranks if self.order is None else self.order[ranks]

    def lookup(self, queries: PlanArray) -> PlanArray:
        """The int64 row of each (batch, *axes) query, or -1."""
        ops = self.ops
        if len(self.keys) == 0:
            return ops.full((len(queries),), -1)
        queries = ops.astype(queries, "int64")
        keys = self.box.keys(ops, queries)
        found, rows = self.match(ops.searchsorted(self.keys, keys), keys)
        for column in range(len(self.box.sizes)):
            found &= self.box.holds(column, queries[:, column])
        return ops.astype(ops.xp.where(found, rows, -1), "int64")


def check_int32_range(name: str, lows: list[int], highs: list[int], remedy: str) -> None:
    if min(lows) < INT32_MIN or max(highs) > INT32_MAX:
        worst = min(lows) if min(lows) < INT32_MIN else max(highs)
        raise ValueError(f"{name} must fit in int32, but reach {worst}. {remedy}")
