"""Keeping geometry away from a compiler that traces Python, which could freeze a map in a graph."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def untraced(function: Function) -> Function:
    """Run `function` as plain Python, between compiled graphs. Other tracers get an error.

    Its first argument is a `Framework`, or has one as `_framework`.
    """

    def shield(*args: Any, **kwargs: Any) -> Any:
        return getattr(args[0], "_framework", args[0]).call_untraced(function, *args, **kwargs)

    return standing_for(function, shield)


def standing_for(function: Function, shield: Callable[..., Any]) -> Function:
    # A compiler keeps its verdicts by code object, so each shield needs its own.
    shield.__code__ = shield.__code__.replace(co_name=function.__name__)
    return cast(Function, functools.wraps(function)(shield))
