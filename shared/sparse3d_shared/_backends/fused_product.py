"""The forward product for inference: frozen weights, joined inputs, and a last step of its own.

A backend that has `fused_multiply` does it all in one kernel. Stock operations serve the others.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from .._core.cache import Cache
from .._core.framework import Array, Framework
from .._geometry.neighbours import NeighbourMap, NeighbourTable
from .choice import Backend
from .map_product import is_bundled, multiply_over

Activation = Literal["identity", "relu", "leaky_relu", "silu"]


@dataclass(frozen=True, eq=False)
class FrozenWeight:
    """A (G, C_out / G, K, C_in / G) weight and its bias, which nobody will edit."""

    weight: Array
    bias: Array | None
    cache: Cache = field(default_factory=Cache)  # For a backend's packed form of them.


class Epilogue(NamedTuple):
    """`out = activation(product + bias + residual)`. A NaN stays one."""

    residual: Array | None = None  # With the result's shape, dtype and device. Never written to.
    activation: Activation = "identity"
    negative_slope: float = 0.0  # Of "leaky_relu".


class FusingBackend(Backend, Protocol):
    def fused_multiply(
        self,
        sources: tuple[Array, ...],
        frozen: FrozenWeight,
        table: NeighbourTable,
        mirrored: bool,
        epilogue: Epilogue,
    ) -> Array:
        """`gather_multiply` of `sources` joined along their channels, then the epilogue."""


def multiply_fused(
    framework: Framework,
    backend: Backend,
    sources: tuple[Array, ...],
    frozen: FrozenWeight,
    neighbours: NeighbourMap,
    epilogue: Epilogue,
) -> Array:
    """Operands are checked and share a dtype. The result has no gradient."""
    fused = getattr(backend, "fused_multiply", None)
    if fused is not None and not is_bundled(neighbours):
        return fused(sources, frozen, *neighbours.gathering(), epilogue)
    feats = joined(framework, sources)
    product = multiply_over(framework, backend, feats, frozen.weight, frozen.bias, neighbours)
    return apply_epilogue(framework, product, epilogue)


def joined(framework: Framework, sources: tuple[Array, ...]) -> Array:
    return sources[0] if len(sources) == 1 else framework.xp.concatenate(list(sources), axis=1)


def apply_epilogue(framework: Framework, product: Array, epilogue: Epilogue) -> Array:
    xp = framework.xp
    out = product if epilogue.residual is None else product + epilogue.residual
    if epilogue.activation == "silu":
        return out * xp.sigmoid(out)
    if epilogue.activation == "leaky_relu":
        return xp.where(out < 0, out * epilogue.negative_slope, out)
    return xp.where(out < 0, 0, out) if epilogue.activation == "relu" else out
