"""Batch and layer norm on (N, C) rows: by the CPU's kernels, or by a formula.

The operands are features, a weight, a bias and, for batch norm, an optional residual. A front end
makes `forward` differentiable. `pull_back` serves where the kernels cannot, and for higher orders.
"""

import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from .._backends.optional import optional_cpu
from .._core.framework import Array, Framework
from .norms import scale_and_shift

BATCH, LAYER = 0, 1  # The axis that each takes its statistics along.


class NormKernels(Protocol):
    """The kernels of one call, which keep its statistics for the way back."""

    def forward(self, *operands: Array) -> Array: ...

    def statistics(self, like: Array) -> list[Array]:
        """A batch norm's mean and biased variance."""

    def backward(
        self, grad: Array, out: Array, operands: Sequence[Array], needed: Sequence[bool]
    ) -> list[Array]:
        """A gradient for each of `needed`; perhaps None where that is false."""


class Normalisation:
    """One call: `standardised(feats) * weight + bias + residual`, then a ReLU if it `rectifies`."""

    kernels: NormKernels | None = None

    def __init__(
        self, framework: Framework, axis: int, eps: float, rectifies: bool = False
    ) -> None:
        self._framework, self._axis, self._eps, self.rectifies = framework, axis, eps, rectifies

    def find_kernels(self, load_cpu: Callable[[], Any], feats: Array) -> bool:
        """Take the `cpu` backend's, if it may run and has some for these features."""
        if 0 in feats.shape or (backend := optional_cpu(load_cpu)) is None:
            return False
        module = importlib.import_module(".._backends.cpu.norms", __package__)  # Needs Numba.
        kind = module.BatchKernels if self._axis == BATCH else module.LayerKernels
        if kind.suits(feats):
            self.kernels = kind(backend, feats, self._eps, self.rectifies)
        return self.kernels is not None

    def operands(
        self, feats: Array, weight: Array | None, bias: Array | None, residual: Array | None = None
    ) -> list[Array]:
        """With ones and zeros for absent parameters."""
        if weight is None or bias is None:
            zeros = self._framework.zeros(feats.shape[1:], feats)
            weight, bias = zeros + 1 if weight is None else weight, zeros if bias is None else bias
        return [feats, weight, bias] if residual is None else [feats, weight, bias, residual]

    def forward(self, *operands: Array) -> Array:
        return self.formula(*operands) if self.kernels is None else self.kernels.forward(*operands)

    def formula(self, feats: Array, weight: Array, bias: Array, *residual: Array) -> Array:
        """In the framework's own operations."""
        framework = self._framework
        centred, scale, self._statistics = self._standardise(feats)
        weight, bias = framework.widened(weight), framework.widened(bias)
        if self._axis == BATCH:
            out = scale_and_shift(framework, centred, scale * weight, bias)
        else:
            out = scale_and_shift(framework, centred * scale, weight, bias)
        out = sum(residual, out)
        return framework.astype(self._gated(out, out), feats.dtype)

    def pull_back(self, grad: Array, out: Array, operands: Sequence[Array]) -> list[Array]:
        """The gradients of all four operands, differentiably. It reads the first three."""
        framework, (feats, weight, _) = self._framework, operands[:3]
        residual_grad = self._gated(grad, out)
        grad = framework.widened(residual_grad)
        centred, scale, _ = self._standardise(feats)
        values = centred * framework.shared(scale, centred)
        weighted = grad * framework.shared(framework.widened(weight), grad)
        mean, slope = (framework.shared(self._mean(t), grad) for t in (weighted, weighted * values))
        grads = [(weighted - mean - values * slope) * framework.shared(scale, grad)]
        grads += [framework.reduce("sum", terms, (0,)) for terms in (grad * values, grad)]
        casts = [framework.astype(g, like.dtype) for g, like in zip(grads, operands, strict=False)]
        return [*casts, residual_grad]

    def tracked(self, running: Sequence[Array], rate: Any, rows: int) -> list[Array]:
        """The running mean and unbiased variance, moved towards those of this batch."""
        framework = self._framework
        wide = [framework.widened(old) for old in running]
        if self.kernels is None:
            mean, variance = (each.reshape(-1) for each in self._statistics)
        else:
            mean, variance = self.kernels.statistics(wide[0])
        moved = zip(wide, (mean, variance * (rows / max(1, rows - 1))), running, strict=True)
        return [framework.astype((1 - rate) * a + rate * b, old.dtype) for a, b, old in moved]

    def _standardise(self, feats: Array) -> tuple[Array, Array, tuple[Array, Array]]:
        """The centred features, the reciprocal of their deviation, and their mean and variance."""
        values = self._framework.widened(feats)
        mean = self._mean(values)
        centred = values + self._framework.shared(-mean, values)
        variance = self._mean(centred * centred)
        return centred, self._framework.xp.rsqrt(variance + self._eps), (mean, variance)

    def _mean(self, values: Array) -> Array:
        total = self._framework.reduce("sum", values, (self._axis,), True)
        return total / max(1, values.shape[self._axis])

    def _gated(self, values: Array, out: Array) -> Array:
        return self._framework.xp.where(out <= 0, 0, values) if self.rectifies else values


def on_channels(framework: Framework, feats: Array, function: Callable[[Array], Array]) -> Array:
    """Apply a function of (rows, C) to (N, C, *rest), where each of `rest` makes more rows."""
    if feats.ndim == 2:
        return function(feats)
    last = framework.xp.moveaxis(feats, 1, -1)
    rows = last.reshape((math.prod(last.shape[:-1]), last.shape[-1]))
    return framework.xp.moveaxis(function(rows).reshape(last.shape), -1, 1)
