"""spconv's submanifold layer, to race against."""

import importlib.util
from typing import Any

import numpy as np
import torch

HAS_SPCONV = importlib.util.find_spec("spconv") is not None


class Spconv:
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

    def forward(self, feats: torch.Tensor, weight: torch.Tensor, cached: bool) -> Any:
        """A function that runs the layer, and builds its map too unless that is `cached`."""
        layer = self._api.SubMConv3d(feats.shape[1], len(weight), 3, bias=False, indice_key="map")
        layer.requires_grad_(False).weight.copy_(weight)

        def fresh() -> Any:
            return self._api.SparseConvTensor(feats, self._indices, self._shape, self._batch_size)

        x = layer(fresh()).replace_feature(feats)
        return lambda: layer(x if cached else fresh()).features
