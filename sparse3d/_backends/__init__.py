"""PyTorch's backends, fastest first."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType

import torch

from sparse3d_shared._backends.choice import Backend, choose_backend

from .._private import refuse_fake
from .._triton import load_planner
from . import cpu, metal
from .portable import PORTABLE


def _load_triton(feats: torch.Tensor) -> Backend:
    load_planner(feats.device)
    return _triton_module().checked_backend(feats)


@functools.cache
def _triton_module() -> ModuleType:
    return importlib.import_module(f"{__name__}.triton")


_LOADERS: dict[str, Callable[[torch.Tensor], Backend]] = {
    "cpu": lambda feats: cpu.load(feats.device),
    "triton": _load_triton,
    "metal": metal.load,
}
# A refusal by `cpu` would cost every layer on a GPU some microseconds.
_CUDA_LOADERS = {"triton": _load_triton} | _LOADERS


def backend_for(feats: torch.Tensor) -> Backend:
    if feats.is_cuda:
        refuse_fake(feats)
    if feats.is_meta:  # Its maps are planned on the host, for a later pass there.
        feats = torch.empty(0, device="cpu")
    return choose_backend(_CUDA_LOADERS if feats.is_cuda else _LOADERS, PORTABLE, feats)
