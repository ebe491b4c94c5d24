"""torchsparse's hashes of coordinates. Models sort them, so their values set the order of rows."""

import math
from typing import Any

import torch

from ..._arrays.framework import TORCH
from .sizes import get_kernel_offsets, make_divisible, make_ntuple

_FNV_START, _FNV_PRIME = 14695981039346656037 - 2**64, 1099511628211
_ROWS_PER_BLOCK = 128


def _exact(name: str, array: torch.Tensor, columns: int | None = None) -> torch.Tensor:
    """Checked integers as int64, off MPS, whose integer operations have been wrong above 2^24."""
    TORCH.check_array(name, array)
    if not TORCH.is_integer(array):
        raise TypeError(f"{name} must hold integers, got {array.dtype}. Floor it and call int().")
    if columns is not None and tuple(array.shape[1:]) != (columns,):
        raise ValueError(f"{name} must have shape (N, {columns}), got {tuple(array.shape)}.")
    return (array.cpu() if array.is_mps else array).long()


def _hashes(coords: torch.Tensor, offsets: torch.Tensor | None = None) -> torch.Tensor:
    columns = list(_exact("coords", coords, 4).T.contiguous())
    if offsets is not None:
        steps = _exact("offsets", offsets, 3).to(columns[0].device)
        columns[:3] = (columns[axis] + steps[:, axis, None] for axis in range(3))
    hashes = torch.full_like(columns[0], _FNV_START)
    for column in columns:
        hashes ^= column & 0xFFFFFFFF
        hashes *= _FNV_PRIME
    return ((hashes >> 60) & 15) ^ (hashes & (2**60 - 1))


def _positions(queries: torch.Tensor, references: torch.Tensor) -> torch.Tensor:
    if references.numel() == 0:
        return torch.full_like(queries, -1)
    keys, order = references.flatten().sort(stable=True)
    ranks = torch.searchsorted(keys, queries.contiguous()).clamp_(max=len(keys) - 1)
    return order[ranks].masked_fill_(keys[ranks] != queries, -1)


def sphash(coords: torch.Tensor, offsets: torch.Tensor | None = None) -> torch.Tensor:
    """The (N,) hashes of (N, 4) rows, or (V, N) after shifting their first three columns."""
    return _hashes(coords, offsets).to(coords.device)


def sphashquery(queries: torch.Tensor, references: torch.Tensor) -> torch.Tensor:
    """Each query's first position among the references, or -1."""
    found = _positions(_exact("queries", queries), _exact("references", references))
    return found.to(queries.device)


class GPUHashTable:
    """Row numbers by key or by (x, y, z, batch). It needs no scratch tensors, and any device."""

    def __init__(self, *capacity_or_tensors: Any) -> None:
        self._keys: torch.Tensor | None = None

    def insert_vals(self, keys: torch.Tensor) -> None:
        if self._keys is not None:
            raise ValueError("This table is filled already. Insert all keys in one call.")
        self._keys = _exact("keys", keys).clone()

    def insert_coords(self, coords: torch.Tensor) -> None:
        self.insert_vals(_hashes(coords))

    def lookup_vals(self, keys: torch.Tensor) -> torch.Tensor:
        """Each key's row + 1, or 0, and then zeros up to a multiple of 128 rows."""
        return self._look_up(_exact("keys", keys)).to(keys.device)

    def lookup_coords(
        self, coords: torch.Tensor, kernel_sizes: Any, strides: Any, kernel_volume: int
    ) -> torch.Tensor:
        """`lookup_vals` for each tap of the window at `coords * strides`."""
        kernel, cells = make_ntuple(kernel_sizes, 3), _exact("coords", coords, 4)
        if math.prod(kernel) != kernel_volume:
            raise ValueError(f"kernel_volume must be the product of {kernel}, got {kernel_volume}.")
        cells = cells * cells.new_tensor((*make_ntuple(strides, 3), 1))
        return self._look_up(_hashes(cells, get_kernel_offsets(kernel)).T).to(coords.device)

    def _look_up(self, queries: torch.Tensor) -> torch.Tensor:
        if self._keys is None:
            raise ValueError("This table is empty. Call insert_coords or insert_vals on it first.")
        shape = make_divisible(len(queries), _ROWS_PER_BLOCK), *queries.shape[1:]
        found = queries.new_zeros(shape, dtype=torch.int32)
        found[: len(queries)] = _positions(queries, self._keys) + 1
        return found
