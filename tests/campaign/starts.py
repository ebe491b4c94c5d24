"""How a program begins: its first tensor, and the few sizes that its steps choose from."""

import math

import numpy as np

from support.oracle import random_sites

from . import spconv_steps, tensor_steps
from .sites import UNIT, KernelGeometry, Sites, distinct

# Around the kernels' tiles, panels and blocks, and the taps whose pairs are listed at once.
EDGE_CHANNELS = (1, 4, 6, 8, 16, 32, 64, 128, 256, 264)
EDGE_ROWS = (2, 6, 128, 512, 1024, 2048, 4096, 6144)
EDGE_KERNELS = (
    *(UNIT, (1, 1, 3), (2, 2, 2), (3, 3, 3), (1, 31, 1), (4, 4, 2), (3, 1, 11)),
    *((3, 3, 7), (4, 4, 4), (5, 13, 1), (5, 5, 5)),
)


def on_few_sites(p, rows, dtype):
    p.widths = p.sample([1, 2, 3, 4, 8, 17], 2)
    p.factors = [(2, 2, 2), p.triple(1, 2, 3)]
    base, other = _geometry(p, p.triple(1, 2, 3, 3, 4)), _geometry(p, p.triple(1, 2, 3))
    # Geometries that differ in one field, and one that a resampling layer has too.
    p.geometries = [base, other, base._replace(stride=UNIT, padding=None)]
    p.geometries += [
        base._replace(**{name: getattr(other, name)}) for name in p.sample(base._fields, 2)
    ]
    p.geometries += [KernelGeometry(p.factors[0], p.factors[0], p.choice([None, (0, 0, 0)]), UNIT)]
    sites = _sites(p, rows, p.triple(2, 4, 5, 8))
    p.add(tensor_steps.source(p, sites, p.choice(p.widths), dtype))


def at_the_edges(p, rows, dtype):
    p.widths = [max(1, p.choice(EDGE_CHANNELS) + p.randint(-1, 1)) for _ in range(3)]
    p.geometries = [_geometry(p, p.choice(EDGE_KERNELS)) for _ in range(2)]
    p.geometries += [geometry._replace(stride=UNIT, padding=None) for geometry in p.geometries]
    p.factors = [p.triple(8, 16)]  # Blocks long enough to be summed in runs.
    p.max_rows, p.compares_threads, rows = 9000, p.chance(0.7), rows + p.randint(-1, 1)
    side = math.ceil((rows / p.choice([0.03, 0.3, 0.9])) ** (1 / 3))
    p.add(tensor_steps.source(p, _sites(p, rows, (side,) * 3), p.widths[0], dtype))


def in_spconv(p, rows, dtype):
    ndim, batch_size = p.choice([3, 3, 3, 2, 1]), p.choice([1, 1, 2, 3])

    def sizes(filler, *choices):
        return (filler,) * (3 - ndim) + p.triple(*choices)[:ndim]

    p.in_adapter, p.max_rows, p.widths = True, 300, p.sample([1, 2, 3, 4, 8], 2)
    p.geometries = [
        KernelGeometry(
            sizes(1, 1, 2, 3, 3), sizes(1, 1, 2, 2, 3), sizes(0, 0, 1), sizes(1, 1, 1, 2)
        )
        for _ in range(3)
    ]
    extent, has_duplicates = sizes(1, 3, 4, 5, 8), p.chance(0.5)
    coords = random_sites(p.arrays, rows, extent, batch_size).astype(np.int64)
    if has_duplicates:
        again = p.arrays.integers(0, len(coords), 1 + len(coords) // 3)
        coords = p.arrays.permutation(np.concatenate([coords, coords[again]]))
    sites = Sites(coords, batch_size, extent)
    p.add(spconv_steps.source(p, spconv_steps.SpconvModel(sites, p.widths[0], dtype, ndim=ndim)))


def _geometry(p, kernel):
    padding = p.triple(0, 1, 2) if p.chance(0.5) else None
    return KernelGeometry(kernel, p.triple(1, 2, 2, 3), padding, p.triple(1, 1, 1, 2, 3))


def _sites(p, rows, box):
    batch_size, place = (
        p.choice([1, 1, 1, 2, 2, 3, 13]),  # Many ragged samples are padded into stacks.
        p.choice(["grid", "grid", "origin", "far", "spread"]),
    )
    coords, extent = random_sites(p.arrays, rows, box, batch_size).astype(np.int64), None
    if p.chance(0.2):  # Empty samples.
        coords[:, 0] *= 2
        batch_size *= 2
    if place == "grid" and p.chance(0.5):
        extent = tuple(np.add(box, p.triple(0, 0, 1, 3)).tolist())
    elif place == "origin":
        coords[:, 1:] -= p.triple(1, 3, 9)
    elif place == "far":
        coords[:, 1:] += p.triple(-(2**31), -(2**30) - 2, 10**6, 2**30 - 2, 2**31 - max(box))
    elif place == "spread":
        # Keys are int32 below 2^30 cells, and end at 2^62. Strides move a box across both.
        volume = 2 ** p.choice([27, 29, 30, 30, 31, 32, 33, 53, 59, 62, 62]) // batch_size
        sides = [round(volume ** (1 / 3))] * 2
        sides.append(volume // math.prod(sides) - p.choice([1, 1, 2, 8, 40]))
        corners = p.arrays.integers(0, 2, (len(coords), 1)) ^ (
            p.arrays.random((len(coords), 3)) < 0.1
        )
        coords[:, 1:] += corners * np.subtract(sides, box) - p.choice([0, sides[0] // 2])
    coords = distinct(coords)
    return Sites(coords if p.chance(0.4) else p.arrays.permutation(coords), batch_size, extent)
