"""A backend's two products as differentiable functions.

Each one's derivatives are the two products again, so derivatives of any order are right.
"""

import contextlib
from typing import Any

import torch

from sparse3d_shared._backends.choice import Backend
from sparse3d_shared._geometry.neighbours import NeighbourMap


def gather_multiply(
    feats: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    neighbours: NeighbourMap,
    backend: Backend,
) -> torch.Tensor:
    """Convolve (N, C_in) features over a map with a (G, C_out / G, K, C_in / G) weight."""
    if feats.is_meta:
        return feats.new_empty((neighbours.gathering()[0].target_count, weight.shape[:2].numel()))
    return _GatherMultiply.apply(feats, weight, bias, neighbours, backend)


def _weight_gradient(
    outputs: torch.Tensor,
    inputs: torch.Tensor,
    groups: int,
    neighbours: NeighbourMap,
    backend: Backend,
) -> torch.Tensor:
    if neighbours.backwards:  # The same sum over the same pairs, with no transposed table.
        return _weight_gradient(inputs, outputs, groups, neighbours.reversed(), backend).swapaxes(
            1, 3
        )
    return _WeightGradient.apply(outputs, inputs, groups, neighbours, backend)


def is_autocasting(device: torch.device) -> bool:
    # The compiler of PyTorch 2.5 cannot trace the general question.
    has_autocast = device.type in ("cpu", "cuda") or torch.amp.is_autocast_available(device.type)
    return has_autocast and torch.is_autocast_enabled(device.type)


def own_precision(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if is_autocasting(device):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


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
        ctx.neighbours, ctx.backend, ctx.groups = neighbours, backend, weight.shape[0]
        with own_precision(feats.device):
            return backend.gather_multiply(feats, weight, bias, *neighbours.gathering())

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (feats, weight), neighbours, backend = ctx.saved_tensors, ctx.neighbours, ctx.backend
        grad = grad.contiguous()
        grads: list[torch.Tensor | None] = [None] * 5
        if ctx.needs_input_grad[0]:
            grads[0] = gather_multiply(
                grad, weight.swapaxes(1, 3), None, neighbours.reversed(), backend
            )
        if ctx.needs_input_grad[1]:
            grads[1] = _weight_gradient(grad, feats, ctx.groups, neighbours, backend)
        if ctx.needs_input_grad[2]:
            grads[2] = grad.sum(0)
        return tuple(grads)


class _WeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        outputs: torch.Tensor,
        inputs: torch.Tensor,
        groups: int,
        neighbours: NeighbourMap,
        backend: Backend,
    ) -> torch.Tensor:
        ctx.save_for_backward(outputs, inputs)
        ctx.neighbours, ctx.backend = neighbours, backend
        with own_precision(inputs.device):
            return backend.weight_gradient(outputs, inputs, neighbours.table, groups)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (outputs, inputs), neighbours, backend = ctx.saved_tensors, ctx.neighbours, ctx.backend
        grads: list[torch.Tensor | None] = [None] * 5
        if ctx.needs_input_grad[0]:
            grads[0] = gather_multiply(inputs, grad, None, neighbours, backend)
        if ctx.needs_input_grad[1]:
            grads[1] = gather_multiply(
                outputs, grad.swapaxes(1, 3), None, neighbours.reversed(), backend
            )
        return tuple(grads)
