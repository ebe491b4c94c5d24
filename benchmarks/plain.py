"""What users would write in plain PyTorch: `index_select`, matmul and `index_add_` for each tap.

The classes have as much of spconv's interface as the U-Net needs. None of this uses the library.
"""

import dataclasses
import itertools
from typing import Any

import torch
from torch import nn

# For each tap, the source rows and the target rows that it joins.
Pairs = list[tuple[torch.Tensor, torch.Tensor]]


def submanifold_pairs(coords: torch.Tensor, kernel: int) -> Pairs:
    reach = kernel // 2
    keys, pitches = _keys(coords, reach)
    ascending, order = keys.sort()
    pairs = []
    for offset in itertools.product(range(-reach, reach + 1), repeat=3):
        wanted = ascending + pitches[1:] @ torch.tensor(offset)
        ranks = torch.searchsorted(ascending, wanted).clamp_(max=len(keys) - 1)
        found = (ascending[ranks] == wanted).nonzero()[:, 0]
        pairs.append((order[ranks[found]], order[found]))
    return pairs


def halving_pairs(coords: torch.Tensor) -> tuple[torch.Tensor, Pairs]:
    """The output sites and the pairs of a layer with kernel 2 and stride 2."""
    halved = coords // torch.tensor([1, 2, 2, 2], dtype=coords.dtype)
    keys, parents = _keys(halved, 0)[0].unique(return_inverse=True)
    sites = halved.new_empty(len(keys), 4).index_copy_(0, parents, halved)
    taps = (coords[:, 1:] % 2 * torch.tensor([4, 2, 1])).sum(1)
    children = [(taps == tap).nonzero()[:, 0] for tap in range(8)]
    return sites, [(rows, parents[rows]) for rows in children]


def _keys(coords: torch.Tensor, margin: int) -> tuple[torch.Tensor, torch.Tensor]:
    cells = coords.long() - coords.amin(0) + margin
    _, x, y, z = (cells.amax(0) + 1 + margin).tolist()
    pitches = torch.tensor([x * y * z, y * z, z, 1])
    return (cells * pitches).sum(1), pitches


def convolve(feats: torch.Tensor, weight: torch.Tensor, pairs: Pairs, rows: int) -> torch.Tensor:
    out = feats.new_zeros(rows, len(weight))
    for (sources, targets), matrix in zip(pairs, weight.flatten(1, 3).unbind(1), strict=True):
        out.index_add_(0, targets, feats.index_select(0, sources) @ matrix.T)
    return out


@dataclasses.dataclass
class SparseConvTensor:
    features: torch.Tensor
    indices: torch.Tensor
    spatial_shape: list[int]
    batch_size: int
    maps: dict[Any, Any] = dataclasses.field(default_factory=dict)  # By `indice_key`.

    def replace_feature(self, features: torch.Tensor) -> "SparseConvTensor":
        return dataclasses.replace(self, features=features)


class _Layer(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, kernel: int, *_: int, bias: bool = True, **options: Any
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(outputs, kernel, kernel, kernel, inputs))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None
        self.key = options.get("indice_key")

    def _onto(self, indices: torch.Tensor, x: SparseConvTensor, pairs: Pairs) -> SparseConvTensor:
        features = convolve(x.features, self.weight, pairs, len(indices))
        features = features if self.bias is None else features + self.bias
        return dataclasses.replace(x, features=features, indices=indices)


class SubMConv3d(_Layer):
    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        outputs, kernel, *_ = self.weight.shape
        if kernel == 1:  # spconv reads this weight as (C_in, C_out).
            matrix = self.weight.reshape(-1, outputs).T
            return x.replace_feature(nn.functional.linear(x.features, matrix, self.bias))
        if self.key not in x.maps:
            x.maps[self.key] = submanifold_pairs(x.indices, kernel)
        return self._onto(x.indices, x, x.maps[self.key])


class SparseConv3d(_Layer):
    """Kernel 2 and stride 2 only."""

    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        sites, pairs = halving_pairs(x.indices)
        x.maps[self.key] = x.indices, [pair[::-1] for pair in pairs]
        return self._onto(sites, x, pairs)


class SparseInverseConv3d(_Layer):
    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        sites, pairs = x.maps[self.key]
        return self._onto(sites, x, pairs)


class SparseSequential(nn.Sequential):
    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        for module in self:
            x = module(x) if isinstance(module, _Layer) else x.replace_feature(module(x.features))
        return x


Identity = nn.Identity
