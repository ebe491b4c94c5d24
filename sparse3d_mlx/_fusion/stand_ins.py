"""The tensors that a fused model's own code sees in place of its convolutions' results.

Operations on MLX arrays cannot be intercepted, so here a stand-in is a whole sparse tensor. Layers,
sums and joins become steps of its value. Asking for its features makes it an ordinary tensor.
"""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
from mlx import nn

from sparse3d_shared._backends.fused_product import Activation
from sparse3d_shared._fusion.folding import Norm
from sparse3d_shared._fusion.model import current_call, refusal
from sparse3d_shared._fusion.values import Borrowed, Value, added, side_by_side

from .._arrays.framework import MLX
from .._batch_norm import _BatchNorm
from .._pointwise import LeakyReLU, relu, silu, unchanged
from .._private import negative_slope_of
from .._tensors import MlxSparseTensor

# A function, or the class of a module, and what it computes.
_ACTIVATIONS: list[tuple[tuple[Any, ...], Activation]] = [
    ((relu, nn.relu, nn.ReLU), "relu"),
    ((silu, nn.silu, nn.SiLU), "silu"),
]


def _described(name: str) -> Any:
    return property(lambda self: getattr(shell_of(self), name))


class StandIn(MlxSparseTensor):
    """Its own `_feats` entry is a blank of the right shape, which the property hides."""

    _value: Value

    shape, dtype, ndim, N = map(_described, ("shape", "dtype", "ndim", "N"))
    replace, _check_channels = map(_described, ("replace", "_check_channels"))

    @property
    def _feats(self) -> mx.array:
        self._release()
        return self._feats

    @_feats.setter
    def _feats(self, feats: mx.array) -> None:
        self.__class__ = MlxSparseTensor  # type: ignore[assignment]
        vars(self).pop("_value", None)
        self._feats = feats

    def _release(self) -> None:
        self._feats = mx.array(self._value.read())  # An edit changes only this handle.

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._release()
        return self.__reduce_ex__(protocol)

    def __add__(self, other: Any) -> Any:
        result = _sum(self, other)
        return MlxSparseTensor.__add__(self, other) if result is None else result

    def __radd__(self, other: Any) -> Any:
        if not isinstance(other, MlxSparseTensor):
            return MlxSparseTensor.__radd__(self, other)
        # Python asks a subclass first, but the result's structure is the left operand's.
        result = _sum(other, self)
        return type(other).__add__(other, self) if result is None else result

    def _mapped(self, function: Callable[[mx.array], mx.array]) -> Any:
        if (value := _step(self._value, function)) is None:
            return MlxSparseTensor._mapped(self, function)
        return stand_in(shell_of(self), value)

    @classmethod
    def _cat(cls, inputs: Sequence[Any], dim: int) -> Any:
        return MlxSparseTensor._cat(inputs, dim)

    @staticmethod
    def _lazy_cat(inputs: Sequence[Any], dim: int) -> MlxSparseTensor | None:
        if type(dim) is not int or dim not in (1, -1) or not all(map(is_ordinary, inputs)):
            return None
        if (value := side_by_side([value_of(x) for x in inputs])) is None:
            return None
        return stand_in(_common_shell(inputs), value)


def is_ordinary(x: Any) -> bool:
    """Not a subclass of the user's, whose methods a stand-in would lose."""
    return type(x) in (MlxSparseTensor, StandIn)


def value_of(x: MlxSparseTensor) -> Value:
    return x._value if isinstance(x, StandIn) else Borrowed(x.feats, MLX.device(x.feats))


def shell_of(x: MlxSparseTensor) -> MlxSparseTensor:
    """An ordinary tensor with the structure of `x`, whose features must not be read."""
    shell = object.__new__(MlxSparseTensor)
    vars(shell).update(vars(x))
    vars(shell).pop("_value", None)
    return shell


def stand_in(shell: MlxSparseTensor, value: Value) -> MlxSparseTensor:
    """A tensor for this value. Outside a fused model's call, it is an ordinary one."""
    if (call := current_call.get()) is None:
        return shell._with_feats(value.read())
    tensor = object.__new__(StandIn)
    blank = mx.zeros(tuple(value.shape), value.dtype)  # Never evaluated, so it takes no memory.
    vars(tensor).update(vars(shell), _feats=blank, _value=value)
    call.track(tensor)
    return tensor


def _common_shell(inputs: Sequence[MlxSparseTensor]) -> MlxSparseTensor:
    shell = shell_of(inputs[0])
    for x in inputs[1:]:
        shell = shell._aligned(shell_of(x))
    return shell


def _sum(left: Any, right: Any) -> MlxSparseTensor | None:
    if not (is_ordinary(left) and is_ordinary(right)):
        return None
    shell, value = _common_shell([left, right]), added(value_of(left), value_of(right))
    return None if value is None else stand_in(shell, value)


def _step(value: Value, function: Any) -> Value | None:
    kind = type(function)
    if function is unchanged:
        return value
    if kind is LeakyReLU:
        return value.activated("leaky_relu", function.negative_slope)
    if kind in (_BatchNorm, nn.BatchNorm):
        return _normalised(value, function)
    if kind is nn.LeakyReLU and type(slope := negative_slope_of(function)) is float:
        # MLX takes the larger of the two, which is another function above 1.
        return value.activated("leaky_relu", slope) if slope <= 1 else None
    for forms, activation in _ACTIVATIONS:
        if any(form is function or form is kind for form in forms):
            return value.activated(activation)
    return None


def _normalised(value: Value, norm: nn.Module) -> Value | None:
    if not norm.track_running_stats:
        return None
    if norm.training:
        raise refusal("a batch norm in training mode")
    arrays = norm.running_mean, norm.running_var, norm.get("weight"), norm.get("bias")
    dtypes = (value.dtype, mx.float32) if type(norm) is _BatchNorm else (value.dtype,)
    for array in arrays:
        if array is not None and (array.shape != (value.shape[1],) or array.dtype not in dtypes):
            return None
    return value.normalised(Norm(*arrays, norm.eps))
