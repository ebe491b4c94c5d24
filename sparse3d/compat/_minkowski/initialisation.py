"""`utils`: drawing a kernel."""

from typing import Any

import torch


def kaiming_normal_(
    tensor: torch.Tensor, a: float = 0, mode: Any = "fan_in", nonlinearity: Any = "leaky_relu"
) -> torch.Tensor:
    """PyTorch's, with the fans of a (taps, C_in, C_out) kernel. A matrix keeps PyTorch's fans."""
    # Not a permuted view: a seed must draw the same numbers in the same places.
    shaped = tensor
    if tensor.ndim == 3:
        taps, in_channels, out_channels = tensor.shape
        shaped = tensor.new_empty((out_channels, in_channels, taps))
    torch.nn.init.kaiming_normal_(shaped, a, mode, nonlinearity)
    with torch.no_grad():
        return tensor.copy_(shaped.view_as(tensor))
