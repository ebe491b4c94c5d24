"""PyTorch's own functions on the tensor classes: the element-wise ones, and `cat`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sparse3d_shared._core.checks import type_name
from sparse3d_shared._tensors.varlen import VarLenBase

from .._private import call_uncompiled, constant_when_compiled

# By name, since PyTorch's "pointwise" tag varies by release and marks `equal` and `max` too.
_IN_TORCH = """
    abs absolute acos acosh add addcdiv addcmul alpha_dropout angle arccos arccosh arcsin arcsinh
    arctan arctan2 arctanh asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not
    bitwise_or bitwise_right_shift bitwise_xor ceil celu clamp clamp_max clamp_min clip complex conj
    conj_physical copysign cos cosh deg2rad digamma div divide dropout eq erf erfc erfinv exp exp2
    expm1 fix float_power floor floor_divide fmax fmin fmod frac gcd ge greater greater_equal gt
    hardshrink heaviside hypot i0 igamma igammac imag isclose isfinite isinf isnan isneginf isposinf
    isreal lcm ldexp le lerp less less_equal lgamma log log10 log1p log2 logaddexp logaddexp2
    logical_and logical_not logical_or logical_xor logit lt masked_fill maximum minimum mul multiply
    mvlgamma nan_to_num ne neg negative nextafter not_equal polar polygamma positive pow rad2deg
    real reciprocal relu remainder round rrelu rsqrt rsub selu sgn sigmoid sign signbit sin sinc
    sinh sqrt square sub subtract tan tanh threshold true_divide trunc xlogy
"""
_IN_FUNCTIONAL = """
    alpha_dropout celu dropout elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu
    logsigmoid mish relu relu6 rrelu selu silu softplus softshrink softsign tanhshrink threshold
"""
_IN_SPECIAL = " ".join(set(torch.special.__all__) - {"log_softmax", "logsumexp", "softmax"})


def _element_wise() -> dict[Any, str]:
    kinds = {}
    for module, names in (
        (torch, _IN_TORCH),
        (functional, _IN_FUNCTIONAL),
        (torch.special, _IN_SPECIAL),
    ):
        for name in names.split():
            kinds[getattr(module, name)] = "element-wise"
            if hasattr(module, f"{name}_"):
                kinds[getattr(module, f"{name}_")] = "in place"
    return kinds


def _operators() -> dict[Any, str]:
    """For each method that `tensor + x` or a compiler's `x + tensor` calls, the method of `x`."""
    kinds = {}
    for method, name in ("add",) * 2, ("sub",) * 2, ("mul",) * 2, ("div", "truediv"), ("pow",) * 2:
        kinds[getattr(Tensor, f"__r{name}__")] = f"__{name}__"
        for forward in (method, f"__{name}__"):
            kinds[getattr(Tensor, forward)] = f"__r{name}__"
    return kinds


_OPERATORS = _operators()
_KINDS = (
    _element_wise()
    | {torch.prelu: "per channel", torch.where: "choice"}
    | dict.fromkeys((torch.max, torch.min), "extreme")
    | dict.fromkeys((torch.cat, torch.concat, torch.concatenate), "join")
)


@constant_when_compiled
def _kind_of(function: Any) -> str:
    return _KINDS.get(function, "")


def call_function(
    base: type[VarLenBase], function: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Any:
    """What `__torch_function__` does, for the tensor classes that derive from `base`."""
    kind = _kind_of(function)
    if kind == "join":
        return _join(base, *args, **kwargs)
    if not _is_element_wise(kind, args, kwargs):
        # The compiler does not guard on which method of Tensor it got, and would add for `sub`.
        return call_uncompiled(_call_operator, function, args, kwargs)
    target = kwargs.get("out")
    if kind == "in place" or kwargs.get("inplace"):
        target = args[0] if args else kwargs.get("input")
    if target is not None and not isinstance(target, VarLenBase):
        raise TypeError(f"A {type_name(target)} cannot hold the result. Compute on x.feats.")
    result = _on_rows(function, args, kwargs, spreads=kind != "per channel")
    return result if target is None else target


def _call_operator(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Arithmetic with a dense tensor on the left, or the error for any other function.

    PyTorch's operators take a TypeError for NotImplemented. So `tensor == x` stays a comparison of
    objects, and `tensor += x` stays `tensor = tensor + x`.
    """
    if function in _OPERATORS and len(args) == 2 and not kwargs:
        return getattr(args[1], _OPERATORS[function])(args[0])
    raise TypeError(
        f"{torch.overrides.resolve_name(function) or function} does not take a sparse or "
        "variable-length tensor here; only element-wise functions and torch.cat do. Call it on "
        "x.feats, and put a result with the same rows back with x.replace(...)."
    )


def _is_element_wise(kind: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if kind == "choice":  # With a condition alone, it lists indices.
        return len(args) + len(kwargs) > 1
    if kind == "extreme":  # With no second tensor, it reduces.
        return isinstance(args[1] if len(args) > 1 else kwargs.get("other"), (Tensor, VarLenBase))
    return kind in ("element-wise", "in place", "per channel")


def _on_rows(function: Callable[..., Any], args: Any, kwargs: dict[str, Any], spreads: bool) -> Any:
    """With `spreads`, dense operands apply per sample or per row, as they do in arithmetic."""
    tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, VarLenBase)]
    if not tensors:
        raise TypeError("An element-wise function takes no list of tensors. Use each x.feats.")
    structure = widest = tensors[0]
    for x in tensors[1:]:
        structure._check_operand(x)
        structure = structure._aligned(x)
        if x.feats.shape[1:].numel() > widest.feats.shape[1:].numel():
            widest = x

    def unwrapped(operand: Any) -> Any:
        if isinstance(operand, VarLenBase) or (spreads and isinstance(operand, Tensor)):
            widest._check_operand(operand)
            return widest._operand(operand)
        return operand

    options = {name: unwrapped(operand) for name, operand in kwargs.items()}
    feats = function(*[unwrapped(operand) for operand in args], **options)
    return structure._with_feats(feats)


def _join(
    base: type[VarLenBase], tensors: Any, dim: int = 0, *, axis: int | None = None, out: Any = None
) -> Any:
    if out is not None or not all(isinstance(x, VarLenBase) for x in tensors):
        raise TypeError(
            "torch.cat joins sparse or variable-length tensors only with their like, and without "
            "out=. Wrap dense rows with x.replace(rows), or join x.feats."
        )
    return base._cat(tensors, dim if axis is None else axis)
