"""Voxelizing points and merging duplicates."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import sparse3d_shared

SITES = st.lists(st.tuples(st.integers(0, 1), *[st.integers(-1, 0)] * 3), max_size=70)


@given(SITES, st.sampled_from(["mean", "sum", "max"]))
def test_merge_duplicates(fe, sites, reduce):
    coords = np.array(sites, np.int64).reshape(-1, 4)
    feats = np.random.default_rng(0).standard_normal((len(coords), 2)) - 3
    distinct = sorted(set(sites))
    groups = [feats[(coords == site).all(1)] for site in distinct]
    expected = np.array([getattr(np, reduce)(group, 0) for group in groups]).reshape(-1, 2)
    ours = map(fe.numpy, fe.merge_duplicates(fe.array(feats), fe.array(coords), reduce))
    for merged, merged_coords in (ours, sparse3d_shared.merge_duplicates(feats, coords, reduce)):
        assert_allclose(merged, expected)
        assert_array_equal(merged_coords, np.int32(distinct).reshape(-1, 4), strict=True)


def test_means_voxels_and_gradients(fe):
    points = fe.array([[0.9, 0, 0], [-0.1, 0, 0], [0.6, 0.2, 0], [0.5, 0, 0.4]], "float32")
    feats = fe.array([[1], [2], [3], [8]], "float32")
    x, voxel_of_point = fe.voxelize(points, feats, 0.5)
    assert (fe.list(x), fe.list(x.coords)) == ([2, 4], [0, -1, 0, 0, 0, 1, 0, 0])
    assert fe.list(voxel_of_point) == [1, 0, 1, 1]
    for reduce, expected in [("mean", [1 / 3, 1, 1 / 3, 1 / 3]), ("max", [0, 1, 0, 1])]:
        _, (grad,) = fe.vjp(
            lambda f, r=reduce: fe.voxelize(points, f, 0.5, reduce=r)[0].feats, [feats]
        )
        assert_allclose(fe.list(grad), expected, 1e-6)


def test_float64_positions_are_quantised_before_any_rounding(fe):
    points = np.array([[770500.01, 6277550.01 + 0.1 * n, 3.01] for n in range(5)])
    x, _ = fe.voxelize(points, np.ones((5, 1)), 0.1)
    assert fe.list(x.coords[:, 2]) == [62775500 + n for n in range(5)]
    assert fe.dtype_name(x) == "float32"
    x, _ = fe.voxelize(points, None, (1, 0.2, 1), origin=[770500, 6277550, 0])
    assert (fe.list(x.coords[:, 2]), fe.list(x)) == ([0, 1, 2], [1, 1, 1])


def test_batches_and_empty_input(fe):
    colours = fe.array(np.uint8([[250], [9], [253]]))
    x, _ = fe.voxelize(np.zeros((3, 3)), colours, 1, batch=fe.array([1, 0, 1]), batch_size=3)
    assert (fe.list(x), fe.list(x.seqlen)) == ([9, 251.5], [1, 1, 0])
    x, voxel_of_point = fe.voxelize(np.zeros((0, 3)), np.zeros((0, 2)), 1)
    assert (tuple(x.shape), len(x.feats), len(voxel_of_point)) == ((1, 2), 0, 0)


def test_sums_of_small_integers_do_not_wrap(fe):
    merged, _ = fe.merge_duplicates(
        fe.array(np.uint8([[250], [250]])), fe.array([[0] * 4] * 2), "sum"
    )
    assert fe.list(merged) == [500]


def test_numpy_alone():
    feats, coords, voxel_of_point = sparse3d_shared.voxelize(np.eye(3), np.eye(3), 2)
    assert_allclose(feats, [[1 / 3] * 3])
    assert (coords.tolist(), voxel_of_point.tolist()) == ([[0, 0, 0, 0]], [0, 0, 0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"points": np.array([[0, 0, 0], [0, np.nan, 0]])}, "finite.*row 1"),
        ({"points": np.full((2, 3), 1e12)}, "int32.*origin"),
        ({"points": np.zeros((2, 5))}, r"\(N, 3\)"),
        ({"feats": np.zeros((3, 1))}, "each of the 2 rows"),
        ({"voxel_size": 0}, "voxel_size"),
        ({"origin": np.inf}, "origin"),
        ({"batch": np.array([0, -1])}, "negative"),
        ({"batch": np.array([0.0, 1.0])}, "integer"),
        ({"batch": np.array([0, 2]), "batch_size": 2}, "batch size 2"),
        ({"reduce": "median"}, "reduce"),
    ],
)
def test_bad_input(fe, change, message):
    with pytest.raises(ValueError, match=message):
        fe.voxelize(**{"points": np.zeros((2, 3)), "feats": None, "voxel_size": 1} | change)


@pytest.mark.parametrize(("reduce", "expected"), [("max", 65535), ("sum", 65540)])
@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_unsigned_intensities(fe, dtype, reduce, expected):
    intensities = fe.array(np.array([[5], [65535]], dtype))
    assert fe.list(fe.voxelize(np.zeros((2, 3)), intensities, 1, reduce=reduce)[0]) == [expected]
