"""The two products as launches of the Metal kernels, for both frameworks."""

import functools
import warnings
from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import numpy as np

from ..._core.framework import Array, Framework
from ..._geometry.kernel_geometry import KernelGeometry
from ..._geometry.keys import SiteIndex
from ..._geometry.neighbours import NeighbourTable
from ..choice import Backend, BackendBroken, BackendWarning
from ..cpu import load_kernels
from ..first_run import require_working
from ..host_search import search_on_host
from .kernels import STRIP_COUNTS, Launch, Problem


class Gpu(Protocol):
    """A front end's way to the GPU."""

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
        for variant in self._variants:
            require_working(self._framework, variant, self._portable, like)
        return self

    @functools.cached_property
    def _variants(self) -> list["MetalBackend"]:
        return [MetalBackend(self._framework, self._portable, self._gpu, n) for n in STRIP_COUNTS]

    def search(
        self, sources: SiteIndex, targets: SiteIndex, geometry: KernelGeometry
    ) -> np.ndarray:
        if self._strips is None:
            _warn_without_numba()
        return search_on_host(sources, targets, geometry)

    def gather_multiply(
        self, feats: Array, weight: Array, bias: Array | None, table: NeighbourTable, mirrored: bool
    ) -> Array:
        groups, group_out, taps, group_in = weight.shape
        problem = Problem(table.target_count, taps, groups, group_in, group_out)
        if problem.is_wide or not (table.target_count and table.source_count):
            return self._portable.gather_multiply(feats, weight, bias, table, mirrored)
        framework, width = self._framework, groups * group_out
        _check_shapes((feats, (table.source_count, groups * group_in)), (bias, (width,)))
        packed = weight.swapaxes(0, 2).swapaxes(1, 3).reshape((-1,))  # (K, C_in / G, C_out).
        bias = framework.zeros((width,), feats) if bias is None else bias
        operands = [self._gpu.contiguous(array) for array in (feats, packed, bias)]
        launches = list(problem.gather_launches(self._strips_for(problem, "gather"), mirrored))
        if len(launches) == 1:
            return self._run(launches[0], operands, table, feats.dtype)
        out = framework.zeros((table.target_count, width), feats)
        for launch in launches:
            out[launch.rows] = self._run(launch, operands, table, feats.dtype)
        return out

    def weight_gradient(
        self, target_feats: Array, source_feats: Array, table: NeighbourTable, groups: int
    ) -> Array:
        group_out, group_in = target_feats.shape[1] // groups, source_feats.shape[1] // groups
        problem = Problem(table.target_count, table.taps, groups, group_in, group_out)
        if problem.is_wide or not (table.target_count and table.source_count):
            return self._portable.weight_gradient(target_feats, source_feats, table, groups)
        _check_shapes(
            (target_feats, (table.target_count, groups * group_out)),
            (source_feats, (table.source_count, groups * group_in)),
        )
        framework = self._framework
        operands = [self._gpu.contiguous(array) for array in (target_feats, source_feats)]
        total: Array = 0.0
        for launch in problem.gradient_launches(self._strips_for(problem, "gradient")):
            partial = self._run(launch, operands, table, framework.xp.float32)
            total = total + framework.reduce("sum", partial, (0,))
        total = total.reshape((table.taps, group_in, groups, group_out))
        return framework.astype(total, source_feats.dtype).swapaxes(0, 2).swapaxes(1, 3)

    def _strips_for(self, problem: Problem, product: str) -> int:
        return problem.strips(product) if self._strips is None else self._strips

    def _run(
        self, launch: Launch, operands: Sequence[Array], table: NeighbourTable, dtype: Any
    ) -> Array:
        def uploaded(key: Hashable, values: Any) -> Array:
            # Cached, since a copy from the host makes PyTorch wait for the GPU.
            return table.cache.get_or_build(
                ("metal", self._framework.device(operands[0]), key),
                lambda: self._framework.from_plan(
                    np.ascontiguousarray(values, np.int32), operands[0]
                ),
            )

        tables = uploaded("entries", table.entries), uploaded(launch.sizes, launch.sizes)
        return self._gpu.dispatch(launch, [*operands, *tables], dtype)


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
