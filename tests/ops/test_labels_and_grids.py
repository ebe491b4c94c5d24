"""Voxelizing on any number of axes: label reductions, scales, bounds, target sites and lists."""

import collections
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import sparse3d_shared

SEEDS, AXES = st.integers(0, 2**16), st.integers(1, 4)
PICKS = {
    "min": min,
    "max": max,
    "first": lambda values: values[0],
    "mode": lambda values: min(values, key=lambda value: (-values.count(value), value)),
}
REDUCTIONS = PICKS | {"sum": sum, "mean": lambda values: sum(values) / len(values)}
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def merged_by_loop(sites, feats, reduce):
    """Each site's features, in Python's own numbers. Rows whose site is None are left out."""
    groups = collections.defaultdict(list)
    for site, row in zip(sites, feats.tolist(), strict=True):
        if site is not None:
            groups[site].append(row)
    return {
        site: [REDUCTIONS[reduce](column) for column in zip(*groups[site], strict=True)]
        for site in sorted(groups)
    }


def rows(fe, array):
    return fe.numpy(array).tolist()


@pytest.mark.parametrize("dtype", [*INTEGERS, "bool"])
@pytest.mark.parametrize("reduce", PICKS)
def test_integers_are_exact_to_their_limits(fe, reduce, dtype):
    rng = np.random.default_rng(0)
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    feats = rng.choice(np.array([low, low + 1, high // 2, high - 1, high], dtype), (90, 2))
    coords = rng.integers(0, 2, (90, 5))
    expected = list(merged_by_loop(map(tuple, coords.tolist()), feats, reduce).values())
    merged, _ = fe.merge_duplicates(fe.array(feats), fe.array(coords), reduce)
    assert (rows(fe, merged), fe.dtype_name(merged)) == (expected, dtype)
    merged, _ = sparse3d_shared.merge_duplicates(feats, coords, reduce)
    assert (merged.tolist(), merged.dtype) == (expected, dtype)
    x, _ = fe.voxelize(coords[:, 1:], feats, 1, batch=coords[:, 0], reduce=reduce)
    assert rows(fe, x.feats) == expected


@pytest.mark.parametrize("reduce", ["min", "first", "mode"])
def test_numpy_labels_come_out_ready_for_a_loss(fe, reduce):
    x, _ = fe.voxelize(np.zeros((3, 3)), np.uint8([2, 7, 2]), 1, reduce=reduce)
    assert (rows(fe, x.feats), fe.dtype_name(x)) == ([2], "int64")


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    ("reduce", "value", "gradient"),
    [
        ("min", -1, [0, 0, 0.5, 0, 0, 0.5, 0]),
        ("first", 5, [1, 0, 0, 0, 0, 0, 0]),
        ("mode", -1, [0, 0, 1, 0, 0, 0, 0]),
    ],
)
def test_gradients_reach_the_chosen_rows(fe, reduce, value, gradient, dtype):
    feats, coords = fe.array([5, 3, -1, 3, 4, -1, 9], dtype), fe.array([[0, 1]] * 7)
    out, (grad,) = fe.vjp(lambda f: fe.merge_duplicates(f, coords, reduce)[0], [feats])
    assert (fe.list(out), fe.list(grad), fe.dtype_name(out)) == ([value], gradient, dtype)


def test_nan_spreads_in_a_minimum_and_loses_a_tied_vote(fe):
    feats = fe.array([np.nan, 1, np.nan, 2, np.nan, np.inf, -0.0, -3, 0.0], "float32")
    coords = fe.array([[0, x] for x in (0, 0, 1, 1, 1, 2, 3, 3, 3)])
    for reduce, expected in [
        ("min", [np.nan] * 2 + [np.inf, -3]),
        ("mode", [1, np.nan, np.inf, 0]),
    ]:
        assert_array_equal(fe.list(fe.merge_duplicates(feats, coords, reduce)[0]), expected)


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("shape", [(0,), (0, 2, 3), (4, 0), (4, 2, 3)])
def test_any_shape_of_features(fe, reduce, shape):
    points, feats = np.zeros((shape[0], 2)), fe.array(np.ones(shape), "float32")
    x, _ = fe.voxelize(points, feats, 1, reduce=reduce)
    assert tuple(x.feats.shape) == (min(shape[0], 1), *shape[1:])
    x, _ = fe.voxelize(points, feats, 1, reduce=reduce, onto=fe.array([[0, 5, 5]]), fill=7)
    assert_array_equal(fe.numpy(x.feats), np.full((1, *shape[1:]), 7))


@given(SEEDS, AXES, st.sampled_from(list(REDUCTIONS)), st.booleans(), st.booleans())
def test_every_option_against_a_loop(fe, seed, axes, reduce, is_bounded, has_targets):
    rng = np.random.default_rng(seed)
    clouds = [rng.integers(-6, 7, (count, axes)) / 4 for count in rng.choice([0, 1, 40], 3)]
    feats = [rng.integers(-2, 2, (len(cloud), 2)).astype(np.float32) for cloud in clouds]
    scale, size, low, high = rng.choice([0.5, 1, 3], axes), 0.75, -1.25, 1.5
    options = {"reduce": reduce, "scale": scale, "fill": -9}
    options |= {"bounds": (low, high)} if is_bounded else {"origin": low}
    sites = [
        (sample, *(math.floor(cell) for cell in (point - low) / (size * scale)))
        if not is_bounded or all(low <= value < high for value in point)
        else None
        for sample, cloud in enumerate(clouds)
        for point in cloud
    ]
    merged = merged_by_loop(sites, np.concatenate(feats), reduce)
    order, onto = list(merged), None
    if has_targets:
        order = sorted({*order[::2], (0, *[0] * axes), (1, *[0] * axes)}, reverse=True)
        onto = np.array(order)
    x, voxel_of_point = fe.voxelize(
        [fe.array(cloud, "float32") for cloud in clouds],
        [fe.array(each) for each in feats],
        size,
        onto=fe.array(onto) if has_targets else None,
        **options,
    )
    for actual in (
        map(fe.numpy, (x.feats, x.coords, voxel_of_point)),
        sparse3d_shared.voxelize(clouds, feats, size, onto=onto, **options),
    ):
        values, coords, voxels = actual
        expected = np.reshape([merged.get(site, [-9, -9]) for site in order], (-1, 2))
        assert_allclose(values, expected, 1e-6, 1e-7)
        assert list(map(tuple, coords.tolist())) == order
        assert voxels.tolist() == [order.index(site) if site in order else -1 for site in sites]
    assert (len(x), x.scale) == (3, tuple(map(Fraction, scale.tolist())))
    if is_bounded:
        assert tuple(x.spatial_shape) == tuple(np.ceil((high - low) / (size * scale)))


@pytest.mark.parametrize("factor", [2, 3, 7])
def test_a_scale_gives_the_sites_of_downsampling(fe, factor):
    points = np.random.default_rng(0).integers(0, 300, (500, 3)) * 0.1  # All on borders.
    fine, _ = fe.voxelize(points, points, 0.1, reduce="max")
    coarse, _ = fe.voxelize(points, points, 0.1, reduce="max", scale=factor)
    assert not any(fe.list(coarse - fe.SparseDownsample(factor, "max")(fine)))
    assert coarse.scale == (factor,) * 3


def test_onto_keeps_the_link_and_the_maps(fe, searches):
    points = np.random.default_rng(0).uniform(0, 4, (200, 3))
    fine, _ = fe.voxelize(points, None, 0.5, bounds=(0, 5))
    mix, up = fe.ones_layer("SparseConv3d", 3), fe.ones_layer("SparseInverseConv3d", 2, stride=2)
    coarse = mix(fe.ones_layer("SparseConv3d", 2, stride=2)(fine))
    searched = len(searches)
    counts, voxel_of_point = fe.voxelize(points, np.ones((200, 1)), 0.5, reduce="sum", onto=coarse)
    assert (counts.scale, tuple(counts.spatial_shape)) == ((2, 2, 2), (5, 5, 5))
    assert fe.list(counts) == np.bincount(fe.numpy(voxel_of_point)).tolist()
    assert_array_equal(fe.numpy(coarse.coords)[fe.numpy(voxel_of_point), 1:], np.floor(points))
    assert rows(fe, up(mix(counts) + coarse).coords) == rows(fe, fine.coords)
    assert len(searches) == searched


def test_dropped_points_get_no_gradient_and_spoil_nothing(fe):
    points = np.array([[0.5], [1e30], [0.7], [2.5]])
    feats, onto = fe.array([[1], [np.nan], [3], [5]], "float32"), fe.array([[0, 1], [0, 0]])
    for options, expected in [({"onto": onto}, [0, 2]), ({"bounds": (0, 2)}, [2])]:
        out, (grad,) = fe.vjp(lambda f, o=options: fe.voxelize(points, f, 1, **o)[0].feats, [feats])
        assert (fe.list(out), fe.list(grad)) == (expected, [0.5, 0, 0.5, 0])


@pytest.mark.parametrize(("dtype", "fill"), [("int64", -(2**62) - 1), ("uint16", 65535)])
def test_labels_onto_sites_with_no_points(fe, dtype, fill):
    labels, onto = fe.array(np.array([4], dtype)), fe.array([[0, 1], [0, 0]])
    x, _ = fe.voxelize(np.zeros((1, 1)), labels, 1, reduce="mode", onto=onto, fill=fill)
    assert (fe.list(x), fe.dtype_name(x)) == ([fill, 4], dtype)


def test_bounds_give_one_grid_whatever_the_rounding(fe):
    low, high = (0, -40, -3), (70.4, 40, 1)
    points = np.array([low, np.nextafter(high, -np.inf), high])
    x, voxel_of_point = fe.voxelize(points, None, (0.05, 0.05, 0.1), bounds=(low, high))
    assert (tuple(x.spatial_shape), fe.list(voxel_of_point)) == ((1408, 1600, 40), [0, 1, -1])
    assert rows(fe, x.coords) == [[0, 0, 0, 0], [0, 1407, 1599, 39]]
    x, _ = fe.voxelize(np.full((1, 2), 5), None, 0.03, bounds=(0, 0.9), batch=np.array([2]))
    assert (tuple(x.to_dense().shape), len(x.feats)) == ((3, 1, 30, 30), 0)


def test_a_list_of_clouds_takes_joined_features_and_trailing_samples(fe):
    clouds = [np.zeros((2, 3), np.float32), np.zeros((0, 3)), np.array([[2**24 + 1.0, 0, 0]])]
    x, _ = fe.voxelize(clouds, np.array([1.0, 3, 5]), 1, batch_size=4)
    assert (fe.list(x), fe.list(x.seqlen)) == ([2, 5], [1, 0, 1, 0])
    assert rows(fe, x.coords)[1] == [2, 2**24 + 1, 0, 0]


def test_bad_input(fe):
    cloud, labels = np.zeros((2, 3)), np.zeros(2, np.int64)
    one, two = fe.sparse([1], [0, 0, 0, 0]), fe.sparse([1], [1, 0, 0, 0])
    for error, message, change in [
        (ValueError, "at least one array", {"points": []}),
        (TypeError, "Each item of points", {"points": [[0, 0, 0]]}),
        (ValueError, "differ only in", {"points": [cloud, cloud[:, :2]]}),
        (ValueError, "as a list", {"points": cloud[None]}),
        (ValueError, "Leave batch out", {"points": [cloud], "batch": labels}),
        (ValueError, "batch_size", {"points": [cloud, cloud], "batch_size": 1}),
        (ValueError, "each cloud", {"points": [cloud, cloud[:1]], "feats": [cloud[:1], cloud]}),
        (TypeError, "one dtype", {"points": [cloud] * 2, "feats": [labels, labels / 2]}),
        (ValueError, "voxel_size must be one number", {"voxel_size": (1, 1)}),
        (ValueError, "scale must be", {"scale": 0}),
        (ValueError, "two corners", {"bounds": (0, 0, 0, 1, 1, 1)}),
        (ValueError, "low < high", {"bounds": (0, (1, 0, 1))}),
        (ValueError, "finite corners", {"bounds": (0, np.inf)}),
        (ValueError, "Narrow them", {"bounds": (0, 1e12)}),
        (ValueError, "Leave origin out", {"bounds": (0, 1), "origin": 2}),
        (ValueError, "onto has scale", {"onto": one, "scale": 2}),
        (ValueError, "onto has 1 samples", {"onto": one, "batch_size": 2}),
        (ValueError, "batch must give", {"onto": two}),
        (ValueError, "as many clouds", {"onto": two, "points": [cloud]}),
        (ValueError, "batch size 1", {"onto": one, "batch": labels + 1}),
        (ValueError, "each axis of onto", {"onto": one, "points": cloud[:, :2]}),
        (ValueError, "distinct", {"onto": fe.array([[0, 0, 0, 0]] * 2)}),
        (ValueError, "outside", {"onto": fe.array([[0, 5, 0, 0]]), "bounds": (0, 2)}),
        (TypeError, "onto must hold integers", {"onto": one.feats}),
        (TypeError, "fill must be a number", {"onto": one, "fill": None}),
        (ValueError, "can hold", {"onto": one, "fill": 0.5, "feats": labels, "reduce": "mode"}),
    ]:
        with pytest.raises(error, match=message):
            fe.voxelize(**{"points": cloud, "feats": None, "voxel_size": 1} | change)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_points_on_the_bounds_in_their_own_precision(fe, dtype):
    x, rows = fe.voxelize(np.array([[-51.2], [0.7]], dtype), None, 0.1, bounds=(-51.2, 0.7))
    assert fe.list(rows) == [0, -1]
    assert fe.list(x.coords) == [0, 0]
