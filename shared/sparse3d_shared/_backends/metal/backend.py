"""The products and the row reduction as launches of the Metal kernels, for both frameworks."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from ..._core.framework import Array, Framework, cached_array
from ..._geometry.kernel_geometry import KernelGeometry
from ..._geometry.keys import SiteIndex
from ..._geometry.neighbours import NeighbourTable
from ..._geometry.row_maps import RowMap
from ..choice import Backend, BackendBroken, BackendWarning
from ..cpu import load_kernels
from ..first_run import product_fault, require_no_fault
from ..fused_product import Epilogue, FrozenWeight, apply_epilogue, joined
from ..host_search import search_on_host
from ..row_reduce import reduce_rows_portable
from ..tuning import Tuning
from .first_run import fusion_fault, reductions_fault
from .kernels import STRIP_COUNTS, Fusion, Launch, Problem, reduce_launch
from .settings import SETTINGS, limit_name

# A thread reads its target's sources one after another, so a longer max is taken in runs.
_LONGEST_MAX = 256


class Gpu(Protocol):
    """A front end's way to the GPU."""

    def name(self) -> str:
        """The chip's, such as "Apple M2 Max"."""

    def contiguous(self, array: Array) -> Array:
        """`array` as a kernel can read it. Called once for all the launches of a product."""

    def dispatch(self, launch: Launch, inputs: Sequence[Array], dtype: Any) -> Array:
        """The launch's output, a new array of `dtype`."""


class MetalBackend:
    """`strips` fixes the kernels' tile width, which is otherwise chosen for each product."""

    name = "metal"

    def __init__(
        self, framework: Framework, portable: Backend, gpu: Gpu, strips: int | None = None
    ) -> None:
        self._framework, self._portable, self._gpu, self._strips = framework, portable, gpu, strips

    def checked(self, like: Array) -> "MetalBackend":
        """This backend, once every kernel that it could launch has worked in this dtype."""
        require_no_fault(lambda: self._fault(like), key=(self, like.dtype))
        return self

    def _fault(self, like: Array) -> str | None:
        framework, portable = self._framework, self._portable
        for strips in STRIP_COUNTS:
            variant = MetalBackend(framework, portable, self._gpu, strips)
            for find_fault in (product_fault, fusion_fault):
                if fault := find_fault(framework, variant, portable, like):
                    return fault
        fault = reductions_fault(framework, self.reduce_rows, like)
        if like.itemsize < 4 and not fault:  # Long lists are summed from a float32 copy.
            return reductions_fault(framework, self.reduce_rows, framework.widened(like))
        return fault

    def tuning(self, like: Array) -> Tuning:
        return self._tuning

    @functools.cached_property
    def _tuning(self) -> Tuning:
        return Tuning(self.name, self._gpu.name(), [self._framework.xp], SETTINGS)

    def search(
        self, sources: SiteIndex, targets: SiteIndex, geometry: KernelGeometry
    ) -> np.ndarray:
        if self._strips is None:
            _warn_without_numba()
        return search_on_host(sources, targets, geometry)

    def gather_multiply(
        self, feats: Array, weight: Array, bias: Array | None, table: NeighbourTable, mirrored: bool
    ) -> Array:
        frozen = FrozenWeight(weight, bias)  # For this call alone.
        return self.fused_multiply((feats,), frozen, table, mirrored, Epilogue())

    def fused_multiply(
        self,
        sources: tuple[Array, ...],
        frozen: FrozenWeight,
        table: NeighbourTable,
        mirrored: bool,
        epilogue: Epilogue,
    ) -> Array:
        framework, weight, bias = self._framework, frozen.weight, frozen.bias
        groups, group_out, taps, group_in = weight.shape
        problem = Problem(table.target_count, taps, groups, group_in, group_out)
        if not self._takes("gather", problem, table, weight):
            feats = joined(framework, sources)
            product = self._portable.gather_multiply(feats, weight, bias, table, mirrored)
            return apply_epilogue(framework, product, epilogue)

        strips, width = self._strips_for(problem, "gather"), groups * group_out
        # Tiles read two arrays, and four channels at a time from either.
        if len(sources) > 1 and strips and groups == 1 and sources[0].shape[1] % 4 == 0:
            feats, more = sources[0], joined(framework, sources[1:])
        else:
            feats, more = joined(framework, sources), None
        more_channels, residual = 0 if more is None else more.shape[1], epilogue.residual
        _check_shapes(
            (feats, (table.source_count, groups * group_in - more_channels)),
            (more, (table.source_count, more_channels)),
            (bias, (width,)),
            (residual, (table.target_count, width)),
        )
        packed = frozen.cache.get_or_build(self.name, lambda: self._packed(weight))
        operands = [
            packed if array is None else self._gpu.contiguous(array)
            for array in (feats, more, packed, bias, residual)
        ]
        operands.append(self._entries(table, weight))
        fusion = Fusion(
            more_channels,
            bias is not None,
            residual is not None,
            epilogue.activation,
            epilogue.negative_slope,
        )
        launches = list(problem.gather_launches(strips, mirrored, fusion))
        if len(launches) == 1:
            return self._gpu.dispatch(launches[0], operands, weight.dtype)
        out = framework.zeros((table.target_count, width), weight)
        for launch in launches:
            out[launch.rows] = self._gpu.dispatch(launch, operands, weight.dtype)
        return out

    def weight_gradient(
        self, target_feats: Array, source_feats: Array, table: NeighbourTable, groups: int
    ) -> Array:
        group_out, group_in = target_feats.shape[1] // groups, source_feats.shape[1] // groups
        problem = Problem(table.target_count, table.taps, groups, group_in, group_out)
        if not self._takes("weight", problem, table, source_feats):
            return self._portable.weight_gradient(target_feats, source_feats, table, groups)
        _check_shapes(
            (target_feats, (table.target_count, groups * group_out)),
            (source_feats, (table.source_count, groups * group_in)),
        )
        framework = self._framework
        operands = [self._gpu.contiguous(array) for array in (target_feats, source_feats)]
        operands.append(self._entries(table, source_feats))
        total: Array = 0.0
        for launch in problem.gradient_launches(self._strips_for(problem, "gradient")):
            partial = self._gpu.dispatch(launch, operands, framework.xp.float32)
            total = total + framework.reduce("sum", partial, (0,))
        total = total.reshape((table.taps, group_in, groups, group_out))
        return framework.astype(total, source_feats.dtype).swapaxes(0, 2).swapaxes(1, 3)

    def reduce_rows(self, op: str, rows: RowMap, feats: Array, *sides: Array) -> Array:
        framework, channels = self._framework, feats.shape[1]
        if not (channels and len(rows.sources)):
            return reduce_rows_portable(framework, op, rows, feats, *sides)
        if op == "max" and rows.exceeds(_LONGEST_MAX):
            runs, gathering = rows.in_runs(_LONGEST_MAX)
            return self.reduce_rows(op, gathering, self.reduce_rows(op, runs, feats))
        source_side, target_side = sides or (None, None)
        _check_shapes(
            (feats, (rows.source_count, channels)),
            (source_side, (rows.source_count, channels)),
            (target_side, (rows.target_count, channels)),
        )
        operands = [self._gpu.contiguous(array) for array in (feats, *sides)]
        operands *= 1 if sides else 3
        starts = self._uploaded(rows, "starts", rows.starts, np.int64, feats)
        weight_bits = sources = self._uploaded(rows, "sources", rows.sources, np.int32, feats)
        if (weights := rows.weights) is not None:
            weight_bits = cached_array(
                framework, rows, "weight bits", feats, lambda: weights.astype("f4").view("i4")
            )
        counts = rows.target_count, channels, len(rows.sources)
        launch = reduce_launch(op, *counts, weights is not None)
        return self._gpu.dispatch(launch, [*operands, starts, sources, weight_bits], feats.dtype)

    def _takes(self, product: str, problem: Problem, table: NeighbourTable, like: Array) -> bool:
        """Whether the kernels do. Where multiplying far outweighs gathering, matmul is faster."""
        if not (table.target_count and table.source_count):
            return False
        if self._strips is not None:
            return True
        limit = self._tuning.values[limit_name(product, str(like.dtype).rpartition(".")[2])]
        return min(problem.group_in, problem.group_out) <= limit

    def _strips_for(self, problem: Problem, product: str) -> int:
        return problem.strips(product) if self._strips is None else self._strips

    def _packed(self, weight: Array) -> Array:
        """(K, C_in / G, C_out), flattened."""
        return self._gpu.contiguous(weight.swapaxes(0, 2).swapaxes(1, 3).reshape((-1,)))

    def _entries(self, table: NeighbourTable, like: Array) -> Array:
        return self._uploaded(table, "entries", table.entries, np.int32, like)

    def _uploaded(self, owner: Any, name: str, values: Any, dtype: Any, like: Array) -> Array:
        """Cached, since a copy from the host makes PyTorch wait for the GPU."""
        build = functools.partial(np.ascontiguousarray, values, dtype)
        return cached_array(self._framework, owner, f"metal {name}", like, build)


def _check_shapes(*operands: tuple[Array | None, tuple[int, ...]]) -> None:
    for array, shape in operands:
        if array is not None and tuple(array.shape) != shape:
            raise ValueError(f"A kernel needs an array of shape {shape}, got {tuple(array.shape)}.")


@functools.cache
def _warn_without_numba() -> None:
    try:
        load_kernels()
    except BackendBroken as reason:
        message = f"sparse3d will be slower to build neighbour maps: {reason}."
        warnings.warn(message, BackendWarning, stacklevel=2)
