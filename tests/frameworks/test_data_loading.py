"""Sparse tensors through a `DataLoader`."""

import copy
import multiprocessing

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

import sparse3d
from sparse3d.data import collate, prepare_maps
from support.oracle import random_sites


def sample(rows):
    rng = np.random.default_rng(rows)
    coords = torch.from_numpy(random_sites(rng, rows, batch_size=1))
    x = sparse3d.SparseTensor(torch.from_numpy(rng.random((rows, 2), "f4")), coords, (1, 2))
    return {"x": x, "labels": sparse3d.VarLenTensor(torch.arange(rows)), "rows": rows}


class Preparing:
    def __init__(self, model):
        self.model = model

    def __call__(self, sizes):
        batch = collate([sample(rows) for rows in sizes])
        prepare_maps(batch["x"], self.model)
        return batch | {"twin": -batch["x"]}


def test_collate():
    batch = collate([sample(rows) for rows in (3, 0, 2)])
    assert batch["x"].coords[:, 0].tolist() == [0, 0, 0, 2, 2]
    assert batch["labels"].feats.tolist() == [0, 1, 2, 0, 1]
    assert batch["rows"].tolist() == batch["labels"].seqlen.tolist() == [3, 0, 2]


@pytest.mark.parametrize("start", [None, "fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_maps_prepared_in_a_worker_arrive_with_the_batch(searches, start):
    if start not in (None, *multiprocessing.get_all_start_methods()):
        pytest.skip(f"needs {start}")
    model = sparse3d.SparseUNet(2, 3, (4, 6, 8))
    sizes = [90, 70, 0, 0, 50, 1]
    expected = [
        copy.deepcopy(model)(collate([sample(rows) for rows in sizes[n : n + 2]])["x"]).feats
        for n in (0, 2, 4)
    ]
    before = copy.deepcopy(model.state_dict())
    workers = {"num_workers": 1, "multiprocessing_context": start, "timeout": 120} if start else {}
    batches = list(DataLoader(sizes, 2, collate_fn=Preparing(model), **workers))
    assert_close(model.state_dict(), before)
    searches.clear()
    for batch, wanted in zip(batches, expected, strict=True):
        y = model(batch["x"])
        y.feats.sum().backward()
        assert_close(y.feats, wanted, rtol=0, atol=0)
        assert batch["twin"].coords is batch["x"].coords
    assert searches == []


def test_pinning_reaches_the_features_and_keeps_the_sites(device, monkeypatch):
    if device == "cpu":  # Memory is pinned only for a GPU, so a recorded copy stands in.
        copies = []

        def pin(tensor):
            copies.append(tensor.clone())
            return copies[-1]

        monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
        monkeypatch.setattr(torch.Tensor, "is_pinned", lambda t: any(t is c for c in copies))
    batch = sample(5)
    pinned = pin_memory(batch)
    for key in ("x", "labels"):
        assert pinned[key].feats.is_pinned() and not batch[key].feats.is_pinned()
        assert_close(pinned[key].feats, batch[key].feats)
    assert pinned["x"]._sites is batch["x"]._sites


def one_row_of_sample(indices):
    return sparse3d.SparseTensor(torch.ones(1, 2), torch.tensor([[*indices, 0, 0, 0]]))


@pytest.mark.parametrize(("batch", "message"), [(-1, "negative"), (2**40, "int32")])
def test_bad_coords_from_a_worker_raise_at_their_first_use(batch, message):
    (x,) = DataLoader([batch], collate_fn=one_row_of_sample, num_workers=1, timeout=120)
    with pytest.raises(ValueError, match=message):
        sparse3d.SparseConv3d(2, 2, 3)(x)


@pytest.mark.parametrize("convert", [lambda x: x, torch.nn.SyncBatchNorm.convert_sync_batchnorm])
def test_maps_are_prepared_through_every_kind_of_batch_norm(searches, convert):
    layers = sparse3d.SparseBatchNorm(2, momentum=None), sparse3d.SparseConv3d(2, 2, 3)
    prepare_maps(sample(5)["x"], convert(torch.nn.Sequential(*layers)))
    assert len(searches) == 1


@pytest.mark.slow
def test_a_dataset_of_sparse_tensors_reaches_spawned_workers():
    dataset = [sparse3d.SparseDownsample(2)(sample(rows)["x"]) for rows in (30, 0, 20, 9)]
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "timeout": 120}
    up = sparse3d.SparseUpsample(2)
    for x, expected in zip(DataLoader(dataset, None, **options), dataset, strict=True):
        assert_close((up(x).coords, up(x).feats), (up(expected).coords, up(expected).feats))


class SameSitesTwice(torch.nn.Module):
    def forward(self, x):
        weight = x.feats.new_ones(2, 3, 3, 3, 2)
        coarse = sparse3d.SparseMaxPool3d(2)(x), sparse3d.SparseDownsample(2)(x)
        return [sparse3d.sparse_conv3d(each, weight) for each in coarse][-1]


def test_maps_shared_by_two_layers_arrive_too(searches):
    model, options = SameSitesTwice(), {"num_workers": 1, "timeout": 120}
    (batch,) = DataLoader([90, 70], 2, collate_fn=Preparing(model), **options)
    searches.clear()
    model(batch["x"])
    assert searches == []
