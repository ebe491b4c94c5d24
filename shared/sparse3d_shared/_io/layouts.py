"""Other libraries' convolution weights as (C_out, *kernel, C_in)."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._core.checks import Sizes
from .._core.framework import Array

# The stored order of the axes. spconv 2.1 chose between two for each layer, by its algorithm.
_SPCONV_ORDERS = {
    "spconv1": ["xyzio"],
    "spconv2.1": ["oxyzi", "xyzoi"],
    "spconv2.1-native": ["xyzoi"],
    "spconv2.2": ["oxyzi"],
    "spconv2.3": ["oxyzi"],
}
SOURCES = (*_SPCONV_ORDERS, "minkowski", "torchsparse")
_AXES = "xyzt"


class Unplaceable(Exception):
    """An array has no certain place. The message says why."""


def canonical_weight(
    source: str, stored: np.ndarray, shape: Sequence[int], is_pointwise: bool
) -> np.ndarray:
    """The weight of this shape that `stored` holds. Pointwise layers have K = 1 and stride 1."""
    out_channels, *kernel, in_channels = shape
    axes = _AXES[: len(kernel)]
    if source not in _SPCONV_ORDERS:
        by_tap = (math.prod(kernel), in_channels, out_channels)
        _check_shape(source, stored, [by_tap, by_tap[1:]] if by_tap[0] == 1 else [by_tap])
        if source == "torchsparse":
            return torchsparse_weight(np, stored, tuple(kernel))
        return _from_taps(np, stored, tuple(kernel), axes[::-1])

    sizes = dict(zip(f"o{axes}i", shape, strict=True))
    orders = [order.replace("xyz", axes) for order in _SPCONV_ORDERS[source]]
    shapes = {order: tuple(sizes[axis] for axis in order) for order in orders}
    _check_shape(source, stored, list(shapes.values()))
    if is_pointwise:  # spconv reads the buffer as (C_in, C_out), whatever its shape says.
        return stored.reshape(in_channels, out_channels).T.reshape(shape)
    first, *others = (
        np.einsum(f"{order}->o{axes}i", stored) for order in shapes if shapes[order] == stored.shape
    )
    if any(not np.array_equal(first, other) for other in others):
        raise Unplaceable(
            f"shape {stored.shape} fits both layouts of spconv 2.1. Use source='spconv2.1-native' "
            "if the layer ran ConvAlgo.Native, else 'spconv2.2'"
        )
    return first


def torchsparse_weight(xp: Any, kernel: Array, kernel_size: Sizes) -> Array:
    """torchsparse numbers its taps with x fastest if there is an odd number, else z."""
    return _from_taps(xp, kernel, kernel_size, "zyx" if math.prod(kernel_size) % 2 else "xyz")


def _from_taps(xp: Any, kernel: Array, kernel_size: Sizes, slowest_first: str) -> Array:
    sizes = [kernel_size[_AXES.index(axis)] for axis in slowest_first]
    equation = f"{slowest_first}io->o{_AXES[: len(sizes)]}i"
    return xp.einsum(equation, kernel.reshape((*sizes, *kernel.shape[-2:])))


def _check_shape(source: str, stored: np.ndarray, shapes: list[tuple[int, ...]]) -> None:
    if stored.shape not in shapes:
        expected = " or ".join(map(str, shapes))
        raise Unplaceable(f"has shape {stored.shape}, but {source} stores this layer as {expected}")
