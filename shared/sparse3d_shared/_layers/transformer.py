"""The transformer blocks. A front end mixes each with its module class and gives it parts."""

from collections.abc import Sequence
from typing import Any, ClassVar

from .._core.checks import Size, checked_int
from .._core.framework import Array
from .._tensors.varlen import Self as Batch
from .._tensors.varlen import VarLenBase, feats_of, like
from .parts import Parts

_NORM_EPS = 1e-6
_ROPE_FREQ = (1.0, 10000.0)


class FeedForwardBase:
    """Linear, tanh GELU and linear on each row, as `mlp.0`, `mlp.1` and `mlp.2`.

    Args:
        channels: The width of the input and output.
        mlp_ratio: The hidden width over `channels`.
    """

    _parts: ClassVar[Parts]

    def __init__(self, channels: int, mlp_ratio: float = 4.0) -> None:
        super().__init__()
        hidden = int(checked_int("channels", channels) * mlp_ratio)
        parts, hidden = self._parts, checked_int("channels * mlp_ratio", hidden)
        widen, narrow = parts.sparse_linear(channels, hidden), parts.sparse_linear(hidden, channels)
        self.mlp = parts.sequence([widen, parts.gelu("tanh"), narrow])

    def forward(self, x: Batch) -> Batch:
        for layer in self.mlp:
            x = layer(x)
        return x


class BlockStages:
    """Pre-norm residual stages: self-attention, cross-attention if there is a context, an MLP."""

    _parts: ClassVar[Parts]
    _is_cross: ClassVar[bool] = False
    _is_modulated: ClassVar[bool] = False

    def _build(
        self,
        channels: int,
        num_heads: int,
        mlp_ratio: float,
        *,
        use_checkpoint: bool,
        qkv_bias: bool,
        ln_affine: bool = False,
        share_mod: bool = False,
        ctx_channels: int | None = None,
        qk_rms_norm_cross: bool = False,
        **self_attention: Any,
    ) -> None:
        super().__init__()
        parts, self.channels, self.use_checkpoint = self._parts, channels, use_checkpoint
        self.norm1 = parts.layer_norm(channels, _NORM_EPS, ln_affine)
        self.norm2 = parts.layer_norm(
            channels, _NORM_EPS, ln_affine or (self._is_cross and self._is_modulated)
        )
        if self._is_cross:
            self.norm3 = parts.layer_norm(channels, _NORM_EPS, ln_affine)

        common = {"channels": channels, "num_heads": num_heads, "qkv_bias": qkv_bias}
        attention = parts.attention(**common, **self_attention)
        if self._is_cross:
            self.self_attn = attention
            self.cross_attn = parts.attention(
                **common, ctx_channels=ctx_channels, type="cross", qk_rms_norm=qk_rms_norm_cross
            )
        else:
            self.attn = attention
        self.mlp = parts.feed_forward(channels, mlp_ratio)
        if self._is_modulated:
            self.share_mod = share_mod
            if share_mod:
                self.modulation = parts.parameter((6 * channels,), 0, channels**-0.5)
            else:
                layers = [parts.silu(), parts.linear(channels, 6 * channels)]
                self.adaLN_modulation = parts.sequence(layers)

    def _run(self, x: Any, **others: Any) -> Any:
        VarLenBase._check_instance("x", x)
        if not self.use_checkpoint:
            return self._stages(x, **others)
        # The backward pass runs this again, by when the caller may have changed its tensors.
        rows = x._captured()
        others = {n: v._captured() if isinstance(v, VarLenBase) else v for n, v in others.items()}

        def on_arrays(feats: Array, *arrays: Array) -> Array:
            rebuilt = {n: like(others[n], array) for n, array in zip(others, arrays, strict=True)}
            return self._stages(rows.replace(feats), **rebuilt).feats

        return x.replace(
            self._parts.checkpoint(self, on_arrays, x.feats, *map(feats_of, others.values()))
        )

    def _stages(self, x: Any, mod: Array = None, context: Any = None) -> Any:
        factors = self._factors(x, mod) if self._is_modulated else []
        if not self._is_cross:
            x = _residual(x, self.norm1, self.attn, factors[:3])
            return _residual(x, self.norm2, self.mlp, factors[3:])
        x = _residual(x, self.norm1, self.self_attn, factors[:3])
        x = x + self.cross_attn(self.norm2(x), context)
        return _residual(x, self.norm3, self.mlp, factors[3:])

    def _factors(self, x: Any, mod: Array) -> list[Array]:
        """The (B, C) shift, scale and gate of self-attention, then those of the MLP."""
        framework, width = self._parts.framework, self.channels * (6 if self.share_mod else 1)
        framework.check_array("mod", mod)
        if tuple(mod.shape) not in ((len(x), width), (1, width)):
            raise ValueError(f"mod must have shape ({len(x)}, {width}), got {tuple(mod.shape)}.")
        if self.share_mod:
            own = self.modulation  # The number 0 in TRELLIS's first version.
            own = framework.shared(own, mod) if isinstance(own, framework.array_type) else own
            mod = framework.astype(own + mod, mod.dtype)
        else:
            for layer in self.adaLN_modulation:
                mod = layer(mod)
        return list(framework.xp.moveaxis(mod.reshape((mod.shape[0], 6, self.channels)), 1, 0))


def _residual(x: Any, norm: Any, stage: Any, factors: list[Array]) -> Any:
    if not factors:
        return x + stage(norm(x))
    shift, scale, gate = factors
    return x + stage(norm(x) * (1 + scale) + shift) * gate


class BlockBase(BlockStages):
    """Self-attention (`norm1`, `attn`), then an MLP (`norm2`, `mlp`), each pre-norm and residual.

    The attention arguments are those of `SparseMultiHeadAttention`. `use_checkpoint` recomputes
    the block in the backward pass, and `ln_affine` gives the norms parameters.
    """

    def __init__(
        self,
        channels: int,
        num_heads: int,
        mlp_ratio: float = 4.0,
        attn_mode: str = "full",
        window_size: Size | None = None,
        shift_window: Size | None = None,
        use_checkpoint: bool = False,
        use_rope: bool = False,
        rope_freq: Sequence[float] = _ROPE_FREQ,
        qk_rms_norm: bool = False,
        qkv_bias: bool = True,
        ln_affine: bool = False,
    ) -> None:
        self._build(
            channels,
            num_heads,
            mlp_ratio,
            attn_mode=attn_mode,
            window_size=window_size,
            shift_window=shift_window,
            use_checkpoint=use_checkpoint,
            use_rope=use_rope,
            rope_freq=rope_freq,
            qk_rms_norm=qk_rms_norm,
            qkv_bias=qkv_bias,
            ln_affine=ln_affine,
        )

    def forward(self, x: Batch) -> Batch:
        return self._run(x)


class CrossBlockBase(BlockStages):
    """`SparseTransformerBlock` with cross-attention to a context between its two stages.

    The stages are `norm1` and `self_attn`, `norm2` and `cross_attn`, `norm3` and `mlp`.
    """

    _is_cross = True

    def __init__(
        self,
        channels: int,
        ctx_channels: int,
        num_heads: int,
        mlp_ratio: float = 4.0,
        attn_mode: str = "full",
        window_size: Size | None = None,
        shift_window: Size | None = None,
        use_checkpoint: bool = False,
        use_rope: bool = False,
        qk_rms_norm: bool = False,
        qk_rms_norm_cross: bool = False,
        qkv_bias: bool = True,
        ln_affine: bool = False,
    ) -> None:
        self._build(
            channels,
            num_heads,
            mlp_ratio,
            ctx_channels=ctx_channels,
            attn_mode=attn_mode,
            window_size=window_size,
            shift_window=shift_window,
            use_checkpoint=use_checkpoint,
            use_rope=use_rope,
            qk_rms_norm=qk_rms_norm,
            qk_rms_norm_cross=qk_rms_norm_cross,
            qkv_bias=qkv_bias,
            ln_affine=ln_affine,
        )

    def forward(self, x: Batch, context: Any) -> Batch:
        return self._run(x, context=context)


class ModulatedBlockBase(BlockStages):
    """`SparseTransformerBlock` with stages `x += gate * stage(norm(x) * (1 + scale) + shift)`.

    The six (B, C) factors are `adaLN_modulation(mod)` for a (B, C) `mod`. With `share_mod`, `mod`
    is (B, 6C) and they are its sum with the parameter `modulation`.
    """

    _is_modulated = True

    def __init__(
        self,
        channels: int,
        num_heads: int,
        mlp_ratio: float = 4.0,
        attn_mode: str = "full",
        window_size: Size | None = None,
        shift_window: Size | None = None,
        use_checkpoint: bool = False,
        use_rope: bool = False,
        rope_freq: Sequence[float] = _ROPE_FREQ,
        qk_rms_norm: bool = False,
        qkv_bias: bool = True,
        share_mod: bool = False,
    ) -> None:
        self._build(
            channels,
            num_heads,
            mlp_ratio,
            attn_mode=attn_mode,
            window_size=window_size,
            shift_window=shift_window,
            use_checkpoint=use_checkpoint,
            use_rope=use_rope,
            rope_freq=rope_freq,
            qk_rms_norm=qk_rms_norm,
            qkv_bias=qkv_bias,
            share_mod=share_mod,
        )

    def forward(self, x: Batch, mod: Array) -> Batch:
        return self._run(x, mod=mod)


class ModulatedCrossBlockBase(BlockStages):
    """`SparseTransformerCrossBlock`, modulated as `ModulatedSparseTransformerBlock` is.

    Cross-attention is not modulated, and only its norm, `norm2`, has parameters.
    """

    _is_cross = _is_modulated = True

    def __init__(
        self,
        channels: int,
        ctx_channels: int,
        num_heads: int,
        mlp_ratio: float = 4.0,
        attn_mode: str = "full",
        window_size: Size | None = None,
        shift_window: Size | None = None,
        use_checkpoint: bool = False,
        use_rope: bool = False,
        rope_freq: Sequence[float] = _ROPE_FREQ,
        qk_rms_norm: bool = False,
        qk_rms_norm_cross: bool = False,
        qkv_bias: bool = True,
        share_mod: bool = False,
    ) -> None:
        self._build(
            channels,
            num_heads,
            mlp_ratio,
            ctx_channels=ctx_channels,
            attn_mode=attn_mode,
            window_size=window_size,
            shift_window=shift_window,
            use_checkpoint=use_checkpoint,
            use_rope=use_rope,
            rope_freq=rope_freq,
            qk_rms_norm=qk_rms_norm,
            qk_rms_norm_cross=qk_rms_norm_cross,
            qkv_bias=qkv_bias,
            share_mod=share_mod,
        )

    def forward(self, x: Batch, mod: Array, context: Any) -> Batch:
        return self._run(x, mod=mod, context=context)
