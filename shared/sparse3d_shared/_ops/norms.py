"""Group norm's arithmetic, and the checks of the norms' arguments."""

import math
from collections.abc import Iterable, Sequence

from .._core.checks import checked_int
from .._core.framework import Array, Framework
from .._core.listening import report_unbounded
from .._core.tracing import untraced
from .._tensors.sample_math import reduce_feats, spread_over_rows
from .._tensors.varlen import VarLenBase


def check_groups(num_groups: int, num_channels: int) -> None:
    if checked_int("num_channels", num_channels) % checked_int("num_groups", num_groups):
        raise ValueError(f"num_groups must divide num_channels = {num_channels}, got {num_groups}.")


@untraced
def group_normalise(
    x: VarLenBase, groups: int, channels: int, weight: Array | None, bias: Array | None, eps: float
) -> Array:
    """The features normalised per sample and group, in float32 at least."""
    report_unbounded("normalises over a whole sample")
    check_group_operands(x, channels, weight)
    framework, samples, shape = x._framework, x._samples, tuple(x.feats.shape)
    values = framework.widened(x.feats).reshape((shape[0], groups, math.prod(shape[1:]) // groups))

    def means(values: Array) -> Array:
        return reduce_feats(framework, values, lambda: samples, "mean", 2, True)

    centred = values - spread_over_rows(framework, means(values), samples, values)
    scale = framework.xp.rsqrt(means(centred * centred) + eps)
    out = (centred * spread_over_rows(framework, scale, samples, values)).reshape(shape)
    return scale_channels(framework, out, weight, bias)


def check_group_operands(x: VarLenBase, channels: int, weight: Array | None) -> None:
    x._check_channels(1, channels)
    x._framework.check_floating("This layer", x.feats)
    if weight is not None:
        x._framework.check_same_device("weight", weight, "feats", x.feats)


def scale_channels(
    framework: Framework, out: Array, weight: Array | None, bias: Array | None
) -> Array:
    """`scale_and_shift` along axis 1."""
    per_channel = (out.shape[1], *(1,) * (out.ndim - 2))
    weight, bias = (p if p is None else p.reshape(per_channel) for p in (weight, bias))
    return scale_and_shift(framework, out, weight, bias)


def scale_and_shift(
    framework: Framework, values: Array, weight: Array | None, bias: Array | None
) -> Array:
    """`values * weight + bias`, with both gradients summed in blocks."""
    values = values if weight is None else values * framework.shared(weight, values)
    return values if bias is None else values + framework.shared(bias, values)


def checked_row_shape(normalized_shape: int | Sequence[int]) -> tuple[int, ...]:
    sizes = normalized_shape if isinstance(normalized_shape, Iterable) else [normalized_shape]
    return tuple(checked_int("normalized_shape", size) for size in sizes)


def check_row_shape(x: VarLenBase, normalized_shape: Sequence[int]) -> None:
    x._framework.check_floating("This layer", x.feats)
    shape, count = tuple(x.feats.shape), len(normalized_shape)
    if len(shape) <= count or shape[-count:] != tuple(normalized_shape):
        raise ValueError(
            f"Each row of feats must end in normalized_shape {tuple(normalized_shape)}, "
            f"got feats of shape {shape}."
        )
