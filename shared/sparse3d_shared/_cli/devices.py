"""What the commands need from a front end."""

import os
import platform
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from importlib import metadata
from typing import Any, NamedTuple, Protocol

import numpy as np

from .._backends.choice import Backend
from .._core.framework import Array, Framework
from .._version import __version__

# With operands whose sums float32 holds exactly, only the last rounding may err.
ONE_ROUNDING = {"float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}


class Device(Protocol):
    """A front end on one device."""

    label: str
    framework: Framework
    tensor: Callable[[Array, Array], Any]
    convolve: Callable[..., Any]
    backend_for: Callable[[Array], Backend]

    def array(self, values: np.ndarray, dtype: str) -> Array: ...

    def numpy(self, array: Array) -> np.ndarray:
        """The values, in float32."""

    def wait(self, array: Array) -> None: ...

    def seconds(self, run: Callable[[], list[Array]]) -> float:
        """One timing of a call that has run before. Without the host's share, if possible."""

    def allowing_tf32(self, allowed: bool) -> AbstractContextManager[None]: ...

    def with_gradients(
        self, function: Callable[..., Array], operands: list[Array], cotangent: Array
    ) -> list[Array]:
        """The function's value, then the gradient of each operand."""


class FrontEnd(NamedTuple):
    packages: Sequence[str]  # Whose versions a report gives.
    devices: Callable[[], Iterable[Device]]  # Each may be used until the next is asked for.


def wall_seconds(device: Device, run: Callable[[], list[Array]]) -> float:
    start = time.perf_counter()
    for array in run():
        device.wait(array)
    return time.perf_counter() - start


def print_machine(front_ends: Sequence[FrontEnd]) -> None:
    packages = [package for each in front_ends for package in each.packages]
    print(f"sparse3d {__version__}, Python {platform.python_version()}, {platform.platform()}")
    print(", ".join(_version(package) for package in (*packages, "numpy", "numba")))
    print(f"{os.cpu_count()} cores, SPARSE3D_BACKEND={os.environ.get('SPARSE3D_BACKEND', '')}")


def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"
