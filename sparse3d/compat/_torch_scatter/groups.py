"""Reducing the elements that share an index along one axis: what every family is built on."""

import torch
from torch import Tensor


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """`src` in the shape of `other`. A vector lies along `dim`, and others on the leading axes."""
    shape = list(src.shape)
    if src.dim() == 1:
        shape = [1] * (dim + other.dim() if dim < 0 else dim) + shape
    return src.reshape(shape + [1] * (other.dim() - len(shape))).expand(other.shape)


def checked_index(name: str, index: Tensor) -> Tensor:
    if index.dtype != torch.int64 and index.dtype != torch.int32:
        raise TypeError(f"{name} must be int64 or int32, got {index.dtype}.")
    return index.long()


def widened(values: Tensor) -> Tensor:
    """In float32 at least, since a sum in bfloat16 stops growing at 256 terms."""
    is_half = values.dtype == torch.float16 or values.dtype == torch.bfloat16
    return values.float() if is_half else values


def delivered(result: Tensor, src: Tensor, out: Tensor | None) -> Tensor:
    return result.to(src.dtype) if out is None else out.copy_(result)


def result_shape(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None
) -> list[int]:
    shape = list(src.shape)
    if out is not None:
        shape[dim] = out.shape[dim]
        if shape != list(out.shape):
            raise ValueError(f"out must have shape {shape}, got {list(out.shape)}.")
        if out.dtype != src.dtype:
            raise TypeError(f"out must have src's dtype, {src.dtype}; got {out.dtype}.")
    elif dim_size is not None:
        shape[dim] = dim_size
    else:
        shape[dim] = int(index.max()) + 1 if index.numel() > 0 else 0
    return shape


def group_sums(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None
) -> Tensor:
    """The widened sums, added to `out`, which may or may not hold them afterwards."""
    index, terms = checked_index("index", index), widened(src)
    shape = result_shape(src, index, dim, out, dim_size)
    sums = terms.new_zeros(shape) if out is None else widened(out)
    return sums.scatter_add_(dim, broadcast(index, src, dim), terms)


def group_counts(src: Tensor, index: Tensor, dim: int, size: int) -> Tensor:
    """The number of elements in each group, in a shape that broadcasts over the result."""
    index = broadcast(checked_index("index", index), src, dim)
    # Count once along an axis where the index only repeats.
    for axis in range(src.dim()):
        if axis != dim % src.dim() and index.stride(axis) == 0 and index.shape[axis] > 1:
            index = index.narrow(axis, 0, 1)
    return group_sums(torch.ones_like(index, dtype=torch.int32), index, dim, None, size)


def group_means(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None, rounding: str
) -> Tensor:
    """`rounding` is for integers. What `out` held is divided too."""
    sums = group_sums(src, index, dim, out, dim_size)
    counts = group_counts(src, index, dim, sums.shape[dim]).clamp(min=1)
    if sums.is_floating_point():
        return delivered(sums / counts, src, out)
    return delivered(torch.div(sums, counts, rounding_mode=rounding), src, out)


def unbeaten(like: Tensor, reduce: str) -> Tensor:
    """The finite float from which torch_scatter starts a search for the "amax" or "amin"."""
    return like.new_full([], float("-inf") if reduce == "amax" else float("inf")).nan_to_num()


def group_extremes(
    src: Tensor,
    index: Tensor,
    dim: int,
    out: Tensor | None,
    dim_size: int | None,
    reduce: str,
    locate: bool,
) -> tuple[Tensor, Tensor]:
    """Each group's "amax" or "amin" and, with `locate`, where along `dim` it first occurs.

    That element gets the whole gradient. Where none beats `out`, or without it `unbeaten`, the
    value is `out`'s or 0, and the position is the length of the axis. A NaN beats nothing.
    """
    index = checked_index("index", index)
    shape, length = result_shape(src, index, dim, out, dim_size), src.shape[dim]
    index, values = broadcast(index, src, dim), src.detach()
    if src.is_floating_point():
        infinity = float("inf")
        values = values.nan_to_num(-infinity if reduce == "amax" else infinity, infinity, -infinity)
    if out is not None:
        bar = out.detach()
    elif src.is_floating_point():
        bar = unbeaten(values, reduce).expand(shape)
    else:
        bar = values.new_zeros(shape)
    counts_bar = out is not None or src.is_floating_point()
    best = bar.contiguous().scatter_reduce(dim, index, values, reduce, include_self=counts_bar)
    beaten = best > bar if reduce == "amax" else best < bar
    otherwise = values.new_zeros([]) if out is None else out
    positions = index.new_empty([0])
    if locate or src.requires_grad:
        # In int32, since MPS has no int64 minimum.
        steps = broadcast(torch.arange(length, dtype=torch.int32, device=src.device), src, dim)
        steps = torch.where(values == best.gather(dim, index), steps, length)
        positions = steps.new_full(shape, length).scatter_reduce_(dim, index, steps, "amin").long()
        if counts_bar:
            positions = positions.masked_fill(~beaten, length)
    if src.requires_grad and length > 0:
        best = src.gather(dim, positions.clamp(max=length - 1))
    elif src.requires_grad:
        best = best + src.sum(dim, keepdim=True)  # Keeps an empty `src` in the graph.
    return delivered(
        torch.where(beaten, best, otherwise) if counts_bar else best, src, out
    ), positions
