"""The gradient of a bias."""

import torch

from .._arrays.framework import TORCH


def bias_gradient(grad: torch.Tensor) -> torch.Tensor:
    """The column sums of (N, C) gradients, with the same bits on any number of threads."""
    # Threads share out columns, but they would cut a lone one into pieces.
    return grad.sum(0) if grad.shape[1] > 1 else TORCH.reduce("sum", grad, (0,))
