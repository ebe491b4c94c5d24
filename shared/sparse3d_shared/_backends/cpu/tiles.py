"""The register tile of each product: up to `TILE_ROWS` sums, each as wide as a panel.

A panel is W = `tile_columns` columns of the right operand. See `pairs.py` for the lists.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from .pairs import SOURCE_MASK
from .vectors import (
    I64,
    TILE_ROWS,
    TILE_UNROLL,
    Buffer,
    buffered,
    generate_prefetch,
    keep_rolled,
    multiply_add,
    splat,
    void_signature,
)


@intrinsic
def multiply_rows(
    typing_context: Any,
    rows: Any,
    panels: Any,
    depth: Any,
    a: Any,
    a_pairs: Any,
    a_first: Any,
    a_pitch: Any,
    a_shift: Any,
    b: Any,
    b_start: Any,
    b_panel_step: Any,
    c: Any,
    c_pairs: Any,
    c_first: Any,
    c_pitch: Any,
    c_shift: Any,
) -> Any:
    """For r < rows, with s the source of `a_pairs[a_first + r]` and t the target in `c_pairs`:

    c[t * c_pitch + c_shift + p * W + w] +=
        sum_d a[s * a_pitch + a_shift + d] * b[b_start + p * b_panel_step + d * W + w]
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rows, panels, depth, *operands = buffered(context, builder, signature, values)
        (a, *a_layout), (b, b_start, b_step), (c, *c_layout) = (
            operands[:5], operands[5:8], operands[8:]
        )  # fmt: skip
        add, mul, width = builder.add, builder.mul, c.panel_width

        def tiles(count: int) -> None:
            a_rows = _row_starts(builder, count, _source, *a_layout)
            c_rows = _row_starts(builder, count, _target, *c_layout)
            with cgutils.for_range(builder, panels) as panel:
                b_panel = add(b_start, mul(panel.index, b_step))
                _generate_tile(
                    builder,
                    depth,
                    lambda row, level: a.item(add(a_rows[row], level)),
                    lambda level: b.load(add(b_panel, mul(level, I64(width))), width),
                    c,
                    [add(start, mul(panel.index, I64(width))) for start in c_rows],
                )

        _for_each_height(builder, rows, tiles)
        return context.get_dummy_value()

    left, right = (a, a_pairs, a_first, a_pitch, a_shift), (b, b_start, b_panel_step)
    sums = c, c_pairs, c_first, c_pitch, c_shift
    return void_signature(rows, panels, depth, *left, *right, *sums), generate


@intrinsic
def add_outer_products(
    typing_context: Any,
    rows: Any,
    depth: Any,
    a: Any,
    a_start: Any,
    a_pitch: Any,
    b: Any,
    b_start: Any,
    pairs: Any,
    first: Any,
    c: Any,
    c_start: Any,
) -> Any:
    """For r < rows, with t the target of `pairs[first + d]`:

    c[c_start + r * W + w] += sum_d a[a_start + d * a_pitch + r] * b[b_start + t + w]
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rows, depth, a, a_start, a_pitch, b, b_start, pairs, first, c, c_start = buffered(
            context, builder, signature, values
        )
        add, mul, width = builder.add, builder.mul, c.panel_width

        def left(row: int, level: Any) -> Any:
            return a.item(add(add(a_start, mul(level, a_pitch)), I64(row)))

        def right(level: Any) -> Any:
            return b.load(add(b_start, _target(builder, pairs.item(add(first, level)))), width)

        def tile(count: int) -> None:
            c_rows = [add(c_start, I64(row * width)) for row in range(count)]
            for start in c_rows:
                generate_prefetch(builder, c, start)
            _generate_tile(builder, depth, left, right, c, c_rows)

        _for_each_height(builder, rows, tile)
        return context.get_dummy_value()

    left, right = (a, a_start, a_pitch), (b, b_start, pairs, first)
    return void_signature(rows, depth, *left, *right, c, c_start), generate


@intrinsic
def prefetch_sources(
    typing_context: Any, count: Any, feats: Any, pairs: Any, first: Any, pitch: Any, shift: Any
) -> Any:
    """Start loading `count` values of the sources of a tile's worth of pairs."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        count, feats, *layout = buffered(context, builder, signature, values)
        starts = _row_starts(builder, TILE_ROWS, _source, *layout)
        line = I64(512 // feats.dtype.bitwidth)
        with cgutils.for_range_slice(builder, I64(0), count, line) as (element, _):
            keep_rolled(builder)
            for start in starts:
                generate_prefetch(builder, feats, builder.add(start, element))
        return context.get_dummy_value()

    return void_signature(count, feats, pairs, first, pitch, shift), generate


def _source(builder: Any, pair: Any) -> Any:
    return builder.and_(pair, I64(SOURCE_MASK))


def _target(builder: Any, pair: Any) -> Any:
    return builder.lshr(pair, I64(32))


def _row_starts(
    builder: Any, count: int, side: Any, pairs: Buffer, first: Any, pitch: Any, shift: Any
) -> list[Any]:
    rows = (side(builder, pairs.item(builder.add(first, I64(n)))) for n in range(count))
    return [builder.add(builder.mul(row, pitch), shift) for row in rows]


def _for_each_height(builder: Any, rows: Any, generate: Callable[[int], None]) -> None:
    """Branch to code of its own for each number of rows, so that the sums stay in registers."""
    done = builder.append_basic_block("tile.done")
    switch = builder.switch(rows, done)
    for count in range(1, TILE_ROWS + 1):
        block = builder.append_basic_block(f"tile.{count}")
        switch.add_case(I64(count), block)
        builder.position_at_end(block)
        generate(count)
        builder.branch(done)
    builder.position_at_end(done)


def _generate_tile(
    builder: Any,
    depth: Any,
    left: Callable[[int, Any], Any],
    right: Callable[[Any], Any],
    c: Buffer,
    c_rows: list[Any],
) -> None:
    """Add `sum_d left(r, d) * right(d)` to the panel of `c` at each `c_rows[r]`."""
    width = c.panel_width
    zero = ir.Constant(ir.VectorType(c.element, width), None)
    sums = [cgutils.alloca_once(builder, zero.type) for _ in c_rows]
    for total in sums:
        builder.store(zero, total)

    def accumulate(level: Any) -> None:
        vector = right(level)
        for row, total in enumerate(sums):
            scalar = splat(builder, left(row, level), width)
            builder.store(multiply_add(builder, scalar, vector, builder.load(total)), total)

    unroll = TILE_UNROLL if len(sums) == TILE_ROWS else 1
    rounds = builder.udiv(depth, I64(unroll))
    with cgutils.for_range(builder, rounds) as loop:
        for step in range(unroll):
            accumulate(builder.add(builder.mul(loop.index, I64(unroll)), I64(step)))
    if unroll > 1:
        with cgutils.for_range(builder, depth, start=builder.mul(rounds, I64(unroll))) as loop:
            accumulate(loop.index)
    for start, total in zip(c_rows, sums, strict=True):
        c.store(builder.fadd(c.load(start, width), builder.load(total)), start)
