"""Writing ONNX nodes as Python expressions."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

BOOL, INT32, INT64 = TensorProto.BOOL, TensorProto.INT32, TensorProto.INT64
FLOAT, DOUBLE = TensorProto.FLOAT, TensorProto.DOUBLE
END = 2**63 - 1


class Value:
    """An array in a graph. Numbers combined with it take its dtype, and `//` rounds down."""

    def __init__(self, graph: "Graph", name: str, dtype: int) -> None:
        self.graph, self.name, self.dtype = graph, name, dtype

    def op(self, kind: str, *others: Any, dtype: int | None = None, **attributes: Any) -> "Value":
        """The node with this as its first input. Other inputs that are no values become int64."""
        return self.graph.node(kind, [self, *others], [dtype or self.dtype], **attributes)[0]

    def like(self, other: Any) -> "Value":
        return self.graph.value(other, self.dtype)

    def __add__(self, other: Any) -> "Value":
        return self if _is(other, 0) else self.op("Add", self.like(other))

    def __sub__(self, other: Any) -> "Value":
        return self if _is(other, 0) else self.op("Sub", self.like(other))

    def __rsub__(self, other: Any) -> "Value":
        return self.like(other) - self

    def __neg__(self) -> "Value":
        return self.op("Neg")

    def __mul__(self, other: Any) -> "Value":
        return self if _is(other, 1) else self.op("Mul", self.like(other))

    def __mod__(self, other: Any) -> "Value":
        return self.op("Mod", self.like(other))

    def __truediv__(self, other: Any) -> "Value":
        """Integers round towards zero."""
        return self.op("Div", self.like(other))

    def __floordiv__(self, other: Any) -> "Value":
        return self if _is(other, 1) else (self - self % other) / other

    def __lt__(self, other: Any) -> "Value":
        return self.op("Less", self.like(other), dtype=BOOL)

    def __gt__(self, other: Any) -> "Value":
        return self.op("Greater", self.like(other), dtype=BOOL)

    def __eq__(self, other: Any) -> "Value":  # type: ignore[override]
        return self.op("Equal", self.like(other), dtype=BOOL)

    def __and__(self, other: Any) -> "Value":
        return self if other is True else self.op("And", other)

    def __or__(self, other: "Value") -> "Value":
        return self.op("Or", other)

    def __invert__(self) -> "Value":
        return self.op("Not")

    def to(self, dtype: int) -> "Value":
        return self if dtype == self.dtype else self.op("Cast", dtype=dtype, to=dtype)

    def where(self, condition: "Value", other: Any) -> "Value":
        return condition.op("Where", self, self.like(other), dtype=self.dtype)

    def at_least(self, other: Any) -> "Value":
        return self.where(self > other, other)

    def at_most(self, other: Any) -> "Value":
        return self.where(self < other, other)

    def rows(self) -> "Value":
        return self.op("Shape", dtype=INT64, end=1).op("Squeeze")

    def reshape(self, *sizes: Any) -> "Value":
        return self.op("Reshape", self.graph.vector(sizes), allowzero=1)

    def unsqueeze(self, *axes: int) -> "Value":
        return self.op("Unsqueeze", axes)

    def transpose(self, *order: int) -> "Value":
        return self.op("Transpose", perm=order)

    def take(self, indices: Any, axis: int = 0) -> "Value":
        return self.op("Gather", indices, axis=axis)

    def pick(self, indices: "Value") -> "Value":
        """`take` between two vectors, which onnxruntime runs several times faster."""
        return self.op("GatherElements", indices)

    def keep(self, mask: "Value") -> "Value":
        """The items of a vector where a mask is true."""
        return self.op("Compress", mask)

    def slice(self, start: Any, end: Any = END) -> "Value":
        return self.op("Slice", self.graph.vector([start]), self.graph.vector([end]), [0])

    def padded(self, rows: Any, fill: Any, before: int = 0) -> "Value":
        """With so many more rows at the end, and `before` at the start."""
        return self.op("Pad", self.graph.vector([before, rows]), self.like(fill), [0])

    def reduce(self, kind: str, *axes: int) -> "Value":
        return self.op(f"Reduce{kind}", axes, keepdims=0)

    def any(self) -> "Value":
        return self.to(INT32).reshape(-1).padded(1, 0).reduce("Max", 0) > 0

    def unless(self, is_bad: "Value", message: str) -> "Value":
        """The same values, or a failure in a node that is named `message`.

        ONNX has no assertion, but a runtime must refuse an index that is out of range.
        """
        zero = self.like([0]).take(is_bad.to(INT64))
        self.graph.nodes[-1].name = self.graph.name(f"{message} ")
        return self + zero


class Graph:
    """The nodes written so far. Inside `scan` and `choose` they go to the inner graph."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self._numbers = itertools.count()

    def name(self, stem: str = "sparse3d_") -> str:
        return f"{stem}#{next(self._numbers)}"

    def node(
        self, kind: str, inputs: Sequence[Any], dtypes: Sequence[int], **attributes: Any
    ) -> list[Value]:
        names = [self.value(each).name for each in inputs]
        outputs = [Value(self, self.name(), dtype) for dtype in dtypes]
        results = [each.name for each in outputs]
        self.nodes.append(helper.make_node(kind, names, results, results[0], **attributes))
        return outputs

    def value(self, data: Any, dtype: int = INT64) -> Value:
        if isinstance(data, Value):
            return data
        array = np.asarray(data, helper.tensor_dtype_to_np_dtype(dtype))
        return self.node("Constant", [], [dtype], value=numpy_helper.from_array(array))[0]

    def vector(self, items: Sequence[Any]) -> Value:
        if not any(isinstance(each, Value) for each in items):
            return self.value(items)
        return self.join([self.value(each).unsqueeze(0) for each in items])

    def join(self, parts: Sequence[Value], axis: int = 0) -> Value:
        return parts[0] if len(parts) == 1 else parts[0].op("Concat", *parts[1:], axis=axis)

    def arange(self, count: Value) -> Value:
        return count.like(0).op("Range", count, count.like(1))

    def full(self, sizes: Sequence[Any], fill: Any, dtype: int) -> Value:
        return self.value(fill, dtype).op("Expand", self.vector(sizes))

    def scan(
        self, body: Callable[..., Value], arrays: Sequence[Value], state: Value | None = None
    ) -> Value:
        """`body` on each row of the arrays, of which there must be one at least.

        The results are stacked. With a `state`, each is instead the next call's first argument.
        """
        inputs = list(arrays) if state is None else [state, *arrays]
        inner, dtype = self._inner(body, [each.dtype for each in inputs])
        return self.node("Scan", inputs, [dtype], body=inner, num_scan_inputs=len(arrays))[0]

    def choose(
        self, condition: Value, then: Callable[[], Value], other: Callable[[], Value]
    ) -> Value:
        (first, dtype), (second, _) = self._inner(then, []), self._inner(other, [])
        return condition.op("If", dtype=dtype, then_branch=first, else_branch=second)

    def in_chunks(
        self, body: Callable[[Value], Value], array: Value, most: Any, fill: int, width: int
    ) -> Value:
        """`body` on each of the `pieces` of a matrix, which it maps to `width` columns."""
        results = self.scan(body, [self.pieces(array, most, fill)])
        return results.reshape(-1, width).slice(0, array.rows())

    def pieces(self, array: Value, most: Any, fill: int) -> Value:
        """A matrix as a stack of one or more, of `most` rows at most, made up with `fill`."""
        rows = array.rows()
        count = ((rows + (most - 1)) / most).at_least(1)
        size = ((rows + count - 1) / count).at_least(1)
        return array.padded(count * size - rows, fill).reshape(count, size, -1)

    def _inner(self, body: Callable[..., Value], dtypes: list[int]) -> tuple[GraphProto, int]:
        outer, self.nodes = self.nodes, []
        inputs = [Value(self, self.name(), dtype) for dtype in dtypes]
        result = body(*inputs)
        if not self.nodes or self.nodes[-1].output[0] != result.name:
            result = result.op("Identity")
        nodes, self.nodes = self.nodes, outer
        described = [
            helper.make_tensor_value_info(v.name, v.dtype, None) for v in (*inputs, result)
        ]
        return helper.make_graph(nodes, self.name(), described[:-1], described[-1:]), result.dtype


def _is(value: Any, number: int) -> bool:
    return isinstance(value, int) and value == number
