"""Between PyTorch and NumPy, sharing memory on the CPU."""

import functools
from types import SimpleNamespace

import numpy as np
import torch

from .._private import is_zero_tensor, refuse_fake

_PLAIN_TYPES = torch.Tensor, torch.nn.Parameter


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A view of a CPU tensor, or a copy of any other. bfloat16 comes as its bits, in uint16."""
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "A tensor that requires grad cannot cross to NumPy, which would cut its gradient. "
            "Detach it, or cross inside a torch.autograd.Function."
        )
    if type(tensor) not in _PLAIN_TYPES:
        refuse_fake(tensor.detach())
    if not tensor.is_cpu or tensor.is_neg():
        tensor = tensor.detach().cpu().resolve_neg()
    typestr, itemsize = _layout(tensor.dtype)
    if tensor.numel() == 0 or is_zero_tensor(tensor):
        return np.zeros(tensor.shape, typestr)
    if not (address := tensor.data_ptr()):
        raise TypeError(
            f"A {type(tensor).__name__} with no memory of its own, such as a wrapper or a sharded "
            "weight, cannot reach a kernel. Unwrap or gather it first."
        )
    interface = {
        "version": 3,
        "data": (address, False),
        "shape": tuple(tensor.shape),
        "strides": tuple(map(itemsize.__mul__, tensor.stride())),
        "typestr": typestr,
    }
    # Unlike `Tensor.numpy`, this leaves the storage resizable, which FSDP needs of a weight.
    return np.asarray(SimpleNamespace(owner=tensor.detach(), __array_interface__=interface))


def stored(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` with memory for a kernel to read. The gradient of a step function has none."""
    if not is_zero_tensor(tensor):
        return tensor
    return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)


@functools.cache
def _layout(dtype: torch.dtype) -> tuple[str, int]:
    """NumPy's type string, and the bytes of an element."""
    name = "uint16" if dtype == torch.bfloat16 else str(dtype).removeprefix("torch.")
    return np.dtype(name).str, dtype.itemsize


def from_numpy(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """A tensor on `device`, which on the CPU shares the array's memory where PyTorch can."""
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        array = array.copy()
    return torch.from_numpy(array).to(device)
