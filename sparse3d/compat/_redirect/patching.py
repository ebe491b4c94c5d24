"""Where CUDA goes, and the kinds of replacement that send it there."""

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

import numpy as np
import torch

# An owner, the name of its attribute, and what replaces that.
Patch = tuple[Any, str, Any]
_INTEGERS = int, np.integer


class Target:
    # A program may keep a replacement after the redirection ends, which then only passes calls on.
    is_active = False
    device = torch.device("cpu")
    # The index that the program chose with `set_device`. Every index is the same device.
    card = 0


def names_cuda(device: Any) -> bool:
    if isinstance(device, torch.device):
        return device.type == "cuda"
    if isinstance(device, str):
        return device == "cuda" or device.startswith("cuda:")
    return isinstance(device, _INTEGERS) and not isinstance(device, bool)


def redirected(device: Any) -> Any:
    return Target.device if Target.is_active and names_cuda(device) else device


def redirected_type(kind: Any) -> Any:
    return Target.device.type if Target.is_active and names_cuda(kind) else kind


class Function:
    """Replaces a function of PyTorch, and is equal to it.

    PyTorch and tensor subclasses keep tables of functions, made before or after a redirection.
    """

    def __init__(self, owner: Any, name: str) -> None:
        self.original = self.__wrapped__ = getattr(owner, name)
        self.__doc__, self.__name__ = self.original.__doc__, name
        is_method = isinstance(owner, type)
        self.__module__ = owner.__module__ if is_method else owner.__name__
        self.__qualname__ = f"{owner.__name__}.{name}" if is_method else name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.original(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.original

    def __hash__(self) -> int:
        return hash(self.original)

    def __reduce__(self) -> str:
        return self.__qualname__

    def __repr__(self) -> str:
        return repr(self.original)


class Method(Function):
    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)


def with_arguments(owner: Any, name: str, **changes: Callable[[Any], Any]) -> Patch:
    """Pass a Python function's arguments, or their defaults, through `changes`."""
    original = getattr(owner, name)
    signature = inspect.signature(original)

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        if not Target.is_active:
            return original(*args, **kwargs)
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        for parameter in changes.keys() & call.arguments.keys():
            call.arguments[parameter] = changes[parameter](call.arguments[parameter])
        return original(*call.args, **call.kwargs)

    return owner, name, replacement


def built_by(owner: Any, name: str, build: Callable[..., Any], *stand_ins: type) -> Patch:
    """Replace a class with a subclass that `build` answers for, and that `isinstance` accepts."""
    original = getattr(owner, name)
    metaclass: Any = type(original)

    class Meta(metaclass):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not replacement:  # The program's own subclass.
                return super().__call__(*args, **kwargs)
            return (build if Target.is_active else original)(*args, **kwargs)

        def __instancecheck__(cls, instance: Any) -> bool:
            if cls is not replacement:
                return super().__instancecheck__(instance)
            return isinstance(instance, (original, *stand_ins))

    replacement = Meta(name, (original,), {"__module__": owner.__name__})
    return owner, name, replacement
