"""`python -m sparse3d_mlx` checks and times every backend on every device."""

import platform
import sys
from collections.abc import Callable, Iterator, Sequence

import mlx.core as mx
import numpy as np

from sparse3d_shared._cli import self_check

from . import MlxSparseTensor, mlx_backend_name, mlx_sparse_conv3d
from ._arrays.bridge import to_numpy


class _DefaultDevice:
    def __init__(self, label: str) -> None:
        self.label = label
        self.tensor: Callable[..., MlxSparseTensor] = MlxSparseTensor
        self.convolve: Callable[..., MlxSparseTensor] = mlx_sparse_conv3d
        self.backend_name: Callable[..., str] = mlx_backend_name

    def array(self, values: np.ndarray, dtype: str) -> mx.array:
        return mx.array(values).astype(getattr(mx, dtype))

    def numpy(self, array: mx.array) -> np.ndarray:
        return to_numpy(array.astype(mx.float32))

    def wait(self, array: mx.array) -> None:
        mx.eval(array)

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
        yield _DefaultDevice(f"gpu ({info().get('device_name', 'unnamed')})")
    with mx.stream(mx.Device(mx.cpu)):
        yield _DefaultDevice(f"cpu ({platform.machine()})")


def _main(argv: Sequence[str] | None = None) -> int:
    return self_check.main("python -m sparse3d_mlx", ("mlx",), _devices(), argv)


if __name__ == "__main__":
    sys.exit(_main())
