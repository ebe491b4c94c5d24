"""Depthwise and transposed convolution, given sites, and MinkowskiEngine's geometry."""

import gc
import json
import pickle
import weakref
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file

from conftest import front_end
from oracle import (
    DenseConvolution,
    assert_accurate,
    check_layer,
    line,
    random_sites,
    rounded,
    triple,
    value_and_grads,
)
from row_oracle import DTYPES, awkward_sites
from strategies import geometries, site_arrays

GOLDEN = Path(__file__).parent / "golden"
MINKOWSKI = json.loads((GOLDEN / "minkowski.json").read_text())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "channels", "kernel", "options"),
    [
        (0, 2, 3, {}),
        (90, 64 + 16 + 4 + 3, 3, {}),
        (90, 5, (2, 3, 1), {"stride": 2}),
        (90, 16, 2, {"stride": 2, "inverse": True}),
    ],
)
def test_depthwise(fe, rows, channels, kernel, options, dtype):
    sizes = (channels, channels)
    check_layer(fe, awkward_sites(rows), sizes, kernel, dtype=dtype, groups=channels, **options)


def test_depthwise_over_many_tasks():
    coords = random_sites(np.random.default_rng(0), 7000, (20, 20, 20))
    check_layer(front_end("torch"), coords, (3, 3), 3, groups=3)


def check_against(fe, layer, dense, inverse, dtype):
    """Hold a layer of 4 to 6 channels in 2 groups to one direction of a dense reference."""
    rows = len(dense.coords), len(dense.out_coords)
    weight = (4, *dense.kernel, 3) if inverse else (6, *dense.kernel, 2)
    shapes, rng = (
        [(rows[inverse], 4), weight, (6,), (rows[not inverse], 6)],
        np.random.default_rng(0),
    )
    *operands, cotangent = (rounded(rng.standard_normal(shape), dtype) for shape in shapes)
    out, grads = fe.vjp(layer, [fe.array(a, dtype) for a in operands], fe.array(cotangent, dtype))
    exact = dense.inverse if inverse else dense.forward
    references = value_and_grads(exact, operands, cotangent, "float64")
    plains = value_and_grads(dense.plain(inverse), operands, cotangent, dtype)
    for number, results in enumerate(zip([out, *grads], plains, references, strict=True)):
        assert_accurate(f"result {number}", fe.numpy(results[0]), *results[1:], dtype)


def check_transposed(fe, coords, kernel, options, dtype="float32"):
    kernel, stride, dilation = (
        np.array(triple(s)) for s in (kernel, *map(options.get, ("stride", "dilation")))
    )
    padding = options["padding"] or tuple((kernel - 1) // 2 * dilation)
    reached = {
        (batch, *(np.array(cell) * stride - padding + np.array(tap) * dilation))
        for batch, *cell in coords
        for tap in np.ndindex(*kernel)
    }
    fine = np.array(sorted(reached), np.int32).reshape(-1, 4)
    dense = DenseConvolution(fine, tuple(kernel), **options | {"padding": padding}, groups=2)
    dense.out_coords, x = coords, fe.sparse(np.zeros(len(coords)), coords)

    def layer(feats, weight, bias):
        y = fe.sparse_conv_transpose3d(x.replace(feats), weight, bias, **options, groups=2)
        assert_array_equal(fe.numpy(y.coords), fine)
        return y.feats

    check_against(fe, layer, dense, True, dtype)


@settings(max_examples=12)
@given(site_arrays(-2, 2, max_size=8), geometries())
def test_transposed(fe, backend, coords, geometry):
    check_transposed(fe, coords, *geometry)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_transposed_in_half_precision(fe, dtype):
    check_transposed(fe, awkward_sites(20), 3, {"stride": 2, "dilation": 1, "padding": None}, dtype)


def test_transposed_clips_to_a_declared_extent_and_can_be_undone(fe):
    x = fe.sparse([2, 1], line(1, 0), (2,), spatial_shape=(2, 1, 1))
    y = fe.ones_layer("SparseConvTranspose3d", 3, stride=2)(x)
    assert (fe.list(y), tuple(y.spatial_shape), len(y)) == ([1, 3, 2], (3, 1, 1), 2)
    assert y._scale == (Fraction(1, 2),) * 3
    back = fe.ones_layer("SparseInverseConv3d", 3, stride=2)(pickle.loads(pickle.dumps(y)))
    assert (fe.list(back), back._scale) == ([5, 4], (1, 1, 1))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("rows", "stride", "dtype"),
    [
        ((0, 9), 1, "float32"),
        ((9, 0), 2, "float32"),
        ((60, 40), 1, "float16"),
        ((60, 40), 2, "float32"),
    ],
)
def test_onto_given_sites(fe, backend, transposed, rows, stride, dtype):
    fine, coarse = awkward_sites(rows[0]), awkward_sites(rows[1], seed=1)
    # The reference's grids are sized for these sites, and then read at the given ones.
    dense = DenseConvolution(np.int32([[3, -8, -8, -8], [3, 8, 8, 8]]), 3, stride, groups=2)
    dense.coords, dense.out_coords = fine, coarse
    sources, targets = (coarse, fine) if transposed else (fine, coarse)
    x, onto = (fe.sparse(np.zeros(len(coords)), coords, (4,)) for coords in (sources, targets))
    function = fe.sparse_conv_transpose3d if transposed else fe.sparse_conv3d

    def layer(feats, weight, bias):
        y = function(x.replace(feats), weight, bias, stride, groups=2, onto=onto)
        assert_array_equal(fe.numpy(y.coords), targets)
        return y.feats

    check_against(fe, layer, dense, transposed, dtype)


def test_onto_takes_coordinates_and_checks_them(fe):
    x, layer = fe.sparse([1, 2, 4], line(0, 1, 2)), fe.ones_layer("SparseConv3d", 3, 0.5, stride=2)
    y = layer(x, fe.array(line(1, 9, 0)))
    assert (fe.list(y), y._scale) == ([6.5, 0.5, 3.5], (2, 2, 2))
    for error, message, onto in [
        (ValueError, "batch size of x", fe.sparse([1], line(0), (2,))),
        (ValueError, "distinct", fe.array(line(0, 0))),
        (ValueError, r"onto must have shape \(N, 4\)", fe.array(line(0)[:, 1:])),
        (TypeError, "onto must be", line(0)),
    ]:
        with pytest.raises(error, match=message):
            layer(x, onto)


def test_a_map_onto_other_sites_is_kept_as_long_as_they_are(fe):
    x, onto, layer = fe.sparse([1], line(0)), fe.sparse([1], line(1)), fe.SparseConv3d(1, 1, 3)
    gc.disable()
    try:
        layer(x, onto)
        (neighbours,) = map(weakref.ref, x._sites.cache_with(onto._sites).values())
        layer(x, onto)
        assert list(x._sites.cache_with(onto._sites).values()) == [neighbours()]
        del onto
        assert neighbours() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("case", MINKOWSKI)
def test_minkowski_recordings(fe, backend, case):
    arrays, options = load_file(GOLDEN / "minkowski.safetensors"), MINKOWSKI[case]["kwargs"]
    kernel, stride = triple(options["kernel_size"]), options.get("stride", 1)
    geometry = kernel, stride, options.get("dilation", 1)
    weight = arrays[f"{case}/state/kernel"].reshape(*kernel[::-1], 3, 5).transpose(4, 2, 1, 0, 3)
    feats, coords = arrays[f"{case}/feats"], arrays[f"{case}/in_coords"]
    if case.startswith("transpose"):
        fine = fe.sparse(np.zeros(73), arrays["coords"])
        x = fe.SparseConv3d(1, 1, *geometry, site_rule="minkowski")(fine)
        x = x.replace(fe.array(feats[np.lexsort(coords.T[::-1])]))
        layer, weight, stride = fe.SparseInverseConv3d(3, 5, *geometry), weight.swapaxes(0, 4), 1
    else:
        x, layer = fe.sparse(feats, coords), fe.SparseConv3d(3, 5, *geometry, site_rule="minkowski")
    y = fe.load(layer, {"weight": weight, "bias": arrays[f"{case}/state/bias"][0]})(x)
    actual, expected = fe.numpy(y.coords) * [1, *triple(stride)], arrays[f"{case}/out_coords"]
    ours, theirs = (np.lexsort(each.T) for each in (actual, expected))
    assert_array_equal(actual[ours], expected[theirs])
    assert_allclose(fe.numpy(y.feats)[ours], arrays[f"{case}/out_feats"][theirs], atol=1e-5)


def test_minkowski_windows_start_at_the_site_on_even_axes(fe):
    x, taps = (
        fe.sparse([2, 1, 4], line(0, -1, 1)),
        fe.array([1, 10], "float32").reshape(1, 2, 1, 1, 1),
    )
    assert fe.list(fe.sparse_conv3d(x, taps, site_rule="minkowski")) == [42, 21, 4]
    assert fe.list(fe.sparse_inverse_conv3d(x, taps, site_rule="minkowski")) == [12, 1, 24]
    with pytest.raises(ValueError, match="site_rule must be"):
        fe.SparseConv3d(1, 1, 3, site_rule="floor")


@settings(max_examples=15)
@given(site_arrays(), geometries())
def test_the_inverse_is_the_adjoint_under_minkowski_rule(coords, geometry):
    fe, (kernel, options), rng = front_end("torch"), geometry, np.random.default_rng(0)
    options = {
        "stride": options["stride"],
        "dilation": options["dilation"],
        "site_rule": "minkowski",
    }
    x = fe.sparse(rng.random(len(coords)), coords, dtype="float64")
    weight = fe.array(rng.random((1, *kernel, 1)))
    y = fe.sparse_conv3d(x, weight, **options)
    sites = np.unique(coords // [1, *triple(options["stride"])], axis=0)
    assert_array_equal(y.coords, coords if triple(options["stride"]) == (1, 1, 1) else sites)
    back = fe.sparse_inverse_conv3d(pickle.loads(pickle.dumps(y)), weight, **options)
    assert torch.allclose((x * back).feats.sum(), y.feats.square().sum())
