"""The passes of batch and layer norm over memory.

A task is a fixed run of lines, with float64 sums of its own, so no bit depends on the threads.
A layer norm's line is a row. A batch norm's is several, so that narrow rows fill whole vectors.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Annotated, Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic

from ..._core.framework import NUMPY
from .arguments import ComputeArray, StoredArray
from .jobs import Job, claim_task, compiled, finish_task, unpack
from .lanes import Code, Index, Lanes
from .memory import CACHE_LINE, aligned_empty
from .threads import Threads
from .vectors import DTYPES, Buffer

_LINE = 256
_LINES_PER_TASK = 256
_ELEMENTS_PER_THREAD = 1 << 16
_SUMS_ALIGNMENT = 2 * CACHE_LINE // 8  # Threads that shared a pair of cache lines would take turns.
_ABSENT = np.empty(0)


class _Arguments(NamedTuple):
    feats: StoredArray
    grad: StoredArray
    side: StoredArray  # Forwards, a residual. Backwards, the output of a ReLU that followed one.
    out: StoredArray
    factors: ComputeArray  # A few lines, of one value for each column.
    sums: Annotated[np.ndarray, np.float64]  # Two lines for each task.
    size: int
    line: int
    sums_pitch: int
    stage: int  # One bit, which names the pass.
    has_side: int
    rectifies: int
    adds_up: int


class _Line:
    """The operands of one line, by column."""

    def __init__(self, code: Code, args: Any, task: Index, start: Index) -> None:
        self.code, self.args, self._task, self._start = code, args, task, start
        self.length = args.line.at_most(args.size - start)

    def read(self, array: Buffer, column: Index) -> Lanes:
        return self.code.load(array, self._start + column)

    def write(self, column: Index, values: Lanes) -> None:
        self.code.store(self.args.out, self._start + column, values)

    def factor(self, number: int, column: Index) -> Lanes:
        return self.code.load(self.args.factors, self.args.line * number + column)

    def add_up(self, column: Index, first: Lanes, second: Lanes) -> None:
        """Add `first` to one sum, and its product with `second` to the other."""
        at = self._task * self.args.sums_pitch + column
        self.code.accumulate(self.args.sums, at, first)
        self.code.accumulate(
            self.args.sums, at + self.args.line, first.in_float64() * second.in_float64()
        )


# Batch norm's factors. Each pass reads the first few.
_CENTRE, _SCALE, _SHIFT, _GRAD_CENTRE, _SLOPE, _OFFSET = range(6)


def _centred(line: _Line, column: Index) -> Lanes:
    return line.read(line.args.feats, column) - line.factor(_CENTRE, column)


def _normalised(line: _Line, column: Index, centred: Lanes) -> Lanes:
    return centred * line.factor(_SCALE, column) + line.factor(_SHIFT, column)


def _gated_grad(line: _Line, column: Index, centred: Lanes) -> Lanes:
    """With no residual, computing the ReLU's input again is cheaper than reading its output."""
    return line.code.changed_if(
        line.args.rectifies,
        line.read(line.args.grad, column),
        lambda grad: grad.gated(_normalised(line, column, centred)),
    )


def _moments(line: _Line, column: Index) -> None:
    centred = _centred(line, column)
    line.add_up(column, centred, centred)


def _batch_output(line: _Line, column: Index) -> None:
    code, args = line.code, line.args
    out = _normalised(line, column, _centred(line, column))
    out = code.changed_if(args.has_side, out, lambda out: out + line.read(args.side, column))
    line.write(column, code.changed_if(args.rectifies, out, lambda out: out.gated(out)))


def _gradient_sums(line: _Line, column: Index) -> None:
    def residual_grad(grad: Lanes) -> Lanes:
        grad = grad.gated(line.read(line.args.side, column))
        line.write(column, grad)
        return grad

    centred = _centred(line, column)
    grad = _gated_grad(line, column, centred)
    line.add_up(column, line.code.changed_if(line.args.has_side, grad, residual_grad), centred)


def _batch_gradient(line: _Line, column: Index) -> None:
    centred = _centred(line, column)
    grad = _gated_grad(line, column, centred) - line.factor(_GRAD_CENTRE, column)
    correction = centred * line.factor(_SLOPE, column) + line.factor(_OFFSET, column)
    line.write(column, (grad - correction) * line.factor(_SCALE, column))


# Layer norm's factors. The last two are the same in every column.
_WEIGHT, _BIAS, _EPS, _SHARE = range(4)


def _row_means(line: _Line, count: int, terms: Callable[[Index], list[Lanes]]) -> list[Lanes]:
    share = line.factor(_SHARE, line.code.index(0))
    return [total * share for total in line.code.sweep(line.length, terms, count)]


def _standardiser(line: _Line) -> tuple[Callable[[Index], Lanes], Lanes]:
    """The row's standardised values by column, and the reciprocal of its deviation."""
    feats = line.args.feats
    (centre,) = _row_means(line, 1, lambda column: [line.read(feats, column)])

    def powers(column: Index) -> list[Lanes]:
        centred = line.read(feats, column) - centre
        return [centred, centred * centred]

    # `rest` is what rounding left of the mean.
    rest, square = _row_means(line, 2, powers)
    variance = square - rest * rest
    scale = (variance.gated(variance) + line.factor(_EPS, line.code.index(0))).reciprocal_root()
    return lambda column: (line.read(feats, column) - centre - rest) * scale, scale


def _layer_output(line: _Line) -> None:
    standardised, _ = _standardiser(line)

    def write(column: Index) -> None:
        scaled = standardised(column) * line.factor(_WEIGHT, column)
        line.write(column, scaled + line.factor(_BIAS, column))

    line.code.sweep(line.length, write)


def _layer_gradient(line: _Line) -> None:
    standardised, scale = _standardiser(line)

    def weighted(column: Index) -> Lanes:
        return line.read(line.args.grad, column) * line.factor(_WEIGHT, column)

    def terms(column: Index) -> list[Lanes]:
        grad = weighted(column)
        return [grad, grad * standardised(column)]

    def write(column: Index) -> None:
        values = standardised(column)
        with line.code.when(line.args.adds_up):
            line.add_up(column, line.read(line.args.grad, column), values)
        line.write(column, (weighted(column) - mean - values * slope) * scale)

    mean, slope = _row_means(line, 2, terms)
    line.code.sweep(line.length, write)


def _by_column(step: Callable[[_Line, Index], None]) -> Callable[[_Line], Any]:
    return lambda line: line.code.sweep(line.length, lambda column: step(line, column))


_PASSES: dict[str, dict[str, Callable[[_Line], Any]]] = {
    "batch": {
        "moments": _by_column(_moments),
        "output": _by_column(_batch_output),
        "gradient sums": _by_column(_gradient_sums),
        "gradient": _by_column(_batch_gradient),
    },
    "layer": {"output": _layer_output, "gradient": _layer_gradient},
}


def run_pass(
    threads: Threads,
    precision: str,
    norm: str,
    name: str,
    factors: list[Any],
    feats: np.ndarray,
    *,
    grad: np.ndarray = _ABSENT,
    side: np.ndarray = _ABSENT,
    out: np.ndarray = _ABSENT,
    rectifies: bool = False,
    adds_up: bool = False,
) -> np.ndarray:
    """Run over non-empty (N, C) operands. With `adds_up`, returns the pass's (2, C) sums."""
    for array in (grad, side, out):  # The last check before code that has none.
        if array is not _ABSENT and (array.shape, array.dtype) != (feats.shape, feats.dtype):
            raise ValueError(
                f"A norm needs operands like its features, {feats.dtype} of shape {feats.shape}; "
                f"got {array.dtype} of shape {array.shape}."
            )
    channels = feats.shape[1]
    rows = max(1, _LINE // channels) if norm == "batch" else 1
    line, tasks = rows * channels, -(-len(feats) // (rows * _LINES_PER_TASK))
    lines = aligned_empty(len(factors) * line, DTYPES[precision][1])
    for columns, factor in zip(lines.reshape(-1, rows, channels), factors, strict=True):
        columns[:] = factor
    pitch = (2 * line // _SUMS_ALIGNMENT + 2) * _SUMS_ALIGNMENT
    sums = aligned_empty(tasks * pitch, np.float64) if adds_up else _ABSENT
    sums.fill(0)
    arguments = _Arguments(
        feats=np.ascontiguousarray(feats),
        grad=np.ascontiguousarray(grad),
        side=np.ascontiguousarray(side),
        out=out,
        factors=lines,
        sums=sums,
        size=feats.size,
        line=line,
        sums_pitch=pitch,
        stage=1 << list(_PASSES[norm]).index(name),
        has_side=side is not _ABSENT,
        rectifies=rectifies,
        adds_up=adds_up,
    )
    workers = min(threads.size(), tasks, 1 + feats.size // _ELEMENTS_PER_THREAD)
    Job(compiled(_norm_kernel, precision, norm), tasks, workers, arguments).run(threads)
    if not adds_up:
        return _ABSENT
    totals = NUMPY.reduce("sum", sums.reshape(tasks, pitch), (0,))
    return totals[: 2 * line].reshape(2, rows, channels).sum(1)


@intrinsic(prefer_literal=True)
def _run_task(typing_context: Any, norm: Any, arguments: Any, task: Any) -> Any:
    passes = _PASSES[norm.literal_value].values()

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        args, task = SimpleNamespace(), Index(builder, values[2])
        for position, (name, kind) in enumerate(zip(arguments.fields, arguments, strict=True)):
            value, is_array = builder.extract_value(values[1], position), kind != types.int64
            field = Buffer(context, builder, kind, value) if is_array else Index(builder, value)
            setattr(args, name, field)
        code, span = Code(builder, args.factors.dtype), args.line * _LINES_PER_TASK
        first, end = task * span, args.size.at_most((task + 1) * span)
        for bit, run in enumerate(passes):
            with code.when(args.stage & (1 << bit)), code.loop(first, end, args.line) as start:
                run(_Line(code, args, task, start))
        return context.get_dummy_value()

    return types.void(norm, arguments, types.int64), generate


def _norm_kernel(precision: str, norm: str) -> Any:
    stored, compute = DTYPES[precision]

    def kernel(job: Any) -> None:
        args = unpack(job, _Arguments, (stored, compute), 0)
        task = claim_task(job)
        while task >= 0:
            _run_task(norm, args, task)
            task = finish_task(job)

    return kernel
