"""Triton's kernels for CUDA and ROCm. Importing this package does not load Triton."""

import functools
import importlib
import os
from types import ModuleType

import torch

from sparse3d_shared._backends.choice import BackendBroken, BackendUnfit

from .cards import card_of


def load_planner(device: torch.device) -> ModuleType:
    """The module `planning`, once it is known to work on this device. The rest may then load."""
    if device.type != "cuda" and not (device.type == "cpu" and is_interpreting()):
        raise BackendUnfit(f"the tensor is on {device}")
    card_of(device)  # Triton aborts the process on some cards, so this comes first.
    module = _import_planner()
    if isinstance(module, str):
        raise BackendBroken(module)
    return module.checked_planner(device)


def is_interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def _import_planner() -> ModuleType | str:
    try:
        return importlib.import_module(f"{__name__}.first_run")
    except Exception as error:  # Absent, too old, or built for another driver.
        return (
            f"Triton did not load ({type(error).__name__}: {error}); "
            "install `triton`, or `triton-windows` on Windows"
        )
