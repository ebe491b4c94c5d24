"""The decoder benchmark's network in PyTorch, on the weights of the MLX one."""

from collections.abc import Callable, Sequence

import mlx.core as mx
import numpy as np
import torch
from mlx.utils import tree_flatten
from torch import nn
from torch.nn.functional import layer_norm, silu

import sparse3d as sp
from sparse3d_mlx import MlxSparseTensor
from sparse3d_mlx.trellis2 import MlxSparseUnetVaeDecoder

from .decoder_model import BLOCKS, LATENT_CHANNELS, OUT_CHANNELS


class _ConvNext(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv, self.norm = sp.SparseConv3d(width, width, 3), sp.SparseLayerNorm32(width, 1e-6)
        layers = nn.Linear(width, 4 * width), nn.SiLU(inplace=True), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(*layers)

    def forward(self, x: sp.SparseTensor) -> sp.SparseTensor:
        return x.replace(self.mlp(self.norm(self.conv(x)).feats) + x.feats)


class _Up(nn.Module):
    def __init__(self, coarse: int, fine: int) -> None:
        super().__init__()
        self.norm1 = sp.SparseLayerNorm32(coarse, 1e-6)
        self.norm2 = sp.SparseLayerNorm32(fine, 1e-6, elementwise_affine=False)
        self.conv1, self.conv2 = (
            sp.SparseConv3d(coarse, 8 * fine, 3),
            sp.SparseConv3d(fine, fine, 3),
        )
        self.to_space, self.repeats = sp.SparseChannel2Spatial(2), 8 * fine // coarse

    def forward(self, x: sp.SparseTensor, mask: torch.Tensor) -> sp.SparseTensor:
        h = self.to_space(self.conv1(x.replace(silu(self.norm1(x).feats))), mask)
        h = self.conv2(h.replace(silu(self.norm2(h).feats)))
        return h.replace(h.feats + self.to_space(x, mask).feats.repeat_interleave(self.repeats, 1))


class _Decoder(nn.Module):
    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.from_latent = sp.SparseLinear(LATENT_CHANNELS, widths[0])
        self.blocks = nn.ModuleList(
            nn.ModuleList([*(_ConvNext(coarse) for _ in range(count)), _Up(coarse, fine)])
            for coarse, fine, count in zip(widths[:-1], widths[1:], BLOCKS, strict=True)
        )
        self.output_layer = nn.Linear(widths[-1], OUT_CHANNELS)

    def forward(
        self, x: sp.SparseTensor, masks: Sequence[torch.Tensor], dtype: torch.dtype
    ) -> torch.Tensor:
        x = self.from_latent(x).to(dtype)
        for level, mask in zip(self.blocks, masks, strict=True):
            *blocks, up = level.children()
            for block in blocks:
                x = block(x)
            x = up(x, mask)
        return self.output_layer(layer_norm(x.feats.float(), x.feats.shape[1:]))


def decoding_in_pytorch(
    decoder: MlxSparseUnetVaeDecoder, x: MlxSparseTensor, masks: Sequence[mx.array]
) -> Callable[[], torch.Tensor]:
    """A function that decodes `x` from fresh sites."""
    with torch.device("meta"):
        twin = _Decoder(decoder.model_channels).eval()
    state = {key: _shared(array) for key, array in dict(tree_flatten(decoder.parameters())).items()}
    twin.load_state_dict(state, assign=True)
    feats, coords, *kept = map(_shared, (x.feats, x.coords, *masks))
    dtype = state["blocks.0.0.conv.weight"].dtype
    return torch.no_grad()(lambda: twin(sp.SparseTensor(feats, coords), kept, dtype))


def _shared(array: mx.array) -> torch.Tensor:
    if array.dtype == mx.bfloat16:  # NumPy lacks it.
        return _shared(array.view(mx.int16)).view(torch.bfloat16)
    return torch.from_numpy(np.asarray(array))
