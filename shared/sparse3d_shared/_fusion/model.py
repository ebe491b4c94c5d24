"""The fused copy of a model: how it is made, and what surrounds each call."""

import contextlib
import functools
import random
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, ClassVar

import numpy as np

from .._core.cache import Cache
from .layer import FusedLayer, Learning


class Call:
    """One call of a fused model, and the stand-ins for features that it has given out.

    A stand-in has a `_value`, and a `_release` method that makes it an ordinary object.
    """

    def __init__(self) -> None:
        self.cache = Cache()
        self._stand_ins: list[weakref.ref[Any]] = []

    def track(self, stand_in: Any) -> None:
        self._stand_ins.append(weakref.ref(stand_in))

    def finish(self) -> None:
        """Release those that were returned or stored, wherever they are."""
        # The latest first, so that nothing still waits on a value when the model gets its array.
        for reference in reversed(self._stand_ins):
            if (stand_in := reference()) is not None and hasattr(type(stand_in), "_release"):
                stand_in._release()


current_call: ContextVar[Call | None] = ContextVar("sparse3d_fused_call", default=None)


def refusal(what: str) -> RuntimeError:
    return RuntimeError(
        f"A fused model is for inference, so it refuses {what}. "
        "Train or differentiate the original model, and then fuse it again."
    )


class FusedModel:
    """Comes before the model's own class in the bases of its fused copy's."""

    _entry: ClassVar[str]  # The method that runs a module.
    _rebuild: ClassVar[Any]  # A public function that calls `_blank`.
    _unfused: ClassVar[type]

    def train(self, mode: bool = True) -> Any:
        if mode:
            raise refusal("train()")
        return super().train(mode)  # type: ignore[misc]

    def __reduce_ex__(self, protocol: Any) -> Any:
        # This class is made at run time, so a pickle names the model's own.
        return type(self)._rebuild, (self._unfused,), *super().__reduce_ex__(2)[2:]

    def _run_fused(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = Call()
        token = current_call.set(call)
        try:
            result = run(self, *args, **kwargs)
        finally:
            current_call.reset(token)
        call.finish()  # After an error, any that are left still compute themselves when used.
        return result

    @classmethod
    def _blank(cls, unfused: type) -> Any:
        fused = cls._around(unfused)
        return fused.__new__(fused)

    @classmethod
    @functools.lru_cache(256)
    def _around(cls, unfused: Any) -> Any:
        """The class of fused copies of this one."""
        if issubclass(unfused, cls):
            return unfused
        run = getattr(unfused, cls._entry)

        @functools.wraps(run)
        def entry(self: FusedModel, /, *args: Any, **kwargs: Any) -> Any:
            return self._run_fused(run, *args, **kwargs)

        members = {cls._entry: entry, "_unfused": unfused, "__module__": unfused.__module__}
        metaclass: Any = type(unfused)
        return metaclass(f"Fused{unfused.__name__}", (cls, unfused), members)


def fused_copy(
    model: Any,
    mixin: Any,
    clone: Callable[[Any], Any],
    attach_layers: Callable[[Any], list[FusedLayer]],
    run_example: Callable[[Any], object],
) -> Any:
    """The example runs on a copy of its own, so whatever it changes there is thrown away."""

    def prepared() -> tuple[Any, list[FusedLayer]]:
        twin = clone(model)
        twin.eval()
        object.__setattr__(twin, "__class__", mixin._around(type(twin)))
        return twin, attach_layers(twin)

    rehearsal, layers = prepared()
    lessons = [Learning() for _ in layers]
    for layer, lesson in zip(layers, lessons, strict=True):
        layer.lesson = lesson
    with _restoring_random_state():
        run_example(rehearsal)
    del rehearsal, layers
    fused, layers = prepared()
    for layer, lesson in zip(layers, lessons, strict=True):
        layer.lesson = lesson.learnt()
    return fused


@contextlib.contextmanager
def _restoring_random_state() -> Iterator[None]:
    """Python's and NumPy's. A front end sees to its own."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
