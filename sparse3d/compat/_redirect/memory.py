"""Keeping the program's card and host apart, when both are the CPU.

A program may edit the result of `.cuda()` or `.cpu()` in place and expect its source to stay as it
was, or keep `.cpu()` weights as a snapshot. So a move copies, unless the tensor is there already.
"""

from typing import Any

import torch
from torch import nn

from ..._private import has_own_memory
from .patching import Target

# An attribute of a storage, so that views and `.data` share it.
_ON_CARD = "sparse3d_is_on_card"


def made_on_card(tensor: Any) -> Any:
    if _is_followed(tensor):
        setattr(tensor.untyped_storage(), _ON_CARD, True)
    return tensor


def moved(source: Any, result: Any, *, to_card: bool) -> Any:
    """`result` is what PyTorch's move gave, which may be `source` or share its memory."""
    if not _is_followed(result):
        return result
    if _may_share(source, result) and not _is_there(result, to_card):
        result = result.clone()
    return made_on_card(result) if to_card else result


def _is_followed(tensor: Any) -> bool:
    return (
        Target.is_active
        and not torch.compiler.is_compiling()
        and type(tensor) in (torch.Tensor, nn.Parameter)
        and tensor.is_cpu
        and has_own_memory(tensor)
    )


def _may_share(source: Any, result: torch.Tensor) -> bool:
    if isinstance(source, torch.Tensor):
        return source.is_cpu and source.dtype == result.dtype
    return not result.untyped_storage().resizable()  # It borrows from an array or a buffer.


def _is_there(tensor: torch.Tensor, card: bool) -> bool:
    """Only moves and factories leave a mark. For the result of an operation, this is a guess."""
    if hasattr(tensor.untyped_storage(), _ON_CARD) or tensor.grad_fn is not None:
        return card
    if isinstance(tensor, nn.Parameter):
        return not card
    # A needless copy is harmless, except that a leaf would no longer get its gradient.
    return tensor.requires_grad
