"""torchsparse's helpers for sizes, and the order of its taps."""

import math
import numbers
from typing import Any

import numpy as np
import torch

from sparse3d_shared._core.checks import Sizes


def make_ntuple(x: Any, ndim: int) -> tuple[Any, ...]:
    if isinstance(x, (torch.Tensor, np.ndarray)):
        x = x.reshape(-1).tolist()
    sizes = (int(x),) * ndim if isinstance(x, numbers.Integral) else x
    if not isinstance(sizes, (list, tuple)) or len(sizes) != ndim:
        raise ValueError(f"A size must be one int or {ndim}, got {x!r}.")
    return tuple(sizes)


def make_tensor(x: Any, dtype: torch.dtype, device: Any) -> torch.Tensor:
    return torch.tensor(x, dtype=dtype, device=device)


def make_divisible(x: int, divisor: int) -> int:
    return -(-x // divisor) * divisor


def tap_order(kernel: Sizes) -> np.ndarray:
    """Our number for each of torchsparse's taps, which have x fastest if their count is odd."""
    taps = np.arange(math.prod(kernel))
    return taps.reshape(kernel).T.ravel() if len(taps) % 2 else taps


def centre_of(kernel: Sizes) -> Sizes:
    return tuple((size - 1) // 2 for size in kernel)


def get_kernel_offsets(
    size: Any, stride: Any = 1, dilation: Any = 1, device: Any = "cpu"
) -> torch.Tensor:
    """The int32 (V, 3) offset of each tap."""
    size, stride, dilation = (make_ntuple(each, 3) for each in (size, stride, dilation))
    steps = np.stack(np.unravel_index(tap_order(size), size), 1) - centre_of(size)
    return torch.tensor(steps * stride * dilation, dtype=torch.int32, device=device)
