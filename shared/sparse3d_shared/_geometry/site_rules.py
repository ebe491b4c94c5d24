"""The output sites of layers that change them."""

import itertools
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, ClassVar

from .._core.checks import MAX_ROWS, MAX_TABLE_ENTRIES, Sizes, check_row_count
from .._core.plan_ops import PlanArray
from .kernel_geometry import KernelGeometry
from .keys import Box, SiteIndex, check_int32_range

# Candidates per input held at once, which bounds memory under large kernels.
_CANDIDATES_PER_MERGE = 32

# Along one axis, for every input: an output cell, and whether the input leads to it.
_Candidates = list[tuple[PlanArray, PlanArray | bool]]


@dataclass(frozen=True)
class SiteRule(ABC):
    """How a layer makes its sorted output sites from its input's, axis by axis."""

    geometry: KernelGeometry
    refines: ClassVar[bool] = False  # Whether the kernel reads the outputs from the inputs.

    @property
    def scaling(self) -> tuple[Fraction, ...]:
        """An output voxel's size over an input voxel's."""
        return tuple(Fraction(step) ** (-1 if self.refines else 1) for step in self.geometry.stride)

    @abstractmethod
    def extent(self, parent_extent: Sizes) -> Sizes:
        """The extent that the output declares."""

    @abstractmethod
    def _span(self, axis: int, low: int, high: int) -> tuple[int, int]:
        """The least and greatest output of the inputs from `low` to `high`."""

    @abstractmethod
    def _candidates(self, axis: int, cells: PlanArray) -> _Candidates: ...

    def output_index(self, parent: SiteIndex, extent: Sizes | None) -> SiteIndex:
        """The output sites, in a box that holds them but may have room to spare."""
        ops = parent.ops
        try:
            box = self._output_box(parent, extent)
        except ValueError:  # Perhaps only the parent's spare room is out of range.
            lows, highs = ops.column_bounds(parent.coords)
            tight = Box.spanning(parent.box.sizes[0], lows[1:], highs[1:])
            box = self._output_box(replace(parent, box=tight), extent)
        if box is None:
            axes = len(self.geometry.kernel)
            box = Box.spanning(parent.box.sizes[0], [0] * axes, [-1] * axes)
            return SiteIndex(ops, ops.full((0, 1 + axes), 0, "int32"), box, ops.arange(0), None)
        first, *others = [part._keys(parent, box) for part in self._parts()]
        keys = ops.distinct_keys(ops.xp.concatenate([first, *others])) if others else first
        self._check_count(len(keys))
        return SiteIndex(ops, box.coords(ops, keys), box, keys, None)

    def _parts(self) -> list["SiteRule"]:
        """Rules with box kernels, whose outputs together are this one's."""
        if not self.geometry.is_cross:
            return [self]
        return [replace(self, geometry=arm) for arm in self.geometry.arms()]

    def _check_count(self, rows: int) -> None:
        """Refuse an output of which so many rows are known."""
        check_row_count("The layer's output", rows)

    def _keys(self, parent: SiteIndex, box: Box) -> PlanArray:
        ops = parent.ops
        dtype = "int32" if box.volume < 2**30 else "int64"  # Narrow keys sort twice as fast.
        *leading, last = (self._key_terms(parent, box, n, dtype) for n in range(1, len(box.sizes)))
        sample_keys = ops.astype(parent.coords[:, 0], dtype) * box.pitches[0]
        pending: list[PlanArray] = []
        room = _CANDIDATES_PER_MERGE
        for terms in itertools.product(*leading):
            line_keys = sample_keys
            for axis, term in enumerate(terms):
                line_keys = line_keys + term
                if axis:  # A third absent term could overflow.
                    line_keys = ops.xp.clip(line_keys, -box.volume, box.volume)
            for term in last:
                if len(pending) > room:
                    pending = [ops.distinct_keys(ops.xp.concatenate(pending))]
                    self._check_count(len(pending[0]))
                    # As many new keys as known ones, or the known would be sorted too often.
                    room = max(room, len(pending[0]) // len(sample_keys))
                pending.append(line_keys + term)
        return ops.astype(ops.distinct_keys(ops.xp.concatenate(pending)), "int64")

    def _key_terms(self, parent: SiteIndex, box: Box, column: int, dtype: str) -> list[PlanArray]:
        """Each candidate's part in the key of every input. An absent one makes the key negative."""
        ops, low, size = parent.ops, parent.box.lows[column], parent.box.sizes[column]
        inputs = ops.astype(parent.coords[:, column], "int64")
        # An axis usually has far fewer cells than there are sites.
        is_tabulated = size < len(inputs)
        terms = []
        for cells, exists in self._candidates(
            column - 1, ops.arange(size) + low if is_tabulated else inputs
        ):
            term = (cells - box.lows[column]) * box.pitches[column]
            term = ops.xp.where(box.holds(column, cells) & exists, term, -box.volume)
            terms.append(ops.astype(term, dtype))
        return [ops.take(term, inputs - low) for term in terms] if is_tabulated else terms

    def _output_box(self, parent: SiteIndex, extent: Sizes | None) -> Box | None:
        lows, highs = [], []
        for axis in range(len(self.geometry.kernel)):
            first = parent.box.lows[axis + 1]
            low, high = self._span(axis, first, first + parent.box.sizes[axis + 1] - 1)
            if extent is not None:
                low, high = max(low, 0), min(high, extent[axis] - 1)
            if low > high or len(parent.keys) == 0:
                return None
            lows.append(low)
            highs.append(high)
        check_int32_range("Output coordinates", lows, highs, "Move the input nearer the origin.")
        return Box.spanning(parent.box.sizes[0], lows, highs)


@dataclass(frozen=True)
class Covering(SiteRule):
    """The rule of strided convolution: every output whose window holds an input."""

    def extent(self, parent_extent: Sizes) -> Sizes:
        return self.geometry.output_extent(parent_extent)

    def _keys(self, parent: SiteIndex, box: Box) -> PlanArray:
        keys = parent.ops.fused_covering_keys(box, parent.coords, self.geometry)
        return super()._keys(parent, box) if keys is None else keys

    def _span(self, axis: int, low: int, high: int) -> tuple[int, int]:
        kernel, stride, padding, dilation = self.geometry.axes()[axis]
        return -((dilation * (kernel - 1) - low - padding) // stride), (high + padding) // stride

    def _candidates(self, axis: int, cells: PlanArray) -> _Candidates:
        return [(reader.cells, reader.exists) for reader in self.geometry.readers(axis, cells)]


@dataclass(frozen=True)
class Flooring(SiteRule):
    """MinkowskiEngine's rule: `floor(input / stride)`, whatever the kernel."""

    def extent(self, parent_extent: Sizes) -> Sizes:
        steps = self.geometry.stride
        return tuple(-(-n // step) for n, step in zip(parent_extent, steps, strict=True))

    def _parts(self) -> list[SiteRule]:
        return [self]

    def _span(self, axis: int, low: int, high: int) -> tuple[int, int]:
        return low // self.geometry.stride[axis], high // self.geometry.stride[axis]

    def _candidates(self, axis: int, cells: PlanArray) -> _Candidates:
        return [(cells // self.geometry.stride[axis], True)]


@dataclass(frozen=True)
class Downsampling(Flooring):
    """The link that `SparseUpsample` follows."""


@dataclass(frozen=True)
class SpaceToChannel(Flooring):
    """The link that `SparseChannel2Spatial` follows."""


@dataclass(frozen=True)
class Spreading(SiteRule):
    """The rule of transposed convolution: every cell in the window of an input."""

    output_padding: Sizes | None = None  # Cells added to the far end of the extent.
    refines: ClassVar[bool] = True

    def extent(self, parent_extent: Sizes) -> Sizes:
        added = self.output_padding or (0,) * len(parent_extent)
        axes = zip(parent_extent, self.geometry.axes(), added, strict=True)
        return tuple(
            max(0, (size - 1) * s - 2 * p + d * (k - 1) + 1 + more) if size else 0
            for size, (k, s, p, d), more in axes
        )

    def _keys(self, parent: SiteIndex, box: Box) -> PlanArray:
        # Taps that differ modulo the stride never meet, so too many rows show before any is made.
        apart = [min(k, s // math.gcd(s, d)) for k, s, _, d in self.geometry.axes()]
        if len(parent.keys) * math.prod(apart) > MAX_ROWS:
            rows: Any = 1
            for axis, taps in enumerate(apart):
                inputs = parent.ops.astype(parent.coords[:, axis + 1], "int64")
                outputs = self._candidates(axis, inputs)[:taps]
                rows = rows * sum(box.holds(axis + 1, cells) for cells, _ in outputs)
            check_row_count("The layer's output", int(rows.sum()))
        return super()._keys(parent, box)

    def _check_count(self, rows: int) -> None:
        super()._check_count(rows)
        taps = self.geometry.taps
        if rows * taps > MAX_TABLE_ENTRIES and not self.geometry.is_disjoint:
            raise ValueError(
                f"The layer's output has {rows} rows or more, of {taps} overlapping taps each; the "
                "limit is 2^33 in all. Use a smaller kernel, or one no larger than the stride."
            )

    def _span(self, axis: int, low: int, high: int) -> tuple[int, int]:
        kernel, stride, padding, dilation = self.geometry.axes()[axis]
        return low * stride - padding, high * stride - padding + dilation * (kernel - 1)

    def _candidates(self, axis: int, cells: PlanArray) -> _Candidates:
        kernel, stride, padding, dilation = self.geometry.axes()[axis]
        return [(cells * stride - padding + tap * dilation, True) for tap in range(kernel)]


# By the name that stored tensors carry, so a name never changes.
RULES: dict[str, type[SiteRule]] = {
    "covering": Covering,
    "flooring": Flooring,
    "downsampling": Downsampling,
    "folding": SpaceToChannel,
    "spreading": Spreading,
}
