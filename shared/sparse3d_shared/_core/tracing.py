"""Keeping geometry away from a compiler that traces Python, which could freeze a map in a graph."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


class Tracer:
    """The hooks of a front end with such a compiler. These do nothing."""

    def is_tracing(self) -> bool:
        return False

    def call_untraced(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def notice(self, coordinates: Any, coords: Any) -> None:
        """Learn that a geometry has this coords array, or None if it has only a site set."""


_tracer = Tracer()


def tracer() -> Tracer:
    return _tracer


def set_tracer(new: Tracer) -> None:
    global _tracer
    _tracer = new


def untraced(function: Function) -> Function:
    """Run `function` as plain Python, between compiled graphs."""

    def shield(*args: Any, **kwargs: Any) -> Any:
        return _tracer.call_untraced(function, *args, **kwargs)

    # A compiler keeps its verdicts by code object, so each shield needs its own.
    shield.__code__ = shield.__code__.replace(co_name=function.__name__)
    return cast(Function, functools.wraps(function)(shield))
