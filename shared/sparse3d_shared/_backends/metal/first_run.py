"""What the first use checks beside the two products: the fused one, and every kind of reduction."""

import numpy as np

from ..._core.framework import Array, Framework
from ..._core.plan_ops import HOST
from ..._geometry.neighbours import NeighbourTable
from ..._geometry.row_maps import RowMap
from ..choice import Backend
from ..first_run import differ, small_integers
from ..fused_product import Epilogue, FrozenWeight, FusingBackend, apply_epilogue, joined
from ..row_reduce import ReduceKernel, reduce_rows_portable


def fusion_fault(
    framework: Framework, backend: FusingBackend, portable: Backend, like: Array
) -> str | None:
    rng = np.random.default_rng(0)
    table = NeighbourTable(HOST, np.array([[0, 2], [-1, -1], [1, -1]], np.int32), 3)
    shapes = (3, 4), (3, 3), (1, 9, 2, 7), (9,), (3, 9)
    *sources, weight, bias, residual = (small_integers(framework, rng, s, like) for s in shapes)
    operands, epilogue = tuple(sources), Epilogue(residual, "leaky_relu", 0.5)
    actual = backend.fused_multiply(operands, FrozenWeight(weight, bias), table, False, epilogue)
    product = portable.gather_multiply(joined(framework, operands), weight, bias, table, False)
    if differ(framework, actual, apply_epilogue(framework, product, epilogue)):
        return "its fused product differs from portable's on a tiny case"
    return None


def reductions_fault(framework: Framework, reduce_rows: ReduceKernel, like: Array) -> str | None:
    rng = np.random.default_rng(0)
    starts, sources = np.array([0, 4, 4, 5, 13], np.int64), rng.integers(0, 9, 13)
    rows = RowMap(HOST, starts, sources, 9)
    feats, *sides = (small_integers(framework, rng, (count, 20), like) for count in (9, 9, 4))
    for op, over, operands in (
        ("sum", rows.averaged(), [feats]),  # Every count is a power of two, so the mean is exact.
        ("max", rows, [feats]),
        ("tied", rows, [feats, *sides]),
    ):
        expected = reduce_rows_portable(framework, op, over, *operands)
        if differ(framework, reduce_rows(op, over, *operands), expected):
            return f"its {op!r} reduction differs from portable's on a tiny case"
    return None
