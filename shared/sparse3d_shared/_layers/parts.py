"""What a module written once needs from a front end."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from .._core.framework import Array, Framework


class Parts(Protocol):
    framework: Framework

    def linear(self, in_features: int, out_features: int, bias: bool = True) -> Any:
        """The framework's own linear module, on dense arrays."""

    def layer_norm(self, channels: int, affine: bool, eps: float) -> Any:
        """A `SparseLayerNorm32`."""

    def feed_forward(self, channels: int, hidden: int) -> Any:
        """Sparse linear, tanh GELU and linear layers, at the parameter paths 0, 1 and 2."""

    def modulation(self, channels: int, outputs: int) -> Any:
        """A dense SiLU and linear layer, at the parameter paths 0 and 1."""

    def parameter(self, shape: Sequence[int], mean: float, std: float) -> Array:
        """A parameter drawn from a normal distribution."""

    def checkpoint(self, module: Any, function: Callable[..., Array], *arrays: Array) -> Array:
        """`function(*arrays)`, which uses the module's parameters, recomputed for its gradient."""
