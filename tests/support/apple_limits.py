"""Makes both frameworks refuse on a CPU what an Apple GPU does: float64, and MLX's 64-bit scatter.

`python -m pytest -p support.apple_limits` runs any tests that way. The library's float64 tensors
are then refused on PyTorch's host too, which a Mac would allow.
"""

import functools
import inspect
import sys

import pytest

from support import frontends

_REFUSAL = "float64 is not supported on the GPU"
_OPERATORS = {"__getitem__", "__neg__"} | {
    f"__{side}{name}__"
    for side in ("", "r")
    for name in ("add", "sub", "mul", "truediv", "pow", "matmul")
}


def pytest_configure():
    frontends.HAS_FLOAT64 = False  # Before the tests import it.


@pytest.fixture(autouse=True)
def apple_limits(monkeypatch):
    monkeypatch.setattr(frontends, "HAS_FLOAT64", False)
    if "mlx" in frontends.INSTALLED:
        _limit_mlx(monkeypatch)
    with _limited_torch(monkeypatch):
        yield


def _limit_mlx(monkeypatch):
    import mlx.core as mx

    import sparse3d_mlx  # noqa: F401

    def refusing(function):
        @functools.wraps(function)
        def checked(*arguments, **options):
            result = function(*arguments, **options)
            if options.get("stream") is None and _has_dtype(mx.float64, [result, *arguments]):
                raise ValueError(_REFUSAL)
            return result

        return checked

    def set_item(array, index, values, original=mx.array.__setitem__):
        parts = index if isinstance(index, tuple) else (index,)
        if array.itemsize == 8 and any(isinstance(part, mx.array) for part in parts):
            raise ValueError(f"GPU scatter does not yet support {array.dtype}")
        original(array, index, values)

    # An operation is whatever takes a stream, and an array's operators.
    for owner in (mx, mx.fast, mx.array):
        for name, function in list(vars(owner).items()):
            is_operation = callable(function) and "stream:" in (function.__doc__ or "")
            if (is_operation and not inspect.isclass(function)) or name in _OPERATORS:
                monkeypatch.setattr(owner, name, refusing(function))
    monkeypatch.setattr(mx.array, "__setitem__", refusing(set_item))
    for name, module in list(sys.modules.items()):
        if name.startswith("sparse3d_mlx.") and hasattr(module, "on_cpu"):
            monkeypatch.setattr(module, "on_cpu", lambda: False)


def _limited_torch(monkeypatch):
    """The references share the CPU, so only the library's own calls count as on the device."""
    import torch

    from sparse3d._arrays.framework import TORCH

    class Limited(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            caller = sys._getframe(1).f_globals["__name__"]
            if caller.startswith("sparse3d") and _has_dtype(torch.float64, [result]):
                raise TypeError(_REFUSAL)
            return result

    monkeypatch.setattr(TORCH, "has_float64", lambda like: False)
    return Limited()


def _has_dtype(dtype, values):
    return any(
        _has_dtype(dtype, value)
        if isinstance(value, (list, tuple))
        else type(kind := getattr(value, "dtype", None)) is type(dtype) and kind == dtype
        for value in values
    )
