"""Transposed convolution, which makes new sites."""

import pickle
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from numpy.testing import assert_array_equal

from support.oracle import (
    DenseConvolution,
    check_against,
    check_layer,
    line,
    random_sites,
    triple,
)
from support.row_oracle import awkward_sites
from support.strategies import geometries, site_arrays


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


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        (4, {"stride": 4, "padding": 0}),
        ((3, 5, 2), {"stride": (4, 5, 3), "dtype": "float16"}),
        ((5, 3, 2), {"stride": (5, 3, 2), "dilation": (2, 1, 3), "groups": 2}),
    ],
)
def test_large_windows_that_never_overlap(fe, backend, kernel, options, inverse):
    coords = random_sites(np.random.default_rng(0), 150, (9, 9, 9))
    check_layer(fe, coords, (4, 6), kernel, inverse, **options)


def test_a_far_site_that_a_stride_dropped_limits_nothing(fe):
    x = fe.sparse([1, 2], [[0, 0, 0, 0], [0, 2**30 + 1, 0, 0]])
    near = fe.ones_layer("SparseConv3d", 1, stride=2, padding=0)(x)
    assert fe.list(fe.ones_layer("SparseConvTranspose3d", 1, stride=8)(near)) == [1]
