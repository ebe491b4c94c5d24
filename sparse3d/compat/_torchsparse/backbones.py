"""The networks of `torchsparse.backbones`, under the same state keys."""

import importlib
import itertools
from collections.abc import Sequence
from typing import Any

from torch import nn

from .layers import BatchNorm, ReLU
from .sizes import make_ntuple
from .tensors import cat


def _normalised(inputs: int, width: int, kernel_size: Any, **options: Any) -> list[nn.Module]:
    """A convolution of the installed version, and its norm."""
    kind = importlib.import_module("torchsparse.nn").Conv3d
    return [kind(inputs, width, kernel_size, **options), BatchNorm(width)]


class _Block(nn.Sequential):
    _is_transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        dilation: int = 1,
    ) -> None:
        options = {"stride": stride, "dilation": dilation, "transposed": self._is_transposed}
        super().__init__(
            *_normalised(in_channels, out_channels, kernel_size, **options), ReLU(True)
        )


class SparseConvBlock(_Block):
    pass


class SparseConvTransposeBlock(_Block):
    _is_transposed = True


class SparseResBlock(nn.Module):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        dilation: int = 1,
    ) -> None:
        super().__init__()
        first = SparseConvBlock(in_channels, out_channels, kernel_size, stride, dilation)
        second = _normalised(out_channels, out_channels, kernel_size, dilation=dilation)
        self.main = nn.Sequential(*first, *second)
        self.shortcut: nn.Module = nn.Identity()
        if in_channels != out_channels or max(make_ntuple(stride, 3)) > 1:
            self.shortcut = nn.Sequential(*_normalised(in_channels, out_channels, 1, stride=stride))
        self.relu = ReLU(True)

    def forward(self, x: Any) -> Any:
        return self.relu(self.main(x) + self.shortcut(x))


class SparseResNet(nn.ModuleList):
    """Returns every stage's output. A stage is (blocks, channels, kernel size, stride)."""

    def __init__(
        self, blocks: Sequence[Any], *, in_channels: int = 4, width_multiplier: float = 1.0
    ) -> None:
        super().__init__()
        self.blocks, self.in_channels, self.width_multiplier = blocks, in_channels, width_multiplier
        for depth, channels, kernel_size, stride in blocks:
            width = int(channels * width_multiplier)
            entry = SparseConvBlock(in_channels, width, kernel_size, stride)
            rest = (SparseResBlock(width, width, kernel_size) for _ in range(depth - 1))
            self.append(nn.Sequential(entry, *rest))
            in_channels = width

    def forward(self, x: Any) -> list[Any]:
        return [x := stage(x) for stage in self]


class SparseResNet21D(SparseResNet):
    def __init__(self, **options: Any) -> None:
        halving = [(3, width, 3, 2) for width in (32, 64, 128)]
        super().__init__([(3, 16, 3, 1), *halving, (1, 128, (1, 3, 1), (1, 2, 1))], **options)


def _two_blocks(inputs: int, width: int) -> list[nn.Module]:
    return [SparseResBlock(inputs, width, 3), SparseResBlock(width, width, 3)]


class SparseResUNet(nn.Module):
    """Returns the output of the stem, of every encoder, and then of every decoder."""

    def __init__(
        self,
        stem_channels: int,
        encoder_channels: list[int],
        decoder_channels: list[int],
        *,
        in_channels: int = 4,
        width_multiplier: float = 1.0,
    ) -> None:
        super().__init__()
        self.stem_channels, self.in_channels = stem_channels, in_channels
        self.encoder_channels, self.decoder_channels = encoder_channels, decoder_channels
        self.width_multiplier = width_multiplier
        down = [int(width_multiplier * n) for n in (stem_channels, *encoder_channels)]
        up = [down[-1], *(int(width_multiplier * n) for n in decoder_channels)]
        stem = SparseConvBlock(in_channels, down[0], 3), SparseConvBlock(down[0], down[0], 3)
        self.stem = nn.Sequential(*itertools.chain(*stem))
        self.encoders = nn.ModuleList(
            nn.Sequential(SparseConvBlock(fine, fine, 2, 2), *_two_blocks(fine, coarse))
            for fine, coarse in itertools.pairwise(down)
        )
        self.decoders: Any = nn.ModuleList()
        for (coarse, fine), skip in zip(itertools.pairwise(up), down[-2::-1], strict=True):
            upsample = SparseConvTransposeBlock(coarse, fine, 2, 2)
            fuse = nn.Sequential(*_two_blocks(fine + skip, fine))
            self.decoders.append(nn.ModuleDict({"upsample": upsample, "fuse": fuse}))

    def forward(self, x: Any) -> list[Any]:
        levels = [self.stem(x)]
        for encoder in self.encoders:
            levels.append(encoder(levels[-1]))
        for decoder, skip in zip(self.decoders, levels[-2::-1], strict=True):
            levels.append(decoder["fuse"](cat([decoder["upsample"](levels[-1]), skip])))
        return levels


class SparseResUNet42(SparseResUNet):
    def __init__(self, **options: Any) -> None:
        super().__init__(32, [32, 64, 128, 256], [256, 128, 96, 96], **options)
