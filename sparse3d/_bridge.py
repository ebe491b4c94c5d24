"""Between PyTorch and NumPy, sharing memory on the CPU."""

import numpy as np
import torch


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A view of a CPU tensor, or a copy of any other. bfloat16 comes as its bits, in uint16."""
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "A tensor that requires grad cannot cross to NumPy, which would cut its gradient. "
            "Detach it, or cross inside a torch.autograd.Function."
        )
    tensor = tensor.detach().cpu().resolve_neg()
    name = "uint16" if tensor.dtype == torch.bfloat16 else str(tensor.dtype).removeprefix("torch.")
    if tensor.numel() == 0:
        return np.empty(tensor.shape, name)
    return np.asarray(_Memory(tensor, np.dtype(name)))


class _Memory:
    """Unlike `Tensor.numpy`, this leaves the storage resizable, which FSDP needs of a weight."""

    def __init__(self, tensor: torch.Tensor, dtype: np.dtype) -> None:
        self._owner = tensor
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "shape": tuple(tensor.shape),
            "strides": tuple(step * dtype.itemsize for step in tensor.stride()),
            "typestr": dtype.str,
        }


def from_numpy(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """A tensor on `device`, which on the CPU shares the array's memory where PyTorch can."""
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        array = array.copy()
    return torch.from_numpy(array).to(device)
