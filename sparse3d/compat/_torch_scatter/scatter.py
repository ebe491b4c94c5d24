"""Reductions by an index in any order."""

from torch import Tensor

from .groups import (
    broadcast,
    checked_index,
    delivered,
    group_extremes,
    group_means,
    group_sums,
    result_shape,
    widened,
)

__all__ = [
    "scatter",
    "scatter_add",
    "scatter_max",
    "scatter_mean",
    "scatter_min",
    "scatter_mul",
    "scatter_sum",
]


def scatter_sum(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    return delivered(group_sums(src, index, dim, out, dim_size), src, out)


scatter_add = scatter_sum


def scatter_mul(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    index, factors = checked_index("index", index), widened(src)
    shape = result_shape(src, index, dim, out, dim_size)
    # A copy, since the gradient needs what `out` held.
    start = factors.new_ones(shape) if out is None else widened(out).clone()
    products = start.scatter_reduce(dim, broadcast(index, src, dim), factors, "prod")
    return delivered(products, src, out)


def scatter_mean(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    return group_means(src, index, dim, out, dim_size, "floor")


def scatter_min(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    return group_extremes(src, index, dim, out, dim_size, "amin", True)


def scatter_max(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    return group_extremes(src, index, dim, out, dim_size, "amax", True)


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    if reduce in ("sum", "add"):
        return scatter_sum(src, index, dim, out, dim_size)
    if reduce == "mul":
        return scatter_mul(src, index, dim, out, dim_size)
    if reduce == "mean":
        return scatter_mean(src, index, dim, out, dim_size)
    if reduce in ("min", "max"):
        return group_extremes(src, index, dim, out, dim_size, "a" + reduce, False)[0]
    raise ValueError(f"reduce must be sum, add, mul, mean, min or max; got {reduce}.")
