"""What `python -m sparse3d` and `python -m sparse3d_mlx` do: check and time every backend."""

import argparse
import itertools
import os
import platform
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from importlib import metadata
from typing import Any, Protocol

import numpy as np

from .._backends.choice import (
    BACKEND_NAMES,
    BackendBroken,
    BackendFaulty,
    BackendUnfit,
    BackendWarning,
    use_backend,
)
from .._core.framework import Array
from .._version import __version__
from .shells import sphere_shell

# The operands are eighths, whose sums float32 holds exactly. Only the last rounding may err.
_TOLERANCES = {"float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
# (C_in, C_out, groups): between them, they reach every kernel of every backend.
_LAYERS = ((5, 19, 1), (70, 40, 1), (12, 12, 12), (32, 48, 2), (260, 264, 1))
_RESULTS = ("output", "input gradient", "weight gradient", "bias gradient")
_TIMED_CHANNELS = 64


class Device(Protocol):
    """A front end on one device."""

    label: str
    tensor: Callable[[Array, Array], Any]
    convolve: Callable[..., Any]
    backend_name: Callable[[Any], str]

    def array(self, values: np.ndarray, dtype: str) -> Array: ...

    def numpy(self, array: Array) -> np.ndarray:
        """The values, in float32."""

    def wait(self, array: Array) -> None: ...

    def with_gradients(
        self, function: Callable[..., Array], operands: list[Array], cotangent: Array
    ) -> list[Array]:
        """The function's value, then the gradient of each operand."""


def main(
    program: str, packages: Sequence[str], devices: Iterable[Device], argv: Sequence[str] | None
) -> int:
    """Print the report. Returns the exit status: 1 if any backend is wrong or fails."""
    parser = argparse.ArgumentParser(program, description="Check and time every backend.")
    parser.add_argument(
        "--resolution", type=int, default=96, help="the timed sphere's diameter (default: 96)"
    )
    resolution = parser.parse_args(argv).resolution
    if not 2 <= resolution <= 512:
        parser.error(f"--resolution must be from 2 to 512, got {resolution}")
    shell = _Case(sphere_shell(resolution), _TIMED_CHANNELS, _TIMED_CHANNELS, 1)
    cases = [_Case(sphere_shell(4 if layer[0] > 256 else 10), *layer) for layer in _LAYERS]

    print(f"sparse3d {__version__}, Python {platform.python_version()}, {platform.platform()}")
    print(", ".join(_version(package) for package in (*packages, "numpy", "numba")))
    print(f"{os.cpu_count()} cores, SPARSE3D_BACKEND={os.environ.get('SPARSE3D_BACKEND', '')}")
    print(f"Timed: 3x3x3, {_TIMED_CHANNELS} channels, {len(shell.coords)} voxels, map cached")
    verdicts = []
    for device in devices:
        print(f"\n{device.label}: the backend chosen is {_chosen(device, cases[0])}\n")
        print("| Backend | Precision | Result | Forward, ms |\n|---|---|---|---|")
        for name, dtype in itertools.product(BACKEND_NAMES, _TOLERANCES):
            with use_backend(name):
                verdicts.append(_report(device, name, dtype, cases, shell))
    print("\nEvery backend that ran is right." if all(verdicts) else "\nFAILED: see above.")
    return int(not all(verdicts))


def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def _chosen(device: Device, case: "_Case") -> str:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", BackendWarning)  # The table gives the reason.
        try:
            return device.backend_name(case.tensor(device, "float32"))
        except Exception as error:
            return f"none ({error})"


def _report(device: Device, name: str, dtype: str, cases: list["_Case"], shell: "_Case") -> bool:
    """Print a row, unless the backend is not for this device. Returns False on a fault."""
    milliseconds = "-"
    try:
        faults = [fault for case in (*cases, shell) for fault in case.faults(device, dtype)]
        result, passed = f"WRONG: {'; '.join(faults)}" if faults else "right", not faults
        milliseconds = f"{shell.seconds(device, dtype) * 1000:.2f}"
    except Exception as error:  # Whatever fails belongs in the report.
        reason = error.__cause__
        if isinstance(reason, BackendUnfit):
            return True
        # A backend that is not installed is no fault.
        passed = isinstance(reason, BackendBroken) and not isinstance(reason, BackendFaulty)
        detail = reason if isinstance(reason, BackendBroken) else repr(error)
        result = f"{'unavailable' if passed else 'FAILED'}: {' '.join(str(detail).split())}"
    print(f"| {name} | {dtype} | {result} | {milliseconds} |", flush=True)
    return passed


class _Case:
    """A 3x3x3 submanifold layer, with results in float64 that owe nothing to the library."""

    def __init__(
        self, coords: np.ndarray, in_channels: int, out_channels: int, groups: int
    ) -> None:
        rng, rows = np.random.default_rng(0), len(coords)
        self.coords, self.groups = coords, groups
        self.name = f"{in_channels} to {out_channels} channels in {groups} groups"
        weight_shape = (out_channels, 3, 3, 3, in_channels // groups)
        shapes = (rows, in_channels), weight_shape, (out_channels,), (rows, out_channels)
        *self.operands, self.cotangent = (rng.integers(-8, 9, shape) / 8 for shape in shapes)
        self.expected = self._reference()

    def _reference(self) -> list[np.ndarray]:
        (feats, weight, bias), cells = self.operands, self.coords[:, 1:]
        grid = np.full(cells.max(0) + 3, -1, np.int32)
        grid[tuple(cells.T + 1)] = np.arange(len(cells))
        in_group = np.eye(self.groups, dtype=bool).repeat(len(weight) // self.groups, 0)
        in_group = in_group.repeat(weight.shape[-1], 1)
        out, feats_grad = np.tile(bias, (len(cells), 1)), np.zeros_like(feats)
        weight_grad = np.zeros_like(weight)
        for x, y, z in np.ndindex(3, 3, 3):
            neighbours = grid[tuple((cells + np.array([x, y, z])).T)]
            targets, sources = neighbours >= 0, neighbours[neighbours >= 0]
            matrix = np.tile(weight[:, x, y, z], self.groups) * in_group
            out[targets] += feats[sources] @ matrix.T
            feats_grad[sources] += self.cotangent[targets] @ matrix
            outer = self.cotangent[targets].T @ feats[sources]
            weight_grad[:, x, y, z] = outer[in_group].reshape(len(weight), -1)
        return [out, feats_grad, weight_grad, self.cotangent.sum(0)]

    def tensor(self, device: Device, dtype: str) -> Any:
        """On new sites, so that each backend builds its own map."""
        feats = device.array(self.operands[0], dtype)
        return device.tensor(feats, device.array(self.coords, "int32"))

    def faults(self, device: Device, dtype: str) -> list[str]:
        x = self.tensor(device, dtype)

        def layer(feats: Array, weight: Array, bias: Array) -> Array:
            return device.convolve(x.replace(feats), weight, bias, groups=self.groups).feats

        *operands, cotangent = (device.array(a, dtype) for a in (*self.operands, self.cotangent))
        results = device.with_gradients(layer, operands, cotangent)
        return [
            f"{name} of {self.name}"
            for name, actual, expected in zip(_RESULTS, results, self.expected, strict=True)
            if not np.allclose(device.numpy(actual), expected, rtol=_TOLERANCES[dtype], atol=0)
        ]

    def seconds(self, device: Device, dtype: str) -> float:
        """The quickest of up to ten passes, after one that builds the map."""
        x = self.tensor(device, dtype)
        weight, bias = (device.array(array, dtype) for array in self.operands[1:])
        device.wait(device.convolve(x, weight, bias).feats)
        times: list[float] = []
        while len(times) < 10 and sum(times) < 0.5:
            start = time.perf_counter()
            device.wait(device.convolve(x, weight, bias).feats)
            times.append(time.perf_counter() - start)
        return min(times)
