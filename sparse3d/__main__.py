"""`python -m sparse3d` checks and times every backend on every device."""

import platform
import sys
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from sparse3d_shared._cli import self_check

from . import SparseTensor, backend_name, sparse_conv3d


class _Device:
    def __init__(self, device: str, description: str) -> None:
        self._device = torch.device(device)
        self.label = f"{device} ({description})"
        self.tensor: Callable[..., SparseTensor] = SparseTensor
        self.convolve: Callable[..., SparseTensor] = sparse_conv3d
        self.backend_name: Callable[..., str] = backend_name

    def array(self, values: np.ndarray, dtype: str) -> torch.Tensor:
        return torch.from_numpy(values).to(getattr(torch, dtype)).to(self._device)

    def numpy(self, array: torch.Tensor) -> np.ndarray:
        return array.float().numpy(force=True)

    def wait(self, array: torch.Tensor) -> None:
        if array.is_cuda:
            torch.cuda.synchronize(self._device)
        elif array.is_mps:
            torch.mps.synchronize()

    def with_gradients(
        self,
        function: Callable[..., torch.Tensor],
        operands: list[torch.Tensor],
        cotangent: torch.Tensor,
    ) -> list[torch.Tensor]:
        out = function(*(operand.requires_grad_() for operand in operands))
        return [out, *torch.autograd.grad(out, operands, cotangent)]


def _devices() -> Iterator[_Device]:
    yield _Device("cpu", f"{platform.machine()}, {torch.get_num_threads()} threads")
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    for n in range(torch.cuda.device_count()):
        yield _Device(f"cuda:{n}", f"{torch.cuda.get_device_name(n)}, {toolkit}")
    if torch.backends.mps.is_available():
        yield _Device("mps", getattr(torch.backends.mps, "get_name", lambda: "Apple GPU")())


def _main(argv: Sequence[str] | None = None) -> int:
    return self_check.main("python -m sparse3d", ("torch", "triton"), _devices(), argv)


if __name__ == "__main__":
    sys.exit(_main())
