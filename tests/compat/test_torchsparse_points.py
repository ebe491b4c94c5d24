"""torchsparse's functions on points, and its data loading."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from sparse3d.compat._torchsparse import hashing, loading, points
from support.torchsparse_kit import installed

INT32 = st.integers(-(2**31), 2**31 - 1)


@given(st.lists(INT32, min_size=4, max_size=4))
def test_the_hash_is_fnv_folded_to_60_bits(row):
    value = 14695981039346656037
    for cell in row:
        value = (value ^ cell % 2**32) * 1099511628211 % 2**64
    assert hashing.sphash(torch.IntTensor([row])).item() == value >> 60 ^ value % 2**60


@given(st.lists(st.integers(-3, 3), max_size=6), st.lists(st.integers(-3, 3), max_size=6))
def test_a_query_finds_the_first_match(queries, references):
    found = hashing.sphashquery(*(torch.LongTensor(each) for each in (queries, references)))
    assert found.tolist() == [references.index(q) if q in references else -1 for q in queries]


@given(st.integers(0, 99), st.integers(0, 20))
def test_points_and_voxels_exchange_features_and_gradients(seed, count):
    generator = torch.Generator().manual_seed(seed)
    feats = torch.randn(count, 3, dtype=torch.float64, generator=generator, requires_grad=True)
    voxel, corners = (
        torch.randint(-1, 6, size, generator=generator) for size in ([count], [count, 8])
    )
    weights = torch.rand(count, 8, dtype=torch.float64, generator=generator)
    counts = points.spcount(voxel.int(), 6)
    ours = points.spdevoxelize(points.spvoxelize(feats, voxel, counts), corners, weights)
    members = (voxel == torch.arange(6)[:, None]).double()
    means = members @ feats / members.sum(1, keepdim=True).clamp(min=1)
    plain = (means[corners] * (weights * (corners >= 0))[:, :, None]).sum(1)
    assert counts.dtype == torch.int32 and counts.tolist() == members.sum(1).tolist()
    assert_close(ours, plain)
    assert_close(*(torch.autograd.grad(out.square().sum(), feats) for out in (ours, plain)))


def test_autocast_leaves_the_means_of_coordinates_exact():
    cells = torch.tensor([[4097.0, 3, 5, 0]] * 3)
    with torch.autocast("cpu", torch.bfloat16):
        means = points.spvoxelize(cells, torch.zeros(3).long(), torch.IntTensor([3]))
        narrow = points.spdevoxelize(means.bfloat16(), torch.zeros(1, 8).int(), torch.ones(1, 8))
    assert means.round().tolist() == [[4097, 3, 5, 0]] and narrow.dtype == torch.bfloat16


def test_quantising_takes_a_size_for_each_axis_and_leaves_its_input():
    cloud = np.array([[5, 5, 5], [-3, 1, 9], [4, 4, 4]], np.int32)
    cells, inverse = loading.sparse_quantize(cloud, (2, 3, 4), return_inverse=True)
    assert cells.tolist() == [[-2, 0, 2], [2, 1, 1]] and inverse.tolist() == [1, 0, 1]
    assert loading.sparse_quantize_14(cloud).tolist() == [[0, 0, 5], [7, 3, 0], [8, 4, 1]]
    assert cloud[1, 0] == -3 and loading.sparse_quantize_14(cloud[:0]).shape == (0, 3)


@pytest.mark.parametrize("version", ["2.1", "1.4"])
def test_spdownsample_gives_a_layer_s_sites(version):
    ts = installed(version)
    coords = torch.IntTensor([[0, 2, 4, 0], [0, 6, 6, 0], [0, 3, 5, 0]])
    expected = {"2.1": [[0, 1, 2, 0], [0, 3, 3, 0]], "1.4": [[0, 2, 4, 0], [0, 6, 6, 0]]}
    assert ts.nn.functional.spdownsample(coords).tolist() == expected[version]


ROWS = torch.ones(2, 1)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: hashing.sphash(torch.ones(1, 4)), "must hold integers"),
        (lambda: hashing.sphash(torch.ones(1, 3).int()), r"\(N, 4\)"),
        (lambda: hashing.GPUHashTable(8).lookup_vals(torch.ones(1).long()), "empty"),
        (lambda: points.spcount(torch.IntTensor([2]), 2), "reaches 2"),
        (lambda: points.spvoxelize(ROWS, torch.IntTensor([0]), torch.ones(1)), "each of 2"),
        (lambda: points.spdevoxelize(ROWS, torch.full((1, 8), 2), torch.ones(1, 8)), "reaches 2"),
        (lambda: points.spdevoxelize(ROWS, torch.ones(8, 1).int(), torch.ones(8, 1)), "N, 8"),
        (lambda: points.calc_ti_weights(torch.ones(2, 3), torch.ones(8, 2)), r"in 1\.4"),
        (lambda: loading.sparse_quantize(np.full((1, 3), np.nan)), "finite"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
