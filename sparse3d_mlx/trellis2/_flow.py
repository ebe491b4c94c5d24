"""The transformers that predict a latent's velocity from a time and an image's tokens."""

from collections.abc import Sequence
from typing import Any, ClassVar

import mlx.core as mx
from mlx import nn

from sparse3d_shared._core.checks import check_choice, checked_int
from sparse3d_shared._layers.layer import SparseLayer

from .._arrays.framework import MLX
from .._parts import PARTS
from .._tensors import MlxSparseTensor, MlxVarLenTensor, mlx_sparse_cat
from ..transformer import MlxModulatedSparseTransformerCrossBlock
from ._embedding import MlxTimestepEmbedder, position_embedding
from ._grids import as_grid, check_grid, on_every_site
from ._layers import (
    Model,
    UnquantizedLinear,
    check_input,
    initialise,
    normalise_and_project,
    zeroed,
)

_ROPE_FREQ = (1.0, 10000.0)

Tokens = mx.array | Sequence[mx.array] | MlxVarLenTensor


class _FlowModel(Model):
    _reads_rope_freq: ClassVar[bool] = True

    def __init__(
        self,
        resolution: int,
        in_channels: int,
        model_channels: int,
        cond_channels: int,
        out_channels: int,
        num_blocks: int,
        num_heads: int | None = None,
        num_head_channels: int = 64,
        mlp_ratio: float = 4,
        pe_mode: str = "ape",
        rope_freq: Sequence[float] = _ROPE_FREQ,
        dtype: mx.Dtype | str = "float32",
        use_checkpoint: bool = False,
        share_mod: bool = False,
        initialization: str = "vanilla",
        qk_rms_norm: bool = False,
        qk_rms_norm_cross: bool = False,
    ) -> None:
        super().__init__()
        check_choice("pe_mode", pe_mode, ("ape", "rope"))
        check_choice("initialization", initialization, ("vanilla", "scaled"))
        self.resolution = checked_int("resolution", resolution)
        self.in_channels = checked_int("in_channels", in_channels)
        self.model_channels = checked_int("model_channels", model_channels)
        self.cond_channels = checked_int("cond_channels", cond_channels)
        self.out_channels = checked_int("out_channels", out_channels)
        self.num_blocks = checked_int("num_blocks", num_blocks)
        self.num_heads = num_heads or (
            model_channels // checked_int("num_head_channels", num_head_channels, 1, model_channels)
        )
        self.pe_mode, self.share_mod = pe_mode, share_mod
        self.t_embedder = MlxTimestepEmbedder(model_channels)
        if share_mod:
            self.adaLN_modulation = [PARTS.silu(), PARTS.linear(model_channels, 6 * model_channels)]
        self.input_layer = UnquantizedLinear(in_channels, model_channels)
        self.blocks = [
            MlxModulatedSparseTransformerCrossBlock(
                model_channels,
                cond_channels,
                self.num_heads,
                mlp_ratio,
                use_checkpoint=use_checkpoint,
                use_rope=pe_mode == "rope",
                rope_freq=rope_freq if self._reads_rope_freq else _ROPE_FREQ,
                qk_rms_norm=qk_rms_norm,
                qk_rms_norm_cross=qk_rms_norm_cross,
                share_mod=share_mod,
            )
            for _ in range(num_blocks)
        ]
        self.out_layer = UnquantizedLinear(model_channels, out_channels)
        self._start_weights(initialization)
        self.convert_to(dtype)

    def _start_weights(self, initialization: str) -> None:
        if initialization == "vanilla":
            initialise(self, nn.init.glorot_uniform())
        else:
            initialise(self, nn.init.normal(std=(2 / (5 * self.model_channels)) ** 0.5))
            small = nn.init.normal(std=(5 * self.num_blocks * self.model_channels) ** -0.5)
            for block in self.blocks:
                for last in (block.self_attn.to_out, block.cross_attn.to_out, block.mlp.mlp[-1]):
                    initialise(last, small)
            initialise(self.input_layer, nn.init.normal(std=self.in_channels**-0.5))
        initialise(self.t_embedder, nn.init.normal(std=0.02))
        for owner in [self] if self.share_mod else self.blocks:
            zeroed(owner.adaLN_modulation[-1])
        zeroed(self.out_layer)

    def _velocity(self, x: MlxSparseTensor, t: mx.array, cond: Tokens) -> MlxSparseTensor:
        dtype = self.dtype
        mod = self._modulation(t, len(x)).astype(dtype)
        context = self._context(cond, len(x)).astype(dtype)
        h = self.input_layer(x)
        if self.pe_mode == "ape":
            h = h.replace(h.feats + position_embedding(x.coords[:, 1:], self.model_channels))
        h = h.astype(dtype)
        for block in self.blocks:
            h = block(h, mod, context)
        return normalise_and_project(h, self.out_layer)

    def _modulation(self, t: mx.array, batch_size: int) -> mx.array:
        MLX.check_array("t", t)
        if t.shape not in ((batch_size,), (1,)):
            raise ValueError(f"t must have shape ({batch_size},), a time a sample; got {t.shape}.")
        mod = self.t_embedder(t)
        for layer in self.adaLN_modulation if self.share_mod else ():
            mod = layer(mod)
        return mod

    def _context(self, cond: Any, batch_size: int) -> mx.array | MlxVarLenTensor:
        if isinstance(cond, (list, tuple)):
            cond = MlxVarLenTensor.from_tensor_list(cond)
        is_dense = not isinstance(cond, MlxVarLenTensor)
        if is_dense:
            MLX.check_array("cond", cond)
        shape = cond.shape
        if (
            len(shape) != 2 + is_dense
            or shape[-1] != self.cond_channels
            or (shape[0] not in (1, batch_size))
        ):
            raise ValueError(
                f"cond must have shape ({batch_size}, L, {self.cond_channels}), or be a list of "
                f"{batch_size} (L, {self.cond_channels}) arrays; got {shape}."
            )
        if shape[0] == batch_size:
            return cond
        return (
            mx.broadcast_to(cond, (batch_size, *shape[1:])) if is_dense else cond[[0] * batch_size]
        )


class MlxSLatFlowModel(_FlowModel, SparseLayer):
    """The flow model of the shape's and the texture's latents, on sparse sites.

    Args:
        resolution: The side of the latent's grid. Only pipelines read it.
        in_channels: The width of the input, with any `concat_cond`.
        model_channels: The blocks' width.
        cond_channels: The width of the image's tokens.
        out_channels: The result's width.
        num_blocks: How many `MlxModulatedSparseTransformerCrossBlock`.
        num_heads: Default: `model_channels // num_head_channels`.
        num_head_channels: The width of a head, without `num_heads`.
        mlp_ratio: The blocks' hidden width over their own.
        pe_mode: "ape" adds sinusoids of the position to the input; "rope" turns queries and keys.
        rope_freq: As in `MlxSparseRotaryPositionEmbedder`.
        dtype: What the blocks compute in, as a dtype or its name.
        use_checkpoint: Whether the backward pass computes each block again.
        share_mod: Whether one layer modulates all the blocks.
        initialization: How a new model's weights are drawn: "vanilla" or "scaled".
        qk_rms_norm: Whether self-attention normalises its queries and keys.
        qk_rms_norm_cross: The same for cross-attention.
    """

    def __call__(
        self,
        x: MlxSparseTensor,
        t: mx.array,
        cond: Tokens,
        concat_cond: MlxSparseTensor | None = None,
    ) -> MlxSparseTensor:
        """The velocity at (B,) times `t`, from 0 to 1000.

        `cond` is (B, L, cond_channels), or a list of (L, cond_channels) arrays; a batch of one
        serves every sample. `concat_cond` holds more channels on the sites of `x`.
        """
        MlxSparseTensor._check_instance("x", x)
        MLX.check_floating("x", x.feats)
        joined = x if concat_cond is None else mlx_sparse_cat([x, concat_cond])
        check_input("x, with any concat_cond,", joined, self.in_channels)
        return self._velocity(joined, t, cond).astype(x.dtype)


class MlxElasticSLatFlowModel(MlxSLatFlowModel):
    """`MlxSLatFlowModel`, under the name that training configurations use."""


class MlxSparseStructureFlowModel(_FlowModel):
    """`MlxSLatFlowModel` on a dense grid with sides of `resolution`.

    As in TRELLIS.2, `rope_freq` has no effect on it.
    """

    _reads_rope_freq = False

    def __call__(self, x: mx.array, t: mx.array, cond: Tokens) -> mx.array:
        """The velocity of a (B, in_channels, R, R, R) latent, also with its channels first."""
        check_grid(x, self.in_channels, self.resolution)
        velocity = self._velocity(on_every_site(mx.moveaxis(x, 1, -1)), t, cond)
        return mx.moveaxis(as_grid(velocity), -1, 1).astype(x.dtype)
