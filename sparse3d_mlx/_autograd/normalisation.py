"""Batch and layer norm's kernels, differentiable to any order."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import mlx.core as mx

from sparse3d_shared._ops.normalisation import Normalisation

from .._arrays.bridge import is_traced
from .._backends import cpu

_Function = Callable[..., list[mx.array]]


def find_kernels(call: Normalisation, operands: Sequence[mx.array]) -> bool:
    return call.find_kernels(lambda: cpu.load(*operands), operands[0])


def run_kernels(call: Normalisation, operands: Sequence[mx.array]) -> mx.array:
    """Run a call that has found its kernels."""
    kernels, count = cast(Any, call.kernels), len(operands)

    def by_formula(grad: mx.array, out: mx.array, *operands: mx.array) -> list[mx.array]:
        return call.pull_back(grad, out, operands)[:count]

    def by_kernels(grad: mx.array, out: mx.array, *operands: mx.array) -> list[mx.array]:
        if is_traced(grad):  # A derivative can be traced where its forward pass was not.
            return by_formula(grad, out, *operands)
        return kernels.backward(grad, out, operands, [True] * count)

    backward = differentiable_like(by_kernels, by_formula)
    forward = differentiable_like(lambda *o: [kernels.forward(*o)], lambda *o: [call.formula(*o)])
    # `out` only gates, so it has no gradient.
    forward.vjp(
        lambda primals, grads, outs: backward(grads[0], mx.stop_gradient(outs[0]), *primals)
    )
    return cast(mx.array, forward(*operands)[0])


def differentiable_like(host_code: _Function, formula: _Function) -> Any:
    """`host_code`, with the derivatives of a formula that gives the same values."""
    function = mx.custom_function(host_code)

    @function.vjp
    def pull_back(primals: Sequence[mx.array], grads: Sequence[mx.array], _: Any) -> list[mx.array]:
        return mx.vjp(formula, _listed(primals), list(grads))[1]

    @function.jvp
    def push_forward(primals: Sequence[mx.array], tangents: Sequence[Any]) -> list[mx.array]:
        pairs = zip(_listed(primals), _listed(tangents), strict=True)
        filled = [mx.zeros_like(primal) if each is None else each for primal, each in pairs]
        return mx.jvp(formula, _listed(primals), filled)[1]

    return function


def _listed(arguments: Any) -> list[Any]:
    """MLX hands a rule a lone argument bare."""
    return [arguments] if isinstance(arguments, mx.array) else list(arguments)
