"""The Metal kernels, and how a product is cut into short launches of them."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources
from typing import NamedTuple

THREADS, _TILE_ROWS = 256, 64  # As in common.metal.

# macOS kills long GPU commands, so a launch has at most about this many multiplications.
LAUNCH_WORK = 1 << 35
# A launch's output is scratch memory until it has been copied or summed.
_LAUNCH_ELEMENTS = 1 << 22
# What a multiplication outside a simdgroup matrix counts as.
_DIRECT_COST = 16
# Rows summed by one worker of a weight gradient. Short sums are also more accurate.
_TILED_SPLIT_ROWS, _DIRECT_SPLIT_ROWS = 2048, 256
# A reduction's grid has blocks of about this many elements, so that 32 bits number each.
_BLOCK_ELEMENTS = 1 << 24

# A tile is this many times 32 columns wide. Zero stands for the kernels that have no tiles.
STRIP_COUNTS = (0, 1, 2)

# A buffer that a launch does not read is bound to another of its type, which saves making one.
_INPUTS = {
    "gather": ("feats", "more_feats", "weight", "bias", "residual", "entries"),
    "gradient": ("target_feats", "source_feats", "entries"),
    "reduce": ("feats", "source_side", "target_side", "starts", "sources", "weight_bits"),
}
_ACTIVATIONS = ("identity", "relu", "leaky_relu", "silu")  # As common.metal numbers them.


@dataclass(frozen=True)
class Kernel:
    """A kernel body. It reads `inputs` and `sizes`, and writes every element of `out`."""

    product: str
    strips: int

    def name(self, element_type: str) -> str:
        # Variants that share a name have run each other's code.
        return f"sparse3d_{self.product}_{self.strips}_{element_type}"

    @property
    def inputs(self) -> tuple[str, ...]:
        return _INPUTS[self.product]

    @property
    def header(self) -> str:
        return _read("common")

    @property
    def body(self) -> str:
        return _read(f"{self.product}_{'tiled' if self.strips else 'direct'}")


def _read(stem: str) -> str:
    return resources.files(__package__).joinpath(f"{stem}.metal").read_text("utf-8")


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    rows: slice
    sizes: tuple[int, ...]  # Each fits an int32.
    grid: tuple[int, int, int]  # In threads; a threadgroup is (THREADS, 1, 1).
    out_shape: tuple[int, ...]
    work: int


class Fusion(NamedTuple):
    """What a gather does beside its product."""

    more_channels: int = 0  # The last ones, which are in `more_feats`.
    has_bias: bool = False
    has_residual: bool = False
    activation: str = "identity"
    negative_slope: float = 0.0

    def sizes(self) -> tuple[int, ...]:
        (slope_bits,) = struct.unpack("i", struct.pack("f", self.negative_slope))
        flags = int(self.has_bias), int(self.has_residual), _ACTIVATIONS.index(self.activation)
        return self.more_channels, *flags, slope_bits


def reduce_launch(op: str, rows: int, channels: int, entries: int, is_weighted: bool) -> Launch:
    """It gives the whole (rows, channels) output."""
    blocks = _ceil(rows, max(1, _BLOCK_ELEMENTS // channels))
    block_rows = _ceil(rows, blocks)
    sizes = rows, block_rows, channels, int(op == "max"), int(op == "tied"), int(is_weighted)
    grid = THREADS * _ceil(block_rows * channels, THREADS), blocks, 1
    work = (rows + entries) * channels * _DIRECT_COST
    return Launch(Kernel("reduce", 0), slice(0, rows), sizes, grid, (rows, channels), work)


@dataclass(frozen=True)
class Problem:
    rows: int
    taps: int
    groups: int
    group_in: int
    group_out: int

    def strips(self, product: str) -> int:
        if self.groups > 1 and self.group_in * self.group_out < 64:
            return 0
        width = self.group_out if product == "gather" else min(self.group_in, self.group_out)
        return 1 if width <= 32 else 2

    def gather_launches(self, strips: int, mirrored: bool, fusion: Fusion) -> Iterator[Launch]:
        """Each gives its rows of the (rows, C_out) output."""
        kernel, width = Kernel("gather", strips), self.groups * self.group_out
        for rows, count, work in self._runs(strips, _TILE_ROWS, _LAUNCH_ELEMENTS // width):
            if strips:
                tiles = _ceil(self.group_out, 32 * strips)
                grid = (THREADS * tiles, _ceil(count, _TILE_ROWS), self.groups)
            else:
                grid = (THREADS * _ceil(count * width, THREADS), 1, 1)
            sizes = self._sizes(rows, mirrored, 0) + fusion.sizes()
            yield Launch(kernel, rows, sizes, grid, (count, width), work)

    def gradient_launches(self, strips: int) -> Iterator[Launch]:
        """Each gives (splits, K, C_in / G, C_out) partial sums in float32."""
        kernel = Kernel("gradient", strips)
        shape = (self.taps, self.group_in, self.groups * self.group_out)
        elements = shape[0] * shape[1] * shape[2]
        split_rows = _TILED_SPLIT_ROWS if strips else _DIRECT_SPLIT_ROWS
        split_rows = max(1, min(split_rows, LAUNCH_WORK // self._row_work(strips)))
        most_rows = _LAUNCH_ELEMENTS // elements * split_rows
        for rows, count, work in self._runs(strips, split_rows, most_rows):
            splits = _ceil(count, split_rows)
            if strips:
                tiles = _ceil(self.group_in, 32 * strips) * _ceil(self.group_out, 32 * strips)
                grid = (THREADS * self.groups * tiles, self.taps, splits)
            else:
                grid = (THREADS * _ceil(elements, THREADS), splits, 1)
            sizes = self._sizes(rows, False, split_rows)
            yield Launch(kernel, rows, sizes, grid, (splits, *shape), work)

    def _row_work(self, strips: int) -> int:
        if strips:  # A narrow tile takes about as long as a full one.
            return self.taps * self.groups * max(self.group_in, 32) * max(self.group_out, 32)
        return self.taps * self.groups * self.group_in * self.group_out * _DIRECT_COST

    def _runs(self, strips: int, unit: int, most_rows: int) -> Iterator[tuple[slice, int, int]]:
        """Runs of whole units of rows, each with its length and its work."""
        row_work = self._row_work(strips)
        step = unit * max(1, min(most_rows, LAUNCH_WORK // row_work) // unit)
        for start in range(0, self.rows, step):
            count = min(step, self.rows - start)
            yield slice(start, start + count), count, count * row_work

    def _sizes(self, rows: slice, mirrored: bool, split_rows: int) -> tuple[int, ...]:
        channels = self.groups, self.group_in, self.group_out
        return (rows.start, rows.stop - rows.start, self.taps, *channels, int(mirrored), split_rows)


def _ceil(count: int, unit: int) -> int:
    return -(-count // unit)
