"""The guard on a GPU backend's first use: a tiny comparison with `portable`."""

import math

import numpy as np

from .._core.framework import Array, Framework
from .._core.plan_ops import HOST
from .._geometry.kernel_geometry import KernelGeometry
from .._geometry.sites import SiteSet
from .choice import Backend, BackendFaulty

_faults: dict[object, str | None] = {}


def require_working(framework: Framework, backend: Backend, portable: Backend, like: Array) -> None:
    """Raise BackendFaulty unless `backend` equals `portable` in the dtype and device of `like`.

    The comparison runs once for each; its verdict is kept.
    """
    key = (backend, framework.device(like), str(like.dtype))
    if key not in _faults:
        try:
            _faults[key] = _find_fault(framework, backend, portable, like)
        except Exception as error:  # Compilers and drivers fail in every way.
            _faults[key] = f"its first run failed ({type(error).__name__}: {error})"
    if _faults[key] is not None:
        raise BackendFaulty(_faults[key])


def _find_fault(
    framework: Framework, backend: Backend, portable: Backend, like: Array
) -> str | None:
    rng, ops, geometry = (
        np.random.default_rng(0),
        framework.plan_ops(like),
        KernelGeometry.submanifold(3),
    )
    cells = rng.permutation(2 * 4**3)[:75]
    coords = np.stack(np.unravel_index(cells, (2, 4, 4, 4)), 1).astype(np.int32)
    sites = SiteSet(ops, ops.adopt(coords))
    table = sites.submanifold_map(geometry, portable.search).table
    if not ops.equal(backend.search(sites.index, sites.index, geometry), table.entries):
        return "its neighbour table differs from portable's"

    def operand(*shape: int) -> Array:
        # Sums of such small integers are exact in every precision, so equality is the test.
        values = rng.integers(-1, 2, math.prod(shape)).reshape(shape).astype(np.float32)
        return framework.astype(framework.from_plan(values, like), like.dtype)

    def values(array: Array) -> np.ndarray:
        return HOST.adopt(framework.to_plan(framework.widened(array)))

    feats, grad, weight, bias = (
        operand(75, 20),
        operand(75, 24),
        operand(1, 24, 27, 20),
        operand(24),
    )
    for name, product, operands in (
        ("forward pass", "gather_multiply", (feats, weight, bias, table, False)),
        ("input gradient", "gather_multiply", (grad, weight.swapaxes(1, 3), None, table, True)),
        ("weight gradient", "weight_gradient", (grad, feats, table, 1)),
    ):
        ours, theirs = (values(getattr(each, product)(*operands)) for each in (backend, portable))
        if not np.array_equal(ours, theirs):
            return f"its {name} differs from portable's on a tiny case"
    return None
