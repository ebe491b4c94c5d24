"""How rows divide into samples."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._core.cache import Cache
from .._core.checks import check_batch_size, checked_int
from .._core.plan_ops import HOST, PlanArray, PlanOps, inverse_permutation

# Up to this many runs of equally long samples are worked on where they lie, with no copy.
_MOST_RUNS = 8
_ROW_REMEDY = (
    "To keep some rows of a sparse tensor, use sparse_prune(x, mask), or mlx_sparse_prune in MLX."
)


class Samples:
    """Each sample's row count and, for rows not grouped by sample, the order that groups them."""

    def __init__(
        self, lengths: Sequence[int], order: PlanArray | None = None, ops: PlanOps = HOST
    ) -> None:
        check_batch_size(len(lengths))
        self.lengths = list(lengths)
        self.offsets = [0, *itertools.accumulate(self.lengths)]
        self.order = order
        self.ops = ops
        self.cache = Cache()

    @classmethod
    def from_batch_column(cls, ops: PlanOps, batch: PlanArray, batch_size: int) -> "Samples":
        lengths = ops.bincount(batch, batch_size).tolist()
        if bool((batch[1:] >= batch[:-1]).all()):
            return cls(lengths, None, ops)
        return cls(lengths, ops.sort(ops.astype(batch, "int64"), batch_size)[1], ops)

    @classmethod
    def from_layout(cls, layout: Sequence[Any], rows: int) -> "Samples":
        lengths, end = [], 0
        for part in layout:
            if not isinstance(part, slice):
                raise TypeError(
                    f"layout must be a list of slices, got {part!r} in it. "
                    "layout_from_seqlen makes one from lengths."
                )
            start = 0 if part.start is None else checked_int("A start in layout", part.start, 0)
            stop = rows if part.stop is None else checked_int("A stop in layout", part.stop, 0)
            if start != end or stop < start or part.step not in (None, 1):
                raise ValueError(
                    f"layout must cover the rows in order, but {part} follows row {end}. "
                    "Make it with layout_from_seqlen."
                )
            lengths.append(stop - start)
            end = stop
        if end != rows:
            raise ValueError(f"layout covers {end} rows, but feats has {rows}. They must agree.")
        return cls(lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def require_grouped(self, purpose: str) -> None:
        if self.order is not None:
            raise ValueError(
                f"{purpose} needs rows grouped by sample, but the batch column of coords is not "
                "ascending. x[:] returns the same tensor with its rows grouped."
            )

    def rows_of(self, chosen: Sequence[int]) -> PlanArray:
        """The rows of the chosen samples, one sample after another."""
        offsets, picks = np.asarray(self.offsets), np.asarray(chosen, np.int64)
        lengths = offsets[picks + 1] - offsets[picks]
        shifts = offsets[picks] - (np.cumsum(lengths) - lengths)
        rows = self.ops.adopt(np.arange(lengths.sum()) + np.repeat(shifts, lengths))
        return rows if self.order is None else self.order[rows]


@dataclass(frozen=True, eq=False)
class Stacks:
    """Samples of similar lengths, stacked so that one operation serves a whole stack.

    The stacks' slots lie one after another. An array is None where it would change nothing.
    """

    shapes: list[tuple[int, int]]  # The samples in each stack, and the slots of each.
    row_of_slot: PlanArray | None = None  # Padding repeats its sample's rows.
    slot_of_row: PlanArray | None = None
    is_real: PlanArray | None = None
    sample_of_place: np.ndarray | None = None
    place_of_sample: np.ndarray | None = None


def stacks_of(samples: Samples) -> Stacks:
    return samples.cache.get_or_build(Stacks, lambda: _stack(samples))


def _stack(samples: Samples) -> Stacks:
    ops, order, lengths = samples.ops, samples.order, np.array(samples.lengths, np.int64)
    firsts = np.flatnonzero(np.diff(lengths, prepend=-1))
    if len(firsts) <= _MOST_RUNS:
        counts = np.diff(firsts, append=len(lengths))
        shapes = list(zip(counts.tolist(), lengths[firsts].tolist(), strict=True)) or [(0, 0)]
        return Stacks(shapes, order, None if order is None else inverse_permutation(ops, order))

    # A stack for each power of two, so that padding at most doubles the rows.
    powers = np.frexp(lengths)[1]
    members = np.argsort(powers, kind="stable")
    firsts = np.flatnonzero(np.diff(powers[members], prepend=-1))
    counts, widths = (
        np.diff(firsts, append=len(lengths)),
        np.maximum.reduceat(lengths[members], firsts),
    )
    padded = np.repeat(widths, counts)
    owners = np.repeat(members, padded)
    steps = np.arange(len(owners)) - np.repeat(np.cumsum(padded) - padded, padded)
    is_real = ops.adopt(steps < lengths[owners])
    rows = ops.adopt(np.array(samples.offsets)[owners] + steps % lengths[owners])
    rows = rows if order is None else order[rows]
    slots = ops.full((samples.offsets[-1],), 0)
    slots[rows[is_real]] = ops.nonzero(is_real)
    shapes = list(zip(counts.tolist(), widths.tolist(), strict=True))
    return Stacks(shapes, rows, slots, is_real, members, inverse_permutation(HOST, members))


def layout_from_lengths(lengths: Any) -> list[slice]:
    lengths = lengths.tolist() if hasattr(lengths, "tolist") else lengths
    ends = itertools.accumulate(checked_int("Each length", length, 0) for length in lengths)
    return [slice(start, stop) for start, stop in itertools.pairwise([0, *ends])]


def sample_of_rows(lengths: Sequence[int]) -> np.ndarray:
    """Each row's sample, for grouped rows."""
    return np.repeat(np.arange(len(lengths), dtype=np.int64), np.asarray(lengths, np.int64))


def chosen_samples(index: Any, batch_size: int) -> list[int]:
    """The samples that `x[index]` selects."""
    if isinstance(index, slice):
        return list(range(batch_size)[index])
    if hasattr(index, "feats"):
        raise TypeError(f"x[index] selects samples, but got a tensor of rows. {_ROW_REMEDY}")
    picks = np.asarray(index.tolist() if hasattr(index, "tolist") else index)
    if (
        isinstance(index, (tuple, bool))
        or picks.ndim > 1
        or (picks.size and picks.dtype.kind not in "biu")
    ):
        raise TypeError(
            "Samples are selected by an int, a slice, a list of ints or a mask; "
            f"got {index!r}. To select channels, index x.feats. {_ROW_REMEDY}"
        )
    if picks.dtype.kind == "b":
        if picks.shape != (batch_size,):
            raise ValueError(
                f"A mask needs one entry per sample, shape ({batch_size},); got {picks.shape}. "
                f"{_ROW_REMEDY}"
            )
        return np.flatnonzero(picks).tolist()
    chosen = picks.reshape(-1).tolist()
    for sample in chosen:
        if not -batch_size <= sample < batch_size:
            raise IndexError(f"Sample {sample} is out of range for a batch of {batch_size}.")
    return [sample % batch_size for sample in chosen]
