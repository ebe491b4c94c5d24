"""The smallest case of each fault that random programs, or reading for them, have shown."""

import copy
import pickle
import weakref

import numpy as np
import pytest
import torch

import sparse3d
from oracle import line

COPIES = [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]


def test_a_union_plan_goes_with_the_tensor_that_the_union_was_added_to(fe):
    x, y = fe.sparse([1], line(1)), fe.sparse([10, 20, 30], line(0, 1, 2))
    total = fe.sparse_add(x, y) + y
    assert fe.list(total) == [20, 41, 60]
    plan = weakref.ref(total._sites.cache)
    del total
    assert plan() is not None
    del y
    assert plan() is None


@pytest.mark.parametrize("duplicate", COPIES)
def test_copies_keep_float64(fe, duplicate):
    x = fe.sparse([1 / 3, 1e-300], line(0, 1), dtype="float64")
    for original in (x, fe.VarLenTensor(x.feats)):
        twin = duplicate(original)
        assert (twin.dtype, fe.list(twin)) == (x.dtype, [1 / 3, 1e-300])


@pytest.mark.parametrize("duplicate", COPIES)
def test_copies_on_the_meta_device_keep_their_sites_and_link(duplicate):
    x = sparse3d.SparseTensor(torch.ones(3, 2), torch.from_numpy(line(4, 0, 1)))
    twin = duplicate(sparse3d.SparseDownsample(2)(x.to("meta")))
    assert twin.feats.is_meta and twin.coords.is_meta and twin.spatial_shape == (3, 1, 1)
    fine = sparse3d.SparseUpsample(2)(twin)
    assert fine.feats.shape == (3, 2) and fine.spatial_shape == (5, 1, 1)


@pytest.mark.parametrize("name", ["SparseLayerNorm", "SparseLayerNorm32"])
def test_layer_norm_keeps_float64_precision(fe, name):
    feats = 1e6 + np.random.default_rng(0).standard_normal((2, 5))
    y = getattr(fe, name)(5, 1e-5, False)(fe.sparse(feats, line(0, 1), dtype="float64"))
    expected = (feats - feats.mean(1, keepdims=True)) / np.sqrt(feats.var(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(fe.numpy(y.feats), expected, rtol=0, atol=1e-8)
