"""The shared Numba kernels on views of MLX arrays."""

import functools

import mlx.core as mx
import numpy as np

from sparse3d_shared._backends import Backend, BackendUnfit, forced_backend
from sparse3d_shared._cpu import load_kernels
from sparse3d_shared._cpu.teams import Team, default_thread_count
from sparse3d_shared._keys import SiteIndex
from sparse3d_shared._neighbours import NeighbourTable
from sparse3d_shared._window import Window

from .._bridge import is_traced, new_output, to_numpy
from .._framework import MLX
from .portable import PORTABLE


class _Cpu:
    """A derivative can be traced where its forward pass was not, so each product checks again."""

    name = "cpu"

    def __init__(self) -> None:
        self._kernels = load_kernels()
        self._team = Team(default_thread_count)

    def search(self, sources: SiteIndex, targets: SiteIndex, window: Window) -> np.ndarray:
        return self._kernels.search(self._team, sources, targets, window)

    def gather_multiply(
        self,
        feats: mx.array,
        weight: mx.array,
        bias: mx.array | None,
        table: NeighbourTable,
        mirrored: bool,
    ) -> mx.array:
        if is_traced(feats, weight, bias):
            return PORTABLE.gather_multiply(feats, weight, bias, table, mirrored)
        out, view = new_output((table.target_count, weight.shape[0] * weight.shape[1]), feats.dtype)
        self._kernels.gather_multiply(
            self._team,
            _precision(feats),
            to_numpy(feats),
            to_numpy(MLX.widened(weight)),
            None if bias is None else to_numpy(MLX.widened(bias)),
            table,
            mirrored,
            view,
        )
        return out

    def weight_gradient(
        self, target_feats: mx.array, source_feats: mx.array, table: NeighbourTable, groups: int
    ) -> mx.array:
        if is_traced(target_feats, source_feats):
            return PORTABLE.weight_gradient(target_feats, source_feats, table, groups)
        dtype = source_feats.dtype
        out, view = new_output(
            (groups, target_feats.shape[1] // groups, table.taps, source_feats.shape[1] // groups),
            mx.float64 if dtype == mx.float64 else mx.float32,
        )
        operands = to_numpy(target_feats), to_numpy(source_feats)
        self._kernels.weight_gradient(self._team, _precision(source_feats), *operands, table, view)
        return out.astype(dtype)


def _precision(feats: mx.array) -> str:
    return str(feats.dtype).rpartition(".")[2]


_instance = functools.cache(_Cpu)


def load(*operands: mx.array | None) -> Backend:
    if mx.default_device().type != mx.cpu and forced_backend() != "cpu":
        raise BackendUnfit("MLX's default device is the GPU")
    if is_traced(*operands):
        raise BackendUnfit("host code cannot run under mx.compile or mx.vmap")
    return _instance()
