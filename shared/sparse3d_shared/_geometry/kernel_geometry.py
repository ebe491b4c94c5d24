"""The geometry of a kernel: which input each tap of each output reads."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._core.checks import MAX_TAPS, Triple, checked_triple
from .._core.plan_ops import PlanArray

UNIT: Triple = (1, 1, 1)


class Reader(NamedTuple):
    """Along one axis, for every input: an output cell, its tap, and whether that reads it."""

    cells: PlanArray
    taps: PlanArray
    exists: PlanArray


@dataclass(frozen=True)
class KernelGeometry:
    """Tap k of output o reads input `o * stride - padding + k * dilation`, per axis.

    Taps are numbered with z fastest, as in a weight of shape (C_out, Kx, Ky, Kz, C_in).
    """

    kernel: Triple
    stride: Triple
    padding: Triple
    dilation: Triple

    @classmethod
    def submanifold(cls, kernel_size: Any, dilation: Any = 1) -> "KernelGeometry":
        kernel, dilations = _checked_kernel(kernel_size), checked_triple("dilation", dilation)
        x, y, z = (size // 2 * step for size, step in zip(kernel, dilations, strict=True))
        return cls(kernel, UNIT, (x, y, z), dilations)

    @classmethod
    def strided(
        cls, kernel_size: Any, stride: Any, padding: Any, dilation: Any = 1
    ) -> "KernelGeometry":
        kernel, dilations = _checked_kernel(kernel_size), checked_triple("dilation", dilation)
        if padding is None:
            padding = [(size - 1) // 2 * step for size, step in zip(kernel, dilations, strict=True)]
        paddings = checked_triple("padding", padding, minimum=0)
        return cls(kernel, checked_triple("stride", stride), paddings, dilations)

    @classmethod
    def minkowski(cls, kernel_size: Any, stride: Any, dilation: Any = 1) -> "KernelGeometry":
        """Centred on odd axes, and starting at the output's own cell on even ones."""
        unpadded = cls.strided(kernel_size, stride, 0, dilation)
        padding = [k // 2 * d if k % 2 else 0 for k, _, _, d in unpadded.axes()]
        return cls.strided(kernel_size, stride, padding, dilation)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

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
        return math.prod(-(-k // (s // math.gcd(s, d))) for k, s, _, d in self.axes())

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
        """(kernel, stride, padding, dilation) along x, y and z."""
        return list(zip(self.kernel, self.stride, self.padding, self.dilation, strict=True))

    def output_extent(self, extent: Triple) -> Triple:
        """The shape that dense convolution gives; 0 where the kernel does not fit."""
        x, y, z = (
            max(0, (size + 2 * p - d * (k - 1) - 1) // s + 1)
            for size, (k, s, p, d) in zip(extent, self.axes(), strict=True)
        )
        return x, y, z


def _checked_kernel(kernel_size: Any) -> Triple:
    kernel = checked_triple("kernel_size", kernel_size)
    if math.prod(kernel) > MAX_TAPS:
        raise ValueError(
            f"kernel_size {kernel} has {math.prod(kernel)} taps; the limit is {MAX_TAPS}. "
            "Use dilation, or stack smaller kernels."
        )
    return kernel
