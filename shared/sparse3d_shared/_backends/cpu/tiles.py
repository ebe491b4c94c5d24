"""The register tile of each product: some rows of sums, each as wide as a panel.

There is code for each width W in whole vectors, and for two heights, so that the sums stay in
registers. See `pairs.py` for the lists.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from .memory import CACHE_LINE
from .pairs import SOURCE_MASK
from .vectors import (
    I64,
    IS_ARM,
    REGISTERS,
    TILE_ROWS,
    TILE_UNROLL,
    TILE_VECTORS,
    Buffer,
    buffered,
    cases,
    generate_prefetch,
    keep_rolled,
    multiply_add,
    splat,
    void_signature,
)

# A lower tile would only wait for its own sums.
_HALF_ROWS = TILE_ROWS // 2
# The rows that one tile fetches for a later one: a power of two, and no fewer than its own.
_FETCHED_ROWS = 8
# The vectors and depths of the common panels that fit in registers beside half a tile.
_RESIDENT = [
    (vectors, depth)
    for vectors in (1, 2)
    for depth in (4, 8, 16)
    if vectors * (depth + _HALF_ROWS) < REGISTERS
]


@intrinsic
def multiply_rows(
    typing_context: Any,
    rows: Any,
    width: Any,
    depth: Any,
    a: Any,
    a_pairs: Any,
    a_first: Any,
    a_pitch: Any,
    a_shift: Any,
    a_ahead: Any,
    b: Any,
    b_start: Any,
    c: Any,
    c_pairs: Any,
    c_first: Any,
    c_shift: Any,
) -> Any:
    """For r < rows, with s the source of `a_pairs[a_first + r]` and t the target in `c_pairs`:

    c[t + c_shift + w] += sum_d a[s * a_pitch + a_shift + d] * b[b_start + d * W + w]

    It runs on to the end of a tile, and meanwhile fetches the sources `a_ahead` pairs further on.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rows, width, depth, *operands = buffered(context, builder, signature, values)
        a, a_pairs, a_first, a_pitch, a_shift, a_ahead = operands[:6]
        b, b_start, c, c_pairs, c_first, c_shift = operands[6:]
        add, mul = builder.add, builder.mul

        def sources(row: Any, count: int) -> list[Any]:
            return _source_starts(builder, count, a_pairs, add(a_first, row), a_pitch, a_shift)

        def weights(level: Any, columns: int) -> list[Any]:
            return _vectors(builder, b, add(b_start, mul(level, I64(columns))), columns)

        def multiply(row: Any, shape: tuple[int, int, Any], right: Any, beside: Any) -> None:
            reads = [a.row(start, depth) for start in sources(row, shape[0])]
            sums = _sum_products(builder, c, shape, lambda n, level: reads[n](level), right, beside)
            for number, vectors in enumerate(sums):
                pair = c_pairs.item(add(add(c_first, row), I64(number)))
                _add_to(builder, c, add(_target(builder, pair), c_shift), vectors)

        def tile(row: Any, height: int, columns: int) -> None:
            later = sources(add(row, a_ahead), _FETCHED_ROWS)
            fetch = _fetcher(builder, a, later, depth)
            multiply(row, (height, columns, depth), lambda level: weights(level, columns), fetch)

        def resident(columns: int, levels: int) -> None:
            held = [weights(I64(level), columns) for level in range(levels)]
            with cgutils.for_range_slice(builder, I64(0), rows, I64(_HALF_ROWS)) as (row, _):
                for start in sources(add(row, a_ahead), _HALF_ROWS):
                    generate_prefetch(builder, a, start)
                multiply(row, (_HALF_ROWS, columns, levels), lambda d: held[d.constant], None)

        with cases(builder, add(mul(depth, I64(256)), width)) as case:
            for vectors, levels in _RESIDENT:
                with case(levels * 256 + vectors * c.lanes):
                    resident(vectors * c.lanes, levels)
            with case(None):
                _for_each_tile(builder, rows, width, c.lanes, tile)
        return context.get_dummy_value()

    left, sums = (a, a_pairs, a_first, a_pitch, a_shift, a_ahead), (c, c_pairs, c_first, c_shift)
    return void_signature(rows, width, depth, *left, b, b_start, *sums), generate


@intrinsic
def add_outer_products(
    typing_context: Any,
    rows: Any,
    width: Any,
    depth: Any,
    a: Any,
    a_pitch: Any,
    b: Any,
    b_start: Any,
    pairs: Any,
    first: Any,
    c: Any,
    c_start: Any,
) -> Any:
    """For r < rows, with t the target of `pairs[first + d]`:

    c[c_start + r * W + w] += sum_d a[d * a_pitch + r] * b[b_start + t * W + w]

    It reads `a` on to the end of a tile.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rows, width, depth, a, a_pitch, b, b_start, pairs, first, c, c_start = buffered(
            context, builder, signature, values
        )
        add, mul = builder.add, builder.mul

        def tile(row: Any, height: int, columns: int) -> None:
            def left(number: int, level: Any) -> Any:
                return a.item(add(add(row, mul(level, a_pitch)), I64(number)))

            def right(level: Any) -> list[Any]:
                target = _target(builder, pairs.item(add(first, level)))
                return _vectors(builder, b, add(b_start, mul(target, I64(columns))), columns)

            start = add(c_start, mul(row, I64(columns)))
            for offset in range(0, height * columns, _line(c)):
                generate_prefetch(builder, c, add(start, I64(offset)))
            sums = _sum_products(builder, c, (height, columns, depth), left, right)
            for number, vectors in enumerate(sums):
                with builder.if_then(builder.icmp_signed("<", add(row, I64(number)), rows)):
                    _add_to(builder, c, add(start, I64(number * columns)), vectors)

        _for_each_tile(builder, rows, width, c.lanes, tile)
        return context.get_dummy_value()

    left, right = (a, a_pitch), (b, b_start, pairs, first)
    return void_signature(rows, width, depth, *left, *right, c, c_start), generate


@intrinsic
def prefetch_sources(
    typing_context: Any, count: Any, feats: Any, pairs: Any, first: Any, pitch: Any, shift: Any
) -> Any:
    """Start loading `count` values of the sources of a tile's worth of pairs."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        count, feats, *layout = buffered(context, builder, signature, values)
        starts = _source_starts(builder, TILE_ROWS, *layout)
        with cgutils.for_range_slice(builder, I64(0), count, I64(_line(feats))) as (element, _):
            keep_rolled(builder)
            for start in starts:
                generate_prefetch(builder, feats, builder.add(start, element))
        return context.get_dummy_value()

    return void_signature(count, feats, pairs, first, pitch, shift), generate


def _line(array: Buffer) -> int:
    return CACHE_LINE * 8 // array.dtype.bitwidth


def _target(builder: Any, pair: Any) -> Any:
    return builder.lshr(pair, I64(32))


def _source_starts(
    builder: Any, count: int, pairs: Buffer, first: Any, pitch: Any, shift: Any
) -> list[Any]:
    listed = (pairs.item(builder.add(first, I64(n))) for n in range(count))
    sources = (builder.and_(pair, I64(SOURCE_MASK)) for pair in listed)
    return [builder.add(builder.mul(source, pitch), shift) for source in sources]


def _fetcher(
    builder: Any, array: Buffer, starts: list[Any], depth: Any
) -> Callable[[Any, int], None]:
    """Fetch each row's last value now, and return what fetches the rest during the products.

    All at once they would fill the queue of cache misses, and the arithmetic would wait.
    """
    ring = cgutils.alloca_once(builder, I64, size=len(starts))
    for number, start in enumerate(starts):
        generate_prefetch(builder, array, builder.add(start, builder.sub(depth, I64(1))))
        builder.store(start, cgutils.gep(builder, ring, number))
    every = _line(array) // len(starts)

    def fetch(level: Any, step: int) -> None:
        if step % every == 0:
            number = builder.and_(builder.udiv(level, I64(every)), I64(len(starts) - 1))
            start = builder.load(builder.gep(ring, [number]))
            line = builder.and_(level, I64(-_line(array)))
            generate_prefetch(builder, array, builder.add(start, line))

    return fetch


def _for_each_tile(
    builder: Any, rows: Any, width: Any, lanes: int, generate: Callable[[Any, int, int], None]
) -> None:
    """Cover `rows` with whole tiles, and with a half one if that is enough for the last rows."""
    whole = builder.udiv(builder.add(rows, I64(TILE_ROWS - _HALF_ROWS - 1)), I64(TILE_ROWS))
    covered = builder.mul(whole, I64(TILE_ROWS))
    with cases(builder, width) as case:
        for columns in range(lanes, lanes * TILE_VECTORS + 1, lanes):
            with case(columns):
                with cgutils.for_range(builder, whole) as loop:
                    generate(builder.mul(loop.index, I64(TILE_ROWS)), TILE_ROWS, columns)
                with builder.if_then(builder.icmp_signed("<", covered, rows)):
                    generate(covered, _HALF_ROWS, columns)


def _sum_products(
    builder: Any,
    like: Buffer,
    shape: tuple[int, int, Any],
    left: Callable[[int, Any], Any],
    right: Callable[[Any], list[Any]],
    beside: Callable[[Any, int], None] | None = None,
) -> list[list[Any]]:
    """Each row's vectors of `sum_d left(r, d) * right(d)`. A depth that is an int needs no loop.

    `beside` is given each level of a whole tile's main loop, and its step in the unrolled body.
    """
    height, columns, depth = shape
    zero, count = ir.Constant(ir.VectorType(like.element, like.lanes), None), columns // like.lanes
    sums = [[cgutils.alloca_once_value(builder, zero) for _ in range(count)] for _ in range(height)]

    def accumulate(level: Any) -> None:
        vectors = right(level)
        for row, totals in enumerate(sums):
            scalar = splat(builder, left(row, level), like.lanes)
            for vector, total in zip(vectors, totals, strict=True):
                builder.store(multiply_add(builder, scalar, vector, builder.load(total)), total)

    def loop(first: Any, end: Any, unroll: int, fetch: Any) -> None:
        with cgutils.for_range_slice(builder, first, end, I64(unroll)) as (level, _):
            keep_rolled(builder)
            for step in range(unroll):
                if fetch is not None:
                    fetch(builder.add(level, I64(step)), step)
                accumulate(builder.add(level, I64(step)))

    if isinstance(depth, int):
        for level in range(depth):
            accumulate(I64(level))
            if not IS_ARM:  # There the barrier makes LLVM spill the resident weights.
                keep_rolled(builder)
    elif height < TILE_ROWS:
        loop(I64(0), depth, 1, None)
    else:
        unrolled = builder.and_(depth, I64(-TILE_UNROLL))
        loop(I64(0), unrolled, TILE_UNROLL, beside)
        if TILE_UNROLL > 1:
            loop(unrolled, depth, 1, None)
    return [[builder.load(total) for total in totals] for totals in sums]


def _vectors(builder: Any, array: Buffer, start: Any, columns: int) -> list[Any]:
    offsets = range(0, columns, array.lanes)
    return [array.load(builder.add(start, I64(offset)), array.lanes) for offset in offsets]


def _add_to(builder: Any, array: Buffer, start: Any, vectors: list[Any]) -> None:
    for number, vector in enumerate(vectors):
        offset = builder.add(start, I64(number * array.lanes))
        array.store(builder.fadd(array.load(offset, array.lanes), vector), offset)
