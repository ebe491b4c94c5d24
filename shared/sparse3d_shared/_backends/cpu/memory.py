"""Host memory for kernels."""

from typing import Any

import numpy as np

CACHE_LINE = 64


def aligned_empty(size: int, dtype: Any) -> np.ndarray:
    """An array that starts on a cache line, so that no vector load straddles two."""
    length = size * np.dtype(dtype).itemsize
    raw = np.empty(length + CACHE_LINE, np.uint8)
    start = -raw.__array_interface__["data"][0] % CACHE_LINE
    return raw[start : start + length].view(dtype)


def odd_multiple(size: int, line: int) -> int:
    """`size` rounded up to an odd number of lines, each of `line` elements.

    Rows of such a length spread over the cache's sets, where a power of two would share a few.
    """
    return (-(-size // line) | 1) * line
