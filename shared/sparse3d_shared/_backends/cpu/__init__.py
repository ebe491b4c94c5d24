"""The `cpu` backend: Numba kernels on NumPy arrays. Importing this package does not load Numba."""

import functools
import importlib
from types import ModuleType

from ..choice import BackendBroken
from .sheltering import sheltered


def load_kernels() -> ModuleType:
    """The module `launch`, or BackendBroken if Numba cannot be used."""
    kernels = _kernels_or_fault()
    if isinstance(kernels, str):
        raise BackendBroken(kernels)
    return kernels


@functools.cache
def _kernels_or_fault() -> ModuleType | str:
    return sheltered(_import_kernels)


def _import_kernels() -> ModuleType | str:
    try:
        if importlib.import_module("numba").config.DISABLE_JIT:
            return "NUMBA_DISABLE_JIT is set"
        return importlib.import_module(f"{__name__}.launch")
    except Exception as error:  # A Numba that does not match NumPy or LLVM fails in many ways.
        return f"Numba did not load ({type(error).__name__}: {error})"
