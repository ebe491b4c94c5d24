"""The attention modules. A front end mixes each with its module class and gives it parts."""

from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar, overload

from .._core.checks import (
    INT32_MIN,
    MAX_AXES,
    Size,
    axes_of,
    check_choice,
    checked_int,
    checked_sizes,
    plain_size,
)
from .._core.framework import Array
from .._ops.attention import full_attention, rms_normalise, rotate, windowed_self_attention
from .._tensors.sparse import Self as Sparse
from .._tensors.varlen import VarLenBase, feats_of, like
from .parts import Parts

Rows = TypeVar("Rows")  # A tensor of ours, or a dense array.


class RMSNormBase:
    """Scales each head's vector to length sqrt(dim), then by the learned (heads, dim) `gamma`.

    Args:
        dim: The channels of one head.
        heads: The number of heads.
    """

    _parts: ClassVar[Parts]

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.gamma = self._parts.parameter(
            (checked_int("heads", heads), checked_int("dim", dim)), 1, 0
        )

    def forward(self, x: Rows) -> Rows:
        return rms_normalise(self._parts.framework, x, self.gamma)


class RotaryBase:
    """Rotary position embedding from voxel coordinates. It has no parameters.

    With F = head_dim // 2 // dim, the channel pair (2m, 2m + 1) for m = axis * F + j turns by
    `coord[axis] * rope_freq[0] / rope_freq[1] ** (j / F)`. Leftover pairs stay as they are.

    Args:
        head_dim: The channels of one head; even.
        dim: The tensor's number of axes. A 3D tensor may turn by fewer, its leading ones.
        rope_freq: The highest frequency, and the base of the fall to the lowest.
    """

    _parts: ClassVar[Parts]

    def __init__(
        self, head_dim: int, dim: int = 3, rope_freq: Sequence[float] = (1.0, 10000.0)
    ) -> None:
        super().__init__()
        self.head_dim = checked_int("head_dim", head_dim)
        self.dim = checked_int("dim", dim, 1, MAX_AXES)
        if head_dim % 2:
            raise ValueError(f"head_dim must be even to form channel pairs, got {head_dim}.")
        if len(rope_freq) != 2 or rope_freq[1] <= 0:
            raise ValueError(f"rope_freq must be (frequency, positive base), got {rope_freq!r}.")
        self.rope_freq = (float(rope_freq[0]), float(rope_freq[1]))

    @overload
    def forward(self, q: Sparse, k: None = None) -> Sparse: ...

    @overload
    def forward(self, q: Sparse, k: Sparse) -> tuple[Sparse, Sparse]: ...

    def forward(self, q: Any, k: Any = None) -> Any:
        """The turned `q`, or `(q, k)`, from sparse tensors with (T, H, head_dim) features."""
        settings = self.head_dim, self.dim, self.rope_freq
        q = rotate(self._parts.framework, q, *settings)
        return q if k is None else (q, rotate(self._parts.framework, k, *settings))


class AttentionBase:
    """Multi-head attention within each sample: project, RMS norm, rotate, attend, project.

    Args:
        channels: The width of the input and output.
        num_heads: Divides `channels`.
        ctx_channels: The width of the context. Default: `channels`.
        type: "self", or "cross" to a context, which may be a dense (B, L, ctx_channels) array.
        attn_mode: "full"; "windowed"; or "double_windowed", where the lower half of the heads is
            shifted by half a window and the halves swap places. Cross-attention is full only.
        window_size: An int or three.
        shift_window: Added to the coordinates before they are divided into windows.
        qkv_bias: Whether the input projections have a bias.
        use_rope: Whether to apply rotary embedding, in self-attention.
        rope_freq: As in `SparseRotaryPositionEmbedder`.
        qk_rms_norm: Whether to normalise queries and keys.
    """

    _parts: ClassVar[Parts]

    def __init__(
        self,
        channels: int,
        num_heads: int,
        ctx_channels: int | None = None,
        type: str = "self",
        attn_mode: str = "full",
        window_size: Size | None = None,
        shift_window: Size | None = None,
        qkv_bias: bool = True,
        use_rope: bool = False,
        rope_freq: Sequence[float] = (1.0, 10000.0),
        qk_rms_norm: bool = False,
    ) -> None:
        super().__init__()
        _check_settings(channels, num_heads, type, attn_mode, window_size, use_rope)
        self.channels, self.num_heads, self.head_dim = channels, num_heads, channels // num_heads
        self.ctx_channels = channels if ctx_channels is None else ctx_channels
        self._type, self.attn_mode = type, attn_mode
        self.window_size = plain_size("window_size", window_size)
        self.shift_window = plain_size("shift_window", shift_window)
        if isinstance(self.window_size, tuple) and shift_window is not None:
            checked_sizes("shift_window", shift_window, len(self.window_size), INT32_MIN)
        self.use_rope, self.qk_rms_norm = use_rope, qk_rms_norm
        if type == "self":
            self.to_qkv = self._parts.linear(channels, 3 * channels, qkv_bias)
        else:
            self.to_q = self._parts.linear(channels, channels, qkv_bias)
            self.to_kv = self._parts.linear(self.ctx_channels, 2 * channels, qkv_bias)
        if qk_rms_norm:
            self.q_rms_norm = self._parts.rms_norm(self.head_dim, num_heads)
            self.k_rms_norm = self._parts.rms_norm(self.head_dim, num_heads)
        self.to_out = self._parts.linear(channels, channels)
        if use_rope:
            self.rope = self._parts.rotary(self.head_dim, rope_freq=rope_freq)

    def forward(self, x: Rows, context: Any = None) -> Rows:
        if self._type == "self":
            q, k, v = self._heads("x", x, self.channels, self.to_qkv)
        elif context is None:
            raise TypeError("Cross-attention needs a context: call it with (x, context).")
        else:
            (q,) = self._heads("x", x, self.channels, self.to_q)
            k, v = self._heads("context", context, self.ctx_channels, self.to_kv)
        if self.qk_rms_norm:
            q, k = self.q_rms_norm(q), self.k_rms_norm(k)
        if self.use_rope:
            q, k = self.rope(q, k)
        out = self._attend(q, k, v)
        return like(x, self.to_out(out.reshape((*out.shape[:-2], self.channels))))

    def _heads(self, name: str, x: Any, channels: int, projection: Any) -> list[Any]:
        """The projection of `x`, as tensors of its kind with (H, D) channels."""
        framework, feats = self._parts.framework, feats_of(x)
        framework.check_array(name, feats)
        if feats.ndim != (2 if isinstance(x, VarLenBase) else 3) or feats.shape[-1] != channels:
            raise ValueError(
                f"{name} must have {channels} channels, as a tensor with (N, {channels}) features "
                f"or a dense (B, L, {channels}) array; got {tuple(feats.shape)}."
            )
        out = projection(feats)
        count = out.shape[-1] // self.channels
        out = out.reshape((*out.shape[:-1], count, self.num_heads, self.head_dim))
        return [like(x, part) for part in framework.xp.moveaxis(out, -3, 0)]

    def _attend(self, q: Any, k: Any, v: Any) -> Array:
        framework, xp = self._parts.framework, self._parts.framework.xp
        if self.attn_mode == "full":
            return feats_of(full_attention(framework, (q, k, v), {}))
        packed = xp.stack([feats_of(part) for part in (q, k, v)], -3)
        passes: list[tuple[Array, Any]] = [(packed, self.shift_window)]
        if self.attn_mode == "double_windowed":
            half = self.num_heads // 2
            sizes = _window_sizes(self.window_size)
            shift = [size // 2 for size in sizes] if len(sizes) > 1 else sizes[0] // 2
            passes = [(packed[:, :, half:], 0), (packed[:, :, :half], shift)]
        outs = [
            windowed_self_attention(framework, like(q, heads), self.window_size, shift).feats
            for heads, shift in passes
        ]
        return outs[0] if len(outs) == 1 else xp.concatenate(outs, axis=1)


def _window_sizes(window_size: Any) -> tuple[int, ...]:
    return checked_sizes("window_size", window_size, axes_of("window_size", window_size, 1))


def _check_settings(
    channels: int, num_heads: int, kind: str, attn_mode: str, window_size: Any, use_rope: bool
) -> None:
    check_choice("type", kind, ("self", "cross"))
    check_choice("attn_mode", attn_mode, ("full", "windowed", "double_windowed"))
    if checked_int("channels", channels) % checked_int("num_heads", num_heads):
        raise ValueError(f"num_heads must divide channels = {channels}, got {num_heads}.")
    if kind == "cross" and (attn_mode != "full" or use_rope):
        raise ValueError(
            "Cross-attention needs attn_mode='full' and use_rope=False, "
            f"got {attn_mode!r} and {use_rope}."
        )
    if attn_mode != "full":
        sizes = _window_sizes(window_size)
        if attn_mode == "double_windowed" and any(size % 2 for size in (num_heads, *sizes)):
            raise ValueError(
                "'double_windowed' needs an even num_heads and window_size, "
                f"got {num_heads} and {window_size}."
            )
