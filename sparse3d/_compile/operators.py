"""Submanifold convolution as custom operators, which `torch.compile` keeps inside one graph.

They take coordinates rather than a map, and find the map when they run, so none is ever frozen.
"""

from typing import Any

import torch

from sparse3d_shared._backends.choice import Backend
from sparse3d_shared._geometry.kernel_geometry import KernelGeometry
from sparse3d_shared._geometry.neighbours import NeighbourMap

from .._autograd.products import own_precision
from .._backends import backend_for
from .tracing import sites_of

# Schemas are written out, because PyTorch 2.5 cannot infer one from `list[int]`.
_WHERE = "Tensor coords, SymInt[] kernel, SymInt[] dilation"


@torch.library.custom_op(
    "sparse3d::gather_multiply",
    mutates_args=(),
    schema=f"(Tensor feats, Tensor weight, Tensor? bias, {_WHERE}, bool backwards) -> Tensor",
)
def submanifold_product(
    feats: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    coords: torch.Tensor,
    kernel: list[int],
    dilation: list[int],
    backwards: bool,
) -> torch.Tensor:
    """The convolution with a (G, C_out / G, K, C_in / G) weight, or its adjoint."""
    backend, neighbours = _plan(feats, coords, kernel, dilation)
    if weight.shape[2] != neighbours.table.taps:
        raise ValueError(f"weight has {weight.shape[2]} taps, which is not kernel {kernel}.")
    neighbours = neighbours.reversed() if backwards else neighbours
    with own_precision(feats.device):
        return backend.gather_multiply(feats, weight, bias, *neighbours.gathering()).contiguous()


@torch.library.custom_op(
    "sparse3d::weight_gradient",
    mutates_args=(),
    schema=f"(Tensor outputs, Tensor inputs, {_WHERE}, SymInt groups) -> Tensor",
)
def submanifold_weight_gradient(
    outputs: torch.Tensor,
    inputs: torch.Tensor,
    coords: torch.Tensor,
    kernel: list[int],
    dilation: list[int],
    groups: int,
) -> torch.Tensor:
    backend, neighbours = _plan(inputs, coords, kernel, dilation)
    with own_precision(inputs.device):
        return backend.weight_gradient(outputs, inputs, neighbours.table, groups).contiguous()


def _plan(
    feats: torch.Tensor, coords: torch.Tensor, kernel: list[int], dilation: list[int]
) -> tuple[Backend, NeighbourMap]:
    backend, sites = backend_for(feats), sites_of(coords)
    if len(feats) != len(sites):
        raise ValueError(f"feats has {len(feats)} rows but coords has {len(sites)}.")
    return backend, sites.submanifold_map(
        KernelGeometry.submanifold(kernel, dilation), backend.search
    )


@submanifold_product.register_fake
def _product_shape(feats: torch.Tensor, weight: torch.Tensor, *_: Any) -> torch.Tensor:
    return feats.new_empty((feats.shape[0], weight.shape[0] * weight.shape[1]))


@submanifold_weight_gradient.register_fake
def _weight_gradient_shape(outputs: torch.Tensor, inputs: torch.Tensor, *rest: Any) -> torch.Tensor:
    _, (x, y, z), _, groups = rest
    return inputs.new_empty(
        (groups, outputs.shape[1] // groups, x * y * z, inputs.shape[1] // groups)
    )


def _save_product(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    feats, weight, _, coords, *ctx.geometry, ctx.backwards = inputs
    ctx.save_for_backward(feats, weight, coords)


def _product_backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    feats, weight, coords = ctx.saved_tensors
    where, groups = (coords, *ctx.geometry), weight.shape[0]
    grads: list[torch.Tensor | None] = [None] * 7
    if ctx.needs_input_grad[0]:
        grads[0] = submanifold_product(grad, weight.swapaxes(1, 3), None, *where, not ctx.backwards)
    if ctx.needs_input_grad[1] and ctx.backwards:
        grads[1] = submanifold_weight_gradient(feats, grad, *where, groups).swapaxes(1, 3)
    elif ctx.needs_input_grad[1]:
        grads[1] = submanifold_weight_gradient(grad, feats, *where, groups)
    if ctx.needs_input_grad[2]:
        grads[2] = grad.sum(0)
    return tuple(grads)


def _save_weight_gradient(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.geometry = inputs[3:5]


def _weight_gradient_backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    outputs, inputs, coords = ctx.saved_tensors
    return (
        submanifold_product(inputs, grad, None, coords, *ctx.geometry, False),
        submanifold_product(outputs, grad.swapaxes(1, 3), None, coords, *ctx.geometry, True),
        *[None] * 4,
    )


submanifold_product.register_autograd(_product_backward, setup_context=_save_product)
submanifold_weight_gradient.register_autograd(
    _weight_gradient_backward, setup_context=_save_weight_gradient
)
