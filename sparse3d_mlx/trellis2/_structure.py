"""The dense decoder that turns the structure's latent into occupancy logits."""

from collections.abc import Iterable, Sequence
from typing import Any

import mlx.core as mx
from mlx import nn

from sparse3d_shared._core.checks import check_choice, checked_int
from sparse3d_shared._core.naming import publish

from .._autograd.feed_forward import fused_silu
from .._convolution import MlxSparseConv3d
from .._norms import MlxSparseGroupNorm, MlxSparseLayerNorm
from .._pointwise import MlxSparseSiLU, on_feats
from .._tensors import MlxSparseTensor
from ._grids import as_grid, check_grid, on_every_site
from ._layers import Model, zeroed

_NORM_GROUPS = 32


class ResBlock3d(nn.Module):
    """The structure decoder's residual block."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = MlxSparseLayerNorm(channels), MlxSparseLayerNorm(channels)
        self.conv1 = MlxSparseConv3d(channels, channels, 3)
        self.conv2 = zeroed(MlxSparseConv3d(channels, channels, 3))

    def __call__(self, x: MlxSparseTensor) -> MlxSparseTensor:
        h = self.conv1(on_feats(self.norm1(x), fused_silu))
        return self.conv2(on_feats(self.norm2(h), fused_silu)) + x


class UpsampleBlock3d(nn.Module):
    """Doubles a full grid: channel 8c + 4x + 2y + z of `conv` is channel c of child (x, y, z)."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv = MlxSparseConv3d(in_channels, 8 * out_channels, 3)

    def __call__(self, x: MlxSparseTensor) -> MlxSparseTensor:
        grid = as_grid(self.conv(x))
        batch_size, *sides, channels = grid.shape
        children = grid.reshape(batch_size, *sides, channels // 8, 2, 2, 2)
        children = children.transpose(0, 1, 5, 2, 6, 3, 7, 4)
        return on_every_site(children.reshape(batch_size, *(2 * n for n in sides), channels // 8))


publish("sparse3d_mlx.inner", {"ResBlock3d": ResBlock3d, "UpsampleBlock3d": UpsampleBlock3d})


class MlxSparseStructureDecoder(Model):
    """Decodes a dense latent, doubling its resolution between levels.

    Its kernels are (out, 3, 3, 3, in), as everywhere in MLX. `mlx_load_model` converts PyTorch's.

    Args:
        out_channels: The result's width.
        latent_channels: The latent's width.
        num_res_blocks: The residual blocks of each level.
        channels: Each level's width, coarsest first.
        num_res_blocks_middle: Further blocks before the first level.
        norm_type: The last norm: "layer", or "group" with 32 groups. The blocks' are layer norms.
        use_fp16: Whether the blocks compute in float16.
    """

    def __init__(
        self,
        out_channels: int,
        latent_channels: int,
        num_res_blocks: int,
        channels: Sequence[int],
        num_res_blocks_middle: int = 2,
        norm_type: str = "layer",
        use_fp16: bool = False,
    ) -> None:
        super().__init__()
        check_choice("norm_type", norm_type, ("layer", "group"))
        checked_int("The length of channels", len(channels))
        self.out_channels, self.latent_channels = out_channels, latent_channels
        self.channels = tuple(channels)
        self.input_layer = MlxSparseConv3d(latent_channels, channels[0], 3)
        middle = checked_int("num_res_blocks_middle", num_res_blocks_middle, 0)
        self.middle_block = [ResBlock3d(channels[0]) for _ in range(middle)]
        self.blocks, count = [], checked_int("num_res_blocks", num_res_blocks, 0)
        for level, width in enumerate(channels):
            if level:
                self.blocks.append(UpsampleBlock3d(channels[level - 1], width))
            self.blocks.extend(ResBlock3d(width) for _ in range(count))
        is_grouped = norm_type == "group"
        norm = MlxSparseGroupNorm(_NORM_GROUPS, width) if is_grouped else MlxSparseLayerNorm(width)
        self.out_layer: list[Any] = [norm, MlxSparseSiLU(), MlxSparseConv3d(width, out_channels, 3)]
        if use_fp16:
            self.convert_to_fp16()

    def __call__(self, x: mx.array) -> mx.array:
        """From (B, latent_channels, X, Y, Z) to logits with `out_channels`, also channels first."""
        check_grid(x, self.latent_channels)
        h = on_every_site(mx.moveaxis(x, 1, -1).astype(self.input_layer.weight.dtype))
        h = self.input_layer(h).astype(self.dtype)
        for block in self._all_blocks():
            h = block(h)
        h = h.astype(self.out_layer[-1].weight.dtype)
        for layer in self.out_layer:
            h = layer(h)
        return mx.moveaxis(as_grid(h), -1, 1).astype(x.dtype)

    def _all_blocks(self) -> Iterable[nn.Module]:
        return [*self.middle_block, *self.blocks]
