"""The library's limits, and checks of plain arguments."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

Sizes = tuple[int, ...]  # One for each spatial axis.
Size = int | Sequence[int]  # One for all axes, or one for each.

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1
MAX_AXES = 4
MAX_ROWS = INT32_MAX
MAX_SAMPLES = 2**20
MAX_TAPS = 4096
MAX_TABLE_ENTRIES = 2**33  # Of a transposed layer whose windows overlap.
MAX_KEYS = 2**62
MAX_DENSE_ELEMENTS = 2**33


def type_name(value: Any) -> str:
    """The type with its package, so that an error tells the frameworks apart."""
    kind = type(value)
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")


def checked_int(name: str, value: Any, minimum: int = 1, maximum: int = INT32_MAX) -> int:
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an int, got {value!r} ({type_name(value)}).") from None
    if not minimum <= number <= maximum:
        raise ValueError(f"{name} must be from {minimum} to {maximum}, got {number}.")
    return number


def per_axis(name: str, value: Any, axes: int) -> tuple[Any, ...]:
    """One value for each axis, from one value or that many."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, (tuple, list)):
        return (value,) * axes
    if len(value) != axes:
        raise ValueError(
            f"{name} must be one number, or one for each axis of {axes}D sites; got {value!r}."
        )
    return tuple(value)


def checked_sizes(
    name: str, value: Any, axes: int, minimum: int = 1, maximum: int = INT32_MAX
) -> Sizes:
    sizes = per_axis(name, value, axes)
    for size in sizes:
        # The usual case makes no call, since every call of a layer checks several sizes.
        if type(size) is not int or not minimum <= size <= maximum:
            return tuple(checked_int(name, size, minimum, maximum) for size in sizes)
    return sizes


def axes_of(name: str, value: Any, default: int) -> int:
    """The number of axes that `value` has a size for, or `default` if it is one for all."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, (tuple, list)):
        return default
    if not 1 <= len(value) <= MAX_AXES:
        raise ValueError(
            f"{name} must be one number, or one for each of 1 to {MAX_AXES} axes; got {value!r}."
        )
    return len(value)


def check_same_axes(purpose: str, axes: Sequence[int]) -> None:
    if len(set(axes)) > 1:
        raise ValueError(
            f"{purpose} needs tensors with the same number of axes, got "
            f"{' and '.join(f'{count}D' for count in axes)}. sparse_collapse removes an axis."
        )


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def dtype_mismatch(name: str, parameter: Any, feats: Any) -> TypeError:
    return TypeError(
        f"{name} is {parameter.dtype} but feats is {feats.dtype}. "
        "Cast the layer or the tensor so that they agree."
    )


def check_row_count(name: str, rows: int) -> None:
    if rows > MAX_ROWS:
        raise ValueError(f"{name} has {rows} rows; the limit is 2^31 - 1. Split the input.")


def check_batch_size(batch_size: int) -> None:
    if batch_size > MAX_SAMPLES:
        raise ValueError(
            f"The batch has {batch_size} samples; the limit is 2^20. Split the batch, and check "
            "that the columns of coords are (batch, x, y, z)."
        )


def check_dense_size(shape: tuple[int, ...]) -> None:
    elements = 1
    for size in shape:
        elements *= size
    if elements > MAX_DENSE_ELEMENTS:
        raise ValueError(
            f"to_dense would make shape {shape}, {elements} elements; the limit is 2^33. "
            "Crop or downsample first."
        )


def plain_size(name: str, size: Any) -> Any:
    """None, an int or a tuple: MLX would take a list or an array for a parameter."""
    size = size.tolist() if hasattr(size, "tolist") else size
    if size is None or isinstance(size, int):
        return size
    return checked_sizes(name, size, axes_of(name, size, 1), INT32_MIN)
