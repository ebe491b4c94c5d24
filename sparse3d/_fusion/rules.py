"""The PyTorch functions that become steps of a stand-in's value. Each gives None if it cannot."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sparse3d_shared._backends.fused_product import Activation
from sparse3d_shared._fusion.folding import Norm
from sparse3d_shared._fusion.model import refusal
from sparse3d_shared._fusion.values import Value, added, side_by_side

from .._private import is_transforming
from .stand_ins import StandIn, needs_gradient, stand_in, value_of


def _result(input: StandIn, value: Value | None, inplace: bool = False) -> Tensor | None:
    if value is None:
        return None
    if not inplace:
        return stand_in(value)
    input.become(value)
    return input


def _batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor | None:
    if running_mean is None or running_var is None or not isinstance(input, StandIn):
        return None
    if training:  # PyTorch does not count this edit of the statistics, so folds would go stale.
        raise refusal("a batch norm in training mode")
    value, dtype = input._value, running_mean.dtype
    fitting = (value.shape[1],), value.device, dtype
    for array in (running_mean, running_var, weight, bias):
        if array is not None and (
            type(array) not in (Tensor, nn.Parameter)
            or (array.shape, array.device, array.dtype) != fitting
        ):
            return None
    is_mixed = dtype == torch.float32 and value.dtype in (torch.float16, torch.bfloat16)
    if not (dtype == value.dtype or is_mixed) or needs_gradient(weight, bias) or is_transforming():
        return None
    return _result(input, value.normalised(Norm(running_mean, running_var, weight, bias, eps)))


def _activate(
    activation: Activation, input: StandIn, inplace: bool = False, negative_slope: Any = 0.0
) -> Tensor | None:
    if type(negative_slope) not in (int, float):
        return None
    return _result(input, input._value.activated(activation, float(negative_slope)), inplace)


def _leaky_relu(input: StandIn, negative_slope: Any = 0.01, inplace: bool = False) -> Tensor | None:
    return _activate("leaky_relu", input, inplace, negative_slope)


def _sum(inplace: bool, *operands: Any, **options: Any) -> Tensor | None:
    if len(operands) != 2 or options or is_transforming():
        return None
    left, right = map(value_of, operands)
    if left is None or right is None:
        return None
    return _result(operands[0], left.plus(right) if inplace else added(left, right), inplace)


def _join(tensors: Any, dim: Any = 0, **options: Any) -> Tensor | None:
    dim = options.pop("axis", dim)
    if options or type(dim) is not int or dim not in (1, -1) or is_transforming():
        return None
    parts = [part for part in map(value_of, tensors) if part is not None]
    value = side_by_side(parts) if len(parts) == len(tensors) else None
    return None if value is None else stand_in(value)


def _dropout(
    input: StandIn, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor | None:
    return None if training or not 0 <= p <= 1 else input


def _for_each(rule: Callable[..., Any], *functions: Any) -> dict[Any, Callable[..., Any]]:
    return dict.fromkeys(functions, rule)


FUSED_FUNCTIONS = (
    _for_each(_batch_norm, functional.batch_norm)
    | _for_each(functools.partial(_activate, "relu"), functional.relu, torch.relu, Tensor.relu)
    | _for_each(functools.partial(_activate, "relu", inplace=True), torch.relu_, Tensor.relu_)
    | _for_each(functools.partial(_activate, "silu"), functional.silu)
    | _for_each(_leaky_relu, functional.leaky_relu)
    | _for_each(functools.partial(_sum, False), torch.add, Tensor.add)
    | _for_each(functools.partial(_sum, True), Tensor.add_)
    | _for_each(_join, torch.cat, torch.concat, torch.concatenate)
    | _for_each(_dropout, functional.dropout)
)
