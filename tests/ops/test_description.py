"""A layer's settings are checked once, yet may be assigned, and autograd runs only if needed."""

import sys

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

import sparse3d
from sparse3d import SparseTensor
from sparse3d._autograd.products import _GatherMultiply
from sparse3d._autograd.row_reduce import _ReduceRows
from sparse3d_shared._ops.convolution import _checked
from support.oracle import random_sites


@pytest.fixture
def x():
    coords = torch.from_numpy(random_sites(np.random.default_rng(0), 40))
    return SparseTensor(torch.randn(40, 2), coords)


def calls_of(function):
    """The code objects that a call enters."""
    codes = []
    sys.setprofile(lambda frame, event, _: event == "call" and codes.append(frame.f_code))
    try:
        function()
    finally:
        sys.setprofile(None)
    return codes


@pytest.mark.parametrize("setting", [{"stride": 2}, {"dilation": (1, 2, 1)}, {"padding": 0}])
def test_an_assigned_setting_takes_effect(x, setting):
    layer, built = sparse3d.SparseConv3d(2, 3, 3), sparse3d.SparseConv3d(2, 3, 3, **setting)
    built.load_state_dict(layer.state_dict())
    layer(x)
    setattr(layer, *setting.popitem())
    assert_close(layer(x).data, built(x).data)


def test_a_list_edited_in_place_takes_effect(x):
    layer = sparse3d.SparseMaxPool3d(2)
    layer.stride = [2, 2, 2]
    layer(x)
    layer.stride[0] = 1
    assert_close(layer(x).data, sparse3d.SparseMaxPool3d(2, (1, 2, 2))(x).data)


@pytest.mark.parametrize(
    "name, value",
    [("stride", (1, 1.0, 1)), ("dilation", [True, 1, 1]), ("groups", 1.0), ("groups", True)],
)
def test_a_value_that_only_equals_a_valid_one_is_refused(x, name, value):
    layer = sparse3d.SparseConv3d(2, 3, 3)
    layer(x)
    setattr(layer, name, value)
    with pytest.raises(TypeError, match=f"{name} must be an int"):
        layer(x)


def test_a_cached_plan_does_not_excuse_a_smaller_extent(x):
    layer = sparse3d.SparseConv3d(2, 3, 3)
    layer(x)
    with pytest.raises(ValueError, match="outside the declared spatial_shape"):
        layer(x._on(x.feats, x._sites.variant((1, 1, 1), None)))


@pytest.mark.parametrize("layer", [sparse3d.SparseConv3d(2, 3, 3), sparse3d.SparseAvgPool3d(2)])
def test_a_repeated_call_checks_no_settings_and_enters_autograd_only_for_a_gradient(x, layer):
    x.feats.requires_grad_()
    entries = {each.forward.__code__ for each in (_GatherMultiply, _ReduceRows)}
    assert entries.intersection(calls_of(lambda: layer(x)))
    with torch.no_grad():
        codes = calls_of(lambda: layer(x))
    assert entries.isdisjoint(codes)
    assert "rule_of" not in [code.co_name for code in codes]
    assert _checked.__code__ not in codes


@pytest.mark.parametrize("layer", [sparse3d.SparseConv3d(2, 3, 3), sparse3d.SparseAvgPool3d(2)])
def test_unsupported_transforms_raise_even_when_nothing_requires_grad(backend, x, layer):
    x = x._on(x.feats, x._sites)  # As a layer returns it: with no coords array to fail first.

    def run(feats):
        return layer(x.replace(feats)).feats

    with torch.no_grad():
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
            run(forward_ad.make_dual(x.feats, torch.ones_like(x.feats)))
        with pytest.raises(RuntimeError, match="functorch"):
            torch.func.jvp(run, (x.feats,), (x.feats,))
        with pytest.raises(RuntimeError, match="functorch"):
            torch.func.vmap(run)(x.feats[None])
