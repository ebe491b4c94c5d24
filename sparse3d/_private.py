"""Everything private to PyTorch that the library uses, so that a new release breaks one file."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

_frame_hook = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", None)


@torch._disable_dynamo
def _call_with_dynamo_off(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def call_untraced(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # Switching the compiler off takes time, and seconds if that imports it. Between graphs it
    # is not compiling, but its hook would compile the next function that it sees.
    if torch.compiler.is_dynamo_compiling() or (
        _frame_hook() is not None if _frame_hook else "torch._dynamo" in sys.modules
    ):
        return _call_with_dynamo_off(function, *args, **kwargs)
    return function(*args, **kwargs)


def break_graph(reason: str) -> None:
    """End the graph being compiled, if any. With `fullgraph=True`, the error gives `reason`."""
    if torch.compiler.is_compiling():
        from torch._dynamo.comptime import comptime

        comptime(
            lambda context: context.graph_break(context.get_local("reason").as_python_constant())
        )


def is_transforming() -> bool:
    """Whether forward-mode AD, `torch.func` or `torch.jit.trace` must see each operation."""
    return (
        forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )
