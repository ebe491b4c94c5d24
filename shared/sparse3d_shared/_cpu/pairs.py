"""Turning a column of a table into the list of its present pairs."""

import numba
import numpy as np


@numba.njit(forceinline=True)
def collect_pairs(
    table: np.ndarray,
    taps: int,
    tap: int,
    first_row: int,
    rows: int,
    sources: np.ndarray,
    source_pitch: int,
    targets: np.ndarray,
    target_pitch: int,
) -> int:
    """Write the element offsets of each pair's rows, the targets' from `first_row`; count them."""
    # Unsigned indices spare Numba's test for negative ones, and no branch is there to mispredict.
    count = np.uint64(0)
    entry = first_row * taps + tap
    for row in range(rows):
        source = table[np.uint64(entry + row * taps)]
        sources[count] = source * source_pitch
        targets[count] = row * target_pitch
        count += np.uint64(source >= 0)
    return np.int64(count)  # type: ignore[return-value]
