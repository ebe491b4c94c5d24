"""The shared Numba kernels on views of CPU tensors, with PyTorch's threads."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch

from sparse3d_shared._backends.choice import Backend, BackendUnfit
from sparse3d_shared._backends.cpu.backend import CpuBackend
from sparse3d_shared._backends.cpu.memory import aligned_empty
from sparse3d_shared._backends.cpu.threads import OpenMPThreads

from .._arrays.bridge import to_numpy
from .._arrays.framework import TORCH
from .._private import EXTENSION_FILE

# NumPy asks Linux for huge pages from this size on, which makes a fresh output far cheaper to fill.
_HUGE_PAGE_BYTES = 4 << 20


class _Cpu(CpuBackend):
    def _stack_products(
        self, lefts: Sequence[torch.Tensor], rights: Sequence[torch.Tensor]
    ) -> torch.Tensor:
        """Each product is written in its place, which spares a copy."""
        counts = [len(left) for left in lefts]
        out = lefts[0].new_empty((sum(counts), rights[0].shape[1]))
        for left, right, part in zip(lefts, rights, out.split(counts), strict=True):
            torch.mm(left, right, out=part)
        return out


def load(device: torch.device) -> Backend:
    if device.type != "cpu":
        raise BackendUnfit(f"the tensor is on {device}")
    return _instance()


@functools.cache
def torch_threads() -> OpenMPThreads:
    return OpenMPThreads(torch.get_num_threads, EXTENSION_FILE)


@functools.cache
def _instance() -> CpuBackend:
    return _Cpu(TORCH, torch_threads(), to_numpy, _new_output)


def _new_output(shape: tuple[int, ...], dtype: torch.dtype) -> tuple[torch.Tensor, np.ndarray]:
    size = math.prod(shape) * dtype.itemsize
    if size < _HUGE_PAGE_BYTES:
        out = torch.empty(shape, dtype=dtype, device="cpu")
    else:
        storage = torch.from_numpy(aligned_empty(size, np.uint8)).untyped_storage()
        # Not a view of another tensor, which autograd would forbid editing in place.
        out = torch.empty(0, dtype=dtype, device="cpu").set_(storage).resize_(shape)
    return out, to_numpy(out)
