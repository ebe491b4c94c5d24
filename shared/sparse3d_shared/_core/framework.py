"""What the shared tensor logic needs from an array library, and its NumPy form."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from .checks import type_name
from .plan_ops import HOST, PlanArray, PlanOps

# An array of the framework in use.
Array = Any
# The same in a public signature, where a front end's classes tell type checkers which it is.
A = TypeVar("A", bound=Any)

_SUM_BLOCK = 16


class Framework:
    """Operations on features, the way to and from plan arrays, and hooks for a compiler.

    Each front end subclasses it. Shared code also calls the functions of `xp` that NumPy, PyTorch
    and MLX spell alike (`concatenate`, `where`, `broadcast_to`, `moveaxis`, `sqrt`, ...).
    """

    xp: Any = np
    array_type: Any = np.ndarray
    array_name = "numpy.ndarray"
    conversion = "numpy.asarray"

    def check_array(self, name: str, value: Any) -> None:
        if not isinstance(value, self.array_type):
            raise TypeError(
                f"{name} must be a {self.array_name}, got {type_name(value)}. "
                f"Convert it with {self.conversion}."
            )

    def owner(self, array: Any) -> "Framework":
        """The framework of an argument that may be a NumPy array."""
        return NUMPY if isinstance(array, np.ndarray) else self

    def check_same_device(self, name: str, array: Array, other_name: str, other: Array) -> None:
        if self.device(array) != self.device(other):
            raise ValueError(
                f"{name} is on {self.device(array)} but {other_name} is on {self.device(other)}. "
                "Move them to one device with .to(device)."
            )

    def check_floating(self, purpose: str, feats: Array) -> None:
        if not self.is_floating(feats):
            raise TypeError(
                f"{purpose} needs floating-point features, got {feats.dtype}. Cast them."
            )

    def device(self, array: Array) -> Hashable:
        return "cpu"

    def is_floating(self, array: Array) -> bool:
        return array.dtype.kind == "f"

    def is_integer(self, array: Array) -> bool:
        return array.dtype.kind in "iu"

    def astype(self, array: Array, dtype: Any) -> Array:
        return array.astype(dtype)

    def widened(self, array: Array) -> Array:
        """Half precision as float32, to accumulate in; anything else unchanged."""
        is_half = self.is_floating(array) and array.itemsize < 4
        return self.astype(array, self.xp.float32) if is_half else array

    def has_float64(self, like: Array) -> bool:
        """Whether float64 is there, and cheap, where `like` is computed."""
        return True

    def widest(self, array: Array) -> Array:
        """Any numbers as float64 where that is cheap, else as floats of 32 bits at least."""
        if self.has_float64(array):
            return self.astype(array, self.xp.float64)
        is_floating = self.is_floating(array)
        return self.widened(array) if is_floating else self.astype(array, self.xp.float32)

    def detached(self, array: Array) -> Array:
        """The same values with no gradient."""
        return array

    def may_need_gradient(self, array: Array) -> bool:
        return False

    def with_derivatives(
        self, result: Array, change: Callable[[Array, Array], Array], points: Array, feats: Array
    ) -> Array:
        """`result`, which took `points` for constants, with its derivatives in them.

        `change(shift, feats)` is what moving the points by `shift` adds to it, and is linear in
        `feats`. It runs only when a derivative is taken, with a shift of zeros.
        """
        return result

    def zeros(self, shape: Sequence[int], like: Array) -> Array:
        return self.xp.zeros(tuple(shape), like.dtype)

    def take(self, array: Array, rows: Array) -> Array:
        """`array[rows]` for a one-dimensional array of rows."""
        return self.xp.take(array, rows, axis=0)

    def place(self, array: Array, rows: Array, count: int) -> Array:
        """`count` rows of zeros, with `array` at the distinct `rows`."""
        placed = self.zeros((count, *array.shape[1:]), array)
        placed[rows] = array
        return placed

    def split(self, array: Array, lengths: Sequence[int]) -> list[Array]:
        """Consecutive runs of rows."""
        ends = np.cumsum(lengths).tolist()
        return [array[end - length : end] for end, length in zip(ends, lengths, strict=True)]

    def reduce(self, op: str, array: Array, axes: tuple[int, ...], keepdims: bool = False) -> Array:
        """The "sum", "prod", "max" or "min" over one axis or more."""
        if op == "sum":
            # NumPy, and MLX on a CPU, add rows one by one: a million of them lose three digits.
            for axis in axes:
                array = self.shortened(array, axis, _SUM_BLOCK, 4 * _SUM_BLOCK)
        return getattr(self.xp, op)(array, axis=axes, keepdims=keepdims)

    def shortened(self, array: Array, axis: int, block: int, most: int) -> Array:
        """An array with the same sum along `axis` and at most `most` terms, by adding blocks."""
        before, after, leading = array.shape[:axis], array.shape[axis + 1 :], (slice(None),) * axis
        while array.shape[axis] > most:
            count, left = divmod(array.shape[axis], block)
            whole = array[(*leading, slice(count * block))] if left else array
            parts = [whole.reshape((*before, count, block, *after)).sum(axis + 1)]
            parts += [array[(*leading, slice(count * block, None))]] if left else []
            array = self.xp.concatenate(parts, axis=axis) if left else parts[0]
        return array

    def shared(self, values: Array, like: Array) -> Array:
        """`values`, about to be broadcast against `like`, with `reduce` summing its gradient."""
        return values

    def attend(self, batches: Sequence[tuple[Array, Array, Array, Array | None]]) -> list[Array]:
        """Fused attention on each (query, key, value, mask of the keys that count).

        The first three are (batch, H, length, D).
        """
        raise NotImplementedError("NumPy arrays have no attention.")

    def plan_ops(self, like: Array) -> PlanOps:
        """The operations that plan geometry for arrays on this device."""
        return HOST

    def to_plan(self, array: Array) -> PlanArray:
        """The values of `array` for `plan_ops(array)`. May share memory."""
        return array

    def from_plan(self, array: PlanArray, like: Array) -> Array:
        """A plan array or NumPy array on the device of `like`. May share memory."""
        return array

    def storable(self, array: PlanArray, like: Array) -> Array:
        """`from_plan`, for an array whose values must be read back."""
        return self.from_plan(array, like)

    def watchable(self, coords: Array) -> Array:
        """`coords`, or a copy if edits to it could not be noticed cheaply."""
        return coords

    def version(self, coords: Array) -> int | None:
        """A count that grows with each edit in place, or None to compare contents instead."""
        return None

    def is_tracing(self) -> bool:
        """Whether a compiler is tracing this Python code into a graph."""
        return False

    def is_recording(self) -> bool:
        """Whether a tracer that cannot leave its graph, as `call_untraced` must, runs this code."""
        return False

    def call_untraced(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def notice(self, coordinates: Any, coords: Array | None) -> None:
        """Learn that `coordinates` has this array, or None if it has only a site set."""


NUMPY = Framework()


def cached_array(
    framework: Framework, owner: Any, name: str, like: Array, build: Callable[[], Any]
) -> Array:
    """The plan array that `build` makes, on the device of `like`, kept in `owner.cache`."""
    return owner.cache.get_or_build(
        (name, framework.array_name, framework.device(like)),
        lambda: framework.from_plan(build(), like),
    )
