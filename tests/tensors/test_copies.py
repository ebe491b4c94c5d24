"""Deep copies and pickles of tensors."""

import copy
import pickle

import pytest
import torch

import sparse3d
from support.oracle import line

COPIES = [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]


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
