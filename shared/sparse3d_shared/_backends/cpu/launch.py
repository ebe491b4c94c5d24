"""The kernels' entry points, which check shapes and see to empty, strided and oddly typed operands.

`precision` names the dtype of the features; bfloat16 ones come as uint16. Weights, biases and
weight gradients are float32, or float64 beside float64 features. `out` is contiguous, but
that of a weight gradient may have its axes in any order.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from ..._geometry.neighbours import NeighbourTable
from ..._geometry.row_maps import RowMap
from ..fused_product import Epilogue
from .depthwise import depthwise_gather_multiply, depthwise_weight_gradient
from .gather_multiply import tiled_gather_multiply
from .packing import Packed, pack_weight
from .reduce_rows import reduce_rows
from .search import search
from .settings import cpu_tuning
from .threads import Threads
from .vectors import CONVERTS_FLOAT16, DTYPES
from .weight_gradient import tiled_weight_gradient

__all__ = [
    "checked_fused_multiply",
    "checked_gather_multiply",
    "checked_reduce_rows",
    "checked_weight_gradient",
    "cpu_tuning",
    "has_tiles",
    "pack_weight",
    "search",
]

_NO_EPILOGUE = Epilogue()
_VIEWED = {name: np.dtype("uint16" if name == "bfloat16" else name) for name in DTYPES}


def has_tiles(precision: str, shape: Sequence[int]) -> bool:
    """Whether the tiled kernel itself serves a weight of this shape."""
    return not _is_depthwise(shape) and (precision != "float16" or CONVERTS_FLOAT16)


def checked_gather_multiply(
    threads: Threads,
    precision: str,
    feats: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None,
    table: NeighbourTable,
    mirrored: bool,
    block_rows: int,
    out: np.ndarray,
) -> None:
    groups, group_out, _, group_in = shape = weight.shape
    _check_operands(
        precision,
        [
            (feats, table.source_count, groups * group_in),
            (out, table.target_count, groups * group_out),
        ],
        [weight] if bias is None else [weight, bias],
    )
    if table.target_count == 0:
        return
    feats = np.ascontiguousarray(feats)
    if precision == "float16" and not CONVERTS_FLOAT16:
        wide, operands = np.empty(out.shape, np.float32), (feats.astype("f4"), weight, bias)
        checked_gather_multiply(threads, "float32", *operands, table, mirrored, block_rows, wide)
        with np.errstate(over="ignore"):
            out[:] = wide
    elif groups > 1 and _is_depthwise(shape):
        depthwise_gather_multiply(threads, precision, feats, weight, bias, table, mirrored, out)
    else:
        packed = pack_weight(threads, weight, bias, mirrored)
        tiled_gather_multiply(
            threads, precision, (feats,), packed, table, _NO_EPILOGUE, block_rows, out
        )


def checked_fused_multiply(
    threads: Threads,
    precision: str,
    sources: tuple[np.ndarray, ...],
    packed: Packed,
    table: NeighbourTable,
    epilogue: Epilogue,
    block_rows: int,
    out: np.ndarray,
) -> None:
    """For a weight that `has_tiles`, and one source or two."""
    groups, group_out, _, group_in = packed.shape
    first = groups * group_in - (sources[1].shape[1] if len(sources) == 2 else 0)
    feats = [(sources[0], table.source_count, first), (out, table.target_count, groups * group_out)]
    if len(sources) == 2:
        feats.append((sources[1], table.source_count, sources[1].shape[1]))
    if epilogue.residual is not None:
        feats.append((epilogue.residual, *out.shape))
        epilogue = Epilogue(np.ascontiguousarray(epilogue.residual), *epilogue[1:])
    _check_operands(precision, feats, [packed.values])
    if table.target_count:
        sources = tuple(map(np.ascontiguousarray, sources))
        tiled_gather_multiply(threads, precision, sources, packed, table, epilogue, block_rows, out)


def checked_weight_gradient(
    threads: Threads,
    precision: str,
    target_feats: np.ndarray,
    source_feats: np.ndarray,
    table: NeighbourTable,
    out: np.ndarray,
) -> None:
    groups, group_out, _, group_in = out.shape
    feats = [
        (source_feats, table.source_count, groups * group_in),
        (target_feats, table.target_count, groups * group_out),
    ]
    _check_operands(precision, feats, [out])
    dtype = None
    if precision == "float16" and not CONVERTS_FLOAT16:
        precision = dtype = "float32"
    targets, sources = (np.ascontiguousarray(f, dtype) for f in (target_feats, source_feats))
    gradient = depthwise_weight_gradient if _is_depthwise(out.shape) else tiled_weight_gradient
    gradient(threads, precision, targets, sources, table, out)


def checked_reduce_rows(
    threads: Threads, precision: str, op: str, rows: RowMap, out: np.ndarray, *operands: np.ndarray
) -> None:
    """`reduce_rows_portable` on two-dimensional floating operands."""
    counts = rows.source_count, rows.source_count, rows.target_count
    sized = zip(
        (out, *operands), (rows.target_count, *counts[: 3 if op == "tied" else 1]), strict=True
    )
    _check_operands(precision, [(array, count, out.shape[1]) for array, count in sized], [])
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


def _is_depthwise(shape: Sequence[int]) -> bool:
    return shape[0] > 1 and shape[1] == shape[3] == 1


def _check_operands(
    precision: str, feats: Iterable[tuple[np.ndarray, int, int]], weights: Iterable[np.ndarray]
) -> None:
    """The last check before code that has none. `feats` come with their rows and channels."""
    for array, rows, channels in feats:
        if array.shape != (rows, channels):
            raise ValueError(
                f"A kernel needs features of shape {(rows, channels)}, got {array.shape}."
            )
        if precision not in DTYPES or array.dtype != _VIEWED[precision]:
            raise _wrong_dtype(precision, array)
    for array in weights:
        if array.dtype != DTYPES[precision][1]:
            raise _wrong_dtype(precision, array)


def _wrong_dtype(precision: str, array: np.ndarray) -> TypeError:
    found = f"{precision} and {array.dtype.name}"
    return TypeError(f"A kernel needs operands of one floating dtype, got {found}. Cast them.")
