"""The pooling and resampling modules. A front end mixes each with its `Weightless` module."""

from collections.abc import Hashable
from typing import Any, ClassVar, Generic

from .._core.checks import Size, Sizes, axes_of, check_choice, checked_sizes, plain_size
from .._core.framework import A
from .._ops import collapsing, pooling, resampling
from .._ops.convolution import Convolution, describe, rule_of
from .._tensors.sparse import Self as Sparse
from .._tensors.varlen import VarLenBase
from .parts import Parts


class WeightlessBase:
    _parts: ClassVar[Parts]

    def _describe(self) -> str:
        return ""

    def _sparse(self, x: Any) -> Any:
        self._parts.sparse._check_instance("x", x)
        return x


class PoolBase(WeightlessBase, Generic[Sparse]):
    _op: ClassVar[str]
    _axes: ClassVar[int] = 3

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size | None = 0,
        dilation: Size = 1,
        indice_key: Hashable = None,
        *,
        site_rule: str = "covering",
    ) -> None:
        super().__init__()
        kernel = checked_sizes("kernel_size", kernel_size, self._axes)
        conv = describe(
            self._parts.framework,
            "forward",
            kernel if stride is None else stride,
            dilation,
            padding,
            site_rule,
            axes=self._axes,
        )
        self.kernel_size = rule_of(conv, kernel).geometry.kernel
        self.stride, self.dilation, self.padding = conv.stride, conv.dilation, conv.padding
        self.indice_key, self.site_rule = indice_key, site_rule

    def forward(self, x: Sparse) -> Sparse:
        x, parts = self._sparse(x), self._parts
        settings = self.stride, self.dilation, self.padding, self.site_rule
        conv = describe(parts.framework, "forward", *settings, axes=self._axes)
        kernel = checked_sizes("kernel_size", self.kernel_size, self._axes)
        return self._pooled(x, conv, kernel)

    def _pooled(self, x: Sparse, conv: Convolution, kernel: Sizes) -> Sparse:
        parts = self._parts
        return pooling.pool_windows(
            x, parts.reduce_rows, self._op, conv, kernel, parts.backend_for, self.indice_key
        )

    def _describe(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


class GlobalPoolBase(WeightlessBase):
    _op: ClassVar[str]

    def __init__(self) -> None:
        super().__init__()

    def forward(self, x: VarLenBase[A]) -> A:
        self._parts.var_len._check_instance("x", x)
        return self._pooled(x)

    def _pooled(self, x: VarLenBase[A]) -> A:
        return pooling.pool_samples(x, self._parts.reduce_rows, self._op)


class CollapseBase(WeightlessBase, Generic[Sparse]):
    def __init__(self, axis: int = -1, reduce: str = "max", *, size: int | None = None) -> None:
        super().__init__()
        self.axis, self.size = collapsing.checked_settings(axis, reduce, size)
        self.reduce = reduce

    def forward(self, x: Sparse) -> Sparse:
        settings = self.axis, self.reduce, self.size
        return collapsing.collapse(self._sparse(x), self._parts.reduce_rows, *settings)

    def _describe(self) -> str:
        size = "" if self.size is None else f", size={self.size}"
        return f"axis={self.axis}, reduce={self.reduce!r}{size}"


class _Resampling(WeightlessBase):
    def __init__(self, factor: Size) -> None:
        super().__init__()
        resampling.checked_factor(factor, axes_of("factor", factor, 1))
        self.factor = plain_size("factor", factor)

    def _describe(self) -> str:
        return f"factor={self.factor}"


class DownsampleBase(_Resampling, Generic[Sparse]):
    def __init__(self, factor: Size, mode: str = "mean") -> None:
        super().__init__(factor)
        check_choice("mode", mode, resampling.DOWNSAMPLING_MODES)
        self.mode = mode

    def forward(self, x: Sparse) -> Sparse:
        return resampling.downsample(
            self._sparse(x), self._parts.reduce_rows, self.factor, self.mode
        )


class UpsampleBase(_Resampling, Generic[Sparse]):
    def forward(self, x: Sparse, subdivision: Any = None) -> Sparse:
        return resampling.upsample(
            self._sparse(x), self._parts.reduce_rows, self.factor, subdivision
        )


class Spatial2ChannelBase(_Resampling, Generic[Sparse]):
    def __init__(self, factor: Size = 2) -> None:
        super().__init__(factor)

    def forward(self, x: Sparse) -> Sparse:
        return resampling.spatial_to_channel(self._sparse(x), self._parts.reduce_rows, self.factor)


class Channel2SpatialBase(_Resampling, Generic[Sparse]):
    def __init__(self, factor: Size = 2) -> None:
        super().__init__(factor)

    def forward(self, x: Sparse, subdivision: Any = None) -> Sparse:
        x = self._sparse(x)
        return resampling.channel_to_spatial(x, self._parts.reduce_rows, self.factor, subdivision)
