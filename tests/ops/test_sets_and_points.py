"""Pruning, unions, lookup, sorting, and reading features at points."""

import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from numpy.testing import assert_allclose, assert_array_equal

import sparse3d
from sparse3d._arrays.framework import TORCH
from sparse3d._arrays.plan_ops import DevicePlanOps
from support.oracle import line, random_sites
from support.row_oracle import DTYPES, awkward_sites, check_reduction, same_site
from support.strategies import site_arrays

SIZES = [(0, "float32"), *((60, dtype) for dtype in DTYPES)]


def check_placing(fe, function, coords, expected, dtype):
    """`function` moves the rows on `coords` to the same sites among `expected`."""
    x = fe.sparse(np.zeros(len(coords)), coords, (4,), scale=2)
    y = function(x)
    assert_array_equal(fe.numpy(y.coords), expected)
    assert (len(y), y._scale) == (4, (2, 2, 2))
    check_reduction(
        fe, lambda f: function(x.replace(f)).feats, same_site(expected, coords), dtype=dtype
    )


@pytest.mark.parametrize(("rows", "dtype"), SIZES)
def test_prune_sort_and_union(fe, backend, rows, dtype):
    coords, others = awkward_sites(rows), awkward_sites(40, seed=1)
    mask, other = coords[:, 1] < 0, fe.sparse(np.ones(40), others, (4,), scale=2)
    check_placing(fe, lambda x: fe.sparse_prune(x, fe.array(mask)), coords, coords[mask], dtype)
    check_placing(fe, fe.sparse_sort, coords, np.unique(coords, axis=0), dtype)
    every = np.unique(np.concatenate([coords, others]), axis=0)
    check_placing(fe, lambda x: fe.sparse_union([other, x, x])[1], coords, every, dtype)


@settings(max_examples=20)
@given(site_arrays(-1, 1), site_arrays(-1, 1))
def test_add_and_lookup(fe, left, right):
    x, y = (fe.sparse(np.arange(len(c)) + 1, c, (3,)) for c in (left, right))
    total, every = fe.sparse_add(x, y), np.unique(np.concatenate([left, right]), axis=0)
    assert_array_equal(fe.numpy(total.coords), every)
    assert fe.list(total) == list(
        sum(same_site(every, c) @ (np.arange(len(c)) + 1) for c in (left, right))
    )
    rows = same_site(right, left) @ (np.arange(len(left)) + 1) - 1
    assert fe.list(fe.sparse_lookup(x, y.coords)) == rows.tolist()


def test_extents_and_cached_plans(fe):
    x = fe.sparse([1, 2], line(3, 0), spatial_shape=(4, 1, 2))
    y = fe.sparse([4], line(0), spatial_shape=(1, 5, 1))
    assert tuple(fe.sparse_add(x, y).spatial_shape) == (4, 5, 2)
    kept = fe.sparse_prune(x, x.replace(x.feats > 1))
    assert (fe.list(kept), tuple(kept.spatial_shape)) == ([2], (4, 1, 2))
    for function in (fe.sparse_sort, lambda x: fe.sparse_add(x, y)):
        assert function(x)._sites.index is function(x)._sites.index
    y.coords = fe.array(line(0) + np.int32([0, 0, 2, 0]))
    assert fe.list(fe.sparse_add(x, y)) == [2, 4, 1]


def interpolation(coords, samples, positions, mode):
    own = samples[:, None] == coords[:, 0]
    if mode == "nearest":
        return own & same_site(np.floor(positions), coords[:, 1:])
    weights = own * np.maximum(1 - abs(positions[:, None] - coords[:, 1:] - 0.5), 0).prod(2)
    return weights / np.maximum(weights.sum(1, keepdims=True), 1e-12)


@pytest.mark.parametrize(("rows", "dtype"), SIZES)
@pytest.mark.parametrize("mode", ["trilinear", "nearest"])
def test_reading_at_points(fe, backend, mode, rows, dtype):
    rng, coords = np.random.default_rng(0), awkward_sites(rows)
    grid = rng.uniform(-3, 4, (4, 100, 3)).astype(np.float32)
    grid[:, :20], grid[:, -1] = np.round(grid[:, :20] * 2) / 2, 1e30
    positions, samples = grid.reshape(-1, 3).astype(np.float64), np.repeat(np.arange(4), 100)
    x, size = fe.sparse(np.zeros(rows), coords, (4,)), np.array([0.5, 2, 1])
    options = {"origin": 8.0, "batch": samples, "mode": mode}
    check_reduction(
        fe,
        lambda feats: fe.devoxelize(x.replace(feats), positions * size + 8, size, **options),
        interpolation(coords, samples, positions, mode),
        dtype=dtype,
    )
    # Sites outside the grid are moved to a sample that no point has.
    inside = ((coords[:, 1:] >= 0) & (coords[:, 1:] < (3, 4, 2))).all(1, keepdims=True)
    cells = np.trunc(positions) if mode == "nearest" else positions
    arguments = x.coords, (4, 3, 3, 4, 2), fe.array(grid), mode
    check_reduction(
        fe,
        lambda feats: fe.grid_sample_3d(feats, *arguments).reshape(400, 3),
        interpolation(np.where(inside, coords, 9), samples, cells, mode),
        dtype=dtype,
    )


def test_a_full_grid_gives_dense_grid_sampling(fe):
    rng = np.random.default_rng(0)
    dense, grid = rng.random((2, 3, 4, 5, 6)), rng.uniform(0, (4, 5, 6), (2, 20000, 3))
    x = fe.SparseTensor.from_dense(fe.array(dense))
    unit = torch.from_numpy(grid / (2, 2.5, 3) - 1).flip(2)[:, None, None]
    expected = torch.nn.functional.grid_sample(
        torch.from_numpy(dense), unit, padding_mode="border", align_corners=False
    )
    actual = fe.grid_sample_3d(x.feats, x.coords, dense.shape, fe.array(grid))
    assert_allclose(fe.numpy(actual), expected[:, :, 0, 0].mT, atol=1e-12)
    nothing = fe.grid_sample_3d(x.feats, x.coords, dense.shape, fe.array(grid[:, :0]))
    assert tuple(nothing.shape) == (2, 0, 3)


def test_nearest_reads_the_voxel_that_voxelize_chose(fe):
    points = np.random.default_rng(0).integers(-30, 30, (300, 3)) * 0.1
    x, voxel = fe.voxelize(points, points, 0.3, origin=0.1)
    read = fe.devoxelize(x, points, 0.3, origin=0.1, mode="nearest")
    assert_array_equal(fe.numpy(read), fe.numpy(x.feats)[fe.numpy(voxel)])


def test_bad_input(fe):
    x, two = fe.sparse([1, 2], line(0, 1)), fe.sparse([1], line(0), (2,))
    points, grid = np.zeros((1, 3)), fe.array(np.zeros((1, 1, 3)), "float32")
    twins = fe.sparse([1, 2], line(0, 0))

    def sample(shape, grid):
        return lambda: fe.grid_sample_3d(x.feats, x.coords, shape, grid)

    for error, message, call in [
        (TypeError, "must be bool", lambda: fe.sparse_prune(x, x.feats)),
        (ValueError, "a row for each", lambda: fe.sparse_prune(x, two.feats > 0)),
        (ValueError, "at least one", lambda: fe.sparse_union([])),
        (TypeError, "list of tensors", lambda: fe.sparse_union(x)),
        (ValueError, "batch sizes and scales", lambda: fe.sparse_add(x, two)),
        (ValueError, "batch sizes and scales", lambda: fe.sparse_add(x, fe.SparseDownsample(2)(x))),
        (ValueError, "same channels", lambda: fe.sparse_add(x, x.reshape(1, 1))),
        (ValueError, "distinct", lambda: fe.sparse_add(twins, x)),
        (ValueError, "distinct", lambda: fe.sparse_sort(twins)),
        (TypeError, "integers", lambda: fe.sparse_lookup(x, x.feats)),
        (ValueError, "batch must give", lambda: fe.devoxelize(two, points, 1)),
        (ValueError, "batch size 2", lambda: fe.devoxelize(two, points, 1, batch=np.array([2]))),
        (ValueError, "points must be finite", lambda: fe.devoxelize(x, points + np.nan, 1)),
        (ValueError, "mode must be", lambda: fe.devoxelize(x, points, 1, mode="cubic")),
        (TypeError, "floating", lambda: fe.devoxelize(x.replace(x.feats > 0), points, 1)),
        (ValueError, "shape must end in", sample((2, 2, 2, 2), grid)),
        (ValueError, "shape must end in", sample((1, 2, 2), grid)),
        (ValueError, "grid must have shape", sample((1, 2, 2, 2), grid[0])),
        (ValueError, "grid must be finite", sample((1, 2, 2, 2), grid + np.inf)),
    ]:
        with pytest.raises(error, match=message):
            call()


def every_layer():
    """The sites, features and input gradient of each layer whose plan a GPU would build."""
    torch.manual_seed(0)
    coords = torch.from_numpy(random_sites(np.random.default_rng(0), 600, (9, 8, 7)))
    x = sparse3d.SparseTensor(
        torch.randn(600, 8, requires_grad=True), coords - torch.tensor([0, 3, 0, 1])
    )
    other = sparse3d.SparseTensor(x.feats, coords)
    mask, grid = x.feats.detach() > 0, torch.rand(2, 50, 3) * 8
    results = [
        sparse3d.SparseUpsample(2)(sparse3d.SparseDownsample(2)(x)),
        sparse3d.SparseDownsample(3, "max")(x),
        sparse3d.SparseChannel2Spatial()(sparse3d.SparseSpatial2Channel()(x)),
        sparse3d.SparseChannel2Spatial()(x, mask),
        sparse3d.SparseMaxPool3d(3, 2)(x),
        sparse3d.SparseAvgPool3d(3, 2, None, site_rule="minkowski")(x),
        sparse3d.SparseConvTranspose3d(8, 2, 3, 2)(x),
        sparse3d.SparseConv3d(8, 2, 3)(x, other),
        sparse3d.sparse_prune(x, mask[:, 0]),
        sparse3d.sparse_add(x, other),
        sparse3d.sparse_sort(x),
        sparse3d.voxelize(grid[0], x.feats[:50], 3.0)[0],
    ]
    arrays = [y.feats for y in results] + [
        sparse3d.SparseGlobalAvgPool()(x),
        sparse3d.SparseGlobalMaxPool()(x),
        sparse3d.grid_sample_3d(x.feats, coords, (8, 7, 7, 7), grid),
        sparse3d.devoxelize(x, grid[0], 1.0, batch=mask[:50, 0].long(), mode="nearest"),
    ]
    grads = [torch.autograd.grad(a.square().sum(), x.feats)[0] for a in arrays]
    rows = sparse3d.sparse_lookup(x, coords)
    return x._sites.ops, [*(y.coords for y in results), *arrays, *grads, rows]


def test_planning_on_a_device_gives_the_same(monkeypatch):
    on_device = DevicePlanOps(torch.device("cpu"))
    with sparse3d.use_backend("portable"):
        _, expected = every_layer()
        monkeypatch.setattr(type(TORCH), "plan_ops", lambda self, like: on_device)
        ops, actual = every_layer()
    assert ops == on_device
    torch.testing.assert_close(actual, expected)


def test_a_union_plan_goes_with_the_tensor_that_the_union_was_added_to(fe):
    x, y = fe.sparse([1], line(1)), fe.sparse([10, 20, 30], line(0, 1, 2))
    total = fe.sparse_add(x, y) + y
    assert fe.list(total) == [20, 41, 60]
    plan = weakref.ref(total._sites.cache)
    del total
    assert plan() is not None
    del y
    assert plan() is None
