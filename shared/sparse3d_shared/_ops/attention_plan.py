"""Which rows attend to which, as a few padded batches of similar size."""

from dataclasses import dataclass, field

import numpy as np

from .._core.cache import Cache
from .._core.checks import Sizes
from .._core.plan_ops import HOST, PlanArray, PlanOps, run_starts
from .._geometry.keys import Box
from .._geometry.samples import Samples
from .._geometry.sites import SiteSet

# Longer groups are not padded: without a mask, the fastest fused kernels apply.
_MAX_PADDED_LENGTH = 1024
# Fused kernels put the batch on a grid axis that ends at 65,535.
_MAX_GROUPS_PER_BATCH = 1 << 15


@dataclass(frozen=True, eq=False)
class Groups:
    """A division of the rows. `order` lists them group by group; None if they are so already."""

    lengths: np.ndarray
    order: PlanArray | None = None
    ops: PlanOps = HOST
    sample_of_group: np.ndarray | None = None
    cache: Cache = field(default_factory=Cache)


def sample_groups(samples: Samples) -> Groups:
    return samples.cache.get_or_build(
        Groups, lambda: Groups(np.array(samples.lengths, np.int64), samples.order, samples.ops)
    )


def window_groups(sites: SiteSet, size: Sizes, shift: Sizes) -> Groups:
    """The non-empty windows `(coord + shift) // size`, sorted by (batch, *axes)."""
    ops, (lows, highs) = sites.ops, sites.bounds()

    def build() -> Groups:
        corners = [((np.array(each[1:]) + shift) // size).tolist() for each in (lows, highs)]
        box = Box.spanning(sites.batch_size, corners[0], corners[1])
        cells = ops.astype(sites.coords, "int64") + ops.adopt(np.array([0, *shift]))
        keys, order = ops.sort(box.keys(ops, cells // ops.adopt(np.array([1, *size]))), box.volume)
        starts = ops.nonzero(run_starts(ops, keys))
        firsts, first_keys = HOST.adopt(ops.xp.stack([starts, keys[starts]]))
        lengths = np.diff(firsts, append=len(keys))
        return Groups(lengths, order, ops, first_keys // max(box.pitches[0], 1))

    return sites.cache.get_or_build((Groups, size, shift), build)


@dataclass(frozen=True, eq=False)
class Batch:
    """Groups padded to one query length and one key length."""

    groups: int
    query_length: int
    key_length: int
    key_mask: PlanArray | None  # (groups, 1, 1, key_length); None where nothing is padded.


@dataclass(frozen=True, eq=False)
class AttentionPlan:
    """The rows of all batches, one after another. None stands for all rows in their own order."""

    batches: list[Batch]
    query_rows: PlanArray | None
    key_rows: PlanArray | None
    slot_of_query: PlanArray | None  # One past the last slot for a query with no keys.
    cache: Cache = field(default_factory=Cache)


def plan_attention(queries: Groups, keys: Groups) -> AttentionPlan:
    """Group n of `queries` attends to group n of `keys`."""
    if keys is queries:
        return queries.cache.get_or_build("self", lambda: _plan(queries, keys))
    if keys.order is not None:
        return _plan(queries, keys)
    # Only the latest: a new context may come with every step on the same sites.
    lengths, plan = queries.cache.get("cross", (None, None))
    if lengths is None or not np.array_equal(lengths, keys.lengths):
        plan = _plan(queries, keys)
        queries.cache["cross"] = keys.lengths, plan
    return plan


def _plan(queries: Groups, keys: Groups) -> AttentionPlan:
    members = _batch_members(queries.lengths, keys.lengths)
    query_rows, query_masks = _padded_rows(queries, members)
    key_rows, key_masks = (
        (query_rows, query_masks) if keys is queries else _padded_rows(keys, members)
    )
    batches = []
    for chosen, mask in zip(members, key_masks, strict=True):
        lengths = keys.lengths[chosen]
        key_mask = None if lengths.min() == lengths.max() else mask[:, None, None, :]
        batches.append(
            Batch(len(chosen), int(queries.lengths[chosen].max()), mask.shape[1], key_mask)
        )
    slot_of_query = None
    if query_rows is not None:
        ops, count = queries.ops, int(queries.lengths.sum())
        real = ops.xp.concatenate([mask.reshape(-1) for mask in query_masks])
        slots = ops.full((count + 1,), len(query_rows))
        slots[ops.xp.where(real, query_rows, count)] = ops.arange(len(query_rows))
        slot_of_query = slots[:-1]
    return AttentionPlan(batches, query_rows, key_rows, slot_of_query)


def _batch_members(query_lengths: np.ndarray, key_lengths: np.ndarray) -> list[np.ndarray]:
    active = np.flatnonzero((query_lengths > 0) & (key_lengths > 0))
    if len(active) == 0:
        return []
    classes = _size_class(query_lengths[active]) << 32 | _size_class(key_lengths[active])
    order = np.argsort(classes, kind="stable")
    runs = np.split(active[order], np.flatnonzero(np.diff(classes[order])) + 1)
    return [
        run[start : start + _MAX_GROUPS_PER_BATCH]
        for run in sorted(runs, key=lambda run: run[0])
        for start in range(0, len(run), _MAX_GROUPS_PER_BATCH)
    ]


def _size_class(lengths: np.ndarray) -> np.ndarray:
    """Rounded up to three significant bits, so that padding adds a quarter at most."""
    step = 1 << np.maximum(np.frexp(lengths)[1].astype(np.int64) - 3, 0)
    return np.where(lengths > _MAX_PADDED_LENGTH, lengths, -(-lengths // step) * step)


def _padded_rows(
    groups: Groups, members: list[np.ndarray]
) -> tuple[PlanArray | None, list[PlanArray]]:
    """Every batch's rows, each group padded with its first, and each batch's mask of real ones."""
    ops, lengths = groups.ops, groups.lengths
    starts, parts, masks = np.cumsum(lengths) - lengths, [], []
    for chosen in members:
        slots = ops.arange(int(lengths[chosen].max()))[None, :]
        masks.append(slots < ops.adopt(lengths[chosen])[:, None])
        parts.append((ops.adopt(starts[chosen])[:, None] + slots * masks[-1]).reshape(-1))
    if not members:
        return None, masks
    used = np.concatenate(members)
    in_order = np.array_equal(used, np.flatnonzero(lengths)) and groups.order is None
    if in_order and sum(map(len, parts)) == lengths.sum():
        return None, masks
    rows = ops.xp.concatenate(parts)
    return rows if groups.order is None else groups.order[rows], masks
