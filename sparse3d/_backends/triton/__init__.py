"""The `triton` backend for CUDA and ROCm. Importing this package does not load Triton."""

import functools
import importlib
import os
from types import ModuleType
from typing import Any

import torch

from sparse3d_shared._backends.choice import Backend, BackendBroken, BackendUnfit

from .cards import card_of


def load(feats: torch.Tensor) -> Backend:
    return _backend_module(feats.device).checked_backend(feats)


def load_planner(device: torch.device) -> Any:
    """The module `planning`, whose kernels stand in for runs of small PyTorch operations."""
    return _backend_module(device).checked_planner(device)


def is_interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _backend_module(device: torch.device) -> ModuleType:
    if device.type != "cuda" and not (device.type == "cpu" and is_interpreting()):
        raise BackendUnfit(f"the tensor is on {device}")
    card_of(device)  # Triton aborts the process on some cards, so this comes first.
    module = _import_backend()
    if isinstance(module, str):
        raise BackendBroken(module)
    return module


@functools.cache
def _import_backend() -> ModuleType | str:
    try:
        return importlib.import_module(f"{__name__}.backend")
    except Exception as error:  # Absent, too old, or built for another driver.
        return f"Triton did not load ({type(error).__name__}: {error})"
