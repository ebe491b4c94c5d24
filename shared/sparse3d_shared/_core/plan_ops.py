"""The array operations that planners are written against, and their NumPy form."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

# A NumPy array, or a framework's tensor where planning runs on the device.
PlanArray = Any


class Survey(NamedTuple):
    """What one pass over (N, 1 + D) coordinates tells. A device answers it all in one wait."""

    lows: list[int]
    highs: list[int]
    is_ascending: bool | None  # Whether the rows strictly ascend; None if it did not look.


@dataclass(frozen=True)
class PlanOps:
    """Integer array operations on the host. A front end subclasses it to plan on a device.

    Beyond these methods a planner uses only operators, indexing, `reshape`, `tolist`, and the
    functions of `xp` that NumPy and PyTorch spell alike (`where`, `clip`, `stack`, ...).
    Instances that are equal hold their arrays in the same place.
    """

    @property
    def xp(self) -> Any:
        return np

    @property
    def chunk_rows(self) -> int:
        """How many rows a planner should work on at once."""
        return 1 << 15

    # A device may have a kernel for a whole planning step. These four give None where it has none.

    def fused_keys(self, box: Any, coords: PlanArray) -> PlanArray | None:
        return None

    def fused_coords(self, box: Any, keys: PlanArray) -> PlanArray | None:
        return None

    def fused_covering_keys(self, box: Any, coords: PlanArray, geometry: Any) -> PlanArray | None:
        return None

    def fused_transposed(self, entries: PlanArray, source_count: int) -> PlanArray | None:
        return None

    def adopt(self, array: PlanArray) -> PlanArray:
        """`array`, from wherever it was planned, as an array of this kind. May share memory."""
        return array if isinstance(array, np.ndarray) else array.cpu().numpy()

    def copy(self, array: PlanArray) -> PlanArray:
        return np.array(array, order="C")

    def astype(self, array: PlanArray, dtype: str) -> PlanArray:
        return array.astype(dtype, copy=False)

    def arange(self, count: int) -> PlanArray:
        return np.arange(count, dtype=np.int64)

    def full(self, shape: Sequence[int], value: int, dtype: str = "int64") -> PlanArray:
        return np.full(shape, value, dtype)

    def take(self, array: PlanArray, rows: PlanArray) -> PlanArray:
        """`array[rows]`. NumPy's indexing is several times slower on short rows."""
        return array.take(rows, axis=0)

    def equal(self, left: PlanArray, right: PlanArray) -> bool:
        # `np.array_equal` takes three more Python calls, on the path of every layer.
        return left.shape == right.shape and bool(np.logical_and.reduce(left == right, None))

    def nonzero(self, mask: PlanArray) -> PlanArray:
        return np.flatnonzero(mask)

    def bincount(self, values: PlanArray, length: int) -> PlanArray:
        return np.bincount(values, minlength=length)

    def searchsorted(self, ascending: PlanArray, queries: PlanArray) -> PlanArray:
        return np.searchsorted(ascending, queries)

    def column_bounds(self, rows: PlanArray) -> tuple[list[Any], list[Any]]:
        """Each column's least and greatest value, for one row or more."""
        # NumPy reduces a narrow array along its rows several times slower than a wide one.
        width, whole = rows.shape[1], len(rows) // 256 * 256
        if whole:
            wide = rows[:whole].reshape(-1, 256 * width)
            extremes = wide.min(0).reshape(-1, width), wide.max(0).reshape(-1, width)
            rows = np.concatenate([*extremes, rows[whole:]])
        return rows.min(0).tolist(), rows.max(0).tolist()

    def survey(self, coords: PlanArray) -> Survey:
        return Survey(*self.column_bounds(coords), None)

    def sort(self, keys: PlanArray, limit: int) -> tuple[PlanArray, PlanArray]:
        """Stable sort of int64 keys in [0, limit): the sorted keys and the row of each."""
        row_bits = len(keys).bit_length()
        if limit << row_bits >= 2**63:
            order = np.argsort(keys, kind="stable")
            return keys[order], order
        # Sorting values is vectorised and argsort is not, so the row rides in the low bits.
        tagged = keys << row_bits
        tagged |= self.arange(len(keys))
        tagged.sort()
        return tagged >> row_bits, tagged & ((1 << row_bits) - 1)

    def distinct_keys(self, keys: PlanArray) -> PlanArray:
        """The distinct non-negative keys, ascending."""
        kept = keys.compress(keys >= 0)  # Faster than indexing by an irregular mask.
        kept.sort()
        return kept.compress(run_starts(self, kept))


HOST = PlanOps()


def run_starts(ops: PlanOps, ascending: PlanArray) -> PlanArray:
    """A mask of the first element of each run of equal values."""
    starts = ops.full((len(ascending),), 1, "bool")
    starts[1:] = ascending[1:] != ascending[:-1]
    return starts


def inverse_permutation(ops: PlanOps, order: PlanArray) -> PlanArray:
    inverse = ops.full((len(order),), 0)
    inverse[order] = ops.arange(len(order))
    return inverse
