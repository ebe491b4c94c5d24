"""Batch and layer norm on a framework's arrays: the kernels' passes, and the factors between."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._core.framework import Array
from .backend import CpuBackend, precision_of
from .norm_kernels import run_pass
from .vectors import CONVERTS_FLOAT16, DTYPES

# A row's own sums are chains in its lanes, with no blocks.
_WIDEST_ROW = 4096
# By the bytes of a computed value: the squared mean, in variances, that float64 sums can bear.
_MOST_OFF_CENTRE = {4: 2.0**16, 8: 1.0}


class _Kernels:
    """One call of a norm on non-empty (N, C) features. See `NormKernels`.

    As in the frameworks, an overflow or a NaN is a result and no cause for a warning.
    """

    _norm: str

    def __init__(self, backend: CpuBackend, feats: Array, eps: float, rectifies: bool) -> None:
        self._framework, self._view = backend._framework, backend._view
        self._new_like = functools.partial(backend._new_output, tuple(feats.shape), feats.dtype)
        precision = precision_of(feats.dtype)
        self._run = functools.partial(run_pass, backend._threads, precision, self._norm)
        self._compute, self._eps, self._rectifies = DTYPES[precision][1], eps, rectifies

    @classmethod
    def suits(cls, feats: Array) -> bool:
        precision = precision_of(feats.dtype)
        return precision in DTYPES and (precision != "float16" or CONVERTS_FLOAT16)

    def _values(self, parameter: Array) -> np.ndarray:
        return self._view(self._framework.widened(parameter)).astype(np.float64)

    def _array(self, values: np.ndarray, like: Array) -> Array:
        array = self._framework.from_plan(values.astype(self._compute), like)
        return self._framework.astype(array, like.dtype)


class BatchKernels(_Kernels):
    """Two passes each way. The mean is kept as a rounded centre and the rest of it."""

    _norm = "batch"

    @np.errstate(all="ignore")
    def forward(self, feats: Array, weight: Array, bias: Array, *residual: Array) -> Array:
        rows = self._view(feats)
        self._measure(rows, np.zeros(rows.shape[1]))
        limit = _MOST_OFF_CENTRE[np.dtype(self._compute).itemsize]
        if not (self._centre**2 <= limit * self._variance).all():
            self._measure(rows, self._centre)
        self._reciprocal = 1 / np.sqrt(self._variance + self._eps)
        scale = self._reciprocal * self._values(weight)
        self._factors = [self._centre, scale, self._values(bias) - self._rest * scale]
        out, view = self._new_like()
        side: dict[str, Any] = {"side": self._view(residual[0])} if residual else {}
        self._run("output", self._factors, rows, out=view, rectifies=self._rectifies, **side)
        return out

    def _measure(self, rows: np.ndarray, origin: np.ndarray) -> None:
        offset, square = self._run("moments", [origin], rows, adds_up=True) / len(rows)
        self._variance = np.maximum(square - offset**2, 0)
        self._centre = (origin + offset).astype(self._compute).astype(np.float64)
        self._rest = origin - self._centre + offset

    @np.errstate(all="ignore")
    def statistics(self, like: Array) -> list[Array]:
        return [self._array(each, like) for each in (self._centre, self._variance)]

    @np.errstate(all="ignore")
    def backward(
        self, grad: Array, out: Array, operands: Sequence[Array], needed: Sequence[bool]
    ) -> list[Array]:
        rows, grads = self._view(operands[0]), [None, None, None, grad]
        gating: dict[str, Any] = {"grad": self._view(grad), "rectifies": self._rectifies}
        first = gating
        if self._rectifies and len(needed) > 3:
            grads[3], gated = self._new_like()
            first = {"grad": gating["grad"], "side": self._view(out), "out": gated}
            gating = {"grad": gated}
        total, product = self._run("gradient sums", self._factors, rows, adds_up=True, **first)
        product = (product - self._rest * total) * self._reciprocal
        grads[1:3] = self._array(product, operands[1]), self._array(total, operands[2])
        if needed[0]:
            mean, slope = total / len(rows), product * self._reciprocal / len(rows)
            centre = mean.astype(self._compute)
            factors = [*self._factors, centre, slope, mean - centre - self._rest * slope]
            grads[0], view = self._new_like()
            self._run("gradient", factors, rows, out=view, **gating)
        return grads[: len(needed)]


class LayerKernels(_Kernels):
    """One pass each way. Going back, a row's statistics are computed again while it is in cache."""

    _norm = "layer"

    @classmethod
    def suits(cls, feats: Array) -> bool:
        return super().suits(feats) and feats.shape[1] <= _WIDEST_ROW

    @np.errstate(all="ignore")
    def forward(self, feats: Array, weight: Array, bias: Array) -> Array:
        self._factors = [self._values(weight), self._values(bias), self._eps, 1 / feats.shape[1]]
        out, view = self._new_like()
        self._run("output", self._factors, self._view(feats), out=view)
        return out

    @np.errstate(all="ignore")
    def backward(
        self, grad: Array, out: Array, operands: Sequence[Array], needed: Sequence[bool]
    ) -> list[Array]:
        (feats, weight, bias), adds_up = operands, any(needed[1:])
        feats_grad, view = self._new_like()
        arrays: dict[str, Any] = {"grad": self._view(grad), "out": view}
        sums = self._run("gradient", self._factors, self._view(feats), adds_up=adds_up, **arrays)
        if not adds_up:
            return [feats_grad, None, None]
        return [feats_grad, self._array(sums[1], weight), self._array(sums[0], bias)]
