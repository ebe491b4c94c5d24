"""`torch.fx` tracing. A graph records whatever needs real indices as one call."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.fx import Proxy

from ..._layer import Layer


def tracer_of(*values: Any) -> Any:
    """The tracer of a proxy among these values or in their lists, else None."""
    for value in values:
        if isinstance(value, Proxy):
            return value.tracer
        if isinstance(value, (list, tuple)) and (tracer := tracer_of(*value)) is not None:
            return tracer
    return None


def recorded_call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The proxy of a call, if an argument is a proxy, else None."""
    tracer = tracer_of(*args, *kwargs.values())
    return None if tracer is None else tracer.create_proxy("call_function", function, args, kwargs)


class Leaf(Layer):
    """A module that no tracer enters."""

    if not TYPE_CHECKING:

        def __call__(self, *args, **kwargs):
            tracer = tracer_of(*args, *kwargs.values())
            if tracer is None:
                return super().__call__(*args, **kwargs)
            return tracer.create_proxy("call_module", tracer.path_of_module(self), args, kwargs)
