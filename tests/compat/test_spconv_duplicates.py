"""Rows that repeat a site, in the adapters that stand for spconv."""

import warnings

import pytest
import torch
from torch.testing import assert_close

from benchmarks.networks import ADAPTER as spconv
from sparse3d import use_backend
from sparse3d._arrays.framework import TORCH
from sparse3d._arrays.plan_ops import DevicePlanOps
from sparse3d.compat._spconv import duplicates
from support.spconv_cases import line, ones, values
from support.spconv_duplicates import NAMES, outcome, real_results

pytestmark = pytest.mark.filterwarnings("ignore:indices has duplicate")


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_outputs_and_gradients_match_real_spconv(name):
    theirs = real_results()[name]
    ours = outcome(spconv, name, theirs["state"])
    assert_close(ours.pop("gradients"), theirs["gradients"], atol=1e-5, rtol=1e-4)
    assert_close(ours, {key: theirs[key] for key in ours}, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["U-Net", "pool and inverse", "random 2"])
def test_planning_on_a_device_gives_the_same(name, monkeypatch):
    expected = outcome(spconv, name)
    monkeypatch.setattr(type(TORCH), "plan_ops", lambda self, like: DevicePlanOps(like.device))
    with use_backend("portable"):
        assert_close(outcome(spconv, name), expected, atol=1e-4, rtol=1e-4)


def gradient(out, x):
    return torch.autograd.grad(out.sum(), x.features)[0].flatten().tolist()


def test_each_layer_s_rule():
    x = line([0, 0], [1, 5])
    x.features.requires_grad_()
    centre = ones("SubMConv3d", 3)
    centre.weight.data.zero_()[0, 1, 1, 1] = 1
    assert values(centre(x)) == [1, 5] and gradient(centre(x).features, x) == [1, 1]
    coarse = ones("SparseConv3d", 2, 2, indice_key=0)(x)
    assert values(coarse) == [6] and values(ones("SparseInverseConv3d", 2, 0)(coarse)) == [6, 6]
    assert x.dense()[0, 0, 0, 0, 0] == 5 and gradient(x.dense(), x) == [1, 1]
    assert values(ones("SubMConv3d", 3)(line([1, 0, 1, 2], [2, 1, 100, 4]))) == [7, 3, 104, 106]


def test_pools_count_every_row():
    x = line([0, 1, 0, 4, 0], [1, 2, 9, 3, 9])
    x.features.requires_grad_()
    assert values(spconv.SparseAvgPool3d(2)(x)) == [5.25, 3]
    assert gradient(spconv.SparseMaxPool3d(2)(x).features, x) == [0, 0, 1, 1, 1]
    assert spconv.SparseGlobalMaxPool()(x).item() == 9
    assert spconv.SparseGlobalAvgPool()(x).item() == pytest.approx(4.8)


def test_autocast_and_second_derivatives():
    x, layer = line([1, 0, 1, 2], [2, 1, 8, 4]), spconv.SubMConv3d(1, 2, 3)
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(x).features.dtype == torch.bfloat16
    features, layer = x.features.double().requires_grad_(), layer.double()
    assert torch.autograd.gradgradcheck(
        lambda each: layer(x.replace_feature(each)).features.square(), features
    )


def test_the_warning_comes_once():
    duplicates._warn_of_duplicates.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for site in (0, 1):
            ones("SubMConv3d", 3)(line([site, site], [1, 5]))
    assert ["duplicate" in str(each.message) for each in caught] == [True]
