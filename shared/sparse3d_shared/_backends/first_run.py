"""The guard on a GPU backend's first use: a tiny comparison with `portable`."""

import math
from collections.abc import Callable, Hashable

import numpy as np

from .._core.framework import Array, Framework
from .._core.plan_ops import HOST
from .._geometry.kernel_geometry import KernelGeometry
from .._geometry.row_maps import RowMap
from .._geometry.sites import SiteSet
from .choice import Backend, BackendFaulty, is_out_of_memory
from .fused_product import Epilogue, FrozenWeight, apply_epilogue, joined
from .row_reduce import reduce_rows_portable

_faults: dict[object, str | None] = {}


def require_no_fault(
    find_fault: Callable[..., str | None], *arguments: Hashable, key: object = None
) -> None:
    """Raise BackendFaulty if `find_fault` names one or fails. It runs once; its verdict is kept."""
    key = key or (find_fault, *arguments)
    if key not in _faults:
        try:
            _faults[key] = find_fault(*arguments)
        except Exception as error:  # Compilers and drivers fail in every way.
            if is_out_of_memory(error):
                raise
            _faults[key] = f"its first run failed ({type(error).__name__}: {error})"
    if _faults[key] is not None:
        raise BackendFaulty(_faults[key])


def require_working(framework: Framework, backend: Backend, portable: Backend, like: Array) -> None:
    """Raise BackendFaulty unless `backend` equals `portable` in the dtype and device of `like`."""
    key = (backend, framework.device(like), str(like.dtype))
    require_no_fault(lambda: product_fault(framework, backend, portable, like), key=key)


def product_fault(
    framework: Framework, backend: Backend, portable: Backend, like: Array
) -> str | None:
    rng, geometry = np.random.default_rng(0), KernelGeometry.submanifold(3)
    sites = _tiny_sites(framework, rng, like)
    table = sites.submanifold_map(geometry, portable.search).table
    if not sites.ops.equal(backend.search(sites.index, sites.index, geometry), table.entries):
        return "its neighbour table differs from portable's"

    shapes = (75, 20), (75, 24), (1, 24, 27, 20), (24,)
    feats, grad, weight, bias = (small_integers(framework, rng, each, like) for each in shapes)
    for name, product, operands in (
        ("forward pass", "gather_multiply", (feats, weight, bias, table, False)),
        ("input gradient", "gather_multiply", (grad, weight.swapaxes(1, 3), None, table, True)),
        ("weight gradient", "weight_gradient", (grad, feats, table, 1)),
    ):
        if differ(framework, *(getattr(each, product)(*operands) for each in (backend, portable))):
            return f"its {name} differs from portable's on a tiny case"
    return None


def fusion_fault(
    framework: Framework, fused_multiply: Callable[..., Array], portable: Backend, like: Array
) -> str | None:
    rng = np.random.default_rng(0)
    sites = _tiny_sites(framework, rng, like)
    for taps in (1, 3):
        geometry = KernelGeometry.submanifold((taps, 1, 1))
        table = sites.submanifold_map(geometry, portable.search).table
        shapes = (75, 32), (75, 8), (75, 24), (1, 24, taps, 40), (24,)
        arrays = [small_integers(framework, rng, each, like) for each in shapes]
        sources, epilogue, parameters = tuple(arrays[:2]), Epilogue(arrays[2], "relu"), arrays[3:]
        frozen, feats = FrozenWeight(*parameters), joined(framework, sources)
        product = portable.gather_multiply(feats, frozen.weight, frozen.bias, table, False)
        actual = fused_multiply(sources, frozen, table, False, epilogue)
        if differ(framework, actual, apply_epilogue(framework, product, epilogue)):
            return "its fused product differs from portable's on a tiny case"
    return None


def reduction_fault(
    framework: Framework, reduce_rows: Callable[..., Array], like: Array
) -> str | None:
    rng, ops = np.random.default_rng(0), framework.plan_ops(like)
    starts = np.array([0, 3, 3, 4, 12], np.int64)
    rows = RowMap(ops, ops.adopt(starts), ops.adopt(rng.integers(0, 9, 12)), 9)
    feats = small_integers(framework, rng, (9, 20), like)
    for op in ("sum", "max"):
        expected = reduce_rows_portable(framework, op, rows, feats)
        if differ(framework, reduce_rows(op, rows, feats), expected):
            return f"its {op} of rows differs from portable's on a tiny case"
    return None


def _tiny_sites(framework: Framework, rng: np.random.Generator, like: Array) -> SiteSet:
    ops, cells = framework.plan_ops(like), rng.permutation(2 * 4**3)[:75]
    coords = np.stack(np.unravel_index(cells, (2, 4, 4, 4)), 1).astype(np.int32)
    return SiteSet(ops, ops.adopt(coords))


def small_integers(
    framework: Framework, rng: np.random.Generator, shape: tuple[int, ...], like: Array
) -> Array:
    """Their sums are exact in every precision, so equality is the test."""
    values = rng.integers(-1, 2, math.prod(shape)).reshape(shape).astype(np.float32)
    return framework.astype(framework.from_plan(values, like), like.dtype)


def differ(framework: Framework, *arrays: Array) -> bool:
    return not np.array_equal(
        *(HOST.adopt(framework.to_plan(framework.widened(each))) for each in arrays)
    )
