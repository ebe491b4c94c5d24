"""A convolution of a fused model."""

from collections.abc import Hashable, Sequence
from typing import Any, NoReturn, cast

import mlx.core as mx

from sparse3d_shared._backends.choice import Backend
from sparse3d_shared._backends.fused_product import Epilogue, FrozenWeight, multiply_fused
from sparse3d_shared._core.naming import publish
from sparse3d_shared._fusion.layer import FusedLayer
from sparse3d_shared._fusion.model import current_call, refusal
from sparse3d_shared._fusion.values import Operands, Product
from sparse3d_shared._geometry.neighbours import NeighbourMap
from sparse3d_shared._ops.convolution import Convolution, grouped_weight, plan_convolution

from .._arrays.bridge import is_traced, to_numpy
from .._arrays.framework import MLX
from .._autograd.products import each_in_turn
from .._backends import backend_for
from .._convolution import convolve
from .._tensors import MlxSparseTensor
from .stand_ins import is_ordinary, shell_of, stand_in, value_of


def fused_convolution(steps: int, joins: bool) -> Any:
    """What a fused model keeps for a convolution layer, from a pickle's record of its example."""
    return FusedConvolution(steps, joins)


publish("sparse3d_mlx.inner", {"fused_convolution": fused_convolution})


class FusedConvolution(FusedLayer):
    """What a fused model keeps for one convolution layer."""

    framework = MLX
    _rebuild = staticmethod(fused_convolution)

    def __call__(
        self,
        x: MlxSparseTensor,
        weight: mx.array,
        bias: mx.array | None,
        conv: Convolution,
        indice_key: Hashable = None,
        onto: Any = None,
    ) -> MlxSparseTensor:
        """`convolve`, which also gets whatever is unusual or wrong."""
        if not is_ordinary(x):
            return convolve(x, weight, bias, conv, indice_key, onto)
        shell, value = shell_of(x), value_of(x)
        grouped = grouped_weight(shell, shell.feats, weight, bias, conv)
        if (weights := self.weights(weight, bias, value.dtype, conv, lambda: grouped)) is None:
            return convolve(x, weight, bias, conv, indice_key, onto)
        sources = value.sources()
        backend = backend_for(*(source.array for source in sources))
        plan = plan_convolution(shell, conv, weight.shape[1:-1], backend.search, indice_key, onto)
        product = Product(
            self, Operands(sources, weights, plan.neighbours, backend), (weight, bias)
        )
        settled = product.settled(current_call.get() is not None)
        return stand_in(plan.output(shell, shell.feats), settled)

    # An edit in place gives one handle new memory, and leaves the others as they were.
    alias = staticmethod(mx.stop_gradient)
    snapshot = staticmethod(mx.array)

    @staticmethod
    def stamp(*arrays: mx.array | None) -> Hashable:
        if is_traced(*arrays):
            return None
        return tuple(None if array is None else _place(array) for array in arrays)

    @staticmethod
    def multiply(
        backend: Backend,
        sources: tuple[mx.array, ...],
        frozen: FrozenWeight,
        neighbours: NeighbourMap,
        epilogue: Epilogue,
        parameters: tuple[mx.array | None, ...],
    ) -> mx.array:
        count, residuals = len(sources), [] if epilogue.residual is None else [epilogue.residual]
        if backend.name == "cpu" and is_traced(*residuals):
            backend = backend_for(*residuals)

        # The parameters are arguments only so that a gradient for them is refused, and not zero.
        @mx.custom_function
        def product(*arrays: mx.array) -> mx.array:
            last_step = epilogue._replace(residual=arrays[count]) if residuals else epilogue
            return multiply_fused(MLX, backend, arrays[:count], frozen, neighbours, last_step)

        product.vjp(_refuse_gradients)
        product.jvp(_refuse_gradients)

        @product.vmap
        def over_batch(arrays: Sequence[mx.array], axes: Sequence[int | None]) -> Any:
            return each_in_turn(cast(Any, product), arrays, axes)

        return cast(
            mx.array, product(*sources, *residuals, *(p for p in parameters if p is not None))
        )


def _place(array: mx.array) -> Hashable:
    view = to_numpy(array)
    return view.__array_interface__["data"][0], view.shape, view.strides, str(array.dtype)


def _refuse_gradients(*_: Any) -> NoReturn:
    raise refusal("gradients")
