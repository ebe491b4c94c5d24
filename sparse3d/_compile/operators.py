"""Submanifold convolution as custom operators, which `torch.compile` keeps inside one graph.

They take coordinates rather than a map, and find the map when they run, so none is ever frozen.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from sparse3d_shared._backends.derivatives import (
    Multiply,
    pull_back_product,
    pull_back_weight_gradient,
)
from sparse3d_shared._geometry.kernel_geometry import KernelGeometry, tap_count
from sparse3d_shared._geometry.neighbours import NeighbourMap
from sparse3d_shared._geometry.sites import SiteSet

from .._arrays.framework import TORCH
from .._autograd.bias import bias_gradient
from .._autograd.products import multiply_untracked, own_precision
from .._backends import backend_for
from .tracing import sites_of, snapshot_of

Operator = Callable[..., torch.Tensor]

# Schemas are written out, because PyTorch 2.5 cannot infer one from `list[int]`.
_WHERE = "Tensor coords, SymInt[] kernel, SymInt[] dilation"
_PRODUCT = f"(Tensor feats, Tensor weight, Tensor? bias, {_WHERE}, bool backwards) -> Tensor"
_WEIGHT_GRADIENT = f"(Tensor outputs, Tensor inputs, {_WHERE}, SymInt groups) -> Tensor"
_OPTIONS: dict[str, Any] = {"mutates_args": ()}
_CAN_OPT_OUT = hasattr(torch.Tag, "cudagraph_unsafe")
if _CAN_OPT_OUT:  # A CUDA graph's replay would skip the search for the map.
    _OPTIONS["tags"] = (torch.Tag.cudagraph_unsafe,)


class Products:
    """What the operators run: the two products of a submanifold kernel, with no autograd."""

    def __init__(self, sites: SiteSet, geometry: KernelGeometry, like: torch.Tensor) -> None:
        self.sites, self.geometry, self.backend = sites, geometry, backend_for(like)

    def neighbours(self) -> NeighbourMap:
        return self.sites.submanifold_map(self.geometry, self.backend.search)

    def multiply(
        self, feats: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, backwards: bool
    ) -> torch.Tensor:
        neighbours = self.neighbours().reversed() if backwards else self.neighbours()
        return multiply_untracked(feats, weight, bias, neighbours, self.backend)

    def weight_gradient(
        self, outputs: torch.Tensor, inputs: torch.Tensor, groups: int
    ) -> torch.Tensor:
        with own_precision(inputs.device):
            return self.backend.weight_gradient(outputs, inputs, self.neighbours().table, groups)


def define_convolution(
    prefix: str,
    products: Callable[[SiteSet, KernelGeometry, torch.Tensor], Products],
    is_cross: bool = False,
) -> Operator:
    """Register a pair of operators, and return the convolution that calls them.

    It takes (feats, weight, bias, coords, kernel, dilation, backwards), with a
    (G, C_out / G, K, C_in / G) weight. `backwards` asks for the adjoint.
    """

    def plan(
        feats: torch.Tensor, coords: torch.Tensor, kernel: list[int], dilation: list[int]
    ) -> Products:
        _refuse_cuda_graph(feats)
        sites = sites_of(coords, len(kernel))
        if sites.axes != len(kernel):
            raise ValueError(f"The kernel is {len(kernel)}D but coords is {sites.axes}D.")
        if len(feats) != len(sites):
            raise ValueError(f"feats has {len(feats)} rows but coords has {len(sites)}.")
        return products(sites, KernelGeometry.submanifold(kernel, dilation, is_cross), feats)

    @torch.library.custom_op(f"sparse3d::{prefix}gather_multiply", **_OPTIONS, schema=_PRODUCT)
    def product(feats: torch.Tensor, weight: torch.Tensor, *rest: Any) -> torch.Tensor:
        bias, *where, backwards = rest
        planned = plan(feats, *where)
        if weight.shape[2] != planned.geometry.taps:
            raise ValueError(f"weight has {weight.shape[2]} taps, which is not kernel {where[1]}.")
        return planned.multiply(feats, weight, bias, backwards).contiguous()

    @torch.library.custom_op(
        f"sparse3d::{prefix}weight_gradient", **_OPTIONS, schema=_WEIGHT_GRADIENT
    )
    def weight_gradient(outputs: torch.Tensor, inputs: torch.Tensor, *rest: Any) -> torch.Tensor:
        *where, groups = rest
        return plan(inputs, *where).weight_gradient(outputs, inputs, groups).contiguous()

    product.register_fake(_product_shape)
    product.register_autograd(
        functools.partial(_product_backward, product, weight_gradient), setup_context=_save_product
    )
    weight_gradient.register_fake(functools.partial(_weight_gradient_shape, is_cross))
    weight_gradient.register_autograd(
        functools.partial(_weight_gradient_backward, product), setup_context=_save_weight_gradient
    )

    def convolution(feats: Any, weight: Any, bias: Any, coords: Any, *rest: Any) -> torch.Tensor:
        # A recorded graph may run in either mode, and `torch.jit.trace` checks that both give one.
        if torch.is_grad_enabled() or TORCH.is_recording():
            coords = _snapshot(coords)
        return product(feats, weight, bias, coords, *rest)

    return convolution


def _refuse_cuda_graph(like: torch.Tensor) -> None:
    if not _CAN_OPT_OUT and like.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"PyTorch {torch.__version__} would freeze a neighbour map into a CUDA graph. "
            'Upgrade it, or compile without mode="reduce-overhead".'
        )


# An operator, because a compiler would drop a plain copy and save the user's array instead.
@torch.library.custom_op("sparse3d::snapshot", **_OPTIONS, schema="(Tensor coords) -> Tensor")
def _snapshot(coords: torch.Tensor) -> torch.Tensor:
    _refuse_cuda_graph(coords)
    return snapshot_of(coords)


# An operator, because a compiler's own sum would depend on the number of threads.
@torch.library.custom_op(
    "sparse3d::bias_gradient", mutates_args=(), schema="(Tensor grad) -> Tensor"
)
def _bias_gradient(grad: torch.Tensor) -> torch.Tensor:
    return bias_gradient(grad.contiguous())


def _save_shape(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.shape = inputs[0].shape


_snapshot.register_fake(lambda coords: coords.new_empty(coords.numel(), dtype=torch.int32))
_bias_gradient.register_fake(lambda grad: grad.new_empty(grad.shape[1]))
_bias_gradient.register_autograd(
    lambda ctx, grad: grad.expand(ctx.shape), setup_context=_save_shape
)


def _product_shape(feats: torch.Tensor, weight: torch.Tensor, *_: Any) -> torch.Tensor:
    return feats.new_empty((feats.shape[0], weight.shape[0] * weight.shape[1]))


def _weight_gradient_shape(
    is_cross: bool, outputs: torch.Tensor, inputs: torch.Tensor, *rest: Any
) -> torch.Tensor:
    _, kernel, _, groups = rest
    return inputs.new_empty(
        (groups, outputs.shape[1] // groups, tap_count(kernel, is_cross), inputs.shape[1] // groups)
    )


def _save_product(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    feats, weight, _, coords, *ctx.sizes, ctx.backwards = inputs
    ctx.save_for_backward(feats, weight, coords)


def _multiply_on(product: Operator, coords: torch.Tensor, sizes: Any) -> Multiply:
    return lambda feats, weight, backwards: product(feats, weight, None, coords, *sizes, backwards)


def _product_backward(
    product: Operator, weight_gradient: Operator, ctx: Any, grad: torch.Tensor
) -> tuple[torch.Tensor | None, ...]:
    (feats, weight, coords), needed = ctx.saved_tensors, ctx.needs_input_grad

    def on_coords(targets: torch.Tensor, sources: torch.Tensor) -> torch.Tensor:
        return weight_gradient(targets, sources, coords, *ctx.sizes, weight.shape[0])

    products = _multiply_on(product, coords, ctx.sizes), on_coords
    grads = pull_back_product(*products, feats, weight, ctx.backwards, grad, needed)
    return *grads, _bias_gradient(grad) if needed[2] else None, *[None] * 4


def _save_weight_gradient(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.sizes = inputs[3:5]


def _weight_gradient_backward(
    product: Operator, ctx: Any, grad: torch.Tensor
) -> tuple[torch.Tensor | None, ...]:
    outputs, inputs, coords = ctx.saved_tensors
    multiply, needed = _multiply_on(product, coords, ctx.sizes), ctx.needs_input_grad
    return *pull_back_weight_gradient(multiply, outputs, inputs, grad, needed), *[None] * 4


submanifold_product = define_convolution("", Products)
cross_product = define_convolution("cross_", Products, is_cross=True)
