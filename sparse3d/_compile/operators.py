"""Submanifold convolution as custom operators, which `torch.compile` keeps inside one graph.

They take coordinates rather than a map, and find the map when they run, so none is ever frozen.
"""

from typing import Any

import torch

from sparse3d_shared._backends.choice import Backend
from sparse3d_shared._backends.derivatives import (
    Multiply,
    pull_back_product,
    pull_back_weight_gradient,
)
from sparse3d_shared._geometry.kernel_geometry import KernelGeometry
from sparse3d_shared._geometry.neighbours import NeighbourMap

from .._autograd.products import multiply_untracked, own_precision
from .._backends import backend_for
from .tracing import sites_of

# Schemas are written out, because PyTorch 2.5 cannot infer one from `list[int]`.
_WHERE = "Tensor coords, SymInt[] kernel, SymInt[] dilation"
_OPTIONS: dict[str, Any] = {"mutates_args": ()}
_CAN_OPT_OUT = hasattr(torch.Tag, "cudagraph_unsafe")
if _CAN_OPT_OUT:  # A CUDA graph's replay would skip the search for the map.
    _OPTIONS["tags"] = (torch.Tag.cudagraph_unsafe,)


@torch.library.custom_op(
    "sparse3d::gather_multiply",
    **_OPTIONS,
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
    return multiply_untracked(feats, weight, bias, neighbours, backend).contiguous()


@torch.library.custom_op(
    "sparse3d::weight_gradient",
    **_OPTIONS,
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
    if not _CAN_OPT_OUT and feats.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"PyTorch {torch.__version__} would freeze a neighbour map into a CUDA graph. "
            'Upgrade it, or compile without mode="reduce-overhead".'
        )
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
    feats, weight, _, coords, *ctx.sizes, ctx.backwards = inputs
    ctx.save_for_backward(feats, weight, coords)


def _multiply_on(coords: torch.Tensor, sizes: Any) -> Multiply:
    return lambda feats, weight, backwards: submanifold_product(
        feats, weight, None, coords, *sizes, backwards
    )


def _product_backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    (feats, weight, coords), needed = ctx.saved_tensors, ctx.needs_input_grad

    def weight_gradient(targets: torch.Tensor, sources: torch.Tensor) -> torch.Tensor:
        return submanifold_weight_gradient(targets, sources, coords, *ctx.sizes, weight.shape[0])

    products = _multiply_on(coords, ctx.sizes), weight_gradient
    grads = pull_back_product(*products, feats, weight, ctx.backwards, grad, needed)
    return *grads, grad.sum(0) if needed[2] else None, *[None] * 4


def _save_weight_gradient(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.sizes = inputs[3:5]


def _weight_gradient_backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    outputs, inputs, coords = ctx.saved_tensors
    multiply, needed = _multiply_on(coords, ctx.sizes), ctx.needs_input_grad
    return *pull_back_weight_gradient(multiply, outputs, inputs, grad, needed), *[None] * 4


submanifold_product.register_autograd(_product_backward, setup_context=_save_product)
submanifold_weight_gradient.register_autograd(
    _weight_gradient_backward, setup_context=_save_weight_gradient
)
