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
    # Selecting a card takes longer than asking which one is selected.
    if first.is_cuda and first.get_device() != torch.cuda.current_device():
        with torch.cuda.device_of(first):
            return launch(kernel, programs, *arguments, **constants)
    if _faults and (fault := _faults.get(_variant(kernel, arguments, constants))):
        raise BackendFaulty(fault)
    try:
        kernel[(programs,)](*arguments, **constants, enable_fp_fusion=True)
    except Exception as error:  # Compilers and drivers fail in every way.
        if is_out_of_memory(error):
            raise
        fault = f"{kernel.fn.__name__} failed ({type(error).__name__}: {error})"
        _faults[_variant(kernel, arguments, constants)] = fault
        raise BackendFaulty(fault) from None


def _variant(kernel: Any, arguments: tuple[Any, ...], constants: dict[str, Any]) -> Hashable:
    absent = (each is None for each in arguments)
    return kernel.fn, arguments[0].device, arguments[0].dtype, *absent, *constants.values()


def ceil_div(count: int, size: int) -> int:
    # `triton.cdiv` costs microseconds on the host.
    return -(-count // size)
