"""Each group's softmax, its relatives and standard deviation, with torch_scatter's epsilons."""

import torch
from torch import Tensor

from .groups import (
    broadcast,
    checked_index,
    delivered,
    group_counts,
    group_sums,
    result_shape,
    widened,
)
from .scatter import scatter

__all__ = ["scatter_log_softmax", "scatter_logsumexp", "scatter_softmax", "scatter_std"]


def scatter_softmax(
    src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None
) -> Tensor:
    scores, peaks = _below_peaks(src, index, dim, dim_size)
    weights = scores.exp()
    sums = group_sums(weights, index, dim, None, peaks.shape[dim])
    return (weights / _of_group(sums, src, index, dim)).to(src.dtype)


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    scores, peaks = _below_peaks(src, index, dim, dim_size)
    sums = group_sums(scores.exp(), index, dim, None, peaks.shape[dim])
    return (scores - _of_group((sums + eps).log(), src, index, dim)).to(src.dtype)


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    """What `out` holds is one more term. Without it, a group with no finite term gives 0."""
    _check_floating(src)
    terms, shape = widened(src), result_shape(src, index, dim, out, dim_size)
    start = terms.new_full(shape, float("-inf")) if out is None else widened(out).clone()
    peaks = scatter(terms.detach(), index, dim, start.detach().clone(), None, "max")
    weights = _exp_of_difference(terms, _of_group(peaks, src, index, dim))
    sums = group_sums(weights, index, dim, None, shape[dim]) + _exp_of_difference(start, peaks)
    result = (sums + eps).log() + peaks
    if out is None:
        return result.to(src.dtype).nan_to_num(neginf=0.0)
    return delivered(torch.where(result.isfinite(), result, start), src, out)


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """`out` does not receive the result: the squared deviations are added to it."""
    size, values = result_shape(src, index, dim, out, dim_size)[dim], widened(src)
    counts = group_counts(src, index, dim, size).clamp(min=1)
    means = group_sums(values, index, dim, None, size) / counts
    squares = group_sums(
        (values - _of_group(means, src, index, dim)).square(), index, dim, None, size
    )
    if out is not None:
        squares = squares + out
        out.copy_(squares)
    divisors = (counts - 1).clamp(min=1) if unbiased else counts
    deviations = (squares / (divisors.to(squares.dtype) + 1e-6)).sqrt()
    return deviations.to(src.dtype) if src.is_floating_point() else deviations


def _check_floating(src: Tensor) -> None:
    if not src.is_floating_point():
        raise ValueError(f"src must be floating point, got {src.dtype}.")


def _below_peaks(
    src: Tensor, index: Tensor, dim: int, dim_size: int | None
) -> tuple[Tensor, Tensor]:
    """Each element less the greatest of its group, and those greatest."""
    _check_floating(src)
    scores = widened(src)
    peaks = scatter(scores.detach(), index, dim, None, dim_size, "max")
    return scores - _of_group(peaks, src, index, dim), peaks


def _of_group(results: Tensor, src: Tensor, index: Tensor, dim: int) -> Tensor:
    """For each element of `src`, its group's result."""
    return results.gather(dim, broadcast(checked_index("index", index), src, dim))


def _exp_of_difference(terms: Tensor, peaks: Tensor) -> Tensor:
    difference = terms - peaks
    return difference.masked_fill(difference.isnan(), float("-inf")).exp()
