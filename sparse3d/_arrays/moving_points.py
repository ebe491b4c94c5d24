"""Derivatives in the points at which features are read, at no cost to the forward pass."""

from collections.abc import Callable
from typing import Any

import torch

from .._private import refuse_recorded_backward


class MovingPoints(torch.autograd.Function):
    """Zeros, with the derivatives of `change(shift, feats)`. See `Framework.with_derivatives`."""

    @staticmethod
    def forward(
        ctx: Any,
        change: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
        shape: torch.Size,
        shift: torch.Tensor,
        feats: torch.Tensor,
    ) -> torch.Tensor:
        ctx.change = change
        ctx.save_for_backward(shift, feats)
        return feats.new_zeros(()).expand(shape)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refuse_recorded_backward()
        shift, feats = ctx.saved_tensors
        goes_on = torch.is_grad_enabled()
        # The features' gradient is zero, and matters only for its own derivative in the points.
        has_both = goes_on and feats.requires_grad
        with torch.enable_grad():
            # Aliases, so that no path is followed from one operand to the other.
            shift, feats = shift.view_as(shift), feats.view_as(feats)
            operands = [shift, feats] if has_both else [shift]
            change = ctx.change(shift, feats)
            grads = torch.autograd.grad(change, operands, grad, create_graph=goes_on)
        return None, None, grads[0], grads[1] if has_both else None
