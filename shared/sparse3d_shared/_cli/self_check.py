"""`sparse3d check`: compare every backend with a reference, and time it."""

import itertools
import warnings
from collections.abc import Iterable
from typing import Any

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
from .devices import ONE_ROUNDING, Device, wall_seconds
from .shells import sphere_shell

_TOLERANCES = ONE_ROUNDING  # The operands are eighths.
# (C_in, C_out, groups): between them, they reach every kernel of every backend.
_LAYERS = ((5, 19, 1), (70, 40, 1), (12, 12, 12), (32, 48, 2), (260, 264, 1))
_RESULTS = ("output", "input gradient", "weight gradient", "bias gradient")
_TIMED_CHANNELS = 64


def check(devices: Iterable[Device], resolution: int) -> int:
    """Print the report. Returns the exit status: 1 if any backend is wrong or fails."""
    shell = _Case(sphere_shell(resolution), _TIMED_CHANNELS, _TIMED_CHANNELS, 1)
    cases = [_Case(sphere_shell(4 if layer[0] > 256 else 10), *layer) for layer in _LAYERS]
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


def verdict_on(error: Exception) -> tuple[bool, str]:
    """Whether a forced backend's error is no fault, as when it is not installed, and its report."""
    reason = error.__cause__
    passed = isinstance(reason, BackendBroken) and not isinstance(reason, BackendFaulty)
    detail = reason if isinstance(reason, BackendBroken) else repr(error)
    return passed, f"{'unavailable' if passed else 'FAILED'}: {' '.join(str(detail).split())}"


def _chosen(device: Device, case: "_Case") -> str:
    with warnings.catch_warnings():
        # The table gives the reason. A warning about tuned settings still shows.
        warnings.filterwarnings("ignore", "sparse3d cannot use", BackendWarning)
        try:
            return device.backend_for(case.tensor(device, "float32").feats).name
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
        if isinstance(error.__cause__, BackendUnfit):
            return True
        passed, result = verdict_on(error)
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
            times.append(wall_seconds(device, lambda: [device.convolve(x, weight, bias).feats]))
        return min(times)
