"""Features that may not be computed yet.

A value never changes. A further step gives a new value, and the old one can still be read, so the
result is right whatever the model does next. A step that cannot be fused gives None.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from .._backends.choice import Backend
from .._backends.fused_product import Activation, Epilogue, FrozenWeight, joined
from .._core.framework import Array
from .._geometry.neighbours import NeighbourMap
from .folding import Norm, Weights
from .layer import FusedLayer


class Value:
    """(N, C) features. Whoever has `array` from a value must not edit it."""

    array: Array = None

    def __init__(self, shape: Sequence[int], dtype: Any, device: Hashable) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device

    def read(self) -> Array:
        """The features, for any use that is not fused."""
        return self.array

    def sources(self) -> tuple["Value", ...]:
        """Computed values whose channels, joined, are these features."""
        self.read()
        return (self,)

    def normalised(self, norm: Norm) -> "Value | None":
        return None

    def plus(self, residual: "Value") -> "Value | None":
        return None

    def activated(self, activation: Activation, negative_slope: float = 0.0) -> "Value | None":
        return None


class Borrowed(Value):
    """An array that the model has too, and could edit."""

    def __init__(self, array: Array, device: Hashable) -> None:
        super().__init__(array.shape, array.dtype, device)
        self.array = array


@dataclass
class Operands:
    sources: tuple[Value, ...]
    weights: Weights
    neighbours: NeighbourMap
    backend: Backend


class Product(Value):
    """`activation(norm(convolution) + residual)`, with any of the three steps left out."""

    _steps = 0
    _is_continued = False
    _folded: FrozenWeight | None = None
    _residual: Value | None = None
    _activation: tuple[Activation, float] = ("identity", 0.0)

    def __init__(
        self, layer: FusedLayer, operands: Operands, parameters: tuple[Array, ...] = ()
    ) -> None:
        weights, rows = operands.weights, operands.neighbours.result_count
        super().__init__((rows, weights.out_channels), weights.dtype, operands.sources[0].device)
        self.layer, self._parameters = layer, parameters
        self._operands: Operands | None = operands  # None once it has been read.

    def settled(self, may_wait: bool = True) -> "Product":
        """This value, computed now unless the example promises a further step."""
        lesson, operands = self.layer.lesson, self._operands
        if operands is None or not (may_wait and lesson.expects_more(self._steps)):
            self.read()
            return self
        operands.sources = _held(self.layer, operands.sources)
        if self._residual is not None:
            (self._residual,) = _held(self.layer, [self._residual])
        if lesson.is_learning:  # Compiled extensions may read it, unseen, so it needs memory.
            self.array = self._computed(operands)
        return self

    def read(self) -> Array:
        if (operands := self._operands) is not None:
            self.layer.lesson.note_use(self._steps)
            if self.array is None:
                self.array = self._computed(operands)
            self._operands = self._residual = None
        return self.array

    def normalised(self, norm: Norm) -> Value | None:
        if (operands := self._claim(self._steps == 0)) is None:
            return None
        if (folded := operands.weights.folded(norm)) is None:
            return None
        step = self._next()
        step._folded, step._parameters = folded, (*self._parameters, *norm[:4])
        return step.settled()

    def plus(self, residual: Value) -> Value | None:
        fits = residual is not self and _kind(residual) == _kind(self)
        if not self._claim(fits and self._residual is None and self._activation[0] == "identity"):
            return None
        residual.read()
        step = self._next()
        step._residual = residual
        return step.settled()

    def activated(self, activation: Activation, negative_slope: float = 0.0) -> Value | None:
        if not self._claim(self._activation[0] == "identity"):
            return None
        step = self._next()
        step._activation = activation, negative_slope
        return step.settled()

    def _claim(self, fits: bool) -> Operands | None:
        """The operands, if a step may follow. A second branch reads the plain value instead."""
        return self._operands if fits and not self._is_continued else None

    def _next(self) -> "Product":
        step = object.__new__(Product)
        vars(step).update(vars(self), array=None, _steps=self._steps + 1)
        self._is_continued = True
        return step

    def _computed(self, operands: Operands) -> Array:
        residual = None if self._residual is None else self._residual.array
        return self.layer.multiply(
            operands.backend,
            tuple([source.array for source in operands.sources]),
            self._folded or operands.weights.plain(),
            operands.neighbours,
            Epilogue(residual, *self._activation),
            self._parameters,
        )


class Join(Value):
    """Values side by side, which a convolution reads where they are."""

    def __init__(self, layer: FusedLayer, parts: Sequence[Value]) -> None:
        first = parts[0]
        channels = sum(part.shape[1] for part in parts)
        super().__init__((first.shape[0], channels), first.dtype, first.device)
        self.layer = layer
        self._parts = _held(layer, [source for part in parts for source in part.sources()])
        if layer.lesson.is_learning:
            self.array = self._computed()

    def read(self) -> Array:
        if self._parts:
            self.layer.lesson.note_join(is_copied=True)
            self.array, self._parts = self._computed() if self.array is None else self.array, ()
        return self.array

    def sources(self) -> tuple[Value, ...]:
        self.layer.lesson.note_join(is_copied=False)
        return self._parts or (self,)

    def _computed(self) -> Array:
        return joined(self.layer.framework, tuple(part.array for part in self._parts))


def added(left: Value, right: Value) -> Value | None:
    return left.plus(right) or right.plus(left)


def side_by_side(parts: Sequence[Value]) -> Value | None:
    """The join of these values' channels, if the example's was read by convolutions alone."""
    layer = next((part.layer for part in parts if isinstance(part, (Product, Join))), None)
    if layer is None or not layer.lesson.expects_join() or len(parts) < 2:
        return None
    kinds = {(len(p.shape), tuple(p.shape[:1]), p.dtype, p.device) for p in parts}
    if len(kinds) > 1 or not all(part.shape[1] for part in parts):
        return None
    return Join(layer, parts)


def _kind(value: Value) -> Hashable:
    return tuple(value.shape), value.dtype, value.device


def _held(layer: FusedLayer, values: Sequence[Value]) -> tuple[Value, ...]:
    """Computed values that will stay as they are now."""
    return tuple([_copied(layer, v) if isinstance(v, Borrowed) else v for v in values])


def _copied(layer: FusedLayer, value: Value) -> Value:
    own = Value(value.shape, value.dtype, value.device)
    own.array = layer.snapshot(value.array)
    return own
