"""Explicit vector code, written as arithmetic. No operation is reordered or contracted."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .vectors import I64, Buffer, convert, keep_rolled, splat

_VECTOR_BYTES = 64


class Index:
    """An int64 inside generated code."""

    def __init__(self, builder: Any, value: Any) -> None:
        self._builder, self.value = builder, value

    def _apply(self, name: str, other: "Index | int") -> "Index":
        right = other.value if isinstance(other, Index) else I64(other)
        return Index(self._builder, getattr(self._builder, name)(self.value, right))

    def __add__(self, other: "Index | int") -> "Index":
        return self._apply("add", other)

    def __sub__(self, other: "Index | int") -> "Index":
        return self._apply("sub", other)

    def __mul__(self, other: "Index | int") -> "Index":
        return self._apply("mul", other)

    def __and__(self, other: int) -> "Index":
        return self._apply("and_", other)

    def at_most(self, other: "Index") -> "Index":
        is_less = self._builder.icmp_signed("<", self.value, other.value)
        return Index(self._builder, self._builder.select(is_less, self.value, other.value))


class Lanes:
    """A vector of floats inside generated code. A right operand of one lane is broadcast."""

    def __init__(self, builder: Any, vector: Any) -> None:
        self._builder, self.vector = builder, vector

    def _apply(self, name: str, other: "Lanes") -> "Lanes":
        builder, right, width = self._builder, other.vector, self.vector.type.count
        if right.type.count != width:
            right = splat(builder, builder.extract_element(right, I64(0)), width)
        return Lanes(builder, getattr(builder, name)(self.vector, right))

    def __add__(self, other: "Lanes") -> "Lanes":
        return self._apply("fadd", other)

    def __sub__(self, other: "Lanes") -> "Lanes":
        return self._apply("fsub", other)

    def __mul__(self, other: "Lanes") -> "Lanes":
        return self._apply("fmul", other)

    def gated(self, gate: "Lanes") -> "Lanes":
        """Zero where `gate` is zero or less."""
        zero = self.vector.type(None)
        is_shut = self._builder.fcmp_ordered("<=", gate.vector, zero)
        return Lanes(self._builder, self._builder.select(is_shut, zero, self.vector))

    def in_float64(self) -> "Lanes":
        wide = ir.VectorType(ir.DoubleType(), self.vector.type.count)
        if self.vector.type == wide:
            return self
        return Lanes(self._builder, self._builder.fpext(self.vector, wide))

    def reciprocal_root(self) -> "Lanes":
        builder, kind = self._builder, self.vector.type
        name = f"llvm.sqrt.v{kind.count}{kind.element.intrinsic_name}"
        root = cgutils.get_or_insert_function(builder.module, ir.FunctionType(kind, [kind]), name)
        return Lanes(builder, builder.fdiv(kind(1.0), builder.call(root, [self.vector])))

    def total(self) -> "Lanes":
        """The sum of the lanes, by halves."""
        builder, vector = self._builder, self.vector
        while half := vector.type.count // 2:
            order = ir.VectorType(ir.IntType(32), half)
            parts = (order(list(range(first, first + half))) for first in (0, half))
            vector = builder.fadd(*(builder.shuffle_vector(vector, vector, p) for p in parts))
        return Lanes(builder, vector)


class Code:
    """Loops, branches, loads and stores, for values of the dtype `compute`."""

    def __init__(self, builder: Any, compute: Any) -> None:
        self._builder, self._compute = builder, compute
        self._element = ir.DoubleType() if compute == types.float64 else ir.FloatType()
        self._width = 1  # Of loads, which `sweep` sets.

    def index(self, value: int) -> Index:
        return Index(self._builder, I64(value))

    def load(self, array: Buffer, at: Index) -> Lanes:
        vector = array.load(at.value, self._width)
        return Lanes(self._builder, convert(self._builder, vector, array.dtype, self._compute))

    def store(self, array: Buffer, at: Index, values: Lanes) -> None:
        array.store(convert(self._builder, values.vector, self._compute, array.dtype), at.value)

    def accumulate(self, sums: Buffer, at: Index, terms: Lanes) -> None:
        """Add to an array of float64."""
        old = sums.load(at.value, self._width)
        sums.store(self._builder.fadd(old, terms.in_float64().vector), at.value)

    def when(self, flag: Index) -> contextlib.AbstractContextManager[Any]:
        return self._builder.if_then(cgutils.is_not_null(self._builder, flag.value))

    def changed_if(self, flag: Index, values: Lanes, change: Callable[[Lanes], Lanes]) -> Lanes:
        """`change(values)` if the flag is set, else `values`. Only then does `change` run."""
        result = cgutils.alloca_once_value(self._builder, values.vector)
        with self.when(flag):
            self._builder.store(change(values).vector, result)
        return Lanes(self._builder, self._builder.load(result))

    @contextlib.contextmanager
    def loop(self, first: Index, end: Index, step: Index) -> Iterator[Index]:
        with cgutils.for_range_slice(self._builder, first.value, end.value, step.value) as (at, _):
            keep_rolled(self._builder)
            yield Index(self._builder, at)

    def sweep(
        self, count: Index, step: Callable[[Index], Sequence[Lanes] | None], sums: int = 0
    ) -> list[Lanes]:
        """Run `step` over `count` columns, a vector at a time. Adds up the terms it returns."""
        builder, done = self._builder, self.index(0)

        def zeros(width: int) -> list[Any]:
            zero = ir.VectorType(self._element, width)(None)
            return [cgutils.alloca_once_value(builder, zero) for _ in range(sums)]

        def read(variables: list[Any]) -> list[Lanes]:
            return [Lanes(builder, builder.load(variable)) for variable in variables]

        def add(variables: list[Any], terms: Sequence[Lanes]) -> None:
            for variable, old, term in zip(variables, read(variables), terms, strict=True):
                builder.store((old + term).vector, variable)

        totals = zeros(1)
        for width in (*(size * 8 // self._compute.bitwidth for size in (_VECTOR_BYTES, 16)), 1):
            self._width, end = width, count & -width
            with self.when(end - done):
                partial = zeros(width)
                with self.loop(done, end, self.index(width)) as column:
                    add(partial, step(column) or ())
                add(totals, [each.total() for each in read(partial)])
            done = end
        return read(totals)
