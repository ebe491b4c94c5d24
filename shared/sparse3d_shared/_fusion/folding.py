"""Frozen weights, with batch norm folded into them."""

from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

import numpy as np

from .._backends.fused_product import FrozenWeight
from .._core.framework import Array, Framework
from .._core.plan_ops import HOST

# For one state of the weights. A norm that changes with every call is cheaper left unfolded.
_MOST_FOLDS = 8
# A mean of more deviations magnifies rounding until two correct results differ by 1e-5.
_LARGEST_MEAN = 32


class Norm(NamedTuple):
    """Batch norm by running statistics. The arrays are (C,)."""

    mean: Array
    variance: Array
    weight: Array | None
    bias: Array | None
    eps: float


class Watcher(Protocol):
    """How a framework notices that parameters have changed."""

    @property
    def framework(self) -> Framework: ...

    def alias(self, array: Array) -> Array:
        """The same memory with no gradient. Holding it keeps other arrays from that address."""

    def stamp(self, *arrays: Array | None) -> Hashable:
        """A value that changes when any of them does, or None if that cannot be told."""


class Weights:
    """One state of a layer's grouped weight and bias, for products in one dtype."""

    def __init__(self, watcher: Watcher, weight: Array, bias: Array | None, dtype: Any) -> None:
        self._watcher, self.dtype = watcher, dtype
        self._weight, self._bias = self._aliases(weight, bias)
        self._stamp = watcher.stamp(self._weight, self._bias)
        groups, outputs, _, inputs = weight.shape
        self.in_channels, self.out_channels = groups * inputs, groups * outputs
        self._plain: FrozenWeight | None = None
        self._folds: dict[Hashable, tuple[FrozenWeight | None, list[Array | None]]] = {}

    def plain(self) -> FrozenWeight:
        self._check_unedited()
        if self._plain is None:
            cast = self._watcher.framework.astype
            bias = None if self._bias is None else cast(self._bias, self.dtype)
            self._plain = FrozenWeight(cast(self._weight, self.dtype), bias)
        return self._plain

    def folded(self, norm: Norm) -> FrozenWeight | None:
        """The weights of the layer and `norm` together, or None if they would be inaccurate."""
        arrays = norm[:4]
        if (stamp := self._watcher.stamp(*arrays)) is None:
            return None
        key = stamp, norm.eps
        if (entry := self._folds.get(key)) is None:
            if len(self._folds) >= _MOST_FOLDS:
                return None
            self._check_unedited()
            entry = self._folds[key] = self._fold(norm), self._aliases(*arrays)
        return entry[0]

    def _fold(self, norm: Norm) -> FrozenWeight | None:
        weight, mean = self._on_host(self._weight), self._on_host(norm.mean)
        gain = 1.0 if norm.weight is None else self._on_host(norm.weight)
        bias, shift = (0.0 if b is None else self._on_host(b) for b in (self._bias, norm.bias))
        limits = self._watcher.framework.xp.finfo(self.dtype)
        with np.errstate(all="ignore"):  # A NaN fails the comparisons.
            scale = gain / np.sqrt(self._on_host(norm.variance) + norm.eps)
            weight = weight * scale.reshape(*weight.shape[:2], 1, 1)
            bias = (bias - mean) * scale + shift
            is_accurate = (
                np.abs(mean * scale).max() <= _LARGEST_MEAN * np.abs(gain).max()
                and np.abs(bias).max() <= limits.max
                and limits.smallest_normal <= np.abs(weight).max() <= limits.max
            )
        return FrozenWeight(self._placed(weight), self._placed(bias)) if is_accurate else None

    def _on_host(self, array: Array) -> np.ndarray:
        """In float64, which not every device has."""
        framework = self._watcher.framework
        return HOST.adopt(framework.to_plan(framework.widened(array))).astype(np.float64)

    def _placed(self, values: np.ndarray) -> Array:
        framework = self._watcher.framework
        precision = np.float64 if self.dtype == framework.xp.float64 else np.float32
        array = framework.from_plan(np.ascontiguousarray(values, precision), self._weight)
        return framework.astype(array, self.dtype)

    def _aliases(self, *arrays: Array | None) -> list[Any]:
        return [None if array is None else self._watcher.alias(array) for array in arrays]

    def _check_unedited(self) -> None:
        if self._watcher.stamp(self._weight, self._bias) != self._stamp:
            raise RuntimeError(
                "A fused convolution's weights were edited in place before its result was used. "
                "Edit them between calls, or use the original model."
            )
