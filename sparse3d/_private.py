"""Everything private to PyTorch that the library uses, so that a new release breaks one file."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils import _pytree

# The library that has PyTorch's OpenMP runtime among its dependencies.
EXTENSION_FILE = torch._C.__file__

_frame_hook = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", None)

# Whether a tensor is one of autograd's zeros, which have a shape but no memory.
is_zero_tensor = torch.Tensor._is_zerotensor


@torch._disable_dynamo
def _call_with_dynamo_off(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def call_untraced(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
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


def register_one_leaf(
    cls: type, name: str, structure_of: Callable[[Any], Any], rebuild: Callable[[Any, Any], Any]
) -> None:
    """Make a class a pytree whose one leaf is the attribute `name`."""
    _pytree.register_pytree_node(
        cls,
        lambda x: ([getattr(x, name)], structure_of(x)),
        lambda leaves, structure: rebuild(structure, *leaves),
        serialized_type_name=f"{cls.__module__}.{cls.__qualname__}",
        flatten_with_keys_fn=lambda x: (
            [(_pytree.GetAttrKey(name), getattr(x, name))],
            structure_of(x),
        ),
    )


def is_intercepting() -> bool:
    """Whether a dispatch mode, such as a tracer or a counter of operations, is active."""
    return torch._C._len_torch_dispatch_stack() > 0


def edit_count(tensor: torch.Tensor) -> int:
    return tensor._version


def collate_with(samples: list[Any], kind: type, join: Callable[..., Any]) -> Any:
    """PyTorch's default collation, with `join` for the values of one more type."""
    from torch.utils.data._utils import collate

    return collate.collate(samples, collate_fn_map=collate.default_collate_fn_map | {kind: join})


def pose_as_dataclass(cls: type, *fields: str) -> None:
    """Name the attributes that hold the class's tensors and that its constructor takes back.

    FSDP and DDP look for a module's tensors in dataclasses but not in pytrees. Finding none, FSDP
    silently leaves each rank with its own gradients.
    """
    model = dataclasses.make_dataclass(cls.__name__, fields, repr=False, eq=False)
    for name in ("__dataclass_fields__", "__dataclass_params__"):
        setattr(cls, name, getattr(model, name))


def is_transforming() -> bool:
    """Whether forward-mode AD, `torch.func` or `torch.jit.trace` must see each operation."""
    return (
        forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )
