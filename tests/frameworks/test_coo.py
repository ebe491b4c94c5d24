"""To and from `torch.sparse_coo_tensor`."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from sparse3d import SparseTensor
from support.oracle import random_sites


@given(
    extent=st.lists(st.integers(1, 4), min_size=1, max_size=4).map(tuple),
    rows=st.integers(0, 20),
    channels=st.sampled_from([(), (3,), (2, 2)]),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.int64]),
)
def test_a_round_trip_keeps_every_entry(extent, rows, channels, dtype):
    rng = np.random.default_rng(rows)
    coords = torch.from_numpy(random_sites(rng, rows, extent))
    feats = torch.from_numpy(rng.integers(-2, 3, (len(coords), *channels))).to(dtype)
    expected = torch.zeros(3, *extent, *channels, dtype=dtype)
    for site, row in zip(coords.tolist(), feats, strict=True):
        expected[tuple(site)] = row

    coo = SparseTensor(feats, coords, (3,), spatial_shape=extent).to_sparse_coo()
    torch.sparse_coo_tensor(  # Raises if it only claims to be coalesced.
        coo.indices(), coo.values(), coo.shape, check_invariants=True, is_coalesced=True
    )
    assert torch.equal(coo.to_dense(), expected)

    back = SparseTensor.from_sparse_coo(coo)
    assert (back.shape, back.spatial_shape) == ((3, *channels), extent)
    assert back.coords.tolist() == sorted(coords.tolist())
    assert torch.equal(back.feats, expected[tuple(back.coords.long().T)])


@pytest.mark.parametrize("rows", [0, 2])
def test_without_a_declared_extent_the_sites_give_it(rows):
    x = SparseTensor(torch.ones(rows, 5), torch.tensor([[1, 2, 0], [0, 0, 3]])[:rows])
    assert x.to_sparse_coo().shape == (len(x), *x.spatial_shape, 5)


def test_gradients_pass_both_ways_and_duplicates_are_summed():
    values = torch.tensor([[1.0], [2.0], [4.0]], requires_grad=True)
    indices = [[0, 0, 0], [3, 1, 3]]
    coo = torch.sparse_coo_tensor(indices, values, (1, 5, 1), check_invariants=True)
    x = SparseTensor.from_sparse_coo(coo)
    assert (x.coords.tolist(), x.feats.tolist()) == ([[0, 1], [0, 3]], [[2], [5]])
    unsorted = SparseTensor(x.feats.flip(0), x.coords.flip(0))
    (unsorted.to_sparse_coo().to_dense()[0, :, 0] * torch.arange(4)).sum().backward()
    assert_close(values.grad, torch.tensor([[3.0], [1.0], [3.0]]))


@pytest.mark.parametrize(
    ("coords", "message"), [([[0, 1], [0, -1]], "non-negative"), ([[0, 1], [0, 1]], "distinct")]
)
def test_sites_that_coo_cannot_hold(coords, message):
    with pytest.raises(ValueError, match=message):
        SparseTensor(torch.ones(2, 1), torch.tensor(coords)).to_sparse_coo()


def test_other_arguments_are_refused():
    for other in (torch.ones(2, 2), np.ones((2, 2))):
        with pytest.raises(TypeError, match="from_dense"):
            SparseTensor.from_sparse_coo(other)
    for rank in (1, 6):
        with pytest.raises(ValueError, match=r"to_sparse\(1 \+ D\)"):
            SparseTensor.from_sparse_coo(torch.ones((2,) * rank).to_sparse())
