"""Networks written against spconv's interface. Each takes `spconv.pytorch` or its adapter."""

import copy
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

UNET_WIDTHS = (32, 64, 128, 256)
DEEP_WIDTHS, DEEP_BLOCKS = (32, 64, 128, 256, 256, 128, 96, 96), (2, 3, 4, 6, 2, 2, 2, 2)
DETECTOR_WIDTHS = (16, 32, 64, 128)


def _with_norm(spconv: Any, convolution: nn.Module, width: int) -> nn.Module:
    return spconv.SparseSequential(convolution, nn.BatchNorm1d(width, eps=1e-3), nn.ReLU())


class _Residual(nn.Module):
    def __init__(self, spconv: Any, inputs: int, width: int, key: Any) -> None:
        super().__init__()
        convolution = functools.partial(spconv.SubMConv3d, bias=False, indice_key=key)
        self.first = _with_norm(spconv, convolution(inputs, width, 3, padding=1), width)
        self.second = spconv.SparseSequential(convolution(width, width, 3), nn.BatchNorm1d(width))
        self.skip = spconv.Identity() if inputs == width else convolution(inputs, width, 1)

    def forward(self, x: Any) -> Any:
        out = self.second(self.first(x))
        return out.replace_feature(torch.relu(out.features + self.skip(x).features))


class UNet(nn.Module):
    """Residual segmentation: a 5x5x5 stem, kernel-2 stride-2 stages, and inverse layers back."""

    def __init__(
        self, spconv: Any, inputs: int = 4, classes: int = 20, widths: Sequence[int] = UNET_WIDTHS
    ) -> None:
        super().__init__()
        stem = spconv.SubMConv3d(inputs, widths[0], 5, padding=1, bias=False, indice_key="stem")
        self.stem = _with_norm(spconv, stem, widths[0])
        self.encoders = nn.ModuleList(
            _Residual(spconv, width, width, level) for level, width in enumerate(widths)
        )
        self.downs, self.ups, self.decoders = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for level, (fine, coarse) in enumerate(itertools.pairwise(widths)):
            options = {"bias": False, "indice_key": f"down{level}"}
            down = spconv.SparseConv3d(fine, coarse, 2, 2, **options)
            up = spconv.SparseInverseConv3d(coarse, fine, 2, **options)
            self.downs.append(_with_norm(spconv, down, coarse))
            self.ups.append(_with_norm(spconv, up, fine))
            self.decoders.append(_Residual(spconv, 2 * fine, fine, level))
        self.head = spconv.SubMConv3d(widths[0], classes, 1)

    def forward(self, x: Any) -> Any:
        x, skips = self.encoders[0](self.stem(x)), []
        for level, down in enumerate(self.downs):
            skips.append(x)
            x = self.encoders[level + 1](down(x))
        for level in reversed(range(len(skips))):
            x = self.ups[level](x)
            joined = torch.cat([x.features, skips.pop().features], 1)
            x = self.decoders[level](x.replace_feature(joined))
        return self.head(x)


class _ByHand(nn.Module):
    """A residual block as published models write it, with each norm and sum applied by hand."""

    def __init__(self, spconv: Any, inputs: int, width: int, key: Any) -> None:
        super().__init__()
        convolution = functools.partial(spconv.SubMConv3d, bias=False, indice_key=key)
        self.first, self.second = convolution(inputs, width, 3), convolution(width, width, 3)
        self.first_norm, self.second_norm = nn.BatchNorm1d(width), nn.BatchNorm1d(width)
        self.relu = nn.ReLU()
        skip = [] if inputs == width else [convolution(inputs, width, 1), nn.BatchNorm1d(width)]
        self.skip = spconv.SparseSequential(*skip)

    def forward(self, x: Any) -> Any:
        y = self.first(x)
        y = self.second(y.replace_feature(self.relu(self.first_norm(y.features))))
        y = y.replace_feature(self.second_norm(y.features))
        return y.replace_feature(self.relu(y.features + self.skip(x).features))


class DeepUNet(nn.Module):
    """A U-Net of the size published for indoor scans: 23 residual blocks in eight stages."""

    def __init__(
        self, spconv: Any, inputs: int = 4, classes: int = 20, widths: Sequence[int] = DEEP_WIDTHS
    ) -> None:
        super().__init__()
        stem = spconv.SubMConv3d(inputs, widths[0], 5, padding=1, bias=False, indice_key="stem")
        self.stem, self.depth = _with_norm(spconv, stem, widths[0]), len(widths) // 2
        self.entries, self.stages = nn.ModuleList(), nn.ModuleList()
        before = [widths[0], *widths]
        for stage, (width, blocks) in enumerate(zip(widths, DEEP_BLOCKS, strict=False)):
            fine = min(stage, len(widths) - 1 - stage)
            options = {"bias": False, "indice_key": f"down{fine}"}
            if stage < self.depth:
                entry = spconv.SparseConv3d(before[stage], width, 2, 2, **options)
                level, first = fine + 1, width
            else:
                entry = spconv.SparseInverseConv3d(before[stage], width, 2, **options)
                level, first = fine, width + before[fine]
            self.entries.append(_with_norm(spconv, entry, width))
            layers = (_ByHand(spconv, width if n else first, width, level) for n in range(blocks))
            self.stages.append(nn.Sequential(*layers))
        self.head = spconv.SubMConv3d(widths[-1], classes, 1)

    def forward(self, x: Any) -> Any:
        x, skips = self.stem(x), []
        for number, (entry, stage) in enumerate(zip(self.entries, self.stages, strict=True)):
            if number < self.depth:
                skips.append(x)
                x = entry(x)
            else:
                x = entry(x)
                x = x.replace_feature(torch.cat((x.features, skips.pop().features), 1))
            x = stage(x)
        return self.head(x)


class Detector(nn.Module):
    """A detector's backbone: kernel-3 stride-2 stages, then a squeeze of the first axis."""

    def __init__(
        self, spconv: Any, inputs: int = 4, widths: Sequence[int] = DETECTOR_WIDTHS
    ) -> None:
        super().__init__()
        layers = []
        for level, (before, width) in enumerate(itertools.pairwise([inputs, *widths])):
            plain = functools.partial(spconv.SubMConv3d, bias=False, indice_key=f"subm{level}")
            strided = functools.partial(spconv.SparseConv3d, stride=2, padding=1, bias=False)
            entry = (strided if level else plain)(before, width, 3)
            for layer in (entry, plain(width, width, 3), plain(width, width, 3)):
                layers.append(_with_norm(spconv, layer, width))
        squeeze = spconv.SparseConv3d(width, width, (3, 1, 1), (2, 1, 1), (1, 0, 0), bias=False)
        self.layers = spconv.SparseSequential(*layers, _with_norm(spconv, squeeze, width))

    def forward(self, x: Any) -> Any:
        return self.layers(x)


class Scene:
    """Random features on (batch, x, y, z) sites, in a grid that every stage divides evenly."""

    def __init__(self, coords: np.ndarray, channels: int = 4, height_first: bool = False) -> None:
        coords = (coords - coords.min(0))[:, [0, 3, 2, 1] if height_first else [0, 1, 2, 3]]
        self.indices = torch.from_numpy(np.ascontiguousarray(coords, np.int32))
        self.features = torch.randn(len(coords), channels)
        self.batch_size = int(coords[:, 0].max()) + 1
        self.shape = ((coords[:, 1:].max(0) // 32 + 1) * 32).tolist()

    def tensor(self, spconv: Any) -> Any:
        """A tensor with indices of its own, so that no map outlives a pass."""
        indices = self.indices.clone()
        return spconv.SparseConvTensor(self.features, indices, self.shape, self.batch_size)


def calibrate(network: nn.Module, x: Any) -> None:
    """Set the norms' statistics from one batch, so that values keep their size in eval mode."""
    for module in network.modules():
        if isinstance(module, nn.BatchNorm1d):
            module.momentum = 1.0
    with torch.no_grad():
        network.train()(x)
    network.eval()


@torch.no_grad()
def count_operations(network: nn.Module, x: Any) -> int:
    """The floating-point operations of the adapter's convolutions, over the pairs that exist."""
    counts = []

    def count(layer: Any, inputs: tuple[Any]) -> None:
        twin, ones = copy.copy(layer), torch.ones(len(inputs[0].features), 1)
        twin._parameters = {"weight": torch.ones(1, *layer.kernel_size, 1), "bias": None}
        twin.in_channels = twin.out_channels = 1
        pairs = twin.forward(inputs[0].replace_feature(ones)).features.double().sum()
        counts.append(2 * int(pairs) * layer.in_channels * layer.out_channels)

    layers = [module for module in network.modules() if hasattr(module, "kernel_size")]
    hooks = [layer.register_forward_pre_hook(count) for layer in layers]
    network(x)
    for hook in hooks:
        hook.remove()
    return sum(counts)


def sorted_rows(indices: torch.Tensor, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    order = torch.from_numpy(np.lexsort(indices.numpy().T[::-1]))
    return indices[order], features[order]
