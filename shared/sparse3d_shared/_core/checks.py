"""The library's limits, and checks of plain arguments."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

Triple = tuple[int, int, int]
Size = int | Sequence[int]  # One for all axes, or three.

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1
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


def per_axis(name: str, value: Any) -> tuple[Any, Any, Any]:
    """One value for each of x, y and z, from one value or three."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, (tuple, list)):
        return value, value, value
    if len(value) != 3:
        raise ValueError(f"{name} must be one number or three (x, y, z), got {value!r}.")
    return value[0], value[1], value[2]


def checked_triple(name: str, value: Any, minimum: int = 1, maximum: int = INT32_MAX) -> Triple:
    x, y, z = per_axis(name, value)
    # The usual case comes first, since every call of a layer checks several sizes.
    if type(x) is type(y) is type(z) is int and minimum <= min(x, y, z) <= max(x, y, z) <= maximum:
        return x, y, z
    x, y, z = (checked_int(name, size, minimum, maximum) for size in (x, y, z))
    return x, y, z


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
    return size if size is None or isinstance(size, int) else checked_triple(name, size, INT32_MIN)
