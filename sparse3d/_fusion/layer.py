"""A convolution of a fused model."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from sparse3d_shared._backends.choice import Backend
from sparse3d_shared._backends.fused_product import Epilogue, FrozenWeight, multiply_fused
from sparse3d_shared._core.naming import publish
from sparse3d_shared._fusion.folding import Weights
from sparse3d_shared._fusion.layer import FusedLayer
from sparse3d_shared._fusion.model import current_call, refusal
from sparse3d_shared._fusion.values import Borrowed, Join, Operands, Product, Value
from sparse3d_shared._geometry.neighbours import NeighbourMap, NeighbourTable
from sparse3d_shared._ops.convolution import Convolution, grouped_weight, plan_convolution

from .._arrays.framework import TORCH
from .._autograd.flops import counted_product
from .._autograd.products import is_autocasting, own_precision
from .._backends import backend_for
from .._convolution import convolve
from .._private import count_dispatch_modes, edit_count, is_plain_call, is_transforming
from .._tensors import SparseTensor
from .rules import FUSED_FUNCTIONS
from .stand_ins import RULES, needs_gradient, stand_in, value_of

RULES.update(FUSED_FUNCTIONS)  # Here, since the rules make stand-ins and stand-ins use the rules.


def fused_convolution(steps: int, joins: bool) -> Any:
    """What a fused model keeps for a convolution layer, from a pickle's record of its example."""
    return FusedConvolution(steps, joins)


publish("sparse3d.inner", {"fused_convolution": fused_convolution})


class FusedConvolution(FusedLayer):
    """What a fused model keeps for one convolution layer."""

    framework = TORCH
    _rebuild = staticmethod(fused_convolution)

    def __call__(
        self,
        x: SparseTensor,
        weight: Tensor,
        bias: Tensor | None,
        conv: Convolution,
        indice_key: Hashable = None,
        onto: Any = None,
    ) -> SparseTensor:
        """`convolve`, which also gets whatever is unusual or wrong."""
        found = None
        if is_plain_call() and isinstance(x, SparseTensor):

            def group(feats: Tensor) -> Tensor:
                return grouped_weight(x, feats, weight, bias, conv)

            found = self._inputs(x.feats, weight, bias, conv, group)
        if found is None:
            return convolve(x, weight, bias, conv, indice_key, onto)
        sources, weights = found
        backend = backend_for(sources[0].array)
        plan = plan_convolution(x, conv, weight.shape[1:-1], backend.search, indice_key, onto)
        product = Product(self, Operands(sources, weights, plan.neighbours, backend))
        return plan.output(x, stand_in(product.settled(current_call.get() is not None)))

    def linear(self, feats: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """`nn.functional.linear`, as a convolution of one tap if there is something to fuse."""
        call, found = current_call.get() if is_plain_call() else None, None
        if call is not None and (self.lesson.expects_more(0) or isinstance(value_of(feats), Join)):
            found = self._inputs(feats, weight, bias, None, lambda _: weight[None, :, None])
        if call is None or found is None:
            return nn.functional.linear(feats, weight, bias)
        sources, weights = found
        ops, rows = TORCH.plan_ops(sources[0].array), len(feats)

        def same_rows() -> NeighbourMap:
            entries = ops.astype(ops.arange(rows), "int32").reshape(rows, 1)
            return NeighbourMap(NeighbourTable(ops, entries, rows))

        neighbours = call.cache.get_or_build((ops, rows), same_rows)
        operands = Operands(sources, weights, neighbours, backend_for(sources[0].array))
        return stand_in(Product(self, operands).settled())

    def _inputs(
        self,
        feats: Tensor,
        weight: Any,
        bias: Any,
        setting: Hashable,
        group: Callable[[Tensor], Tensor],
    ) -> tuple[tuple[Value, ...], Weights] | None:
        """The sources and weights in the dtype that autocast asks for, if they are ordinary."""
        parameters = (weight,) if bias is None else (weight, bias)
        if is_transforming() or any(type(p) not in (Tensor, nn.Parameter) for p in parameters):
            return None
        value = value_of(feats)
        if needs_gradient(weight, bias, feats if value is None else None):
            raise refusal("features or weights that require grad, outside torch.no_grad()")
        device, dtype = weight.device, weight.dtype
        if value is None or value.device != device or device.type == "meta":
            return None
        if any((p.device, p.dtype) != (device, dtype) for p in parameters[1:]):
            return None
        if is_autocasting(device) and {dtype, feats.dtype} <= _AUTOCAST:
            dtype = torch.get_autocast_dtype(device.type)
        elif value.dtype != dtype or dtype not in _FLOATS:
            return None
        weights = self.weights(
            weight, bias, dtype, setting, lambda: group(weight.new_empty(()).expand(value.shape))
        )
        if weights is None or tuple(value.shape[1:]) != (weights.in_channels,):
            return None
        sources = value.sources()
        if value.dtype != dtype:
            sources = tuple(Borrowed(each.array.to(dtype), device) for each in sources)
        return sources, weights

    alias = staticmethod(Tensor.detach)
    snapshot = staticmethod(Tensor.clone)

    @staticmethod
    def stamp(*arrays: Tensor | None) -> Hashable:
        stamps: list[Hashable] = []
        for array in arrays:
            if array is None:
                stamps.append(None)
            elif array.is_inference():  # Its edits are not counted.
                return None
            else:
                layout = array.shape, array.stride(), array.dtype
                stamps.append((array.data_ptr(), edit_count(array), layout))
        return tuple(stamps)

    @staticmethod
    def multiply(
        backend: Backend,
        sources: tuple[Tensor, ...],
        frozen: FrozenWeight,
        neighbours: NeighbourMap,
        epilogue: Epilogue,
        parameters: tuple[Tensor | None, ...],
    ) -> Tensor:
        with own_precision(sources[0].device), torch.no_grad():
            if count_dispatch_modes():
                with counted_product(neighbours.table, frozen.weight):
                    return multiply_fused(TORCH, backend, sources, frozen, neighbours, epilogue)
            return multiply_fused(TORCH, backend, sources, frozen, neighbours, epilogue)


_AUTOCAST = frozenset({torch.float16, torch.bfloat16, torch.float32})
_FLOATS = _AUTOCAST | {torch.float64}
