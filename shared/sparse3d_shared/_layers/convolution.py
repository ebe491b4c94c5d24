"""The convolution modules. A front end mixes each with its module class and gives it a function."""

import math
from collections.abc import Hashable
from typing import Any, ClassVar, Generic

from .._core.checks import Size, checked_int, checked_sizes
from .._core.framework import Framework
from .._geometry.kernel_geometry import tap_count
from .._ops.convolution import Convolution, Kind, describe, rule_of
from .._tensors.sparse import Self as Sparse


class ConvSettings:
    """The arguments of a convolution layer, checked."""

    _kind: ClassVar[Kind]
    _axes: ClassVar[int] = 3
    _framework: ClassVar[Framework]
    _convolve: Any  # The front end's `convolve`.
    weight: Any
    bias: Any
    kernel_shape = "box"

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
        site_rule: str,
        kernel_shape: str,
        output_padding: Any = 0,
    ) -> None:
        kernel = checked_sizes("kernel_size", kernel_size, self._axes)
        conv = describe(
            self._framework,
            self._kind,
            *(stride, dilation, padding, site_rule, groups),
            axes=self._axes,
            kernel_shape=kernel_shape,
            kernel_size=kernel if kernel_shape == "cross" else None,
            output_padding=output_padding,
        )
        self.kernel_size, self.kernel_shape = rule_of(conv, kernel).geometry.kernel, kernel_shape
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
        if self._kind == "transposed":
            self.output_padding = conv.output_padding or (0,) * self._axes

    def _convolution(self) -> Convolution:
        """From the settings as they are now."""
        return describe(
            self._framework,
            self._kind,
            self.stride,
            self.dilation,
            self.padding,
            self.site_rule,
            self.groups,
            axes=self._axes,
            kernel_shape=self.kernel_shape,
            kernel_size=self.kernel_size if self.kernel_shape == "cross" else None,
            # Older pickles lack it, and in MLX a class default would hide the layer's own tuple.
            output_padding=getattr(self, "output_padding", 0) if self._kind == "transposed" else 0,
        )

    def _weight_shape(self, inverse: bool) -> tuple[int, ...]:
        first, last = self.out_channels, self.in_channels
        if inverse:
            first, last = last, first
        is_cross = self.kernel_shape == "cross"
        taps = (tap_count(self.kernel_size, True),) if is_cross else self.kernel_size
        return (first, *taps, last // self.groups)

    def _describe(self, has_bias: bool) -> str:
        defaults = {
            "stride": (1,) * self._axes,
            "dilation": (1,) * self._axes,
            "padding": None,
            "output_padding": (0,) * self._axes,
            "indice_key": None,
            "groups": 1,
            "site_rule": "covering",
            "kernel_shape": "box",
        }
        parts = [f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}"]
        for name, default in defaults.items():
            if getattr(self, name, default) != default:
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
        kernel_shape: str = "box",
    ) -> None:
        super().__init__()
        settings = kernel_size, stride, dilation, padding, indice_key
        self._configure(in_channels, out_channels, *settings, groups, site_rule, kernel_shape)
        self._make_parameters(bias, inverse=False)

    def forward(self, x: Sparse, onto: Any = None) -> Sparse:
        """The result on the layer's own output sites, or on those of `onto`."""
        conv = self._convolution()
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
        kernel_shape: str = "box",
        padding: Size | None = None,
    ) -> None:
        super().__init__()
        settings = kernel_size, stride, dilation, padding, indice_key
        self._configure(in_channels, out_channels, *settings, groups, site_rule, kernel_shape)
        self._make_parameters(bias, inverse=True)

    def forward(self, x: Sparse, onto: Any = None) -> Sparse:
        """The result on the sites that the undone layer started from, or on those of `onto`."""
        conv = self._convolution()
        return self._convolve(x, self.weight, self.bias, conv, self.indice_key, onto)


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
        kernel_shape: str = "box",
        output_padding: Size = 0,
    ) -> None:
        super().__init__()
        settings = kernel_size, stride, dilation, padding, indice_key, groups, "covering"
        self._configure(in_channels, out_channels, *settings, kernel_shape, output_padding)
        self._make_parameters(bias, inverse=True)

    def forward(self, x: Sparse, onto: Any = None) -> Sparse:
        """The result on the layer's own output sites, or on those of `onto`."""
        conv = self._convolution()
        return self._convolve(x, self.weight, self.bias, conv, self.indice_key, onto)


def initial_bound(weight_shape: tuple[int, ...]) -> float:
    """Weights and biases start uniform between plus and minus this, as in PyTorch."""
    return 1 / math.sqrt(math.prod(weight_shape[1:]))
