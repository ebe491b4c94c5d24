"""MinkowskiEngine's geometry."""

import json
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file

from support.frontends import front_end
from support.oracle import (
    line,
    triple,
)
from support.processes import ROOT
from support.strategies import geometries, site_arrays

GOLDEN = ROOT / "tests" / "golden"
MINKOWSKI = json.loads((GOLDEN / "minkowski.json").read_text())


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
