"""The shared Numba kernels on views of MLX arrays."""

import functools

import mlx.core as mx

from sparse3d_shared._backends.choice import Backend, BackendUnfit, forced_backend
from sparse3d_shared._backends.cpu.backend import CpuBackend
from sparse3d_shared._backends.cpu.threads import Threads, default_thread_count
from sparse3d_shared._backends.row_reduce import reduce_rows_portable
from sparse3d_shared._geometry.neighbours import NeighbourTable
from sparse3d_shared._geometry.row_maps import RowMap

from .._arrays.bridge import is_traced, new_output, to_numpy
from .._arrays.framework import MLX
from .portable import PORTABLE


class _Cpu(CpuBackend):
    """A derivative can be traced where its forward pass was not, so each kernel checks again."""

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
        return super().gather_multiply(feats, weight, bias, table, mirrored)

    def weight_gradient(
        self,
        target_feats: mx.array,
        source_feats: mx.array,
        table: NeighbourTable,
        groups: int,
        order: tuple[int, ...] | None = None,  # Of no use here: MLX lays arrays out itself.
    ) -> mx.array:
        if is_traced(target_feats, source_feats):
            return PORTABLE.weight_gradient(target_feats, source_feats, table, groups)
        return super().weight_gradient(target_feats, source_feats, table, groups)

    def reduce_rows(self, op: str, rows: RowMap, *operands: mx.array) -> mx.array:
        if is_traced(*operands):
            return reduce_rows_portable(MLX, op, rows, *operands)
        return super().reduce_rows(op, rows, *operands)


@functools.cache
def _instance() -> _Cpu:
    return _Cpu(MLX, Threads(default_thread_count), to_numpy, new_output)


def load(*operands: mx.array | None) -> Backend:
    if mx.default_device().type != mx.cpu and forced_backend() != "cpu":
        raise BackendUnfit("MLX's default device is the GPU")
    if is_traced(*operands):
        raise BackendUnfit("host code cannot run under mx.compile or mx.vmap")
    return _instance()
