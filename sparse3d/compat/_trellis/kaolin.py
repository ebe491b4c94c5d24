"""The one function of kaolin, a compiled package, that TRELLIS's mesh extractor imports."""

import sys
from collections.abc import Sequence

import torch

from .._importer import Modules, find_with, named, other_finders


def check_tensor(
    tensor: torch.Tensor,
    shape: Sequence[int | None] | None = None,
    dtype: torch.dtype | None = None,
    device: str | None = None,
    throw: bool = True,
) -> bool:
    """Whether a tensor has this shape, dtype and type of device. None allows any, also per axis."""
    error: Exception
    if shape is not None and (
        len(shape) != tensor.ndim
        or any(wanted not in (None, size) for wanted, size in zip(shape, tensor.shape, strict=True))
    ):
        error = ValueError(f"tensor must have shape {tuple(shape)}, got {tuple(tensor.shape)}.")
    elif dtype not in (None, tensor.dtype):
        error = TypeError(f"tensor must have dtype {dtype}, got {tensor.dtype}.")
    elif device not in (None, tensor.device.type):
        error = TypeError(f"tensor must be on {device}, got {tensor.device.type}.")
    else:
        return True
    if throw:
        raise error
    return False


def kaolin_modules() -> Modules:
    """Nothing, if the user has a kaolin."""
    if "kaolin" in sys.modules or find_with(other_finders(), "kaolin", None):
        return {}
    return {"kaolin": {}, "kaolin.utils": {}, "kaolin.utils.testing": named(check_tensor)}
