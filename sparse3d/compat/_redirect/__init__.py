"""Sending a program's hard-coded CUDA to another device.

It replaces the few functions that can name a device. A `TorchFunctionMode` would slow every
operation, and would serve only the thread that entered it.
"""

import functools
from typing import Any

import torch

from . import batch_norm, operators, runtime, tensors, training
from .patching import Patch, Target

_ABSENT = object()
_active: list["Redirection"] = []
# What each owner had in its own namespace. A class may only inherit the attribute.
_originals: list[tuple[Any, str, Any]] = []


class Redirection:
    """What `redirect_cuda` returns. Leaving it as a context manager calls `undo`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def undo(self) -> None:
        """End this redirection. The latest of any others then applies. It can be called twice."""
        if self in _active:
            _active.remove(self)
            _update()

    def __enter__(self) -> "Redirection":
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()


def redirect_cuda(device: str | torch.device) -> Redirection:
    """Send `.cuda()`, `device="cuda"`, `torch.cuda.FloatTensor` and the like to another device.

    It starts at once, on every thread, and lasts until the result's `undo()` or the end of its
    `with` block. Call it before importing the program, which may bind PyTorch's functions to
    names of its own. Tensors are ordinary ones on `device`, so their `is_cuda` is False.

    Args:
        device: Such as "cpu", "mps" or "xpu". With "cuda", nothing is redirected.

    Raises:
        ValueError: This machine has no such device, or it names one CUDA card.
    """
    redirection = Redirection(_checked(device))
    _active.append(redirection)
    _update()
    return redirection


def _checked(name: str | torch.device) -> torch.device:
    if not isinstance(name, str | torch.device):
        raise TypeError(f"device must be a string or a torch.device, got {name!r}.")
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise ValueError(f"device must be such as 'cpu' or 'mps', got {name!r}.") from error
    if device.type == "cuda" and device.index is not None:
        raise ValueError(f"device cannot be {name!r}. Choose a card with CUDA_VISIBLE_DEVICES.")
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    module = getattr(torch, device.type, None)
    if module is None or module.device_count() <= (device.index or 0):
        raise ValueError(f"PyTorch finds no device {str(device)!r} on this machine.")
    return device


@functools.cache
def _patches() -> list[Patch]:
    """Made once and kept, since TorchScript knows a function by its address."""
    parts = tensors, operators, runtime, training, batch_norm
    return [patch for part in parts for patch in part.patches()]


def _update() -> None:
    is_wanted = bool(_active) and _active[-1].device.type != "cuda"
    if is_wanted:
        Target.device = _active[-1].device
    if is_wanted and not Target.is_active:
        for owner, name, replacement in _patches():
            _originals.append((owner, name, vars(owner).get(name, _ABSENT)))
            setattr(owner, name, replacement)
    while not is_wanted and _originals:
        owner, name, original = _originals.pop()
        if original is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
    if not is_wanted:
        Target.card = 0
    Target.is_active = is_wanted
