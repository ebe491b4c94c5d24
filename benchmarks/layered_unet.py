"""MinkUNet's plan, written once for native, MinkowskiEngine's and torchsparse's layers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

import sparse3d
from benchmarks.spconv_networks import DEEP_BLOCKS, DEEP_WIDTHS
from sparse3d.compat import _minkowski, _torchsparse


class Library(NamedTuple):
    source: str  # For `load_foreign_weights`.
    tensor: Callable[[torch.Tensor, torch.Tensor], Any]  # From (batch, x, y, z) coordinates.
    feats: Callable[[Any], torch.Tensor]
    convolution: Callable[..., nn.Module]  # From both widths, a size and a stride.
    upsampling: Callable[..., nn.Module]
    norm: Callable[[int], nn.Module]
    relu: Callable[[], nn.Module]
    cat: Callable[[list[Any]], Any]
    sequence: Callable[..., nn.Module] = nn.Sequential


class Pointwise(sparse3d.SparseConv3d):
    """A 1x1 layer as a matrix product, as the adapters run it. A map would slow the baseline."""

    def forward(self, x: Any, onto: Any = None) -> Any:
        return x.replace(nn.functional.linear(x.feats, self.weight.flatten(1), self.bias))


def _native_convolution(inputs: int, width: int, size: int, stride: int) -> nn.Module:
    kind = Pointwise if size == 1 else sparse3d.SparseConv3d
    return kind(inputs, width, size, stride, bias=False, site_rule="minkowski")


NATIVE_LAYERS = Library(
    "",
    sparse3d.SparseTensor,
    lambda x: x.feats,
    _native_convolution,
    partial(sparse3d.SparseInverseConv3d, bias=False, site_rule="minkowski"),
    sparse3d.SparseBatchNorm,
    partial(sparse3d.SparseReLU, inplace=True),
    partial(sparse3d.sparse_cat, dim=1),
    sparse3d.SparseSequential,
)
_ME, _TS = _minkowski.PICKLED, _torchsparse.PICKLED
LIBRARIES = {
    "MinkowskiEngine": Library(
        "minkowski",
        _ME["SparseTensor"],
        lambda x: x.F,
        partial(_ME["MinkowskiConvolution"], dimension=3),
        partial(_ME["MinkowskiConvolutionTranspose"], dimension=3),
        _ME["MinkowskiBatchNorm"],
        partial(_ME["MinkowskiReLU"], inplace=True),
        _ME["cat"],
    ),
    "torchsparse 1.4": Library(
        "torchsparse",
        lambda feats, coords: _TS["SparseTensor14"](feats, coords.roll(-1, 1)),
        lambda x: x.F,
        _TS["Conv3d14"],
        partial(_TS["Conv3d14"], transposed=True),
        _TS["BatchNorm"],
        partial(_TS["ReLU"], inplace=True),
        _torchsparse.cat,
    ),
}


# The default mode drops rows at the border, so it would not compute the native network.
_conv_21 = partial(_TS["Conv3d"], config={"kmap_mode": "hashmap"})
LIBRARIES["torchsparse 2.1"] = LIBRARIES["torchsparse 1.4"]._replace(
    tensor=_TS["SparseTensor"], convolution=_conv_21, upsampling=partial(_conv_21, transposed=True)
)


def _normalised(library: Library, layer: nn.Module, width: int, rectifies: bool = True) -> Any:
    return library.sequence(layer, library.norm(width), *[library.relu()] * rectifies)


class _Residual(nn.Module):
    def __init__(self, library: Library, inputs: int, width: int) -> None:
        super().__init__()
        self.first = _normalised(library, library.convolution(inputs, width, 3, 1), width)
        self.second = _normalised(library, library.convolution(width, width, 3, 1), width, False)
        self.skip, self.relu = nn.Identity(), library.relu()
        if inputs != width:
            self.skip = _normalised(library, library.convolution(inputs, width, 1, 1), width, False)

    def forward(self, x: Any) -> Any:
        return self.relu(self.second(self.first(x)) + self.skip(x))


class LayeredUNet(nn.Module):
    """From features and coordinates to a row of scores for each, building its maps every time."""

    def __init__(self, library: Library, widths: Sequence[int] = DEEP_WIDTHS) -> None:
        super().__init__()
        self.library, self.depth, before = library, len(widths) // 2, [widths[0], *widths]
        self.stem = _normalised(library, library.convolution(4, widths[0], 5, 1), widths[0])
        self.entries, self.stages = nn.ModuleList(), nn.ModuleList()
        for stage, (width, blocks) in enumerate(zip(widths, DEEP_BLOCKS, strict=False)):
            is_up = stage >= self.depth
            entry = library.upsampling if is_up else library.convolution
            self.entries.append(_normalised(library, entry(before[stage], width, 2, 2), width))
            first = width + is_up * before[len(widths) - 1 - stage]
            layers = (_Residual(library, width if n else first, width) for n in range(blocks))
            self.stages.append(nn.Sequential(*layers))
        self.head = library.convolution(widths[-1], 20, 1, 1)

    def forward(self, feats: torch.Tensor, coords: torch.Tensor) -> torch.Tensor:
        x, skips = self.stem(self.library.tensor(feats, coords)), []
        for number, (entry, stage) in enumerate(zip(self.entries, self.stages, strict=True)):
            if number < self.depth:
                skips.append(x)
                x = stage(entry(x))
            else:
                x = stage(self.library.cat([entry(x), skips.pop()]))
        return self.library.feats(self.head(x))
