"""The pooling and resampling modules. A front end mixes each with its `Weightless` module."""

from collections.abc import Hashable
from typing import Any, ClassVar

from .._core.checks import Size, check_choice, checked_triple, plain_size
from .._geometry.neighbours import Search
from .._ops import pooling, resampling
from .._ops.convolution import describe, rule_of
from .._tensors.sparse import SparseBase
from .._tensors.varlen import VarLenBase


class WeightlessBase:
    """What these layers need of a front end."""

    _sparse_class: ClassVar[type[SparseBase]]
    _var_len_class: ClassVar[type[VarLenBase]]
    _reduce_rows: Any  # Its `ReduceRows`.

    def _search_for(self, x: Any) -> Search:
        raise NotImplementedError

    def _describe(self) -> str:
        return ""

    def _sparse(self, x: Any) -> Any:
        self._sparse_class._check_instance("x", x)
        return x


class PoolBase(WeightlessBase):
    _op: ClassVar[str]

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
        kernel = checked_triple("kernel_size", kernel_size)
        conv = describe(
            "forward", kernel if stride is None else stride, dilation, padding, site_rule
        )
        self.kernel_size = rule_of(conv, kernel).geometry.kernel
        self.stride, self.dilation, self.padding = conv.stride, conv.dilation, conv.padding
        self.indice_key, self.site_rule = indice_key, site_rule

    def forward(self, x: Any) -> Any:
        search = self._search_for(self._sparse(x))
        conv = describe("forward", self.stride, self.dilation, self.padding, self.site_rule)
        kernel = checked_triple("kernel_size", self.kernel_size)
        return pooling.pool_windows(
            self._reduce_rows, x, self._op, conv, kernel, search, self.indice_key
        )

    def _describe(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


class GlobalPoolBase(WeightlessBase):
    _op: ClassVar[str]

    def __init__(self) -> None:
        super().__init__()

    def forward(self, x: Any) -> Any:
        self._var_len_class._check_instance("x", x)
        return pooling.pool_samples(self._reduce_rows, x, self._op)


class _Resampling(WeightlessBase):
    def __init__(self, factor: Size) -> None:
        super().__init__()
        resampling.checked_factor(factor)
        self.factor = plain_size("factor", factor)

    def _describe(self) -> str:
        return f"factor={self.factor}"


class DownsampleBase(_Resampling):
    def __init__(self, factor: Size, mode: str = "mean") -> None:
        super().__init__(factor)
        check_choice("mode", mode, resampling.DOWNSAMPLING_MODES)
        self.mode = mode

    def forward(self, x: Any) -> Any:
        return resampling.downsample(self._reduce_rows, self._sparse(x), self.factor, self.mode)


class UpsampleBase(_Resampling):
    def forward(self, x: Any, subdivision: Any = None) -> Any:
        return resampling.upsample(self._reduce_rows, self._sparse(x), self.factor, subdivision)


class Spatial2ChannelBase(_Resampling):
    def __init__(self, factor: Size = 2) -> None:
        super().__init__(factor)

    def forward(self, x: Any) -> Any:
        return resampling.spatial_to_channel(self._reduce_rows, self._sparse(x), self.factor)


class Channel2SpatialBase(_Resampling):
    def __init__(self, factor: Size = 2) -> None:
        super().__init__(factor)

    def forward(self, x: Any, subdivision: Any = None) -> Any:
        x = self._sparse(x)
        return resampling.channel_to_spatial(self._reduce_rows, x, self.factor, subdivision)
