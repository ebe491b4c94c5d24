"""Passes on PyTorch's meta device, by which `prepare_maps` plans a model."""

import pytest
import torch

import sparse3d
from sparse3d.data import prepare_maps


@pytest.fixture
def x():
    coords = torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0], [0, 2, 0, 0]])
    return sparse3d.SparseTensor(torch.ones(3, 2), coords)


@pytest.mark.parametrize("name", ["cpu", "portable"])
def test_weightless_layers_are_planned_with_a_backend_forced(x, name, searches):
    layers = sparse3d.SparseMaxPool3d(2), sparse3d.SparseDownsample(2)
    model = sparse3d.SparseSequential(*layers, sparse3d.SparseGlobalSumPool())
    with sparse3d.use_backend(name):
        prepare_maps(x, model)
        assert len(searches) == 1
        assert model(x).tolist() == [[1, 1]]
    assert len(searches) == 1


def test_a_meta_pass_leaves_a_live_tensor_its_mask(x):
    layer = sparse3d.SparseDownsample(2)
    coarse = layer(x)
    hollow = layer(x.to("meta"))
    assert coarse.get_spatial_cache("subdivision").sum(1).tolist() == [2, 1]
    assert hollow.get_spatial_cache("subdivision").is_meta
    assert len(sparse3d.SparseUpsample(2)(hollow).feats) == 3
