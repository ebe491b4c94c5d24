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
OPTIONS: dict[str, Any] = {"mutates_args": ()}
_CAN_OPT_OUT = hasattr(torch.Tag, "cudagraph_unsafe")
if _CAN_OPT_OUT:  # A CUDA graph's replay would skip the search for the map.
    OPTIONS["tags"] = (torch.Tag.cudagraph_unsafe,)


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
        refuse_cuda_graph(feats)
        sites = sites_of(coords, len(kernel))
        if sites.axes != len(kernel):
            raise ValueError(f"The kernel is {len(kernel)}D but coords is {sites.axes}D.")
        if len(feats) != len(sites):
            raise ValueError(f"feats has {len(feats)} rows but coords has {len(sites)}.")
        return products(sites, KernelGeometry.submanifold(kernel, dilation, is_cross), feats)

    @torch.library.custom_op(f"sparse3d::{prefix}gather_multiply", **OPTIONS, schema=_PRODUCT)
    def product(feats: torch.Tensor, weight: torch.Tensor, *rest: Any) -> torch.Tensor:
        bias, *where, backwards = rest
        planned = plan(feats, *where)
        if weight.shape[2] != planned.geometry.taps:
            raise ValueError(f"weight has {weight.shape[2]} taps, which is not kernel {where[1]}.")
        return planned.multiply(feats, weight, bias, backwards).contiguous()

    @torch.library.custom_op(
        f"sparse3d::{prefix}weight_gradient", **OPTIONS, schema=_WEIGHT_GRADIENT
    )
    def weight_gradient(outputs: torch.Tensor, inputs: torch.Tensor, *rest: Any) -> torch.Tensor:
        *where, groups = rest
        return plan(inputs, *where).weight_gradient(outputs, inputs, groups).contiguous()

    product.register_fake(_product_shape)
    weight_gradient.register_fake(functools.partial(_weight_gradient_shape, is_cross))
    differentiate_products(product, weight_gradient, site_arrays=1)

    def convolution(feats: Any, weight: Any, bias: Any, coords: Any, *rest: Any) -> torch.Tensor:
        return product(feats, weight, bias, kept_for_backward(coords), *rest)

    return convolution


def kept_for_backward(coords: torch.Tensor) -> torch.Tensor:
    """`coords`, or a snapshot of them if a backward pass may read them."""
    # A recorded graph may run in either mode, and `torch.jit.trace` checks that both give one.
    return snapshot(coords) if torch.is_grad_enabled() or TORCH.is_recording() else coords


def refuse_cuda_graph(like: torch.Tensor) -> None:
    if not _CAN_OPT_OUT and like.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"PyTorch {torch.__version__} would freeze a neighbour map into a CUDA graph. "
            'Upgrade it, or compile without mode="reduce-overhead".'
        )


# An operator, because a compiler would drop a plain copy and save the user's array instead.
@torch.library.custom_op("sparse3d::snapshot", **OPTIONS, schema="(Tensor coords) -> Tensor")
def snapshot(coords: torch.Tensor) -> torch.Tensor:
    refuse_cuda_graph(coords)
    return snapshot_of(coords)


# An operator, because a compiler's own sum would depend on the number of threads.
@torch.library.custom_op(
    "sparse3d::bias_gradient", mutates_args=(), schema="(Tensor grad) -> Tensor"
)
def _bias_gradient(grad: torch.Tensor) -> torch.Tensor:
    return bias_gradient(grad.contiguous())


def _save_shape(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.shape = inputs[0].shape


snapshot.register_fake(lambda coords: coords.new_empty(coords.numel(), dtype=torch.int32))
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


def differentiate_products(product: Any, weight_gradient: Any, site_arrays: int) -> None:
    """Give a pair of operators their derivatives, which are the same pair again.

    After its operands, each takes so many arrays of sites, then sizes, then one more argument.
    """

    def save_product(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        feats, weight, _, *where, ctx.backwards = inputs
        ctx.save_for_backward(feats, weight, *where[:site_arrays])
        ctx.sizes = where[site_arrays:]

    def save_weight_gradient(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.save_for_backward(*inputs[: 2 + site_arrays])
        ctx.sizes = inputs[2 + site_arrays : -1]

    def multiply_on(where: list[Any]) -> Multiply:
        return lambda feats, weight, backwards: product(feats, weight, None, *where, backwards)

    def product_backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (feats, weight, *arrays), needed = ctx.saved_tensors, ctx.needs_input_grad
        where = [*arrays, *ctx.sizes]

        def on_sites(targets: torch.Tensor, sources: torch.Tensor) -> torch.Tensor:
            return weight_gradient(targets, sources, *where, weight.shape[0])

        products = multiply_on(where), on_sites
        grads = pull_back_product(*products, feats, weight, ctx.backwards, grad, needed)
        return *grads, _bias_gradient(grad) if needed[2] else None, *[None] * (len(where) + 1)

    def weight_gradient_backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (outputs, inputs, *arrays), needed = ctx.saved_tensors, ctx.needs_input_grad
        where = [*arrays, *ctx.sizes]
        grads = pull_back_weight_gradient(multiply_on(where), outputs, inputs, grad, needed)
        return *grads, *[None] * (len(where) + 1)

    product.register_autograd(product_backward, setup_context=save_product)
    weight_gradient.register_autograd(weight_gradient_backward, setup_context=save_weight_gradient)


submanifold_product = define_convolution("", Products)
cross_product = define_convolution("cross_", Products, is_cross=True)
