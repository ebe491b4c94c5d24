"""The output sites of layers that change them."""

import itertools
import math
from dataclasses import dataclass

from ._checks import Triple, check_row_count
from ._keys import Box, SiteIndex, check_int32_range
from ._plan_ops import PlanArray, PlanOps
from ._window import Window

# Candidates per input held at once, which bounds memory under large kernels.
_CANDIDATES_PER_MERGE = 32


@dataclass(frozen=True)
class Covering:
    """The rule of strided convolution: every output whose window holds an input, sorted."""

    window: Window

    def extent(self, parent_extent: Triple) -> Triple:
        return self.window.output_extent(parent_extent)

    def coords(self, parent: SiteIndex, extent: Triple | None) -> PlanArray:
        ops = parent.ops
        box = self._output_box(parent, extent)
        if box is None:
            return ops.full((0, 4), 0, "int32")
        coords = ops.astype(parent.coords, "int64")
        axes = [
            _axis_candidates(ops, coords[:, column], box, column, *geometry)
            for column, geometry in enumerate(self.window.axes(), start=1)
        ]
        sample_keys = coords[:, 0] * box.pitches[0]
        pending: list[PlanArray] = []
        for (x, has_x), (y, has_y), (z, has_z) in itertools.product(*axes):
            if len(pending) > _CANDIDATES_PER_MERGE:
                pending = [ops.distinct_keys(ops.xp.concatenate(pending))]
            pending.append(ops.xp.where(has_x & has_y & has_z, sample_keys + x + y + z, -1))
        keys = ops.distinct_keys(ops.xp.concatenate(pending))
        check_row_count("The layer's output", len(keys))
        return box.coords(ops, keys)

    def _output_box(self, parent: SiteIndex, extent: Triple | None) -> Box | None:
        lows, highs = [], []
        for axis, (kernel, stride, padding, dilation) in enumerate(self.window.axes()):
            first = parent.box.lows[axis + 1] + padding
            low = -((dilation * (kernel - 1) - first) // stride)
            high = (first + parent.box.sizes[axis + 1] - 1) // stride
            if extent is not None:
                low, high = max(low, 0), min(high, extent[axis] - 1)
            if low > high or len(parent.keys) == 0:
                return None
            lows.append(low)
            highs.append(high)
        check_int32_range("Output coordinates", lows, highs, "Move the input nearer the origin.")
        return Box.spanning(parent.box.sizes[0], lows, highs)


# By the name that stored tensors carry, so a name never changes.
RULES = {"covering": Covering}


def _axis_candidates(
    ops: PlanOps,
    cells: PlanArray,
    box: Box,
    column: int,
    kernel: int,
    stride: int,
    padding: int,
    dilation: int,
) -> list[tuple[PlanArray, PlanArray]]:
    """The outputs along one axis that read each input, as (key term, exists) pairs."""
    # The taps that solve `output * stride + tap * dilation = cell + padding` recur with a period.
    common = math.gcd(stride, dilation)
    period = stride // common
    shifted = cells + padding
    reduced = shifted // common
    solvable = reduced * common == shifted
    first_tap = (reduced - reduced // period * period) * pow(dilation // common, -1, period)
    first_tap -= first_tap // period * period
    candidates = []
    for skipped in range(0, kernel, period):
        tap = first_tap + skipped
        output = (shifted - tap * dilation) // stride
        exists = solvable & (tap < kernel) & box.holds(column, output)
        candidates.append(((output - box.lows[column]) * box.pitches[column], exists))
    return candidates
