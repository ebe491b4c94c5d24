"""Explicit vector code that reduces listed rows into one, with its totals in registers."""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .vectors import (
    I64,
    REDUCE_BYTES,
    Buffer,
    buffered,
    convert,
    keep_rolled,
    multiply_add,
    splat,
    void_signature,
)


@intrinsic(prefer_literal=True)
def reduce_vectors(
    typing_context: Any,
    op: Any,
    first: Any,
    end: Any,
    channels: Any,
    a: Any,
    a_rows: Any,
    b: Any,
    b_rows: Any,
    c: Any,
    c_start: Any,
    out: Any,
    out_start: Any,
) -> Any:
    """Reduce the rows `a[a_rows[j]]`, for j from `first` to `end`, into `out[out_start:]`.

    Rows are `channels` long, and `op` is a constant. With x for such a row:

    - "sum" and "max" reduce x. No rows give 0.
    - "weighted" sums `x * b[j]`.
    - "product" sums `x * b[b_rows[j]]`, then adds `c[c_start:]`.
    - "tied" sums x in the channels where `b[b_rows[j]]` equals `c[c_start:]`.
    """
    name = op.literal_value
    compute = types.float64 if a.dtype == types.float64 else types.float32

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = buffered(context, builder, signature, values)[1:]
        done = I64(0)
        # As many channels at once as the registers hold, then the rest in narrower steps.
        for width in (*(size * 8 // compute.bitwidth for size in (REDUCE_BYTES, 64, 16)), 1):
            panels = builder.udiv(builder.sub(operands[2], done), I64(width))
            with cgutils.for_range(builder, panels) as panel:
                keep_rolled(builder)
                lane = builder.add(done, builder.mul(panel.index, I64(width)))
                _generate_reduction(builder, name, compute, width, lane, *operands)
            done = builder.add(done, builder.mul(panels, I64(width)))
        return context.get_dummy_value()

    inputs = first, end, channels, a, a_rows, b, b_rows, c, c_start
    return types.void(op, *void_signature(*inputs, out, out_start).args), generate


def _generate_reduction(
    builder: Any, op: str, compute: Any, width: int, lane: Any, *operands: Any
) -> None:
    first, end, channels, a, a_rows, b, b_rows, c, c_start, out, out_start = operands
    element = ir.DoubleType() if compute == types.float64 else ir.FloatType()
    zero = ir.Constant(ir.VectorType(element, width), None)

    def load(buffer: Buffer, start: Any) -> Any:
        vector = buffer.load(builder.add(start, lane), width)
        return convert(builder, vector, buffer.dtype, compute)

    def load_row(buffer: Buffer, rows: Buffer, entry: Any) -> Any:
        return load(buffer, builder.mul(builder.sext(rows.item(entry), I64), channels))

    total = cgutils.alloca_once(builder, zero.type)
    builder.store(zero, total)
    if op == "max":
        lowest = builder.select(
            builder.icmp_signed("<", first, end), element(-math.inf), element(0)
        )
        builder.store(splat(builder, lowest, width), total)
    with cgutils.for_range(builder, end, start=first) as entry:
        keep_rolled(builder)
        value, old = load_row(a, a_rows, entry.index), builder.load(total)
        if op == "max":
            larger = builder.select(builder.fcmp_ordered(">", value, old), value, old)
            new = builder.select(builder.fcmp_unordered("uno", value, value), value, larger)
        elif op == "weighted":
            new = multiply_add(builder, value, splat(builder, b.item(entry.index), width), old)
        elif op == "product":
            new = multiply_add(builder, value, load_row(b, b_rows, entry.index), old)
        elif op == "tied":
            ties = builder.fcmp_ordered("==", load_row(b, b_rows, entry.index), load(c, c_start))
            new = builder.fadd(old, builder.select(ties, value, zero))
        else:
            new = builder.fadd(old, value)
        builder.store(new, total)
    result = builder.load(total)
    if op == "product":
        result = builder.fadd(result, load(c, c_start))
    out.store(convert(builder, result, compute, out.dtype), builder.add(out_start, lane))
