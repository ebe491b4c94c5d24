"""Convolution onto given sites."""

import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from support.oracle import (
    DenseConvolution,
    check_against,
    line,
)
from support.row_oracle import awkward_sites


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
