"""A batch norm that takes over the sum and the ReLU after it, where nobody could tell."""

from typing import Any

from .._core.framework import Array


class Rectifying:
    """The base of each front end's batch norm."""

    def _absorbs(self, relu: Any, x: Any) -> bool:
        """Whether both are the plain modules, with no hooks, in training on a CPU."""
        raise NotImplementedError

    def _rectified(self, x: Any, residual: Array | None = None) -> Any:
        """`relu(self(x) + residual)`, for a residual of the features' shape and dtype."""
        raise NotImplementedError


def absorbs(norm: Any, relu: Any, x: Any) -> bool:
    """Whether `norm._rectified(x)` may stand for `relu(norm(x))`, for any two modules."""
    return isinstance(norm, Rectifying) and norm._absorbs(relu, x)


def normalise_and_rectify(norm: Any, relu: Any, x: Any, residual: Any = None) -> Any:
    """`relu(norm(x) + residual)`, for any two modules."""
    if residual is None:
        return norm._rectified(x) if absorbs(norm, relu, x) else relu(norm(x))
    if absorbs(norm, relu, x) and _are_alike(x, residual):
        return norm._rectified(x._aligned(residual), residual.feats)
    return relu(norm(x) + residual)


def _are_alike(x: Any, other: Any) -> bool:
    def traits(feats: Array) -> tuple[Any, ...]:
        return type(feats), feats.shape, feats.dtype, x._framework.device(feats)

    return type(x) is type(other) and traits(x.feats) == traits(other.feats)
