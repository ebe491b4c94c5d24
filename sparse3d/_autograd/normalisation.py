"""Batch and layer norm on a CPU, differentiable to any order."""

import functools
from typing import Any

import torch

from sparse3d_shared._ops.normalisation import Normalisation

from .._backends import cpu
from .._private import is_batched, is_plain_call, is_transforming

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def is_eager_on_cpu(*operands: torch.Tensor | None) -> bool:
    """Whether all are plain CPU tensors, whose operations no compiler or transform must see."""
    if not is_plain_call() or is_transforming():
        return False
    return all(each is None or (type(each) in _PLAIN and each.is_cpu) for each in operands)


def normalise(call: Normalisation, feats: torch.Tensor, *others: Any) -> torch.Tensor:
    """Run `call` on operands that pass `is_eager_on_cpu`.

    With kernels or without, it saves the same tensors: a checkpoint may be recomputed outside the
    `use_backend` of its forward pass.
    """
    call.find_kernels(functools.partial(cpu.load, feats.device), feats)
    return _Normalise.apply(call, *call.operands(feats, *others))


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Normalisation, *operands: torch.Tensor) -> torch.Tensor:
        out, ctx.call = call.forward(*operands), call
        ctx.save_for_backward(out if call.rectifies else None, *operands[:3])
        return out

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (out, *operands), needed, call = ctx.saved_tensors, ctx.needs_input_grad[1:], ctx.call
        is_plain = is_eager_on_cpu(grad) and not (is_batched(grad) or torch.is_grad_enabled())
        if is_plain and call.kernels is not None:
            return None, *call.kernels.backward(grad.contiguous(), out, operands, needed)
        return None, *call.pull_back(grad, out, operands)[: len(needed)]
