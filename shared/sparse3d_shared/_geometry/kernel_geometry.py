"""The geometry of a kernel: which input each tap of each output reads."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from .._core.checks import MAX_TAPS, Sizes, axes_of, checked_sizes
from .._core.plan_ops import PlanArray


class Reader(NamedTuple):
    """Along one axis, for every input: an output cell, its tap, and whether that reads it."""

    cells: PlanArray
    taps: PlanArray
    exists: PlanArray


@dataclass(frozen=True)
class KernelGeometry:
    """Tap k of output o reads input `o * stride - padding + k * dilation`, per axis.

    Taps are numbered with the last axis fastest, as in a weight of shape (C_out, *kernel, C_in).
    A cross has only the taps on the lines through the centre, in the same order. The constructors
    take the number of axes from `kernel_size`, and three if it is an int.
    """

    kernel: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes
    is_cross: bool = False

    @classmethod
    def submanifold(
        cls, kernel_size: Any, dilation: Any = 1, is_cross: bool = False
    ) -> "KernelGeometry":
        unpadded = cls.strided(kernel_size, 1, 0, dilation, is_cross)
        return replace(unpadded, padding=tuple(k // 2 * d for k, _, _, d in unpadded.axes()))

    @classmethod
    def strided(
        cls, kernel_size: Any, stride: Any, padding: Any, dilation: Any = 1, is_cross: bool = False
    ) -> "KernelGeometry":
        kernel = _checked_kernel(kernel_size, is_cross)
        axes = len(kernel)
        dilations = checked_sizes("dilation", dilation, axes)
        if padding is None:
            padding = [(size - 1) // 2 * step for size, step in zip(kernel, dilations, strict=True)]
        paddings = checked_sizes("padding", padding, axes, minimum=0)
        return cls(kernel, checked_sizes("stride", stride, axes), paddings, dilations, is_cross)

    @classmethod
    def minkowski(
        cls, kernel_size: Any, stride: Any, dilation: Any = 1, is_cross: bool = False
    ) -> "KernelGeometry":
        """Centred on odd axes, and starting at the output's own cell on even ones."""
        unpadded = cls.strided(kernel_size, stride, 0, dilation, is_cross)
        padding = [k // 2 * d if k % 2 else 0 for k, _, _, d in unpadded.axes()]
        return cls.strided(kernel_size, stride, padding, dilation, is_cross)

    @property
    def taps(self) -> int:
        return tap_count(self.kernel, self.is_cross)

    def positions(self) -> list[Sizes]:
        """Each tap's k along every axis."""
        if not self.is_cross:
            return list(itertools.product(*map(range, self.kernel)))
        centre = tuple(size // 2 for size in self.kernel)
        lines = (
            (*centre[:axis], k, *centre[axis + 1 :])
            for axis, size in enumerate(self.kernel)
            for k in range(size)
        )
        return sorted(set(lines))

    @property
    def run(self) -> int:
        """How many taps in a row read consecutive keys, so that one search serves them all."""
        return self.kernel[-1] if self.dilation[-1] == 1 and not self.is_cross else 1

    def arms(self) -> list["KernelGeometry"]:
        """A cross's lines, as box kernels. Their padding may be negative."""
        arms = []
        for along in range(len(self.kernel)):
            sizes = (
                (k, p) if axis == along else (1, p - k // 2 * d)
                for axis, (k, _, p, d) in enumerate(self.axes())
            )
            kernel, padding = zip(*sizes, strict=True)
            arms.append(KernelGeometry(kernel, self.stride, padding, self.dilation))
        return arms

    @property
    def is_centred(self) -> bool:
        """Whether tap k and tap `taps - 1 - k` are opposite offsets."""
        return all(s == 1 and 2 * p == (k - 1) * d for k, s, p, d in self.axes())

    @property
    def is_disjoint(self) -> bool:
        """Whether no input lies in the windows of two outputs."""
        return self.most_readers == 1

    @property
    def most_readers(self) -> int:
        """How many outputs' windows can hold one input."""
        in_box = math.prod(-(-k // (s // math.gcd(s, d))) for k, s, _, d in self.axes())
        return min(in_box, self.taps)

    def readers(self, axis: int, cells: PlanArray) -> list[Reader]:
        """The outputs that may read these int64 input cells."""
        kernel, stride, padding, dilation = self.axes()[axis]
        # The taps that solve `output * stride + tap * dilation = cell + padding` have a period.
        common = math.gcd(stride, dilation)
        period = stride // common
        shifted = cells + padding
        reduced = shifted // common
        solvable = reduced * common == shifted
        first_tap = (reduced - reduced // period * period) * pow(dilation // common, -1, period)
        first_tap -= first_tap // period * period
        return [
            Reader((shifted - tap * dilation) // stride, tap, solvable & (tap < kernel))
            for tap in (first_tap + skipped for skipped in range(0, kernel, period))
        ]

    def axes(self) -> list[tuple[int, int, int, int]]:
        """(kernel, stride, padding, dilation) along each axis."""
        return list(zip(self.kernel, self.stride, self.padding, self.dilation, strict=True))

    def output_extent(self, extent: Sizes) -> Sizes:
        """The shape that dense convolution gives; 0 where the kernel does not fit."""
        return tuple(
            max(0, (size + 2 * p - d * (k - 1) - 1) // s + 1)
            for size, (k, s, p, d) in zip(extent, self.axes(), strict=True)
        )


def tap_count(kernel: Sequence[int], is_cross: bool) -> int:
    return 1 + sum(kernel) - len(kernel) if is_cross else math.prod(kernel)


def _checked_kernel(kernel_size: Any, is_cross: bool) -> Sizes:
    kernel = checked_sizes("kernel_size", kernel_size, axes_of("kernel_size", kernel_size, 3))
    if is_cross and not all(size % 2 for size in kernel):
        raise ValueError(f"A cross needs a centre, so an odd kernel_size; got {kernel}.")
    if (taps := tap_count(kernel, is_cross)) > MAX_TAPS:
        raise ValueError(
            f"kernel_size {kernel} has {taps} taps; the limit is {MAX_TAPS}. "
            "Use dilation, or stack smaller kernels."
        )
    return kernel
