"""`python -m sparse3d_mlx` checks or tunes every backend on every device."""

import contextlib
import platform
import sys
from collections.abc import Callable, Iterator, Sequence

import mlx.core as mx
import numpy as np

from sparse3d_shared._backends.choice import Backend
from sparse3d_shared._cli import command
from sparse3d_shared._cli.devices import FrontEnd, wall_seconds
from sparse3d_shared._core.framework import Framework

from . import MlxSparseTensor, mlx_sparse_conv3d
from ._arrays.bridge import to_numpy
from ._arrays.framework import MLX
from ._backends import backend_for


class _DefaultDevice:
    def __init__(self, label: str) -> None:
        self.label = label
        self.framework: Framework = MLX
        self.tensor: Callable[..., MlxSparseTensor] = MlxSparseTensor
        self.convolve: Callable[..., MlxSparseTensor] = mlx_sparse_conv3d
        self.backend_for: Callable[..., Backend] = backend_for

    def array(self, values: np.ndarray, dtype: str) -> mx.array:
        return mx.array(values).astype(getattr(mx, dtype))

    def numpy(self, array: mx.array) -> np.ndarray:
        return to_numpy(array.astype(mx.float32))

    def wait(self, array: mx.array) -> None:
        mx.eval(array)

    def seconds(self, run: Callable[[], list[mx.array]]) -> float:
        return wall_seconds(self, run)

    def allowing_tf32(self, allowed: bool) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()  # MLX has no such switch at run time.

    def with_gradients(
        self, function: Callable[..., mx.array], operands: list[mx.array], cotangent: mx.array
    ) -> list[mx.array]:
        outputs, gradients = mx.vjp(function, operands, [cotangent])
        return [*outputs, *gradients]


def _devices() -> Iterator[_DefaultDevice]:
    """Each device is MLX's default until the next is asked for."""
    default = mx.default_device()
    if default.type == mx.gpu:
        # Older releases have only Metal's own function.
        info = getattr(mx, "device_info", mx.metal.device_info if mx.metal.is_available() else dict)
        yield _DefaultDevice(f"gpu (MLX, {info().get('device_name', 'unnamed')})")
    with mx.stream(mx.Device(mx.cpu)):
        yield _DefaultDevice(f"cpu (MLX, {platform.machine()})")


_FRONT_END = FrontEnd(("mlx",), _devices)


def _main(argv: Sequence[str] | None = None) -> int:
    return command.main("python -m sparse3d_mlx", lambda: [_FRONT_END], argv)


if __name__ == "__main__":
    sys.exit(_main())
