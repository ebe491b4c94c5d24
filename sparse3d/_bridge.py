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
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy(force=True).view(np.uint16)
    return tensor.numpy(force=True)


def from_numpy(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """A tensor on `device`, which on the CPU shares the array's memory where PyTorch can."""
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        array = array.copy()
    return torch.from_numpy(array).to(device)
