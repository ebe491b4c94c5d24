"""Host code whose gradients are computed only for the operands that need them.

MLX does not tell a rule which gradients it wants, since it drops unused ones lazily, and host code
is not lazy. But it calls no rule off the path to a differentiated array. So each operand enters
through a function of its own, whose rule does that operand's share of the work.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import mlx.core as mx


class Operand(NamedTuple):
    """An array and its rules, which may capture the other operands. None may be traced."""

    array: mx.array
    pull_back: Callable[[mx.array], mx.array]  # From the result's gradient to the array's.
    push_forward: Callable[[mx.array], mx.array]  # From its tangent to a term of the result's.


def depending_on(result: mx.array, operands: Sequence[Operand]) -> mx.array:
    """`result`, which host code made of two operands or more, with their derivatives."""
    nothing = mx.broadcast_to(mx.zeros((), result.dtype), result.shape)
    # Forward rules wait for the last one. MLX crashes if one evaluates an array not yet visited.
    waiting: dict[int, mx.array] = {}

    def enter(place: int, operand: Operand) -> Any:
        entry = mx.custom_function(lambda _: nothing)
        entry.vjp(lambda _, grad, __: operand.pull_back(grad))

        @entry.jvp
        def wait(_: mx.array, tangent: mx.array) -> mx.array:
            waiting[place] = tangent
            return nothing

        return entry(operand.array)

    joined = mx.custom_function(lambda *_: result)
    joined.vjp(lambda entries, grad, _: [grad] * len(entries))

    @joined.jvp
    def push_forward(_: Any, tangents: Sequence[mx.array | None]) -> mx.array:
        places = [place for place, tangent in enumerate(tangents) if tangent is not None]
        first, *others = (operands[place].push_forward(waiting.pop(place)) for place in places)
        return sum(others, first)

    return cast(mx.array, joined(*(enter(*each) for each in enumerate(operands))))
