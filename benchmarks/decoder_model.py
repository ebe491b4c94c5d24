"""TRELLIS.2's decoder in MLX with seeded weights, and the convolution that its Mac ports use."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import mlx.core as mx
import numpy as np
from mlx import nn

import sparse3d_mlx as sp
from sparse3d_mlx.trellis2 import MlxSparseUnetVaeDecoder

WIDTHS, BLOCKS = (1024, 512, 256, 128, 64), (4, 16, 8, 4)
LATENT_CHANNELS, OUT_CHANNELS = 32, 6
_CHILD_OFFSETS = np.array([(0, n & 1, n >> 1 & 1, n >> 2) for n in range(8)], np.int32)

Convolve = Callable[[sp.MlxSparseTensor, mx.array, mx.array], sp.MlxSparseTensor]


def subdivisions(coords: np.ndarray) -> tuple[np.ndarray, list[mx.array]]:
    """The coarsest sites, and the (N, 8) masks that grow them into `coords`, level by level."""
    coords = coords - coords.min(0)
    grid = tuple((coords.max(0) | 15) + 1)
    levels = [
        np.unique(np.ravel_multi_index(tuple((coords >> np.array([0, n, n, n])).T), grid))
        for n in range(len(BLOCKS), -1, -1)
    ]
    coarsest = sites = np.stack(np.unravel_index(levels[0], grid), 1).astype(np.int32)
    masks = []
    for keys in levels[1:]:
        children = sites[:, None] * np.array([1, 2, 2, 2], np.int32) + _CHILD_OFFSETS
        child_keys = np.ravel_multi_index(tuple(np.moveaxis(children, 2, 0)), grid)
        mask: np.ndarray = np.isin(child_keys, keys)
        masks.append(mx.array(mask))
        sites = children[mask]
    return coarsest, masks


def seeded_decoder(narrowing: int, dtype: mx.Dtype) -> MlxSparseUnetVaeDecoder:
    """The texture decoder. It has the shape decoder's blocks, and can be led to given sites."""
    mx.random.seed(0)
    decoder = MlxSparseUnetVaeDecoder(
        OUT_CHANNELS,
        [width // narrowing for width in WIDTHS],
        LATENT_CHANNELS,
        [*BLOCKS, 0],
        ["SparseConvNeXtBlock3d"] * len(WIDTHS),
        ["SparseResBlockC2S3d"] * len(BLOCKS),
        [{}] * len(WIDTHS),
        pred_subdiv=False,
    )
    for layer in decoder.modules():
        if isinstance(layer, (nn.Linear, sp.MlxSparseConv3d)):  # Some would start as zeros.
            bound = layer.weight[0].size ** -0.5
            layer.apply(nn.init.uniform(-bound, bound))
    decoder.convert_to(dtype)
    for layer in reversed(decoder.modules()):  # One at a time, to bound the memory.
        mx.eval(layer.parameters())
    decoder.eval()
    return decoder


def convolving_by(convolve: Convolve) -> Any:
    """A context in which every convolution layer calls this function."""

    def instead(x: sp.MlxSparseTensor, weight: mx.array, bias: mx.array, *_: Any) -> Any:
        return convolve(x, weight, bias)

    return mock.patch.object(sp.MlxSparseConv3d, "_convolve", staticmethod(instead))


class ScatterAdd:
    """A gather, a matmul and a scatter-add for each tap. Maps are kept by row count."""

    def __init__(self) -> None:
        self._pairs: dict[int, list[tuple[mx.array, mx.array]]] = {}

    def pairs(self, x: sp.MlxSparseTensor) -> list[tuple[mx.array, mx.array]]:
        """The (sources, targets) of each tap."""
        if x.N not in self._pairs:
            cells = np.array(x.coords, np.int64) + 1
            grid = tuple(cells.max(0) + 2)
            keys = np.ravel_multi_index(tuple(cells.T), grid)
            order = np.argsort(keys).astype(np.int32)
            keys, self._pairs[x.N] = keys[order], []
            for dx, dy, dz in np.ndindex(3, 3, 3):
                wanted = keys + ((dx - 1) * grid[2] + dy - 1) * grid[3] + dz - 1
                ranks = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
                found = keys[ranks] == wanted
                self._pairs[x.N].append((mx.array(order[ranks[found]]), mx.array(order[found])))
        return self._pairs[x.N]

    def __call__(
        self, x: sp.MlxSparseTensor, weight: mx.array, bias: mx.array
    ) -> sp.MlxSparseTensor:
        out, by_tap = mx.broadcast_to(bias, (x.N, len(bias))), weight.flatten(1, 3)
        for tap, (sources, targets) in enumerate(self.pairs(x)):
            if sources.size:
                out = out.at[targets].add(x.feats[sources] @ by_tap[:, tap].T)
        return x.replace(out)
