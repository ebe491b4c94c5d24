"""What users would run without sparse3d. None of it uses the library."""

import itertools
from typing import Any

import numpy as np
import torch


class PlainConvolution:
    """A 3x3x3 submanifold layer as `index_select`, matmul and `index_add_` for each tap."""

    def __init__(self, coords: np.ndarray) -> None:
        cells = coords.astype(np.int64) - coords.min(0) + 1
        grid = tuple(cells.max(0) + 2)
        keys = np.ravel_multi_index(tuple(cells.T), grid)
        order = np.argsort(keys)
        self.pairs = []
        for offset in itertools.product((0,), *[(-1, 0, 1)] * 3):
            wanted = np.ravel_multi_index(tuple((cells + offset).T), grid)
            rows = order[np.searchsorted(keys[order], wanted).clip(max=len(keys) - 1)]
            targets = np.flatnonzero(keys[rows] == wanted)
            self.pairs.append((torch.from_numpy(rows[targets]), torch.from_numpy(targets)))
        self.pair_count = sum(len(targets) for _, targets in self.pairs)

    def forward(self, feats: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        out = feats.new_zeros(len(feats), len(weight))
        for (sources, targets), matrix in zip(
            self.pairs, weight.flatten(1, 3).unbind(1), strict=True
        ):
            out.index_add_(0, targets, feats.index_select(0, sources) @ matrix.T)
        return out


class Spconv:
    """spconv's submanifold layer on the same sites."""

    def __init__(self, coords: np.ndarray) -> None:
        import spconv.pytorch

        self._api = spconv.pytorch
        self._indices = torch.from_numpy(coords - coords.min(0))
        self._batch_size, *self._shape = (self._indices.amax(0) + 1).tolist()

    def build_map(self) -> Any:
        ones, native = [1, 1, 1], self._api.ConvAlgo.Native
        return self._api.ops.get_indice_pairs(
            self._indices,
            self._batch_size,
            self._shape,
            native,
            [3] * 3,
            ones,
            ones,
            ones,
            [0] * 3,
            True,
        )

    def cached_forward(self, feats: torch.Tensor, weight: torch.Tensor) -> Any:
        layer = self._api.SubMConv3d(feats.shape[1], len(weight), 3, bias=False, indice_key="map")
        layer.requires_grad_(False).weight.copy_(weight)
        x = self._api.SparseConvTensor(feats, self._indices, self._shape, self._batch_size)
        x = layer(x).replace_feature(feats)
        return lambda: layer(x).features
