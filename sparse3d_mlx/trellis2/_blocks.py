"""The sparse VAEs' blocks."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx import nn

from sparse3d_shared._core.checks import checked_int
from sparse3d_shared._layers.layer import SparseLayer
from sparse3d_shared._tensors.varlen import feats_of, like

from .._arrays.framework import MLX
from .._autograd.feed_forward import fused_feed_forward, fused_silu
from .._convolution import MlxSparseConv3d
from .._norms import MlxSparseLayerNorm
from .._parts import PARTS
from .._pointwise import MlxSparseLinear, MlxSparseSiLU, on_feats
from .._resampling import MlxSparseChannel2Spatial, MlxSparseSpatial2Channel
from .._tensors import MlxSparseTensor
from ._layers import UnquantizedLinear, zeroed

_NORM_EPS = 1e-6
_CHILDREN = 8

_Stage = Callable[[MlxSparseTensor], MlxSparseTensor]


class _Block(nn.Module, SparseLayer):
    def __init__(self, channels: int, use_checkpoint: bool) -> None:
        super().__init__()
        self.channels, self.use_checkpoint = checked_int("channels", channels), use_checkpoint

    def _run(self, stage: _Stage, x: MlxSparseTensor) -> MlxSparseTensor:
        """A stage that keeps the sites, which the backward pass may compute again."""
        MlxSparseTensor._check_instance("x", x)
        if not (self.use_checkpoint and self.training):
            return stage(x)
        rows = x._captured()
        return x.replace(PARTS.checkpoint(self, lambda f: stage(rows.replace(f)).feats, x.feats))


class MlxSparseConvNeXtBlock3d(_Block):
    """`x + mlp(norm(conv(x)))`. `use_checkpoint` computes it again in the backward pass."""

    def __init__(self, channels: int, mlp_ratio: float = 4.0, use_checkpoint: bool = False) -> None:
        super().__init__(channels, use_checkpoint)
        hidden = checked_int("channels * mlp_ratio", int(channels * mlp_ratio))
        self.conv = MlxSparseConv3d(channels, channels, 3)
        self.norm = MlxSparseLayerNorm(channels, _NORM_EPS)
        widen, narrow = MlxSparseLinear(channels, hidden), MlxSparseLinear(hidden, channels)
        self.mlp = [widen, MlxSparseSiLU(), zeroed(narrow)]

    def __call__(self, x: MlxSparseTensor) -> MlxSparseTensor:
        return self._run(self._residual, x)

    def _residual(self, x: MlxSparseTensor) -> MlxSparseTensor:
        h = self.norm(self.conv(x))
        # A layer may have been replaced, by a quantized or a low-rank one.
        is_plain = list(map(type, self.mlp)) == [MlxSparseLinear, MlxSparseSiLU, MlxSparseLinear]
        if is_plain and not self.training:
            parameters = (layer[name] for layer in self.mlp[::2] for name in ("weight", "bias"))
            if (feats := fused_feed_forward(h.feats, x.feats, *parameters)) is not None:
                return x.replace(feats)
        for layer in self.mlp:
            h = layer(h)
        return h + x


class _ResamplingBlock(_Block):
    """A convolution on each side of a change of sites."""

    def __init__(
        self, channels: int, between: int, out_channels: int, use_checkpoint: bool
    ) -> None:
        super().__init__(channels, use_checkpoint)
        self.out_channels = out_channels
        self.norm1 = MlxSparseLayerNorm(channels, _NORM_EPS)
        self.conv1 = MlxSparseConv3d(channels, between, 3)
        self.norm2 = MlxSparseLayerNorm(out_channels, _NORM_EPS, elementwise_affine=False)
        self.conv2 = zeroed(MlxSparseConv3d(out_channels, out_channels, 3))

    def _before(self, x: MlxSparseTensor) -> MlxSparseTensor:
        return self.conv1(on_feats(self.norm1(x), fused_silu))

    def _after(self, x: MlxSparseTensor) -> MlxSparseTensor:
        return self.conv2(on_feats(self.norm2(x), fused_silu))


class MlxSparseResBlockS2C3d(_ResamplingBlock):
    """A residual block that halves the resolution, by moving voxels into channels."""

    def __init__(
        self, channels: int, out_channels: int | None = None, use_checkpoint: bool = False
    ) -> None:
        out_channels = checked_int("out_channels", out_channels or channels)
        if out_channels % _CHILDREN or channels * _CHILDREN % out_channels:
            raise ValueError(
                "out_channels must be a multiple of 8 that divides 8 * channels, "
                f"got {out_channels} for {channels} channels."
            )
        super().__init__(channels, out_channels // _CHILDREN, out_channels, use_checkpoint)
        self.updown = MlxSparseSpatial2Channel(2)

    def __call__(self, x: MlxSparseTensor) -> MlxSparseTensor:
        h = self._run(self._after, self.updown(self._run(self._before, x)))
        run = self.channels * _CHILDREN // self.out_channels
        runs = self.updown(x).feats.reshape(h.N, self.out_channels, run)
        return h.replace(h.feats + MLX.widened(runs).mean(2).astype(h.dtype))


class MlxSparseResBlockC2S3d(_ResamplingBlock):
    """A residual block that doubles the resolution, keeping the children whose logit is positive.

    With `pred_subdiv` it predicts the (N, 8) logits and returns them after its result; otherwise
    they are the call's `subdiv`. A tensor that is linked to finer sites returns to them.
    """

    def __init__(
        self,
        channels: int,
        out_channels: int | None = None,
        use_checkpoint: bool = False,
        pred_subdiv: bool = True,
    ) -> None:
        out_channels = checked_int("out_channels", out_channels or channels)
        if checked_int("channels", channels) % _CHILDREN or out_channels * _CHILDREN % channels:
            raise ValueError(
                "channels must be a multiple of 8 that divides 8 * out_channels, "
                f"got {channels} for {out_channels} out_channels."
            )
        super().__init__(channels, out_channels * _CHILDREN, out_channels, use_checkpoint)
        self.pred_subdiv, self.updown = pred_subdiv, MlxSparseChannel2Spatial(2)
        if pred_subdiv:
            self.to_subdiv = UnquantizedLinear(channels, _CHILDREN)

    def __call__(self, x: MlxSparseTensor, subdiv: MlxSparseTensor | mx.array | None = None) -> Any:
        MlxSparseTensor._check_instance("x", x)
        if self.pred_subdiv:
            if subdiv is not None:
                raise ValueError("subdiv needs pred_subdiv=False: this block predicts its own.")
            subdiv = self.to_subdiv(x)
        kept = None if subdiv is None else like(subdiv, feats_of(subdiv) > 0)
        # First, so that a bad mask is refused before the convolution.
        skip = self.updown(x, kept).feats
        h = self._run(self._after, self.updown(self._run(self._before, x), kept))
        h = h.replace(h.feats + mx.repeat(skip, self.out_channels // skip.shape[1], axis=1))
        return (h, subdiv) if self.pred_subdiv else h
