"""The forward product's last step, on a block of sums that is still in the cache."""

import math
from decimal import Decimal
from typing import Any, get_args

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.numpy_support import as_dtype

from ..fused_product import Activation
from .vectors import (
    I64,
    buffered,
    cases,
    copy_row,
    keep_rolled,
    multiply_add,
    splat,
    void_signature,
)

ACTIVATIONS = get_args(Activation)

# ln 2 in two parts. The first is short, so its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = float(Decimal(2).ln() - Decimal(_LN2_HIGH))
# By bits: the degree from which exp's series errs by less than a rounding, within ln 2 / 2 of zero.
_DEGREES = {32: 7, 64: 13}


@numba.njit
def write_block(args: Any, first: int, rows: int, padded_out: int) -> None:
    """Add the residual to the sums, activate them and store them. See `gather_multiply.py`."""
    sums, groups, group_out = args.sums, args.groups, args.group_out
    addend = (args.block + 1) * groups * padded_out
    for row in range(rows):
        for group in range(groups):
            source, target = (
                (row * groups + group) * padded_out,
                ((first + row) * groups + group) * group_out,
            )
            if len(args.residual):
                copy_row(group_out, args.residual, target, sums, addend)
            if len(args.residual) or args.activation:
                _finish_sums(padded_out, sums, source, addend, args.activation, args.slope)
            copy_row(group_out, sums, source, args.out, target)


@intrinsic
def _finish_sums(
    typing_context: Any,
    count: Any,
    sums: Any,
    start: Any,
    addend_start: Any,
    activation: Any,
    slope: Any,
) -> Any:
    """Add one run of `sums` to another and activate that. `count` is in whole vectors.

    `activation` is a place in `ACTIVATIONS`, and `slope` an array of the negative slope.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        count, sums, start, addend, activation, slope = buffered(
            context, builder, signature, values
        )
        # Inside the kernel, the constants here would compete with the tiles for registers.
        builder.function.attributes.add("noinline")

        def finish(name: str) -> None:
            with cgutils.for_range_slice(builder, I64(0), count, I64(sums.lanes)) as (column, _):
                keep_rolled(builder)
                place = builder.add(start, column)
                terms = (sums.load(at, sums.lanes) for at in (place, builder.add(addend, column)))
                sums.store(_activated(builder, name, builder.fadd(*terms), slope), place)

        with cases(builder, activation) as case:
            for number, name in enumerate(ACTIVATIONS):
                with case(number):
                    finish(name)
        return context.get_dummy_value()

    return void_signature(count, sums, start, addend_start, activation, slope), generate


def _activated(builder: Any, name: str, x: Any, slope: Any) -> Any:
    if name == "identity":
        return x
    if name == "silu":
        exp = _exp(builder, builder.fneg(x), np.finfo(as_dtype(slope.dtype)))
        return builder.fdiv(x, builder.fadd(_filled(x.type, 1.0), exp))
    below = zero = _filled(x.type, 0.0)
    if name == "leaky_relu":
        below = builder.fmul(x, splat(builder, slope.item(I64(0)), x.type.count))
    return builder.select(builder.fcmp_ordered("<", x, zero), below, x)


def _exp(builder: Any, x: Any, limits: np.finfo) -> Any:
    """2^n * exp(r), for x = n ln 2 + r. A call to the C library would take one lane at a time."""
    floats, ints = x.type, ir.VectorType(ir.IntType(limits.bits), x.type.count)
    # The upper bound gives the exponent of infinity.
    for beyond, exponent in (("<", limits.minexp), (">", limits.maxexp)):
        bound = _filled(floats, exponent * math.log(2))
        x = builder.select(builder.fcmp_ordered(beyond, x, bound), bound, x)
    # Adding this rounds to an integer, and leaves it in the low bits with the exponent's bias.
    rounder = _filled(floats, 1.5 * 2**limits.nmant + limits.maxexp - 1)
    biased = multiply_add(builder, x, _filled(floats, 1 / math.log(2)), rounder)
    n = builder.fsub(biased, rounder)
    for part in (_LN2_HIGH, _LN2_LOW):
        x = multiply_add(builder, n, _filled(floats, -part), x)
    series = _filled(floats, 1 / math.factorial(_DEGREES[limits.bits]))
    for degree in reversed(range(_DEGREES[limits.bits])):
        series = multiply_add(builder, series, x, _filled(floats, 1 / math.factorial(degree)))
    power = builder.shl(builder.bitcast(biased, ints), _filled(ints, int(limits.nmant)))
    return builder.fmul(series, builder.bitcast(power, floats))


def _filled(kind: Any, value: float) -> Any:
    return ir.Constant(kind, [value] * kind.count)
