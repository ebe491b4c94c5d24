"""What the planning kernels share: blocks of items, and sites of any number of axes.

Kernels take a scalar for each of the axes (w, x, y, z). Sites with fewer have the last ones, and
the code for the others is compiled out.
"""

from collections.abc import Iterable

import triton
import triton.language as tl

from sparse3d_shared._core.checks import MAX_AXES

BLOCK_ITEMS = 256


def padded(values: Iterable[int], filler: int = 1) -> tuple[int, ...]:
    return ((filler,) * MAX_AXES + tuple(values))[-MAX_AXES:]


@triton.jit
def block_items(BLOCK: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def load_column(sites: tl.tensor, column: tl.constexpr, live: tl.tensor) -> tl.tensor:
    return tl.load(sites + column, live, 0).to(tl.int64)
