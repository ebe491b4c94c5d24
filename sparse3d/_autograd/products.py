"""A backend's two products as functions that are differentiable to any order."""

import contextlib
import functools
from typing import Any

import torch

from sparse3d_shared._backends.choice import Backend
from sparse3d_shared._backends.derivatives import pull_back_product, pull_back_weight_gradient
from sparse3d_shared._backends.map_product import multiply_over, prepare, weight_gradient_over
from sparse3d_shared._geometry.neighbours import NeighbourMap

from .._arrays.bridge import stored
from .._arrays.framework import TORCH
from .._private import (
    count_dispatch_modes,
    is_transforming,
    is_zero_tensor,
    refuse_fake,
    refuse_recorded_backward,
)
from .bias import bias_gradient
from .flops import counted, counted_product


def gather_multiply(
    feats: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    neighbours: NeighbourMap,
    backend: Backend,
) -> torch.Tensor:
    """Convolve (N, C_in) features over a map with a (G, C_out / G, K, C_in / G) weight."""
    if feats.is_meta:
        with counted_product(neighbours.table, weight):
            return feats.new_empty((prepare(neighbours), weight.shape[:2].numel()))
    if needs_autograd(feats, weight, bias):
        return _GatherMultiply.apply(feats, weight, bias, neighbours, backend)
    return multiply_untracked(feats, weight, bias, neighbours, backend)


def multiply_untracked(
    feats: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    neighbours: NeighbourMap,
    backend: Backend,
) -> torch.Tensor:
    refuse_fake(weight, bias)
    if is_zero_tensor(feats) or is_zero_tensor(weight):
        feats, weight = stored(feats), stored(weight)
    if count_dispatch_modes():
        with own_precision(feats.device), counted_product(neighbours.table, weight):
            return multiply_over(TORCH, backend, feats, weight, bias, neighbours)
    if not is_autocasting(feats.device):
        return multiply_over(TORCH, backend, feats, weight, bias, neighbours)
    with own_precision(feats.device):
        return multiply_over(TORCH, backend, feats, weight, bias, neighbours)


def needs_autograd(*operands: torch.Tensor | None) -> bool:
    """Whether a kernel must run inside its autograd function, which costs more than a launch.

    Under a transform that the function does not support, it raises where the bare kernel would
    give zeros.
    """
    if torch.is_grad_enabled():
        for operand in operands:
            if operand is not None and operand.requires_grad:
                return True
    return is_transforming()


def is_autocasting(device: torch.device) -> bool:
    kind = device.type
    # The compiler of PyTorch 2.5 cannot trace the general question.
    has_autocast = kind in ("cpu", "cuda") or torch.amp.is_autocast_available(kind)
    return has_autocast and torch.is_autocast_enabled(kind)


def own_precision(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if is_autocasting(device):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


@functools.lru_cache(1024)
def _gradient_order(strides: tuple[int, ...], backwards: bool) -> tuple[int, ...] | None:
    """The axes of a backend's weight gradient by the weight's strides, unless that is as usual."""
    # A backwards product swaps the input and output channels.
    steps = (strides[0], *strides[:0:-1]) if backwards else strides
    order = 0, *sorted((1, 2, 3), key=lambda axis: -steps[axis])
    return None if order == (0, 1, 2, 3) else order


class _Products:
    """Both products over one table, for the derivative rules."""

    def __init__(self, neighbours: NeighbourMap, backend: Backend, weight: torch.Tensor) -> None:
        self.table, self.backend, self.groups = neighbours.table, backend, weight.shape[0]
        # Autograd would copy a gradient that is not laid out as its parameter is.
        self.order = _gradient_order(weight.stride(), neighbours.backwards)

    def multiply(self, feats: torch.Tensor, weight: torch.Tensor, backwards: bool) -> torch.Tensor:
        neighbours = NeighbourMap(self.table, backwards)
        return gather_multiply(feats, weight, None, neighbours, self.backend)

    def weight_gradient(self, targets: torch.Tensor, sources: torch.Tensor) -> torch.Tensor:
        if needs_autograd(targets, sources):
            return _WeightGradient.apply(targets, sources, self)
        return self.weight_gradient_untracked(targets, sources, self.order)

    def weight_gradient_untracked(
        self, targets: torch.Tensor, sources: torch.Tensor, order: tuple[int, ...] | None = None
    ) -> torch.Tensor:
        if is_zero_tensor(targets) or is_zero_tensor(sources):
            targets, sources = stored(targets), stored(sources)
        operands = TORCH, self.backend, targets, sources, self.table, self.groups, order
        with own_precision(sources.device):
            if not count_dispatch_modes():
                return weight_gradient_over(*operands)
            weights_per_tap = targets.shape[1] * sources.shape[1] // self.groups
            with counted("weight_gradient", self.table, weights_per_tap):
                return weight_gradient_over(*operands)


class _GatherMultiply(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        feats: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        neighbours: NeighbourMap,
        backend: Backend,
    ) -> torch.Tensor:
        needs_feats, needs_weight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(feats if needs_weight else None, weight if needs_feats else None)
        ctx.products = _Products(neighbours, backend, weight)
        ctx.backwards = neighbours.backwards
        return multiply_untracked(feats, weight, bias, neighbours, backend)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refuse_recorded_backward()
        (feats, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        products, grad = (ctx.products.multiply, ctx.products.weight_gradient), grad.contiguous()
        grads = pull_back_product(*products, feats, weight, ctx.backwards, grad, needed)
        return *grads, bias_gradient(grad) if needed[2] else None, None, None


class _WeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, targets: torch.Tensor, sources: torch.Tensor, products: _Products
    ) -> torch.Tensor:
        ctx.save_for_backward(targets, sources)
        ctx.products = products
        return products.weight_gradient_untracked(targets, sources)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refuse_recorded_backward()
        (targets, sources), needed = ctx.saved_tensors, ctx.needs_input_grad
        return *pull_back_weight_gradient(
            ctx.products.multiply, targets, sources, grad, needed
        ), None
