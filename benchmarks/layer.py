"""One 3x3x3 submanifold layer with random operands, in each way that the benchmarks run it."""

import functools
from collections.abc import Callable

import numpy as np
import torch

import sparse3d
from benchmarks import plain
from benchmarks.measure import check


class Layer:
    def __init__(self, coords: np.ndarray, channels: int, dtype: torch.dtype = torch.float32):
        self.coords, self.channels = torch.from_numpy(coords), channels
        self.feats = torch.randn(len(coords), channels, dtype=dtype)
        self.weight = (torch.randn(channels, 3, 3, 3, channels) / channels**0.5).to(dtype)
        self._x = sparse3d.SparseTensor(self.feats, self.coords)

    @functools.cached_property
    def pairs(self) -> plain.Pairs:
        return plain.submanifold_pairs(self.coords, 3)

    @property
    def operations(self) -> int:
        """The floating-point operations of one product, counting only neighbours that exist."""
        return 2 * sum(len(targets) for _, targets in self.pairs) * self.channels**2

    def forward(self) -> torch.Tensor:
        return self._ours(self.feats, self.weight)

    def forward_with_map(self) -> torch.Tensor:
        x = sparse3d.SparseTensor(self.feats, self.coords)
        return sparse3d.sparse_conv3d(x, self.weight).feats

    def plain_forward(self) -> torch.Tensor:
        return self._plain(self.feats, self.weight)

    def step(self) -> list[torch.Tensor]:
        """The output and both gradients."""
        return self._step(self._ours)

    def plain_step(self) -> list[torch.Tensor]:
        return self._step(self._plain)

    def checked_step(self, name: str, tolerance: float = 1e-4) -> list[torch.Tensor]:
        """Plain PyTorch's output and gradients, once ours are found to agree."""
        expected, parts = self.plain_step(), ("output", "input gradient", "weight gradient")
        for part, actual, wanted in zip(parts, self.step(), expected, strict=True):
            where = f"the {part} on {name} at {self.channels} channels"
            check(where, actual.float(), wanted.float(), tolerance)
        return expected

    @functools.cached_property
    def _grad(self) -> torch.Tensor:
        return torch.randn_like(self.feats)

    def _ours(self, feats: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return sparse3d.sparse_conv3d(self._x.replace(feats), weight).feats

    def _plain(self, feats: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return plain.convolve(feats.float(), weight.float(), self.pairs, len(feats))

    def _step(self, layer: Callable[..., torch.Tensor]) -> list[torch.Tensor]:
        leaves = self.feats.detach().requires_grad_(), self.weight.detach().requires_grad_()
        out = layer(*leaves)
        return [out.detach(), *torch.autograd.grad(out, leaves, self._grad.to(out.dtype))]
