"""`python -m sparse3d` checks or tunes every backend on every device, or runs a project."""

import contextlib
import platform
import sys
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from sparse3d_shared._backends.choice import Backend
from sparse3d_shared._cli import command
from sparse3d_shared._cli.devices import FrontEnd, wall_seconds
from sparse3d_shared._core.framework import Framework

from . import SparseTensor, sparse_conv3d
from ._arrays.framework import TORCH
from ._backends import backend_for
from ._private import stall_cuda_stream

_TIMED_CALLS, _HEAD_START_CYCLES = 3, 3_000_000


class _Device:
    def __init__(self, device: str, description: str) -> None:
        self._device = torch.device(device)
        self.label = f"{device} ({description})"
        self.framework: Framework = TORCH
        self.tensor: Callable[..., SparseTensor] = SparseTensor
        self.convolve: Callable[..., SparseTensor] = sparse_conv3d
        self.backend_for: Callable[..., Backend] = backend_for

    def array(self, values: np.ndarray, dtype: str) -> torch.Tensor:
        return torch.from_numpy(values).to(getattr(torch, dtype)).to(self._device)

    def numpy(self, array: torch.Tensor) -> np.ndarray:
        return array.float().numpy(force=True)

    def wait(self, array: torch.Tensor) -> None:
        if self._device.type == "mps":
            torch.mps.synchronize()
        else:
            getattr(torch, self._device.type).synchronize(self._device)

    def seconds(self, run: Callable[[], list[torch.Tensor]]) -> float:
        if self._device.type != "cuda":
            return wall_seconds(self, run)
        with torch.cuda.device(self._device):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            stall_cuda_stream(_HEAD_START_CYCLES)  # The host queues every call meanwhile.
            start.record()
            for _ in range(_TIMED_CALLS):
                run()
            end.record()
            end.synchronize()
            return start.elapsed_time(end) / 1e3 / _TIMED_CALLS

    @contextlib.contextmanager
    def allowing_tf32(self, allowed: bool) -> Iterator[None]:
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high" if allowed else "highest")
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(before)

    def with_gradients(
        self,
        function: Callable[..., torch.Tensor],
        operands: list[torch.Tensor],
        cotangent: torch.Tensor,
    ) -> list[torch.Tensor]:
        out = function(*(operand.requires_grad_() for operand in operands))
        return [out, *torch.autograd.grad(out, operands, cotangent)]


def _devices() -> Iterator[_Device]:
    yield _Device("cpu", f"PyTorch, {platform.machine()}, {torch.get_num_threads()} threads")
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    for n in range(torch.cuda.device_count()):
        yield _Device(f"cuda:{n}", f"{torch.cuda.get_device_name(n)}, {toolkit}")
    for n in range(torch.xpu.device_count() if torch.xpu.is_available() else 0):
        yield _Device(f"xpu:{n}", torch.xpu.get_device_name(n))
    if torch.backends.mps.is_available():
        yield _Device("mps", getattr(torch.backends.mps, "get_name", lambda: "Apple GPU")())


_FRONT_END = FrontEnd(("torch", "triton"), _devices)


def _main(argv: Sequence[str] | None = None) -> int:
    return command.main("python -m sparse3d", lambda: [_FRONT_END], argv)


if __name__ == "__main__":
    sys.exit(_main())
