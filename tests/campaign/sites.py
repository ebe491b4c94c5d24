"""The documented site rules, by brute force. Shares no code with the product."""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from support.oracle import brute_force_table

UNIT = (1, 1, 1)
FLOORING = ("minkowski", "downsample", "space to channel")


class KernelGeometry(NamedTuple):
    kernel: tuple
    stride: tuple
    padding: tuple | None
    dilation: tuple

    @property
    def taps(self):
        return math.prod(self.kernel)

    def padded(self, rule):
        """With the rule's default padding, if none is given."""
        if self.padding is not None:
            return self
        kernel = np.array(self.kernel)
        steps = (kernel - 1) // 2
        if rule == "minkowski":
            steps = kernel // 2 * (kernel % 2)
        elif rule == "covering" and self.stride == UNIT:
            steps = kernel // 2
        return self._replace(padding=tuple((steps * self.dilation).tolist()))

    def table(self, read, readers):
        """For each site of `readers` and each tap, a row of `read` or -1."""
        return brute_force_table(read.coords, readers.coords, *self)


class Link(NamedTuple):
    parent: "Sites"
    rule: str
    geometry: KernelGeometry
    key: object = None


@dataclass(frozen=True, eq=False)
class Sites:
    coords: np.ndarray  # int64, so that a coordinate can leave the product's range.
    batch_size: int
    extent: tuple | None = None
    link: Link | None = None

    def __len__(self):
        return len(self.coords)

    @property
    def spatial_shape(self):
        return self.extent or tuple((self.coords[:, 1:].max(0, initial=-1) + 1).tolist())

    def equals(self, other):
        return self.batch_size == other.batch_size and np.array_equal(self.coords, other.coords)

    def rows_of(self, coords):
        rows = {tuple(site): row for row, site in enumerate(self.coords.tolist())}
        return np.array([rows.get(tuple(site), -1) for site in coords.tolist()], np.int64)

    def is_within_limits(self):
        if len(self) == 0:
            return True
        lows, highs = self.coords[:, 1:].min(0), self.coords[:, 1:].max(0)
        volume = self.batch_size * math.prod((highs - lows + 1).tolist())
        return volume < 2**62 and lows.min() >= -(2**31) and highs.max() < 2**31


def distinct(coords):
    coords = coords[np.lexsort(coords.T[::-1])].astype(np.int64)
    return np.concatenate([coords[:1], coords[1:][(coords[1:] != coords[:-1]).any(1)]])


def largest_extent(all_sites):
    extents = [sites.extent for sites in all_sites]
    return None if None in extents else tuple(np.max(extents, 0).tolist())


def child(parent, rule, geometry, key=None):
    """The output sites of a "covering", a "transposed" or a flooring layer."""
    kernel, stride, padding, dilation = map(np.array, geometry)
    offsets = np.array(list(itertools.product(*map(range, kernel)))) * dilation - padding
    cells, size = parent.coords[:, None, 1:], np.array(parent.extent or UNIT)
    reach, kept = dilation * (kernel - 1) + 1, True
    if rule == "covering":
        cells, kept = (cells - offsets) // stride, ((cells - offsets) % stride == 0).all(2)
        size = (size + 2 * padding - reach) // stride + 1
    elif rule == "transposed":
        cells, size = (
            cells * stride + offsets,
            ((size - 1) * stride - 2 * padding + reach) * (size > 0),
        )
    else:
        cells, size = cells // stride, -(-size // stride)
    kept = kept & ((cells >= 0) & (cells < size) | (parent.extent is None)).all(2)
    coords = np.column_stack([parent.coords[kept.nonzero()[0], 0], cells[kept]])
    extent = parent.extent and tuple(np.maximum(size, 0).tolist())
    return Sites(distinct(coords), parent.batch_size, extent, Link(parent, rule, geometry, key))


def is_near_limits(parent, rule, geometry):
    """Whether a layer may refuse: it judges by its input's bounding box, not site by site."""
    if len(parent) == 0:
        return False
    kernel, stride, padding, dilation = map(np.array, geometry)
    cells, margin = parent.coords[:, 1:], kernel * dilation + padding
    cells = cells * stride if rule == "transposed" else cells // stride
    corners = np.array([[0, *cells.min(0) - margin], [0, *cells.max(0) + margin]])
    return not Sites(corners, parent.batch_size).is_within_limits()


def blocks(fine, coarse, factor):
    """Each fine site's coarse row, and its slot there."""
    x, y, z = (fine.coords[:, 1:] % factor).T
    return coarse.rows_of(fine.coords // (1, *factor)), x + factor[0] * (y + factor[1] * z)


def subdivided(coarse, factor, mask):
    rows, slots = mask.nonzero()
    z, y, x = np.unravel_index(slots, factor[::-1])
    coords = coarse.coords[rows] * (1, *factor) + np.column_stack([0 * x, x, y, z])
    extent = coarse.extent and tuple(np.multiply(coarse.extent, factor).tolist())
    return Sites(coords, coarse.batch_size, extent)
