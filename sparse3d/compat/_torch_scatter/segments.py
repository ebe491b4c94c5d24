"""Reductions of runs along the index's last axis, given by a sorted index or by their bounds."""

import torch
from torch import Tensor

from .groups import (
    broadcast,
    checked_index,
    delivered,
    group_extremes,
    group_means,
    result_shape,
    unbeaten,
)
from .scatter import scatter

__all__ = [
    "gather_coo",
    "gather_csr",
    "segment_add_coo",
    "segment_add_csr",
    "segment_coo",
    "segment_csr",
    "segment_max_coo",
    "segment_max_csr",
    "segment_mean_coo",
    "segment_mean_csr",
    "segment_min_coo",
    "segment_min_csr",
    "segment_sum_coo",
    "segment_sum_csr",
]


def segment_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    if reduce == "mean":
        return group_means(src, index, index.dim() - 1, out, dim_size, "trunc")
    if reduce not in ("sum", "add", "min", "max"):
        raise ValueError(f"reduce must be sum, add, mean, min or max; got {reduce}.")
    return scatter(src, index, index.dim() - 1, out, dim_size, reduce)


def segment_sum_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    return segment_coo(src, index, out, dim_size, "sum")


segment_add_coo = segment_sum_coo


def segment_mean_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    return segment_coo(src, index, out, dim_size, "mean")


def segment_min_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    return group_extremes(src, index, index.dim() - 1, out, dim_size, "amin", True)


def segment_max_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    return group_extremes(src, index, index.dim() - 1, out, dim_size, "amax", True)


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    dim, index, shape = index.dim() - 1, checked_index("index", index), list(src.shape)
    shape[dim] = index.shape[dim]
    if dim == 0:
        return _overwritten(out, src.index_select(0, index))
    return _overwritten(
        out, src.gather(dim, broadcast(index, src.new_empty([]).expand(shape), dim))
    )


def segment_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum"
) -> Tensor:
    if reduce in ("min", "max"):
        return _extremes_csr(src, indptr, out, "a" + reduce, False)[0]
    slots = _slots(src, indptr, _axis_length(src, indptr))
    reduced = segment_coo(src, slots, None, indptr.shape[-1] + 1, reduce)
    return _overwritten(out, _segments(reduced, indptr))


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    return segment_csr(src, indptr, out, "sum")


segment_add_csr = segment_sum_csr


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    return segment_csr(src, indptr, out, "mean")


def segment_min_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return _extremes_csr(src, indptr, out, "amin", True)


def segment_max_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return _extremes_csr(src, indptr, out, "amax", True)


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Rows outside every segment are zeros, or stay as `out` has them."""
    dim, count = indptr.dim() - 1, max(indptr.shape[-1] - 1, 0)
    if _axis_length(src, indptr) != count:
        raise ValueError(f"indptr has {count} segments, but src has {src.shape[dim]} rows.")
    length = result_shape(src, indptr - 1, dim, out, None)[dim]
    slots, shape = _slots(src, indptr, length), list(src.shape)
    shape[dim] = 1
    spare = src.new_zeros(shape)
    rows = gather_coo(torch.cat([spare, src, spare], dim), slots)
    if out is not None:
        rows = torch.where(broadcast((slots > 0) & (slots <= count), rows, dim), rows, out)
    return delivered(rows, src, out)


def _extremes_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None, reduce: str, locate: bool
) -> tuple[Tensor, Tensor]:
    dim, size = indptr.dim() - 1, indptr.shape[-1] + 1
    slots = _slots(src, indptr, _axis_length(src, indptr))
    start: Tensor | None = None
    # Unlike in `scatter`, a segment that holds only infinities does not give 0.
    if src.is_floating_point():
        start = unbeaten(src, reduce).expand(result_shape(src, slots, dim, None, size)).clone()
    best, positions = group_extremes(src, slots, dim, start, size, reduce, locate)
    best = _segments(best, indptr)
    best = best.masked_fill(broadcast(indptr[..., 1:] == indptr[..., :-1], best, dim), 0)
    return _overwritten(out, best), _segments(positions, indptr) if locate else positions


def _axis_length(src: Tensor, indptr: Tensor) -> int:
    if not 1 <= indptr.dim() <= src.dim():
        raise ValueError(f"indptr must have from 1 to {src.dim()} axes, got {indptr.dim()}.")
    return src.shape[indptr.dim() - 1]


def _slots(src: Tensor, indptr: Tensor, length: int) -> Tensor:
    """Each row's segment, from 1. Rows before the first and after the last get a slot too."""
    bounds = checked_index("indptr", indptr).contiguous()
    if bool((bounds[..., 1:] < bounds[..., :-1]).any() | ((bounds < 0) | (bounds > length)).any()):
        raise ValueError(f"indptr must not decrease, and must lie from 0 to {length}.")
    rows = torch.arange(length, device=src.device).expand(list(bounds.shape[:-1]) + [length])  # noqa: RUF005
    return torch.searchsorted(bounds, rows.contiguous(), right=True)


def _segments(slots: Tensor, indptr: Tensor) -> Tensor:
    return slots.narrow(indptr.dim() - 1, 1, max(indptr.shape[-1] - 1, 0)).contiguous()


def _overwritten(out: Tensor | None, result: Tensor) -> Tensor:
    if out is not None and out.shape != result.shape:
        raise ValueError(f"out must have shape {list(result.shape)}, got {list(out.shape)}.")
    return delivered(result, result, out)
