"""The U-Net. A front end mixes it with its module class and gives it parts."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Generic

from .._core.checks import MAX_AXES, checked_int
from .._tensors.sparse import Self as Sparse
from .layer import SparseLayer
from .parts import Parts
from .rectified import normalise_and_rectify


# FSDP cannot swap the class of a module whose first base is `Generic`.
class UNetBase(SparseLayer, Generic[Sparse]):
    """A residual U-Net with batch norm, whose output lies on its input's sites.

    A stem leads to the first width. Each further level is entered by a kernel-2, stride-2
    convolution and left by its inverse, whose result is joined to the features from the way down.
    A last kernel-1 convolution, `head`, gives raw scores. No border voxel is dropped.

    Args:
        in_channels: C_in.
        out_channels: C_out.
        widths: The channels of each level, finest first. Their number is the depth.
        blocks: Residual blocks of two kernel-3 convolutions, per level and direction.
        stem_kernel_size: The first convolution's: an int, or one for each axis.
        axes: The number of spatial axes, from 1 to 4.
        kernel_shape: "box" or "cross", for the stem and the blocks.
    """

    _parts: ClassVar[Parts]
    axes, kernel_shape = 3, "box"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        widths: Sequence[int] = (32, 64, 128, 256),
        blocks: int = 1,
        stem_kernel_size: int | Sequence[int] = 3,
        *,
        axes: int = 3,
        kernel_shape: str = "box",
    ) -> None:
        super().__init__()
        if not hasattr(widths, "__len__") or len(widths) == 0:
            raise ValueError(f"widths must list the channels of each level, got {widths!r}.")
        widths = [checked_int("Each of widths", width) for width in widths]
        self.in_channels, self.out_channels = in_channels, out_channels
        self.widths, self.blocks = tuple(widths), checked_int("blocks", blocks)
        self.axes, self.kernel_shape = checked_int("axes", axes, 1, MAX_AXES), kernel_shape
        parts, steps = self._parts, list(itertools.pairwise(widths))
        conv, inverse = parts.convs[self.axes], parts.inverse_convs[self.axes]
        self.stem = self._normed(conv, in_channels, widths[0], stem_kernel_size)
        self.encoders = parts.chain([self._stage(width, width) for width in widths])
        self.downs = parts.chain([self._normed(conv, a, b, 2, 2) for a, b in steps])
        self.ups = parts.chain([self._normed(inverse, b, a, 2, 2) for a, b in steps])
        self.decoders = parts.chain([self._stage(2 * width, width) for width in widths[:-1]])
        self.head = conv(widths[0], out_channels, 1)
        self.relu = parts.relu(inplace=True)

    def forward(self, x: Sparse) -> Sparse:
        x, skips = self._run_stage(self.encoders[0], self._activated(self.stem, x)), []
        for level, down in enumerate(self.downs, start=1):
            skips.append(x)
            x = self._run_stage(self.encoders[level], self._activated(down, x))
        for level in reversed(range(len(skips))):
            joined = type(x)._cat([skips.pop(), self._activated(self.ups[level], x)], 1)
            x = self._run_stage(self.decoders[level], joined)
        return self.head(x)

    def _normed(self, conv: Any, inputs: int, outputs: int, kernel: Any, stride: int = 1) -> Any:
        unit = self._parts.group()
        # At kernel 2 and stride 2 the rules differ only in that this one keeps an odd border.
        options = {"kernel_shape": self.kernel_shape} if stride == 1 else {"site_rule": "minkowski"}
        unit.conv = conv(inputs, outputs, kernel, stride, bias=False, **options)
        unit.norm = self._parts.batch_norm(outputs)
        return unit

    def _stage(self, inputs: int, outputs: int) -> Any:
        parts, conv, blocks = self._parts, self._parts.convs[self.axes], []
        for width in [inputs] + [outputs] * (self.blocks - 1):
            block = parts.group()
            block.first = self._normed(conv, width, outputs, 3)
            block.second = self._normed(conv, outputs, outputs, 3)
            block.shortcut = None if width == outputs else self._normed(conv, width, outputs, 1)
            blocks.append(block)
        return parts.chain(blocks)

    def _run_stage(self, blocks: Iterable[Any], x: Any) -> Any:
        for block in blocks:
            hidden, shortcut = self._activated(block.first, x), block.shortcut
            residual = x if shortcut is None else shortcut.norm(shortcut.conv(x))
            x = self._activated(block.second, hidden, residual)
        return x

    def _activated(self, unit: Any, x: Any, residual: Any = None) -> Any:
        return normalise_and_rectify(unit.norm, self.relu, unit.conv(x), residual)
