"""Starting a kernel on the right device, and reporting one that cannot be built."""

import inspect
from collections.abc import Callable, Hashable
from typing import Any

import torch
import triton
import triton.language as tl

from sparse3d_shared._backends.choice import BackendFaulty, is_out_of_memory

_faults: dict[Hashable, str] = {}


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, but no integer argument's value can cause another compilation."""
    parameters = inspect.signature(function).parameters.values()
    integers = [each.name for each in parameters if isinstance(each.annotation, tl.dtype)]
    return triton.jit(function, do_not_specialize=integers)


def launch(kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    """Run on the current stream of the device that holds the first argument.

    Grids have one axis, because the others end at 65,535.
    """
    if programs == 0:
        return
    first = arguments[0]
    variant = (kernel.fn, first.device, first.dtype, *constants.values())
    if variant not in _faults:
        try:
            with torch.cuda.device_of(first):
                kernel[(programs,)](*arguments, **constants, enable_fp_fusion=True)
            return
        except Exception as error:  # Compilers and drivers fail in every way.
            if is_out_of_memory(error):
                raise
            _faults[variant] = f"{kernel.fn.__name__} failed ({type(error).__name__}: {error})"
    raise BackendFaulty(_faults[variant])


def ceil_div(count: int, size: int) -> int:
    # `triton.cdiv` costs microseconds on the host.
    return -(-count // size)
