"""The tensors that a fused model's own code sees in place of its convolutions' results.

A stand-in takes batch norm, sums, activations and joins as steps of its value. Anything else
releases it: the same object becomes an ordinary tensor, and the operation runs on that. So the
model cannot reach memory that a waiting convolution will read.
"""

import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparse3d_shared._fusion.model import current_call
from sparse3d_shared._fusion.values import Borrowed, Value

from .._private import (
    as_subclass,
    call_untraced,
    exchange_contents,
    hollow_tensor,
    without_subclass_overrides,
)

# By function, what takes its arguments and gives its result, or None to run it as it is.
RULES: dict[Callable[..., Any], Callable[..., Tensor | None]] = {}

_ATTRIBUTES = "is_cpu", "is_cuda", "is_mps", "is_meta", "itemsize", "layout", "requires_grad"
_METHODS = "size", "numel", "element_size", "is_floating_point"
_DESCRIPTIONS = frozenset(
    [getattr(Tensor, name).__get__ for name in _ATTRIBUTES]
    + [getattr(Tensor, name) for name in _METHODS]
)


class StandIn(Tensor):
    """Features that only fused operations have read. Until they are computed, it has no memory."""

    _value: Value

    # Layers ask for these many times, and `__torch_function__` is slow.
    shape: Any = property(lambda self: torch.Size(self._value.shape))
    dtype: Any = property(operator.attrgetter("_value.dtype"))
    device: Any = property(operator.attrgetter("_value.device"))
    ndim = 2

    def dim(self) -> int:
        return 2

    def __len__(self) -> int:
        return self._value.shape[0]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _DESCRIPTIONS:
            with without_subclass_overrides():
                return func(*args, **(kwargs or {}))
        return call_untraced(_call_fused, func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Reached by what passes over `__torch_function__`, such as TorchScript."""
        return call_untraced(_call_released, func, args, kwargs or {})

    def become(self, value: Value) -> None:
        """Take another value, as an operation in place does."""
        self._value = value
        if value.array is not None:
            exchange_contents(self, as_subclass(StandIn, value.array))

    def _release(self) -> Tensor:
        """The ordinary tensor of these features: this object, unless C++ code holds it."""
        if not isinstance(self._value, Borrowed):
            array, value = self._value.read(), weakref.ref(self._value)
            self._value = Borrowed(array, array.device)
            if (still_needed := value()) is not None:
                still_needed.array = array.clone()
        array = self._value.array
        if not exchange_contents(self, array.detach()):
            return array
        del self._value
        self.__class__ = Tensor  # type: ignore[assignment]
        return self


def stand_in(value: Value) -> Tensor:
    """A tensor for this value. Outside a fused model's call, it is an ordinary one."""
    if (call := current_call.get()) is None:
        return value.read()
    if value.array is None:
        tensor = hollow_tensor(StandIn, value.shape, value.dtype, value.device)
    else:
        tensor = as_subclass(StandIn, value.array)
    tensor._value = value
    call.track(tensor)
    return tensor


def value_of(tensor: Any) -> Value | None:
    """None for anything but a stand-in, or a plain dense tensor that needs no gradient."""
    if isinstance(tensor, StandIn):
        return tensor._value
    if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_nested:
        return None
    return None if needs_gradient(tensor) else Borrowed(tensor, tensor.device)


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _call_fused(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    rule = RULES.get(func)
    result = None if rule is None else rule(*args, **kwargs)
    return _call_released(func, args, kwargs) if result is None else result


def _call_released(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    return func(*map(_released, args), **{key: _released(item) for key, item in kwargs.items()})


def _released(item: Any) -> Any:
    if isinstance(item, StandIn):
        return item._release()
    if not isinstance(item, (list, tuple)):
        return item
    items = [_released(each) for each in item]
    if all(map(operator.is_, items, item)):
        return item
    return items if isinstance(item, list) else tuple(items)
