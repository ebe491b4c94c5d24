"""The convolution modules. A front end mixes each with its module class and gives it a function."""

import math
from collections.abc import Hashable
from typing import Any, ClassVar, Generic

from .._core.checks import Size, checked_int, checked_triple
from .._core.framework import Framework
from .._geometry.kernel_geometry import UNIT
from .._ops.convolution import Kind, describe, rule_of
from .._tensors.sparse import Self as Sparse


class ConvSettings:
    """The arguments of a convolution layer, checked."""

    _kind: ClassVar[Kind]
    _framework: ClassVar[Framework]
    _convolve: Any  # The front end's `convolve`.
    weight: Any
    bias: Any

    def _make_parameters(self, bias: bool, inverse: bool) -> None:
        raise NotImplementedError

    def _configure(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any,
        dilation: Any,
        padding: Any,
        indice_key: Hashable,
        groups: int,
        site_rule: str = "covering",
    ) -> None:
        conv = describe(self._framework, self._kind, stride, dilation, padding, site_rule, groups)
        self.kernel_size = rule_of(conv, checked_triple("kernel_size", kernel_size)).geometry.kernel
        self.in_channels = checked_int("in_channels", in_channels)
        self.out_channels = checked_int("out_channels", out_channels)
        self.groups = conv.groups
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise ValueError(
                f"groups must divide in_channels = {in_channels} and out_channels = "
                f"{out_channels}, got {groups}."
            )
        self.stride, self.dilation, self.padding = conv.stride, conv.dilation, conv.padding
        self.indice_key, self.site_rule = indice_key, site_rule

    def _weight_shape(self, inverse: bool) -> tuple[int, ...]:
        first, last = self.out_channels, self.in_channels
        if inverse:
            first, last = last, first
        return (first, *self.kernel_size, last // self.groups)

    def _describe(self, has_bias: bool) -> str:
        defaults = {"stride": UNIT, "dilation": UNIT, "padding": None, "indice_key": None}
        parts = [f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}"]
        for name, default in (defaults | {"groups": 1, "site_rule": "covering"}).items():
            if getattr(self, name) != default:
                parts.append(f"{name}={getattr(self, name)!r}")
        return ", ".join(parts if has_bias else [*parts, "bias=False"])


class ConvBase(ConvSettings, Generic[Sparse]):
    _kind = "forward"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        dilation: Size = 1,
        padding: Size | None = None,
        bias: bool = True,
        indice_key: Hashable = None,
        *,
        groups: int = 1,
        site_rule: str = "covering",
    ) -> None:
        super().__init__()
        settings = kernel_size, stride, dilation, padding, indice_key
        self._configure(in_channels, out_channels, *settings, groups, site_rule)
        self._make_parameters(bias, inverse=False)

    def forward(self, x: Sparse, onto: Any = None) -> Sparse:
        """The result on the layer's own output sites, or on those of `onto`."""
        conv = describe(
            self._framework,
            "forward",
            self.stride,
            self.dilation,
            self.padding,
            self.site_rule,
            self.groups,
        )
        return self._convolve(x, self.weight, self.bias, conv, self.indice_key, onto)


class InverseConvBase(ConvSettings, Generic[Sparse]):
    _kind = "inverse"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        dilation: Size = 1,
        bias: bool = True,
        indice_key: Hashable = None,
        *,
        groups: int = 1,
        site_rule: str = "covering",
    ) -> None:
        super().__init__()
        settings = kernel_size, stride, dilation, None, indice_key
        self._configure(in_channels, out_channels, *settings, groups, site_rule)
        self._make_parameters(bias, inverse=True)

    def forward(self, x: Sparse) -> Sparse:
        conv = describe(
            self._framework,
            "inverse",
            self.stride,
            self.dilation,
            None,
            self.site_rule,
            self.groups,
        )
        return self._convolve(x, self.weight, self.bias, conv, self.indice_key)


class TransposedConvBase(ConvSettings, Generic[Sparse]):
    _kind = "transposed"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        dilation: Size = 1,
        padding: Size | None = None,
        bias: bool = True,
        indice_key: Hashable = None,
        *,
        groups: int = 1,
    ) -> None:
        super().__init__()
        self._configure(
            in_channels, out_channels, kernel_size, stride, dilation, padding, indice_key, groups
        )
        self._make_parameters(bias, inverse=True)

    def forward(self, x: Sparse, onto: Any = None) -> Sparse:
        """The result on the layer's own output sites, or on those of `onto`."""
        conv = describe(
            self._framework,
            "transposed",
            self.stride,
            self.dilation,
            self.padding,
            groups=self.groups,
        )
        return self._convolve(x, self.weight, self.bias, conv, self.indice_key, onto)


def initial_bound(weight_shape: tuple[int, ...]) -> float:
    """Weights and biases start uniform between plus and minus this, as in PyTorch."""
    return 1 / math.sqrt(math.prod(weight_shape[1:]))
