"""The kernels' entry points, which check shapes and see to empty, strided and oddly typed operands.

`precision` names the dtype of the features; bfloat16 ones come as uint16. Weights, biases and
weight gradients are float32, or float64 beside float64 features. `out` is contiguous.
"""

import numpy as np

from ..._geometry.neighbours import NeighbourTable
from ..._geometry.row_maps import RowMap
from .depthwise import depthwise_gather_multiply, depthwise_weight_gradient
from .gather_multiply import tiled_gather_multiply
from .reduce_rows import reduce_rows
from .search import search
from .threads import Threads
from .vectors import CONVERTS_FLOAT16, DTYPES
from .weight_gradient import tiled_weight_gradient

__all__ = ["checked_gather_multiply", "checked_reduce_rows", "checked_weight_gradient", "search"]


def checked_gather_multiply(
    threads: Threads,
    precision: str,
    feats: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None,
    table: NeighbourTable,
    mirrored: bool,
    out: np.ndarray,
) -> None:
    _check_rows(feats, table.source_count, weight.shape[0] * weight.shape[3])
    _check_rows(out, table.target_count, weight.shape[0] * weight.shape[1])
    _check_dtypes(precision, (feats, out), weight)
    if table.target_count == 0:
        return
    if precision == "float16" and not CONVERTS_FLOAT16:
        wide = np.empty(out.shape, np.float32)
        feats = feats.astype("f4")
        checked_gather_multiply(threads, "float32", feats, weight, bias, table, mirrored, wide)
        with np.errstate(over="ignore"):
            out[:] = wide
    else:
        feats = np.ascontiguousarray(feats)
        multiply = depthwise_gather_multiply if _is_depthwise(weight) else tiled_gather_multiply
        multiply(threads, precision, feats, weight, bias, table, mirrored, out)


def checked_weight_gradient(
    threads: Threads,
    precision: str,
    target_feats: np.ndarray,
    source_feats: np.ndarray,
    table: NeighbourTable,
    out: np.ndarray,
) -> None:
    _check_rows(source_feats, table.source_count, out.shape[0] * out.shape[3])
    _check_rows(target_feats, table.target_count, out.shape[0] * out.shape[1])
    _check_dtypes(precision, (source_feats, target_feats), out)
    dtype = None
    if precision == "float16" and not CONVERTS_FLOAT16:
        precision = dtype = "float32"
    targets, sources = (np.ascontiguousarray(f, dtype) for f in (target_feats, source_feats))
    gradient = depthwise_weight_gradient if _is_depthwise(out) else tiled_weight_gradient
    gradient(threads, precision, targets, sources, table, out)


def checked_reduce_rows(
    threads: Threads, precision: str, op: str, rows: RowMap, out: np.ndarray, *operands: np.ndarray
) -> None:
    """`reduce_rows_portable` on two-dimensional floating operands."""
    counts = rows.source_count, rows.source_count, rows.target_count
    for array, count in zip(operands, counts[: 3 if op == "tied" else 1], strict=True):
        _check_rows(array, count, out.shape[1])
    _check_rows(out, rows.target_count, operands[0].shape[1])
    _check_dtypes(precision, (*operands, out))
    if out.size == 0:
        return
    if precision == "float16" and not CONVERTS_FLOAT16:
        wide = np.empty(out.shape, np.float32)
        widened = (array.astype("f4") for array in operands)
        checked_reduce_rows(threads, "float32", op, rows, wide, *widened)
        with np.errstate(over="ignore"):
            out[:] = wide
    else:
        reduce_rows(threads, precision, op, rows, out, *map(np.ascontiguousarray, operands))


def _is_depthwise(weight: np.ndarray) -> bool:
    return weight.shape[0] > 1 and weight.shape[1] == weight.shape[3] == 1


def _check_rows(feats: np.ndarray, rows: int, channels: int) -> None:
    # The last check before code that has none.
    if feats.shape != (rows, channels):
        raise ValueError(f"A kernel needs features of shape {(rows, channels)}, got {feats.shape}.")


def _check_dtypes(precision: str, feats: tuple[np.ndarray, ...], *weights: np.ndarray) -> None:
    stored = "uint16" if precision == "bfloat16" else precision
    if (
        precision not in DTYPES
        or any(array.dtype != stored for array in feats)
        or any(array.dtype != DTYPES[precision][1] for array in weights)
    ):
        found = ", ".join(array.dtype.name for array in (*feats, *weights))
        raise TypeError(f"A kernel needs operands of one floating dtype, got {found}. Cast them.")
