"""The shared Numba kernels on views of CPU tensors."""

import functools

import numpy as np
import torch

from sparse3d_shared._backends import Backend, BackendUnfit
from sparse3d_shared._cpu import load_kernels
from sparse3d_shared._cpu.memory import aligned_empty
from sparse3d_shared._cpu.teams import OpenMPTeam
from sparse3d_shared._keys import SiteIndex
from sparse3d_shared._neighbours import NeighbourTable
from sparse3d_shared._row_maps import RowMap
from sparse3d_shared._window import Window

from .._bridge import to_numpy
from .._framework import TORCH

# NumPy asks Linux for huge pages from this size on, which makes a fresh output far cheaper to fill.
_HUGE_PAGE_BYTES = 4 << 20


class _Cpu:
    name = "cpu"

    def __init__(self) -> None:
        self._kernels = load_kernels()
        self._team = OpenMPTeam(torch.get_num_threads, torch._C.__file__)

    def search(self, sources: SiteIndex, targets: SiteIndex, window: Window) -> np.ndarray:
        return self._kernels.search(self._team, sources, targets, window)

    def gather_multiply(
        self,
        feats: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        table: NeighbourTable,
        mirrored: bool,
    ) -> torch.Tensor:
        out = _empty((table.target_count, weight.shape[0] * weight.shape[1]), feats.dtype)
        self._kernels.gather_multiply(
            self._team,
            _precision(feats),
            to_numpy(feats.contiguous()),
            to_numpy(TORCH.widened(weight)),
            None if bias is None else to_numpy(TORCH.widened(bias)),
            table,
            mirrored,
            to_numpy(out),
        )
        return out

    def weight_gradient(
        self,
        target_feats: torch.Tensor,
        source_feats: torch.Tensor,
        table: NeighbourTable,
        groups: int,
    ) -> torch.Tensor:
        dtype = source_feats.dtype
        out = _empty(
            (groups, target_feats.shape[1] // groups, table.taps, source_feats.shape[1] // groups),
            torch.promote_types(dtype, torch.float32),
        )
        self._kernels.weight_gradient(
            self._team,
            _precision(source_feats),
            to_numpy(target_feats.contiguous()),
            to_numpy(source_feats.contiguous()),
            table,
            to_numpy(out),
        )
        return out.to(dtype)


def fold_rows(op: str, rows: RowMap, *operands: torch.Tensor) -> torch.Tensor:
    feats, backend = operands[0], _instance()
    out = _empty((rows.target_count, feats.shape[1]), feats.dtype)
    views = (to_numpy(operand.contiguous()) for operand in operands)
    backend._kernels.fold_rows(backend._team, _precision(feats), op, rows, to_numpy(out), *views)
    return out


def _empty(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    size = torch.Size(shape).numel() * dtype.itemsize
    if size < _HUGE_PAGE_BYTES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    storage = torch.from_numpy(aligned_empty(size, np.uint8)).untyped_storage()
    # Not a view of another tensor, which autograd would forbid editing in place.
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage).resize_(shape)


def _precision(feats: torch.Tensor) -> str:
    return str(feats.dtype).removeprefix("torch.")


_instance = functools.cache(_Cpu)


def load(device: torch.device) -> Backend:
    if device.type != "cpu":
        raise BackendUnfit(f"the tensor is on {device}")
    return _instance()
