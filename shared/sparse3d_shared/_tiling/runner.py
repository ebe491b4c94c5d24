"""What tiling needs from a front end, and the names of the layers that are running."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, ClassVar, Protocol

from .._core.framework import Array


class Ranks(Protocol):
    """The processes that share the pieces."""

    rank: int
    count: int

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""


class Runner:
    """Calls a model, which may be any function of one tensor."""

    module_type: ClassVar[type]
    entry: ClassVar[str]  # The method that runs a module.

    def __init__(self, model: Callable[[Any], Any]) -> None:
        if not callable(model):
            raise TypeError(f"model must be a module or a function of one tensor, got {model!r}.")
        self.model = model

    def __call__(self, x: Any, is_row_count: Callable[[int], bool] | None = None) -> Any:
        """The model's result. A front end that can watch its array code reports what mixes rows.

        `is_row_count` then tells whether any tensor so far has had that many.
        """
        return self.model(x)

    def settled(self, array: Array) -> Array:
        """`array`, no longer holding what it was computed from."""
        return array

    def rounds_coarsely(self) -> bool:
        """Whether a setting lets products of float32 arrays use fewer digits."""
        return False

    def module_of(self, frame: FrameType) -> Any:
        """The module whose call this frame is, if any."""
        code = frame.f_code
        if code.co_name not in (self.entry, "forward") or not code.co_argcount:
            return None
        first = frame.f_locals.get(code.co_varnames[0])
        return first if isinstance(first, self.module_type) else None

    def running_modules(self) -> list[Any]:
        """The model's modules that are being called now, outermost first."""
        return [module for module in map(self.module_of, _frames()) if module is not None][::-1]

    def describe(self, modules: list[Any]) -> str:
        """The last of these nested modules, as the subject of a sentence."""
        if not modules:
            return "The model"
        kind = type(modules[-1]).__name__
        paths = (path for path, module in modules[0].named_modules() if module is modules[-1])
        path = next(paths, "")
        if path:
            return f"Layer {path!r} ({kind})"
        return f"The model ({kind})" if modules[-1] is self.model else f"A layer ({kind})"

    def check_eval(self, module: Any) -> None:
        for each in module.modules() if isinstance(module, self.module_type) else ():  # type: ignore[attr-defined]
            if each.training:
                raise ValueError(
                    f"{self.describe([module, each])} is in training mode, and tiles are for "
                    "inference. Call model.eval() first."
                )

    @contextlib.contextmanager
    def guarding_statistics(self) -> Iterator[None]:
        """Refuses a batch norm in training mode before it can learn from a piece.

        A function hides its modules until they run, and only a profile hook sees them start in both
        frameworks. A profiler that is at work keeps its hook.
        """

        def check(frame: FrameType, event: str, _: Any) -> None:
            module = self.module_of(frame) if event == "call" else None
            if module is not None and any(map(_updates_statistics, module.modules())):
                self.check_eval(module)

        if isinstance(self.model, self.module_type) or sys.getprofile() is not None:
            yield
            return
        sys.setprofile(check)
        try:
            yield
        finally:
            sys.setprofile(None)


def _updates_statistics(module: Any) -> bool:
    return module.training and getattr(module, "running_mean", None) is not None


def call_model(runner: Runner, *arguments: Any) -> Any:
    """The frames beyond this one are the caller's, which may be a module too."""
    return runner(*arguments)


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not call_model.__code__:
        yield frame
        frame = frame.f_back
