"""The sparse VAE, which turns voxels into a latent at a sixteenth of their resolution and back."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import mlx.core as mx
from mlx import nn

from sparse3d_shared._core.checks import check_choice, checked_int
from sparse3d_shared._layers.layer import SparseLayer

from .._tensors import MlxSparseTensor
from ._blocks import MlxSparseConvNeXtBlock3d, MlxSparseResBlockC2S3d, MlxSparseResBlockS2C3d
from ._layers import Model, UnquantizedLinear, check_input, initialise, normalise_and_project

BlockArgs = Sequence[Mapping[str, Any]]


class _Levels(Model, SparseLayer):
    """`blocks[i]` holds level i's blocks and then, above the last level, its resampling block."""

    def __init__(
        self,
        model_channels: Sequence[int],
        latent_channels: int,
        num_blocks: Sequence[int],
        block_type: Sequence[str],
        block_args: BlockArgs,
    ) -> None:
        super().__init__()
        lengths = [len(each) for each in (model_channels, num_blocks, block_type, block_args)]
        if len(set(lengths)) > 1 or 0 in lengths:
            raise ValueError(
                "model_channels, num_blocks, block_type and block_args need an item for each "
                f"level, got {lengths} items."
            )
        self.latent_channels = checked_int("latent_channels", latent_channels)
        self.model_channels = tuple(checked_int("model_channels", n) for n in model_channels)
        self.num_blocks = tuple(checked_int("num_blocks", n, 0) for n in num_blocks)
        self.blocks = []
        levels = zip(model_channels, num_blocks, block_type, block_args, strict=True)
        for width, count, kind, args in levels:
            if count:
                check_choice("block_type", kind, ["SparseConvNeXtBlock3d"])
            self.blocks.append([MlxSparseConvNeXtBlock3d(width, **args) for _ in range(count)])

    def _join_levels(
        self, name: str, kinds: Sequence[str], block: type, block_args: BlockArgs, **args: Any
    ) -> None:
        joins = len(self.blocks) - 1
        if len(kinds) < joins:
            raise ValueError(f"{name} needs {joins} items, one between levels; got {len(kinds)}.")
        for level in range(joins):
            check_choice(name, kinds[level], [block.__name__.removeprefix("Mlx")])
            widths = self.model_channels[level : level + 2]
            self.blocks[level].append(block(*widths, **args, **block_args[level]))

    def _start_weights(self, use_fp16: bool) -> None:
        initialise(self, nn.init.glorot_uniform())
        if use_fp16:
            self.convert_to_fp16()

    def _all_blocks(self) -> Iterable[nn.Module]:
        return (block for level in self.blocks for block in level)


class MlxSparseUnetVaeEncoder(_Levels):
    """Encodes voxels. Each level but the last halves the resolution.

    Args:
        in_channels: The input's width.
        model_channels: Each level's width, finest first.
        latent_channels: The latent's width.
        num_blocks: Each level's number of blocks.
        block_type: "SparseConvNeXtBlock3d" for each level.
        down_block_type: "SparseResBlockS2C3d" for each level but the last.
        block_args: For each level, keywords for all its blocks.
        use_fp16: Whether the blocks compute in float16.
    """

    def __init__(
        self,
        in_channels: int,
        model_channels: Sequence[int],
        latent_channels: int,
        num_blocks: Sequence[int],
        block_type: Sequence[str],
        down_block_type: Sequence[str],
        block_args: BlockArgs,
        use_fp16: bool = False,
    ) -> None:
        super().__init__(model_channels, latent_channels, num_blocks, block_type, block_args)
        self._join_levels("down_block_type", down_block_type, MlxSparseResBlockS2C3d, block_args)
        self.in_channels = checked_int("in_channels", in_channels)
        self.input_layer = UnquantizedLinear(in_channels, model_channels[0])
        self.to_latent = UnquantizedLinear(model_channels[-1], 2 * latent_channels)
        self._start_weights(use_fp16)

    def __call__(
        self, x: MlxSparseTensor, sample_posterior: bool = False, return_raw: bool = False
    ) -> Any:
        """The posterior's mean, or a draw. `return_raw` adds its mean and log-variance, as arrays.

        The latent is linked to the sites of `x`, so a decoder returns to them.
        """
        check_input("x", x, self.in_channels)
        h = self.input_layer(x).astype(self.dtype)
        for block in self._all_blocks():
            h = block(h)
        h = normalise_and_project(h, self.to_latent).astype(x.dtype)
        mean, logvar = h.feats[:, : self.latent_channels], h.feats[:, self.latent_channels :]
        z = h.replace(mean)
        if sample_posterior:
            z = h.replace(mean + mx.exp(0.5 * logvar) * mx.random.normal(mean.shape, mean.dtype))
        return (z, mean, logvar) if return_raw else z


class MlxSparseUnetVaeDecoder(_Levels):
    """Decodes a latent. Each level but the last doubles the resolution.

    Args:
        out_channels: The result's width.
        model_channels: Each level's width, coarsest first.
        latent_channels: The latent's width.
        num_blocks: Each level's number of blocks.
        block_type: "SparseConvNeXtBlock3d" for each level.
        up_block_type: "SparseResBlockC2S3d" for each level but the last.
        block_args: For each level, keywords for all its blocks.
        use_fp16: Whether the blocks compute in float16.
        pred_subdiv: Whether it chooses each voxel's children, or follows another decoder's choice.
    """

    def __init__(
        self,
        out_channels: int,
        model_channels: Sequence[int],
        latent_channels: int,
        num_blocks: Sequence[int],
        block_type: Sequence[str],
        up_block_type: Sequence[str],
        block_args: BlockArgs,
        use_fp16: bool = False,
        pred_subdiv: bool = True,
    ) -> None:
        super().__init__(model_channels, latent_channels, num_blocks, block_type, block_args)
        block = MlxSparseResBlockC2S3d
        self._join_levels(
            "up_block_type", up_block_type, block, block_args, pred_subdiv=pred_subdiv
        )
        self.out_channels, self.pred_subdiv = checked_int("out_channels", out_channels), pred_subdiv
        self.from_latent = UnquantizedLinear(latent_channels, model_channels[0])
        self.output_layer = UnquantizedLinear(model_channels[-1], out_channels)
        self._start_weights(use_fp16)

    def __call__(
        self,
        x: MlxSparseTensor,
        guide_subs: Sequence[MlxSparseTensor | mx.array] | None = None,
        return_subs: bool = False,
    ) -> Any:
        """The voxels; with `return_subs`, also the children's logits at each level, coarsest first.

        Such logits are another decoder's `guide_subs`. In training mode, a decoder with
        `pred_subdiv` returns the voxels, the true subdivisions and the logits.
        """
        h, true_subs, subs = self._decode(x, guide_subs, return_subs)
        h = h.astype(x.dtype)
        if self.training and self.pred_subdiv:
            return h, true_subs, subs
        return (h, subs) if return_subs else h

    def upsample(self, x: MlxSparseTensor, upsample_times: int) -> mx.array:
        """The (N, 4) coordinates that the decoder reaches after so many levels."""
        self._require_prediction("upsample")
        levels = checked_int("upsample_times", upsample_times, 0, len(self.blocks) - 1)
        return self._climb(x, levels, None)[0].coords

    def _decode(
        self, x: MlxSparseTensor, guide_subs: Sequence[Any] | None, return_subs: bool
    ) -> tuple[MlxSparseTensor, list[Any], list[MlxSparseTensor]]:
        joins = len(self.blocks) - 1
        if return_subs:
            self._require_prediction("return_subs")
        if guide_subs is not None:
            if self.pred_subdiv:
                raise ValueError("guide_subs needs pred_subdiv=False: this decoder has its own.")
            if len(guide_subs) != joins:
                raise ValueError(f"guide_subs must hold {joins} tensors, got {len(guide_subs)}.")
        elif (
            joins and not self.pred_subdiv and isinstance(x, MlxSparseTensor) and not x._sites.link
        ):
            raise ValueError(
                "This decoder does not choose its voxels, and x does not come from an encoder. "
                "Pass as guide_subs what the shape decoder gives with return_subs=True."
            )
        h, true_subs, subs = self._climb(x, joins, guide_subs)
        for block in self.blocks[-1]:
            h = block(h)
        return normalise_and_project(h, self.output_layer), true_subs, subs

    def _climb(
        self, x: MlxSparseTensor, levels: int, guide_subs: Sequence[Any] | None
    ) -> tuple[MlxSparseTensor, list[Any], list[MlxSparseTensor]]:
        """What enters level number `levels`, with the true and predicted subdivisions so far."""
        check_input("x", x, self.latent_channels)
        h, true_subs, subs = self.from_latent(x).astype(self.dtype), [], []
        for level, (*blocks, resample) in enumerate(self.blocks[:levels]):
            for block in blocks:
                h = block(h)
            if self.pred_subdiv:
                true_subs.append(h.get_spatial_cache("subdivision"))
                h, logits = resample(h)
                subs.append(logits)
            else:
                h = resample(h, None if guide_subs is None else guide_subs[level])
        return h, true_subs, subs

    def _require_prediction(self, purpose: str) -> None:
        if not self.pred_subdiv:
            raise ValueError(f"{purpose} needs a decoder with pred_subdiv=True, as the shape's is.")
