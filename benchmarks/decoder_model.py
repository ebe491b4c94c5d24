"""A decoder shaped like TRELLIS.2's, in MLX, and the convolution that its Mac ports use."""

from collections.abc import Callable

import mlx.core as mx
import numpy as np
from mlx import nn

import sparse3d_mlx as sp

WIDTHS, BLOCKS = (1024, 512, 256, 128, 64), (4, 16, 8, 4)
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


class Decoder(nn.Module):
    """At each level, ConvNeXt-style blocks and then a residual channel-to-spatial block."""

    def __init__(self, narrowing: int) -> None:
        super().__init__()
        self.widths = [width // narrowing for width in WIDTHS]
        self.blocks = [
            [_ConvNext(width) for _ in range(count)]
            for width, count in zip(self.widths, BLOCKS, strict=False)
        ]
        self.ups = [_Up(width) for width in self.widths[:-1]]

    def __call__(
        self, x: sp.MlxSparseTensor, masks: list[mx.array], convolve: Convolve
    ) -> sp.MlxSparseTensor:
        for blocks, up, mask in zip(self.blocks, self.ups, masks, strict=True):
            for block in blocks:
                x = block(x, convolve)
            x = up(x, mask, convolve)
        return x


class _ConvNext(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = sp.MlxSparseConv3d(width, width, 3)
        self.rest = nn.Sequential(
            sp.MlxSparseLayerNorm(width),
            sp.MlxSparseLinear(width, 4 * width),
            sp.MlxSparseSiLU(),
            sp.MlxSparseLinear(4 * width, width),
        )

    def __call__(self, x: sp.MlxSparseTensor, convolve: Convolve) -> sp.MlxSparseTensor:
        return x + self.rest(convolve(x, self.conv["weight"], self.conv["bias"]))


class _Up(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.before = nn.Sequential(sp.MlxSparseLayerNorm(width), sp.MlxSparseSiLU())
        self.coarse = sp.MlxSparseConv3d(width, 8 * (width // 2), 3)
        self.to_space = sp.MlxSparseChannel2Spatial(2)
        self.between = nn.Sequential(sp.MlxSparseLayerNorm(width // 2), sp.MlxSparseSiLU())
        self.fine = sp.MlxSparseConv3d(width // 2, width // 2, 3)

    def __call__(
        self, x: sp.MlxSparseTensor, mask: mx.array, convolve: Convolve
    ) -> sp.MlxSparseTensor:
        y = convolve(self.before(x), self.coarse["weight"], self.coarse["bias"])
        y = self.between(self.to_space(y, mask))
        y = convolve(y, self.fine["weight"], self.fine["bias"])
        return y + mx.repeat(self.to_space(x, mask).feats, 4, axis=1)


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
