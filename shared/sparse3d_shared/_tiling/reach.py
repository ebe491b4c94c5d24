"""Which input voxels a box of outputs depends on, from the steps that a model took."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

# For each axis of the input, a voxel's size in input voxels; None once the axis is collapsed.
Grid = tuple[Fraction | None, ...]
# The first and the last cell.
Span = tuple[int, int]
# A span for each column of the input's coords, the batch's first.
Region = tuple[Span, ...]

EVERYWHERE: Span = (-(2**62), 2**62)


class Kernel(NamedTuple):
    """Along one axis, coarse cell o meets the fine cells `o * stride + first` to `+ last`."""

    first: int
    last: int
    stride: int
    refines: bool  # Whether the fine cells are the outputs.

    def read_by(self, low: int, high: int) -> Span:
        first, last, stride, refines = self
        if not refines:
            return low * stride + first, high * stride + last
        # Under a kernel narrower than its stride, the cell in a gap still has a parent.
        return (
            min(-((last - low) // stride), (low - first) // stride),
            max(-((last - high) // stride), (high - first) // stride),
        )


class Window(NamedTuple):
    """Along one axis, cells with the same `(cell + shift) // size` read each other."""

    size: int
    shift: int

    def read_by(self, low: int, high: int) -> Span:
        size, shift = self
        return low - (low + shift) % size, high + size - 1 - (high + shift) % size


class Step(NamedTuple):
    """One operation. An axis that it reads in full, or that is gone, has no reader."""

    source: Grid
    target: Grid
    readers: tuple[Kernel | Window | None, ...]


@dataclass(frozen=True)
class Reach:
    """A model's receptive field, or the `halo` that its user gave instead.

    Array code may combine any tensors on one grid unseen, so each step is taken to read all that
    came before it on its grid. That is exact for a chain with skips; parallel branches add up.
    """

    steps: Sequence[Step]
    outputs: Sequence[Grid]
    halo: Sequence[int] | None = None

    def alignment(self, axis: int) -> int | None:
        """What a cut should be a multiple of, or None where an output lacks the axis."""
        if any(grid[axis] is None for grid in self.outputs):
            return None
        units = [step.target[axis] for step in self.steps]
        return math.lcm(*(unit.numerator for unit in units if unit is not None))

    def needed(self, core: Region) -> Region:
        """The inputs of the outputs that lie in `core`, and of those on its seams."""
        return core[0], *(self.needed_along(axis, span) for axis, span in enumerate(core[1:]))

    def needed_along(self, axis: int, core: Span) -> Span:
        if core == EVERYWHERE:
            return core
        if self.halo is not None:
            return core[0] - self.halo[axis], core[1] + self.halo[axis]
        numbers, backwards = self._numbered
        needs = {numbers[grid]: _cells(core, grid[axis], with_seam=True) for grid in self.outputs}
        for source, target, readers in backwards:
            if target in needs:
                reader = readers[axis]
                low, high = EVERYWHERE if reader is None else reader.read_by(*needs[target])
                earlier = needs.get(source, (low, high))
                needs[source] = min(low, earlier[0]), max(high, earlier[1])
        return needs[0]

    @functools.cached_property
    def _numbered(self) -> tuple[dict[Grid, int], list[tuple[int, int, tuple[Any, ...]]]]:
        """A number for each grid, since fractions hash slowly, and the steps from last to first."""
        first: Grid = (Fraction(1),) * len(self.outputs[0])
        grids = dict.fromkeys([first, *(step.target for step in self.steps)])
        numbers = {grid: number for number, grid in enumerate(grids)}
        return numbers, [(numbers[a], numbers[b], readers) for a, b, readers in self.steps[::-1]]


def on_grid(core: Region, grid: Grid, with_seam: bool = False) -> Region:
    """The cells of `grid` whose low corner lies in `core`.

    The seam is the next layer of cells on each high side, which a neighbouring core owns.
    """
    spans = zip(core[1:], grid, strict=True)
    return core[0], *(_cells(span, unit, with_seam) for span, unit in spans if unit is not None)


def _cells(core: Span, unit: Fraction | None, with_seam: bool) -> Span:
    if unit is None:
        return EVERYWHERE
    return math.ceil(core[0] / unit), math.ceil((core[1] + 1) / unit) - 1 + with_seam


def inside(coords: np.ndarray, region: Region) -> np.ndarray:
    """A mask of the (N, 1 + D) int32 rows that lie in `region`."""
    mask, limits = np.ones(len(coords), bool), np.iinfo(np.int32)
    for column, (low, high) in zip(coords.T, region, strict=True):
        if low > limits.max or high < limits.min:
            return ~np.ones(len(coords), bool)
        if low > limits.min:
            mask &= column >= low
        if high < limits.max:
            mask &= column <= high
    return mask
