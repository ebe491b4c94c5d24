"""The program of a seed: a long one on few sites, or a short one at the kernels' edges."""

import contextlib
import math

import numpy as np

from support.oracle import random_sites

from . import convolution_steps, layer_steps, set_steps, tensor_steps
from .program import DTYPES, Program, Unsuitable
from .sites import UNIT, KernelGeometry, Sites, distinct

ALL_STEPS = convolution_steps.STEPS | layer_steps.STEPS | set_steps.STEPS | tensor_steps.STEPS
# Around the kernels' tiles, panels and blocks, and the taps whose pairs are listed at once.
EDGE_CHANNELS = (1, 4, 6, 8, 16, 32, 64, 128, 256, 264)
EDGE_ROWS = (2, 6, 128, 512, 1024, 2048, 4096, 6144)
EDGE_KERNELS = (
    *(UNIT, (1, 1, 3), (2, 2, 2), (3, 3, 3), (1, 31, 1), (4, 4, 2), (3, 1, 11)),
    *((3, 3, 7), (4, 4, 4), (5, 13, 1), (5, 5, 5)),
)


def draw_program(seed):
    p = Program(seed)
    steps, length = _at_the_edges(p) if seed % 8 == 7 else _on_few_sites(p)
    for _ in range(50 * length):
        with contextlib.suppress(Unsuitable):
            p.add(p.choices(list(steps), list(steps.values()))[0](p))
        if len(p.steps) > length:
            break
    return p


def _on_few_sites(p):
    p.widths = p.sample([1, 2, 3, 4, 8, 17], 2)
    p.factors = [(2, 2, 2), p.triple(1, 2, 3)]
    base, other = _geometry(p, p.triple(1, 2, 3, 3, 4)), _geometry(p, p.triple(1, 2, 3))
    # Geometries that differ in one field, and one that a resampling layer has too.
    p.geometries = [base, other, base._replace(stride=UNIT, padding=None)]
    p.geometries += [
        base._replace(**{name: getattr(other, name)}) for name in p.sample(base._fields, 2)
    ]
    p.geometries += [KernelGeometry(p.factors[0], p.factors[0], p.choice([None, (0, 0, 0)]), UNIT)]
    rows = p.choice([0, 1, 2, 5, 12, 12, 30, 30, 30, 60, 60, 120])
    sites = _sites(p, rows, p.triple(2, 4, 5, 8))
    p.add(tensor_steps.source(p, sites, p.choice(p.widths), p.choice(DTYPES[:2] + DTYPES)))
    # Each program favours some steps, so that rare pairs of them meet.
    return {step: n * p.choice([0.2, 1, 3]) for step, n in ALL_STEPS.items()}, p.randint(6, 24)


def _at_the_edges(p):
    p.widths = [max(1, p.choice(EDGE_CHANNELS) + p.randint(-1, 1)) for _ in range(3)]
    p.geometries = [_geometry(p, p.choice(EDGE_KERNELS)) for _ in range(2)]
    p.geometries += [geometry._replace(stride=UNIT, padding=None) for geometry in p.geometries]
    p.max_rows, rows = 9000, p.choice(EDGE_ROWS) + p.randint(-1, 1)
    if p.chance(0.8):
        p.backends, p.compares_threads = ("cpu",), True
    side = math.ceil((rows / p.choice([0.03, 0.3, 0.9])) ** (1 / 3))
    p.add(tensor_steps.source(p, _sites(p, rows, (side,) * 3), p.widths[0], p.choice(DTYPES)))
    return convolution_steps.STEPS, p.randint(1, 3)


def _geometry(p, kernel):
    padding = p.triple(0, 1, 2) if p.chance(0.5) else None
    return KernelGeometry(kernel, p.triple(1, 2, 2, 3), padding, p.triple(1, 1, 1, 2, 3))


def _sites(p, rows, box):
    batch_size, place = (
        p.choice([1, 1, 2, 3]),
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
