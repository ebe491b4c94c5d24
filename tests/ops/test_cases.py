"""Ordinary inputs that break other libraries, on every backend of both frameworks."""

import copy
import gc
import itertools
import pickle
import tracemalloc
import weakref

import numpy as np
import pytest

from support.oracle import line, random_sites

pytestmark = pytest.mark.usefixtures("backend")


@pytest.fixture
def x(fe):
    return fe.sparse([1, 2, 4], line(0, 1, 2))


def conv(fe, x, kernel=3, **options):
    return fe.ones_layer("SparseConv3d", kernel, **options)(x)


def xs(fe, x):
    return fe.numpy(x.coords)[:, 1].tolist()


def test_line(fe, x):
    out, (grad,) = fe.vjp(lambda feats: conv(fe, x.replace(feats)).feats, [x.feats])
    assert (fe.list(out), fe.list(grad)) == ([3, 7, 6], [2, 3, 2])


@pytest.mark.parametrize("axis", [1, 2, 3])
def test_orientation(fe, axis):
    x = fe.sparse([1, 2, 4], line(0, 1, 2, axis=axis))
    weight = np.zeros((1, 3, 3, 3, 1), np.float32)
    np.moveaxis(weight, axis, 1)[0, :, 1, 1, 0] = [1, 10, 100]
    assert fe.list(fe.sparse_conv3d(x, fe.array(weight))) == [210, 421, 42]
    assert fe.list(fe.sparse_inverse_conv3d(x, fe.array(weight))) == [12, 124, 240]


def test_weight_layout(fe):
    weight = fe.array(np.arange(1, 7).reshape(3, 1, 1, 1, 2), "float32")
    assert fe.list(fe.sparse_conv3d(fe.sparse([[1, 10]], line(0)), weight)) == [21, 43, 65]


def test_empty(fe):
    x = fe.sparse(np.zeros((0, 2)), line())

    def network(feats, *weights):
        y = fe.sparse_conv3d(x.replace(feats), weights[0])
        y = fe.sparse_conv3d(y, weights[1], stride=2)
        return fe.sparse_inverse_conv3d(y, weights[2], stride=2).feats

    shapes = [(3, 3, 3, 3, 2), (4, 2, 2, 2, 3), (4, 2, 2, 2, 5)]
    out, grads = fe.vjp(network, [x.feats, *(fe.array(np.ones(s), "float32") for s in shapes)])
    assert tuple(out.shape) == (0, 5)
    for grad, shape in zip(grads[1:], shapes, strict=True):
        np.testing.assert_array_equal(fe.numpy(grad), np.zeros(shape), strict=True)


def test_empty_samples(fe):
    coarse = conv(fe, conv(fe, fe.sparse([1], [[1, 0, 0, 0]], (3, 1))), 2, stride=2)
    fine = fe.ones_layer("SparseInverseConv3d", 2, stride=2)(coarse)
    assert fe.list(coarse.seqlen) == fe.list(fine.seqlen) == [0, 1, 0]


def test_duplicates(fe):
    x = fe.sparse([1, 2, 4], line(0, 0, 1))
    for options in ({}, {"stride": 2}):
        with pytest.raises(ValueError, match=r"rows 0 and 1 .*\(0, 0, 0, 0\).*merge_duplicates"):
            conv(fe, x, **options)
    assert fe.list(conv(fe, fe.SparseTensor(*fe.merge_duplicates(x.feats, x.coords, "sum")))) == [
        7,
        7,
    ]


def test_non_contiguous(fe):
    feats = fe.array([[9, 1], [9, 2], [9, 4]], "float32")[:, 1:]
    x = fe.SparseTensor(feats, fe.array(np.ascontiguousarray(line(0, 1, 2).T)).T)
    one = fe.array(1, "float32")
    weight, flat = fe.xp.broadcast_to(one, (1, 3, 3, 3, 1)), fe.xp.broadcast_to(one, (3, 1))
    out, grads = fe.vjp(lambda f, w: fe.sparse_conv3d(x.replace(f), w).feats, [feats, weight], flat)
    assert (fe.list(out), fe.list(grads[0])) == ([3, 7, 6], [2, 3, 2])
    assert fe.numpy(grads[1])[0, :, 1, 1, 0].tolist() == [3, 7, 6]


@pytest.mark.parametrize(
    ("coords", "grid"), [([[0, 0, 0, 0], [4, 0, 0, 0]], 1024), ([[0, 0, 0, 3], [0, 0, 1, 0]], 4)]
)
def test_keys_neither_overflow_nor_wrap(fe, coords, grid):
    assert fe.list(conv(fe, fe.sparse([1, 2], coords, spatial_shape=(grid,) * 3))) == [1, 2]


def test_negative(fe):
    x = fe.sparse([1, 2], line(-1, 0))
    assert fe.list(conv(fe, x)) == [3, 3]
    assert xs(fe, conv(fe, x, 2, stride=2)) == [-1, 0]


def test_border(fe):
    x = fe.sparse([1], line(7), spatial_shape=(8, 8, 8))
    gone = conv(fe, x, stride=2, padding=0)
    assert xs(fe, gone) == []
    assert fe.list(fe.ones_layer("SparseInverseConv3d", 3, bias=0.5, stride=2)(gone)) == [0.5]
    assert xs(fe, conv(fe, x, stride=2, padding=1)) == [3]


def test_batch_mates(fe):
    alone = fe.sparse([1, 2], line(0, 3))
    assert tuple(alone.spatial_shape) == (4, 1, 1)  # Reading it must not declare it.
    for x in (alone, fe.sparse([1, 2, 5], [*line(0, 3), [1, 9, 9, 9]])):
        y = conv(fe, x, stride=2, padding=1)[0]
        assert (xs(fe, y), fe.list(y)) == ([0, 1, 2], [1, 2, 2])


def test_no_leak_between_samples(fe):
    x = fe.sparse([1, 2, 10, 20], [[b, x, 0, 0] for b in (0, 1) for x in (0, 1)])
    assert fe.list(conv(fe, x)) == [3, 3, 30, 30]


def test_row_order(fe):
    x = fe.sparse([1, 2, 4, 8], [[1, 0, 0, 0], [0, 2, 0, 0], [1, 2, 0, 0], [0, 0, 0, 0]])
    assert fe.list(conv(fe, x)) == [1, 2, 4, 8]
    assert fe.list(conv(fe, x, 2, stride=2)) == [8, 2, 1, 4]


def test_cache_key(fe):
    x = fe.sparse([1, 2, 4], [[0, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0]])
    assert fe.list(conv(fe, x, (3, 1, 1))) == [3, 3, 4]
    assert fe.list(conv(fe, x, (1, 3, 1))) == [5, 2, 5]
    assert fe.list(conv(fe, x, 3)) == [7, 7, 7]
    assert fe.list(conv(fe, x, 3, dilation=2)) == [1, 2, 4]


def test_even_kernel(fe):
    x = fe.sparse([1], line(1), spatial_shape=(3, 1, 1))
    y = fe.sparse_conv3d(x, fe.array([1, 10], "float32").reshape(1, 2, 1, 1, 1), padding=0)
    assert (xs(fe, y), fe.list(y)) == ([0, 1], [10, 1])


def test_inverse(fe):
    coarse = conv(fe, fe.sparse([4, 1, 2], line(4, 0, 1), spatial_shape=(6, 6, 6)), 2, stride=2)
    y = fe.ones_layer("SparseInverseConv3d", 2, stride=2)(coarse)
    assert (xs(fe, y), fe.list(y), tuple(y.spatial_shape)) == ([4, 0, 1], [4, 3, 3], (6, 6, 6))
    assert (coarse._scale, y._scale) == ((2, 2, 2), (1, 1, 1))


@pytest.mark.parametrize("training", [True, False])
def test_bias(fe, x, training):
    layer = fe.ones_layer("SparseConv3d", 3, bias=0.5)
    layer.train(training)
    assert fe.list(layer(x)) == [3.5, 7.5, 6.5]
    assert fe.parameter_grads(layer, lambda: layer(x).feats.sum())["bias"].tolist() == [3]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies(fe, x, duplicate):
    layer = fe.ones_layer("SparseConv3d", 3)
    before = duplicate(layer)
    layer(x)
    after = duplicate(layer)
    fe.load(layer, {"weight": np.zeros((1, 3, 3, 3, 1), np.float32)})
    assert fe.list(before(x)) == fe.list(after(x)) == [3, 7, 6]
    assert fe.list(layer(x)) == [0, 0, 0]


@pytest.mark.slow
def test_no_leak_even_without_the_cycle_collector(fe):
    coords = random_sites(np.random.default_rng(0), 300)
    weight = fe.array(np.ones((1, 2, 2, 2, 1)), "float32")

    def step():
        x = fe.sparse(np.ones(300), coords)

        def network(weight):
            coarse = fe.sparse_conv3d(x, weight, stride=2)
            return fe.sparse_inverse_conv3d(coarse, weight, stride=2).feats

        fe.list(fe.vjp(network, [weight], x.feats)[1][0])
        return weakref.ref(x._sites)

    step()
    while gc.collect():  # Freeing earlier tests' cycles may leave others unreachable.
        pass
    gc.disable()
    tracemalloc.start()
    try:
        survivors = sum(step()() is not None for _ in range(1000))
        cyclic_garbage = gc.collect()
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        gc.enable()
    assert (survivors, cyclic_garbage) == (0, 0)
    assert held < 1000 * coords.nbytes / 10


@pytest.mark.slow
def test_repeatability(fe):
    rng = np.random.default_rng(0)
    coords = [(0, *cell) for cell in itertools.product(range(8), repeat=3)]
    x = fe.sparse(rng.standard_normal((512, 128)), coords)
    weight = fe.array(rng.standard_normal((128, 3, 3, 3, 128)), "float32")
    results = set()
    for _ in range(20):
        out, grads = fe.vjp(
            lambda f, w: fe.sparse_conv3d(x.replace(f), w).feats, [x.feats, weight], x.feats
        )
        results.add(b"".join(fe.numpy(array).tobytes() for array in (out, *grads)))
    assert len(results) == 1
