"""The kernels on views of a framework's arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._core.framework import Array, Framework
from ..._geometry.kernel_geometry import KernelGeometry
from ..._geometry.keys import SiteIndex
from ..._geometry.neighbours import NeighbourTable
from ..._geometry.row_maps import RowMap
from ..fused_product import Epilogue, FrozenWeight, apply_epilogue, joined
from ..tuning import Tuning
from . import load_kernels
from .matmul_route import MatmulRoute, filled_share
from .threads import Threads

# Fewer rows do not repay laying the weights out for a matrix product.
_FEWEST_MATMUL_ROWS = 256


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
        self._tuning: Tuning = self._kernels.cpu_tuning(framework.xp)
        add_rows = functools.partial(self.reduce_rows, "sum")
        self._matmul = MatmulRoute(framework, add_rows, view, self._stack_products)

    def tuning(self, like: Array) -> Tuning:
        return self._tuning

    def search(
        self, sources: SiteIndex, targets: SiteIndex, geometry: KernelGeometry
    ) -> np.ndarray:
        return self._kernels.search(self._threads, sources, targets, geometry)

    def gather_multiply(
        self, feats: Array, weight: Array, bias: Array | None, table: NeighbourTable, mirrored: bool
    ) -> Array:
        shape, dtype = weight.shape, feats.dtype
        out, view = self._new_output((table.target_count, shape[0] * shape[1]), dtype)
        precision, values = precision_of(dtype), self._tuning.values
        if values.get(f"matmul/{precision}") and self._suits_matmul(precision, shape, table):
            self._matmul.gather_multiply(feats, weight, bias, table, mirrored, view)
            return out
        if feats.itemsize == 2:
            weight, bias = self._widened(weight, bias)
        self._kernels.checked_gather_multiply(
            self._threads,
            precision,
            self._view(feats),
            self._view(weight),
            None if bias is None else self._view(bias),
            table,
            mirrored,
            values["block rows"],
            view,
        )
        return out

    def fused_multiply(
        self,
        sources: tuple[Array, ...],
        frozen: FrozenWeight,
        table: NeighbourTable,
        mirrored: bool,
        epilogue: Epilogue,
    ) -> Array:
        framework, shape, dtype = self._framework, frozen.weight.shape, sources[0].dtype
        precision = precision_of(dtype)
        if not self._kernels.has_tiles(precision, shape) or self._suits_matmul(
            precision, shape, table
        ):
            feats = joined(framework, sources)
            product = self.gather_multiply(feats, frozen.weight, frozen.bias, table, mirrored)
            return apply_epilogue(framework, product, epilogue)
        if len(sources) > 1:
            kept = sources[:1] if shape[0] == 1 else ()  # The kernel reads two, for one group.
            sources = (*kept, joined(framework, sources[len(kept) :]))
        if (packed := frozen.cache.get(("packed", mirrored))) is None:
            weight, bias = self._widened(frozen.weight, frozen.bias)
            bias = None if bias is None else self._view(bias)
            packed = self._kernels.pack_weight(self._threads, self._view(weight), bias, mirrored)
            frozen.cache["packed", mirrored] = packed
        if epilogue.residual is not None:
            epilogue = Epilogue(self._view(epilogue.residual), *epilogue[1:])
        out, view = self._new_output((table.target_count, shape[0] * shape[1]), dtype)
        views, rows = tuple(map(self._view, sources)), self._tuning.values["block rows"]
        self._kernels.checked_fused_multiply(
            self._threads, precision, views, packed, table, epilogue, rows, view
        )
        return out

    def weight_gradient(
        self,
        target_feats: Array,
        source_feats: Array,
        table: NeighbourTable,
        groups: int,
        order: tuple[int, ...] | None = None,
    ) -> Array:
        """`order` suggests how the result's axes lie in memory, from the slowest."""
        xp, dtype = self._framework.xp, source_feats.dtype
        shape = groups, target_feats.shape[1] // groups, table.taps, source_feats.shape[1] // groups
        precision = precision_of(dtype)
        if self._suits_matmul(precision, shape, table):
            return self._matmul.weight_gradient(target_feats, source_feats, table)
        wide = xp.float64 if dtype == xp.float64 else xp.float32
        if order is None or not self._kernels.has_tiles(precision, shape):
            out, view = self._new_output(shape, wide)
        else:
            out, _ = self._new_output(tuple(shape[axis] for axis in order), wide)
            out = xp.moveaxis(out, (0, 1, 2, 3), order)
            view = self._view(out)
        operands = self._view(target_feats), self._view(source_feats)
        self._kernels.checked_weight_gradient(self._threads, precision, *operands, table, view)
        return self._framework.astype(out, dtype)

    def reduce_rows(self, op: str, rows: RowMap, *operands: Array) -> Array:
        feats = operands[0]
        out, view = self._new_output((rows.target_count, feats.shape[1]), feats.dtype)
        precision, views = precision_of(feats.dtype), map(self._view, operands)
        self._kernels.checked_reduce_rows(self._threads, precision, op, rows, view, *views)
        return out

    def _suits_matmul(self, precision: str, shape: Sequence[int], table: NeighbourTable) -> bool:
        least = self._tuning.values.get(f"matmul/{precision}")
        return (
            least is not None
            and shape[0] == 1
            and min(shape[1], shape[3]) >= least.channels
            and table.target_count >= _FEWEST_MATMUL_ROWS
            and 100 * filled_share(table) >= least.filled_percent
        )

    def _stack_products(self, lefts: Sequence[Array], rights: Sequence[Array]) -> Array:
        products = [left @ right for left, right in zip(lefts, rights, strict=True)]
        return self._framework.xp.concatenate(products)

    def _widened(self, weight: Array, bias: Array | None) -> tuple[Array, Array | None]:
        widened = self._framework.widened
        return widened(weight), None if bias is None else widened(bias)


@functools.cache
def precision_of(dtype: Any) -> str:
    return str(dtype).rpartition(".")[2]
