"""The measured steps, in sparse3d and in spconv-triton, on the same operands."""

import importlib
from typing import Any

import numpy as np
import torch

import sparse3d

PEER = "spconv_triton"


class Operands:
    def __init__(self, coords: np.ndarray, channels: int, device: str) -> None:
        torch.manual_seed(0)
        self.channels = channels
        self.coords = torch.from_numpy(np.ascontiguousarray(coords - coords.min(0))).to(device)
        self.batch_size, *self.extent = (self.coords.amax(0) + 1).tolist()
        half: dict[str, Any] = {"dtype": torch.float16, "device": device}
        self.feats, self.grad = (torch.randn(len(coords), channels, **half) for _ in range(2))
        shape = channels, 3, 3, 3, channels
        self.weights = [torch.randn(shape, **half) / (27 * channels) ** 0.5 for _ in range(4)]


class Ours:
    name = "sparse3d"

    def __init__(self, operands: Operands) -> None:
        self.operands = operands
        self.layers = [layer.to(operands.feats) for layer in self._layers(operands.channels)]
        for layer, weight in zip(self.layers, operands.weights, strict=True):
            layer.weight.data.copy_(weight)
        for layer in self.layers[2:]:  # The first two are for training.
            layer.eval()
        self._mapped: Any = None

    def train(self) -> tuple[torch.Tensor, ...]:
        """A new map, then forward and backward through two submanifold layers."""
        first, second = self.layers[:2]
        feats = self.operands.feats.detach().requires_grad_()
        out = self._feats(second(first(self._tensor(feats))))
        return torch.autograd.grad(out, [feats, first.weight, second.weight], self.operands.grad)

    @torch.no_grad()
    def forward(self) -> tuple[torch.Tensor, ...]:
        """One submanifold layer, its map cached."""
        if self._mapped is None:
            y = self.layers[2](self._tensor(self.operands.feats))
            self._mapped = self._replaced(y, self.operands.feats)
        return (self._feats(self.layers[2](self._mapped)),)

    @torch.no_grad()
    def strided(self) -> tuple[torch.Tensor, ...]:
        """New output sites and map for kernel 3 and stride 2, then the forward pass."""
        return (self._feats(self.layers[3](self._tensor(self.operands.feats))),)

    def _layers(self, channels: int) -> list[Any]:
        return [sparse3d.SparseConv3d(channels, channels, 3, s, bias=False) for s in (1, 1, 1, 2)]

    def _tensor(self, feats: torch.Tensor) -> Any:
        given = self.operands
        shape = torch.Size([given.batch_size, given.channels])
        return sparse3d.SparseTensor(feats, given.coords, shape, spatial_shape=given.extent)

    def _feats(self, x: Any) -> torch.Tensor:
        return x.feats

    def _replaced(self, x: Any, feats: torch.Tensor) -> Any:
        return x.replace(feats)


class Peer(Ours):
    name = "spconv-triton"

    def _layers(self, channels: int) -> list[Any]:
        self._api = api = importlib.import_module(f"{PEER}.pytorch")
        same = [api.SubMConv3d(channels, channels, 3, bias=False, indice_key="a") for _ in range(3)]
        return [*same, api.SparseConv3d(channels, channels, 3, 2, 1, bias=False)]

    def _tensor(self, feats: torch.Tensor) -> Any:
        given = self.operands
        return self._api.SparseConvTensor(feats, given.coords, given.extent, given.batch_size)

    def _feats(self, x: Any) -> torch.Tensor:
        return x.features

    def _replaced(self, x: Any, feats: torch.Tensor) -> Any:
        return x.replace_feature(feats)
