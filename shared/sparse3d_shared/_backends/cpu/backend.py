"""The kernels on views of a framework's arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..._core.framework import Array, Framework
from ..._geometry.kernel_geometry import KernelGeometry
from ..._geometry.keys import SiteIndex
from ..._geometry.neighbours import NeighbourTable
from ..._geometry.row_maps import RowMap
from . import load_kernels
from .threads import Threads


class CpuBackend:
    """Raises BackendBroken if Numba cannot be used.

    Args:
        view: An array as NumPy's, with no copy. bfloat16 comes as uint16.
        new_output: A contiguous array of a shape and dtype, and its view.
    """

    name = "cpu"

    def __init__(
        self,
        framework: Framework,
        threads: Threads,
        view: Callable[[Array], np.ndarray],
        new_output: Callable[[tuple[int, ...], Any], tuple[Array, np.ndarray]],
    ) -> None:
        self._kernels = load_kernels()
        self._framework, self._threads = framework, threads
        self._view, self._new_output = view, new_output

    def search(
        self, sources: SiteIndex, targets: SiteIndex, geometry: KernelGeometry
    ) -> np.ndarray:
        return self._kernels.search(self._threads, sources, targets, geometry)

    def gather_multiply(
        self, feats: Array, weight: Array, bias: Array | None, table: NeighbourTable, mirrored: bool
    ) -> Array:
        shape = table.target_count, weight.shape[0] * weight.shape[1]
        out, view = self._new_output(shape, feats.dtype)
        self._kernels.checked_gather_multiply(
            self._threads,
            _precision(feats),
            self._view(feats),
            self._view(self._framework.widened(weight)),
            None if bias is None else self._view(self._framework.widened(bias)),
            table,
            mirrored,
            view,
        )
        return out

    def weight_gradient(
        self, target_feats: Array, source_feats: Array, table: NeighbourTable, groups: int
    ) -> Array:
        xp, dtype = self._framework.xp, source_feats.dtype
        out, view = self._new_output(
            (groups, target_feats.shape[1] // groups, table.taps, source_feats.shape[1] // groups),
            xp.float64 if dtype == xp.float64 else xp.float32,
        )
        operands = self._view(target_feats), self._view(source_feats)
        self._kernels.checked_weight_gradient(
            self._threads, _precision(source_feats), *operands, table, view
        )
        return self._framework.astype(out, dtype)

    def reduce_rows(self, op: str, rows: RowMap, *operands: Array) -> Array:
        feats = operands[0]
        out, view = self._new_output((rows.target_count, feats.shape[1]), feats.dtype)
        views = map(self._view, operands)
        self._kernels.checked_reduce_rows(self._threads, _precision(feats), op, rows, view, *views)
        return out


def _precision(feats: Array) -> str:
    return str(feats.dtype).rpartition(".")[2]
