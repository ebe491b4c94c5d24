"""Pooling over windows and samples, and the row reduction under every layer without weights."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from numpy.testing import assert_allclose, assert_array_equal

import sparse3d
from support.frontends import front_end
from support.oracle import DenseConvolution, brute_force_table, line, random_sites
from support.row_oracle import DTYPES, awkward_sites, check_reduction
from support.strategies import geometries, site_arrays

POOLS = {"max": "SparseMaxPool3d", "mean": "SparseAvgPool3d"}
GLOBAL = {"max": "SparseGlobalMaxPool", "mean": "SparseGlobalAvgPool", "sum": "SparseGlobalSumPool"}


def check_pools(fe, coords, kernel, options, extent=None, **precision):
    dense = DenseConvolution(coords, kernel, extent=extent, **options)
    geometry = dense.kernel, dense.stride, dense.padding, dense.dilation
    table = brute_force_table(coords, dense.out_coords, *geometry)
    matrix = (table[:, :, None] == np.arange(len(coords))).any(1)
    x = fe.sparse(np.zeros(len(coords)), coords, spatial_shape=extent)
    for op, name in POOLS.items():
        pool = getattr(fe, name)(kernel, **options)
        assert_array_equal(fe.numpy(pool(x).coords), dense.out_coords)
        check_reduction(fe, lambda f, pool=pool: pool(x.replace(f)).feats, matrix, op, **precision)


@settings(max_examples=15)
@given(site_arrays(max_size=25), geometries())
def test_any_geometry(fe, backend, coords, geometry):
    check_pools(fe, coords, *geometry)


@pytest.mark.parametrize("dtype", DTYPES)
def test_precisions_and_every_vector_width(fe, backend, dtype):
    options = {"stride": 2, "padding": 1}
    check_pools(fe, awkward_sites(), 3, options, dtype=dtype, channels=128 + 16 + 4 + 3)


def test_a_full_grid_gives_dense_pooling(fe, backend):
    dense = torch.randn(2, 3, 7, 6, 5, generator=torch.Generator().manual_seed(0)) - 3
    x, functional = fe.SparseTensor.from_dense(fe.array(dense.numpy())), torch.nn.functional
    for pool, expected in [
        (fe.SparseMaxPool3d(2), functional.max_pool3d(dense, 2)),
        (fe.SparseMaxPool3d(3, 2, 1, 2), functional.max_pool3d(dense, 3, 2, 1, 2)),
        (fe.SparseAvgPool3d(3, 2, 1), functional.avg_pool3d(dense, 3, 2, 1, False, False)),
    ]:
        assert_allclose(fe.numpy(pool(x).to_dense()), expected, rtol=1e-6)


def test_ties_infinities_and_nan(fe, backend):
    x = fe.sparse([2, 2, 2, -np.inf, -np.inf, -np.inf, 1, np.nan, 5], line(*range(9)))
    pool = fe.SparseMaxPool3d(3)
    out, (grad,) = fe.vjp(lambda feats: pool(x.replace(feats)).feats, [x.feats])
    assert_array_equal(fe.list(out), [2, -np.inf, np.nan])
    assert_allclose(fe.list(grad), [1 / 3] * 6 + [0] * 3, rtol=1e-6)


def test_a_window_without_voxels_gives_zero(fe, backend):
    x = fe.sparse([-1, -2], line(1, 2))
    for name in POOLS.values():
        assert fe.list(getattr(fe, name)(1, 2, site_rule="minkowski")(x)) == [0, -2]


def test_an_inverse_convolution_undoes_pooling(fe):
    coarse = fe.SparseMaxPool3d(2, indice_key="pool")(fe.sparse([4, 1, 2], line(4, 0, 1)))
    up = fe.ones_layer("SparseInverseConv3d", 2, stride=2, indice_key="pool")
    assert fe.list(up(coarse)) == [4, 2, 2]


@pytest.mark.parametrize(("rows", "dtype"), [(0, "float32"), *((90, dtype) for dtype in DTYPES)])
@pytest.mark.parametrize("op", GLOBAL)
def test_global_pooling(fe, backend, op, rows, dtype):
    coords, pool = awkward_sites(rows), getattr(fe, GLOBAL[op])()
    x, matrix = fe.sparse(np.zeros(rows), coords, (4,)), coords[:, 0] == np.arange(4)[:, None]
    check_reduction(fe, lambda feats: pool(x.replace(feats)), matrix, op, dtype)


@pytest.mark.parametrize("op", GLOBAL)
def test_global_pooling_of_long_samples(fe, backend, op):
    lengths = [70000, 0, 256, 257, 1]
    feats = fe.array(np.random.default_rng(0).uniform(1, 2, (sum(lengths), 2)), "float32")
    x = fe.VarLenTensor(feats, fe.VarLenTensor.layout_from_seqlen(lengths))
    parts = np.split(fe.numpy(feats), np.cumsum(lengths)[:-1])
    expected = [getattr(part, op)(0) if len(part) else [0, 0] for part in parts]
    assert_allclose(fe.numpy(getattr(fe, GLOBAL[op])()(x)), expected, rtol=1e-6)


@pytest.mark.parametrize("dtype", [bool, np.int8])
def test_sums_of_integers_have_one_dtype_however_many_rows_meet(fe, dtype):
    for rows in (0, 1, 3):
        feats, coords = fe.array(np.full((rows, 1), 100).astype(dtype)), fe.array(line(*[0] * rows))
        x, expected = fe.VarLenTensor(feats), feats.sum(0)
        for total in (fe.SparseGlobalSumPool()(x), fe.merge_duplicates(feats, coords, "sum")[0]):
            assert (total.dtype, sum(fe.list(total))) == (expected.dtype, expected.item())


@pytest.mark.slow
def test_threads_and_chunks_change_nothing():
    coords = random_sites(np.random.default_rng(0), 30000, (30, 30, 30))
    fe, threads, results = front_end("torch"), torch.get_num_threads(), []
    x = fe.sparse(np.random.default_rng(0).standard_normal((len(coords), 8)), coords)
    most, mean = fe.SparseMaxPool3d(3, 1, None), fe.SparseAvgPool3d(3, 2)
    try:
        for name, count in [("cpu", 1), ("cpu", 3), ("portable", 1)]:
            torch.set_num_threads(count)
            with sparse3d.use_backend(name):
                out, grads = fe.vjp(lambda f: mean(most(x.replace(f))).feats, [x.feats])
            results.append(torch.cat([out, *grads]))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(results[0], results[1])
    assert_allclose(results[2], results[0], rtol=1e-5)


@pytest.mark.parametrize("name", POOLS.values())
def test_torch_second_derivatives_and_edits_in_place(backend, name):
    x = front_end("torch").sparse(np.random.default_rng(0).random(12), awkward_sites(12))
    pool, feats = getattr(sparse3d, name)(3, 2), x.feats.double().requires_grad_()
    assert torch.autograd.gradgradcheck(lambda f: pool(x.replace(f)).feats.mul_(2) ** 2, feats)


@pytest.mark.parametrize("name", POOLS.values())
def test_mlx_transformations(both, name):
    (pt, ml), feats = both, np.random.default_rng(0).random((30, 2))
    mx = ml.xp

    def loss_of(fe):
        x, pool = fe.sparse(feats, awkward_sites(30)), getattr(fe, name)(3, 2)
        return (lambda f: (pool(x.replace(f)).feats ** 3).sum()), x.feats

    loss, start = loss_of(pt)
    grad = torch.autograd.functional.vjp(loss, start)[1]
    curvature = torch.autograd.functional.hvp(loss, start, torch.ones_like(start))[1]
    loss, start = loss_of(ml)
    ones = mx.ones_like(start)
    for actual, expected in [
        (mx.vmap(mx.grad(loss))(mx.stack([ones, start]))[1], grad),
        (mx.jvp(loss, [start], [ones])[1][0], grad.sum()),
        (mx.grad(lambda f: mx.grad(loss)(f).sum())(start), curvature),
    ]:
        assert_allclose(ml.numpy(actual), expected, rtol=1e-5)
