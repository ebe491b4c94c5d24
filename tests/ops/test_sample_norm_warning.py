"""A framework's own group or instance norm would take each row for a sample."""

import warnings

import pytest

from support.frontends import front_end

PAIR = [[0, 0, 0, 0], [0, 1, 0, 0]]


def own(fe):
    return fe.xp.nn if fe.name == "torch" else fe.nn


def warned(fe, *layers):
    net, x = fe.SparseSequential(*layers), fe.sparse([[1, 2, 3, 4], [5, 7, 9, 9]], PAIR)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        net(x), net(x)
    return [str(each.message) for each in caught if "Sparse" in str(each.message)]


@pytest.mark.parametrize("nested", [False, True])
def test_a_group_norm_on_rows_warns_once(fe, nested):
    norm = own(fe).GroupNorm(2, 4)
    (message,) = warned(fe, own(fe).Sequential(norm) if nested else norm, own(fe).GroupNorm(1, 4))
    assert "SparseGroupNorm" in message


def test_an_instance_norm_on_rows_warns_once():
    fe = front_end("torch")
    (message,) = warned(fe, own(fe).InstanceNorm1d(4))
    assert "InstanceNorm1d" in message and "SparseGroupNorm" in message


def test_norms_that_are_right_where_they_stand_do_not_warn(fe):
    layers = fe.SparseGroupNorm(2, 4), own(fe).LayerNorm(4), fe.SparseGlobalAvgPool()
    assert warned(fe, *layers, own(fe).GroupNorm(2, 4)) == []
