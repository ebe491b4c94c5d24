"""Steps between points and voxels. A tensor's rows stand for the points."""

import itertools

import numpy as np
from numpy.testing import assert_array_equal

from support.oracle import rounded

from . import formulas
from .program import Model, Step, require
from .sites import Sites, distinct

ORIGINS = (0.0, 0.0, (0.5, -3.0, 1024.25))
EXACT_SIZES = (1.0, 0.5, (0.25, 2.0, 1.0))


def _as_points(p, positions):
    """The positions as the product will see them, and a function that hands them over."""
    kind = p.choice(["numpy", "float64", "float32"])
    points = rounded(positions, "float32") if kind == "float32" else positions
    return points, lambda fe: fe.lend(points.copy()) if kind == "numpy" else fe.array(points, kind)


def _merged(p, x, coords):
    sites, op = Sites(distinct(coords), x.sites.batch_size), p.choice(["mean", "sum", "max"])
    require(sites.is_within_limits())
    rows = sites.rows_of(coords)
    # Long sums would overflow float16 in the steps that follow.
    require(op != "sum" or x.dtype != "float16" or np.bincount(rows).max(initial=0) <= 16)
    formula = formulas.reduction(op, rows, np.arange(len(rows)), len(sites))
    return Model(sites, x.channels, x.dtype), op, rows, formula


def voxelize(p):
    x, size, origin = p.tensor(), p.choice([*EXACT_SIZES, 0.3]), p.choice(ORIGINS)
    cells, samples = x.sites.coords[:, 1:] // p.choice([1, 2, 4, 2**31]), x.sites.coords[:, 0]
    inside = p.arrays.integers(0, 4, cells.shape) / 4  # Some on a voxel's face.
    points, given = _as_points(p, (cells + inside) * size + origin)
    coords = np.column_stack([samples, np.floor((points - origin) / size).astype(np.int64)])
    y, op, rows, formula = _merged(p, x, coords)
    has_labels = p.chance(0.3)
    labels = p.arrays.integers(2**24, 2**30, (len(rows), 1))  # Too long for float32.
    greatest = np.zeros((len(y.sites), 1), np.int64)
    np.maximum.at(greatest, rows, labels)

    def call(fe, x):
        options = {"origin": origin, "batch": fe.array(samples), "batch_size": len(x)}
        if has_labels:
            labelled, _ = fe.voxelize(given(fe), labels, size, reduce="max", **options)
            assert_array_equal(fe.numpy(labelled.feats), greatest, "The labels differ.")
        y, voxel_of_point = fe.voxelize(given(fe), x.feats, size, reduce=op, **options)
        assert_array_equal(fe.numpy(fe.lend(voxel_of_point)), rows)
        return y

    return Step("voxelize", f"{op} {size} {origin} labels={has_labels}", call, [x], y, formula)


def merge(p):
    x = p.tensor()
    coords = x.sites.coords // (1, *p.triple(1, 2, 5))
    y, op, _, formula = _merged(p, x, coords)

    def call(fe, x):
        return fe.SparseTensor(*fe.merge_duplicates(x.feats, fe.array(coords), op), (len(x),))

    return Step("merge duplicates", op, call, [x], y, formula)


def _near(p, x, count):
    """Samples, and positions in eighths of a voxel: on, between and beside the sites of `x`."""
    sites = x.sites.coords[p.arrays.integers(0, len(x.sites), count)] if len(x.sites) else None
    sites = np.zeros((count, 4), np.int64) if sites is None else sites
    return sites[:, 0], sites[:, 1:] + p.arrays.integers(-8, 16, (count, 3)) / 8


def _reading(x, samples, positions, mode, extent=None):
    side = 2 if mode == "trilinear" else 1
    corners = np.array(list(itertools.product(range(side), repeat=3)))
    cells = np.floor(positions - (side - 1) / 2).astype(np.int64)[:, None] + corners
    coords = np.column_stack([np.repeat(samples, len(corners)), cells.reshape(-1, 3)])
    rows = x.sites.rows_of(coords).reshape(cells.shape[:2])
    weights = (rows >= 0) * (1 - abs(cells + 0.5 - positions[:, None])).prod(2)
    if extent is not None:
        weights *= ((cells >= 0) & (cells < extent)).all(2)
    totals = weights.sum(1, keepdims=True)
    return formulas.blend(rows, weights / np.where(totals > 0, totals, 1))


def devoxelize(p):
    x, readers = p.tensor(lambda x: x.sites.batch_size), p.tensor()
    size, origin = p.choice(EXACT_SIZES), p.choice(ORIGINS)
    mode = p.choice(["trilinear", "trilinear", "nearest"])
    samples, positions = _near(p, x, len(readers.sites))
    points, given = _as_points(p, positions * size + origin)
    has_batch = x.sites.batch_size > 1 or p.chance(0.5)

    def call(fe, x, readers):
        batch = fe.array(samples) if has_batch else None
        out = fe.devoxelize(x, given(fe), size, origin=origin, batch=batch, mode=mode)
        return readers.replace(out)

    y = readers.but(channels=x.channels, dtype=x.dtype)
    formula = _reading(x, samples, (points - origin) / size, mode)
    return Step("devoxelize", f"{mode} {size} {origin}", call, [x], y, formula, guides=[readers])


def sample_grid(p):
    x, readers = p.tensor(lambda x: x.sites.batch_size), p.tensor()
    mode, count = p.choice(["trilinear", "trilinear", "nearest"]), len(readers.sites)
    length = -(-count // x.sites.batch_size)
    dtype = p.choice(["float32", "float64"])
    grid = rounded(_near(p, x, x.sites.batch_size * length)[1], dtype)
    extent = np.maximum(np.subtract(x.sites.spatial_shape, p.triple(0, 1, 2)), 1).tolist()
    require(max(extent) <= 2**31)

    def call(fe, x, readers):
        positions = fe.array(grid.reshape(len(x), length, 3), dtype)
        out = fe.grid_sample_3d(x.feats, x.coords, (*x.shape, *extent), positions, mode)
        return readers.replace(out.reshape((len(grid), x.shape[1]))[:count])

    positions = np.trunc(grid) if mode == "nearest" else grid
    formula = _reading(x, np.arange(count) // max(length, 1), positions[:count], mode, extent)
    y = readers.but(channels=x.channels, dtype=x.dtype)
    return Step("grid sample", f"{mode} {extent}", call, [x], y, formula, guides=[readers])


STEPS = {voxelize: 3, merge: 1, devoxelize: 3, sample_grid: 2}
