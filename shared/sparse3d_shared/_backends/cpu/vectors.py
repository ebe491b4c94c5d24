"""The parts of explicit vector code: the host's tile shape, loads, and changes of precision.

Numba has no half types, so kernels see float16 as int16 and bfloat16 as uint16.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from .memory import CACHE_LINE

# By precision: the dtype that kernels see, and the one that they compute in.
DTYPES = {
    "float16": (np.int16, np.float32),
    "bfloat16": (np.uint16, np.float32),
    "float32": (np.float32, np.float32),
    "float64": (np.float64, np.float64),
}

_TRIPLE, CPU_NAME, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
FEATURES = frozenset(each[1:] for each in _FEATURES.split(",") if each.startswith("+"))
IS_ARM = _TRIPLE.startswith(("aarch64", "arm64"))
# Without the instructions, LLVM calls a runtime helper that Numba may not link.
CONVERTS_FLOAT16 = IS_ARM or "f16c" in FEATURES


def _tile_shape() -> tuple[int, int, int]:
    """Rows, vectors a row and bytes a vector: the sums that fit beside one row of operands."""
    if "avx512f" in FEATURES:
        return 8, 3, 64
    if IS_ARM:
        return 6, 4, 16
    return 6 if "fma" in FEATURES else 4, 2, 32 if "avx" in FEATURES else 16


TILE_ROWS, TILE_VECTORS, _VECTOR_BYTES = _tile_shape()
REGISTERS = 32 if IS_ARM or "avx512f" in FEATURES else 16
# On Arm, LLVM pairs the loads of unrolled steps, which pushes sums out of the registers.
TILE_UNROLL = 1 if IS_ARM else 4
# The widest step of a reduction. On Arm, LLVM loads its operands first, and they must fit too.
REDUCE_BYTES = 128 if IS_ARM else 256
_I32, I64 = ir.IntType(32), ir.IntType(64)


def lanes_of(dtype: Any) -> int:
    return _VECTOR_BYTES // np.dtype(dtype).itemsize


class Buffer:
    """A flat array inside generated code."""

    def __init__(self, context: Any, builder: Any, array_type: Any, value: Any) -> None:
        self._context, self._builder = context, builder
        self._array = context.make_array(array_type)(context, builder, value)
        self.dtype = array_type.dtype
        self.element = context.get_data_type(self.dtype)
        self.data = self._array.data
        self.lanes = _VECTOR_BYTES * 8 // self.dtype.bitwidth

    def pointer(self, offset: Any, width: int = 1) -> Any:
        if self._context.enable_boundscheck:
            self._check_bounds(offset, width)
        return self._builder.gep(self.data, [offset], inbounds=True)

    def _check_bounds(self, offset: Any, width: int) -> None:
        """Numba's own check has four branches, and would make the tiles very slow to compile."""
        builder, function = self._builder, self._builder.function
        if not hasattr(function, "out_of_bounds"):
            function.out_of_bounds = builder.append_basic_block("out_of_bounds")
            with builder.goto_block(function.out_of_bounds):
                self._context.call_conv.return_user_exc(builder, IndexError, ("out of bounds",))
        room = builder.sub(builder.sub(self._array.nitems, I64(width)), offset)
        inside = builder.append_basic_block("in_bounds")
        is_inside = builder.icmp_signed(">=", builder.or_(offset, room), I64(0))
        builder.cbranch(is_inside, inside, function.out_of_bounds)
        builder.position_at_end(inside)

    def row(self, offset: Any, length: Any) -> Callable[[Any], Any]:
        """A reader of the values from `offset` on, through an address in a register of its own.

        LLVM would index one shared address, which splits each instruction in two on Intel.
        """
        builder = self._builder
        if self._context.enable_boundscheck:
            self._check_bounds(builder.add(offset, builder.sub(length, I64(1))), 1)
        start = self.pointer(offset)
        hidden = builder.asm(ir.FunctionType(start.type, [start.type]), "", "=r,0", [start], False)
        return lambda place: builder.load(builder.gep(hidden, [place], inbounds=True))

    def item(self, offset: Any) -> Any:
        return self._builder.load(self.pointer(offset))

    def load(self, offset: Any, width: int) -> Any:
        return self._builder.load(self._vector_pointer(offset, width), align=1)

    def store(self, vector: Any, offset: Any) -> None:
        self._builder.store(vector, self._vector_pointer(offset, vector.type.count), align=1)

    def _vector_pointer(self, offset: Any, width: int) -> Any:
        vector = ir.VectorType(self.element, width)
        return self._builder.bitcast(self.pointer(offset, width), vector.as_pointer())


def buffered(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    return [
        Buffer(context, builder, kind, value) if isinstance(kind, types.Array) else value
        for kind, value in zip(signature.args, values, strict=True)
    ]


def void_signature(*arguments: Any) -> Any:
    return types.void(*(a if isinstance(a, types.Array) else types.int64 for a in arguments))


def splat(builder: Any, scalar: Any, width: int) -> Any:
    undefined = ir.Constant(ir.VectorType(scalar.type, width), ir.Undefined)
    first = builder.insert_element(undefined, scalar, _I32(0))
    return builder.shuffle_vector(first, undefined, ir.Constant(ir.VectorType(_I32, width), None))


def multiply_add(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    vector = addend.type
    name = f"llvm.fmuladd.v{vector.count}{vector.element.intrinsic_name}"
    kind = ir.FunctionType(vector, [vector] * 3)
    return builder.call(
        cgutils.get_or_insert_function(builder.module, kind, name), [left, right, addend]
    )


def lane_bits(builder: Any, flags: Any) -> Any:
    """An int64 with a bit for each lane of a comparison's result. Lanes come in sixteens."""
    lanes = flags.type.count
    if not IS_ARM:
        return builder.zext(builder.bitcast(flags, ir.IntType(lanes)), I64)
    # Arm has no instruction for that cast, and older LLVM moves the lanes out one by one.
    bits = ir.Constant(ir.VectorType(ir.IntType(16), 16), [1 << lane for lane in range(16)])
    kind = ir.FunctionType(bits.type.element, [bits.type])
    add_up = cgutils.get_or_insert_function(builder.module, kind, "llvm.vector.reduce.add.v16i16")
    total = I64(0)
    for first in range(0, lanes, 16):
        chosen = ir.Constant(ir.VectorType(_I32, 16), list(range(first, first + 16)))
        part = builder.select(builder.shuffle_vector(flags, flags, chosen), bits, bits.type(None))
        part = builder.zext(builder.call(add_up, [part]), I64)
        total = builder.or_(total, builder.shl(part, I64(first)))
    return total


@intrinsic
def copy_row(
    typing_context: Any, count: Any, source: Any, source_start: Any, target: Any, target_start: Any
) -> Any:
    """Copy `count` values, converting them."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        count, source, source_start, target, target_start = buffered(
            context, builder, signature, values
        )
        width = CACHE_LINE * 8 // max(source.dtype.bitwidth, target.dtype.bitwidth)

        def move(offset: Any, lanes: int) -> None:
            vector = source.load(builder.add(source_start, offset), lanes)
            vector = convert(builder, vector, source.dtype, target.dtype)
            target.store(vector, builder.add(target_start, offset))

        whole = builder.and_(count, I64(-width))
        with cgutils.for_range_slice(builder, I64(0), whole, I64(width)) as (offset, _):
            keep_rolled(builder)
            move(offset, width)
        # The rest in halves, quarters and so on.
        with builder.if_then(builder.icmp_signed("!=", count, whole)):
            for lanes in (width >> shift for shift in range(1, width.bit_length())):
                with builder.if_then(cgutils.is_not_null(builder, builder.and_(count, I64(lanes)))):
                    move(builder.and_(count, I64(-2 * lanes)), lanes)
        return context.get_dummy_value()

    return void_signature(count, source, source_start, target, target_start), generate


@intrinsic
def transpose_square(
    typing_context: Any,
    source: Any,
    source_start: Any,
    source_pitch: Any,
    target: Any,
    target_start: Any,
    target_pitch: Any,
) -> Any:
    """Copy as many rows as a vector has lanes, a vector from each, into as many columns."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        source, source_start, source_pitch, target, target_start, target_pitch = buffered(
            context, builder, signature, values
        )
        for row, vector in enumerate(load_columns(builder, source, source_start, source_pitch)):
            target.store(vector, builder.add(target_start, builder.mul(target_pitch, I64(row))))
        return context.get_dummy_value()

    layout = source, source_start, source_pitch, target, target_start, target_pitch
    return void_signature(*layout), generate


def load_columns(builder: Any, array: Buffer, start: Any, pitch: Any) -> list[Any]:
    """The columns of a square with a vector in each row."""
    lanes, half = array.lanes, array.lanes // 2
    rows = [array.load(builder.add(start, builder.mul(pitch, I64(n))), lanes) for n in range(lanes)]
    # Each round moves one bit of the row's number into the lane's.
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [vector for pair in pairs for vector in interleaved(builder, *pair)]
    return rows


def interleaved(builder: Any, even: Any, odd: Any) -> list[Any]:
    """Two vectors that take their lanes from these two in turn."""
    lanes = even.type.count
    order = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
    masks = (ir.Constant(ir.VectorType(_I32, lanes), order[n : n + lanes]) for n in (0, lanes))
    return [builder.shuffle_vector(even, odd, mask) for mask in masks]


@contextlib.contextmanager
def cases(builder: Any, value: Any) -> Iterator[Callable[[int | None], Any]]:
    """A switch on an int64: `with case(n)` holds the code for n, and `case(None)` for the rest."""
    done = builder.append_basic_block("cases.done")
    switch = builder.switch(value, done)

    @contextlib.contextmanager
    def case(number: int | None) -> Iterator[None]:
        block = builder.append_basic_block(f"case.{number}")
        if number is None:
            switch.default = block
        else:
            switch.add_case(I64(number), block)
        builder.position_at_end(block)
        yield
        builder.branch(done)

    yield case
    builder.position_at_end(done)


def keep_rolled(builder: Any) -> None:
    """Stop LLVM from unrolling a short loop, or turning it into a call to memcpy."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)


def convert(builder: Any, vector: Any, source: Any, target: Any) -> Any:
    if source == target:
        return vector
    half, single, short, word = (
        ir.VectorType(element, vector.type.count)
        for element in (ir.HalfType(), ir.FloatType(), ir.IntType(16), _I32)
    )

    def words(value: int) -> Any:
        return ir.Constant(word, [value] * word.count)

    if source == types.int16:
        return builder.fpext(builder.bitcast(vector, half), single)
    if target == types.int16:
        return builder.bitcast(builder.fptrunc(vector, half), short)
    if source == types.uint16:
        return builder.bitcast(builder.shl(builder.zext(vector, word), words(16)), single)
    # To bfloat16: round to nearest, ties to even. The carry could turn a NaN into a zero.
    bits = builder.bitcast(vector, word)
    odd = builder.and_(builder.lshr(bits, words(16)), words(1))
    rounded = builder.lshr(builder.add(builder.add(bits, words(0x7FFF)), odd), words(16))
    is_nan = builder.fcmp_unordered("uno", vector, vector)
    return builder.trunc(builder.select(is_nan, words(0x7FC0), rounded), short)


@intrinsic
def prefetch(typing_context: Any, array: Any, offset: Any) -> Any:
    """Start loading the cache line of `array[offset]`. Harmless out of bounds."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        generate_prefetch(builder, *buffered(context, builder, signature, values))
        return context.get_dummy_value()

    return void_signature(array, offset), generate


def generate_prefetch(builder: Any, array: Buffer, offset: Any) -> None:
    address = builder.bitcast(builder.gep(array.data, [offset]), cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [address, _I32(0), _I32(3), _I32(1)])
