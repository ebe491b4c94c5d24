"""What spares MLX work on a CPU: gradients only where needed, and kernels for linear layers."""

import gc
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

from sparse3d_shared import use_backend
from sparse3d_shared._backends.cpu.backend import CpuBackend
from support.frontends import front_end
from support.oracle import random_sites


@pytest.fixture
def fe(monkeypatch):
    """MLX, with small layers treated as large ones are."""
    fe = front_end("mlx")
    monkeypatch.setattr("sparse3d_mlx._autograd.products._WORTH_SPARING", 0)
    monkeypatch.setattr("sparse3d_mlx._autograd.products._WORTH_A_KERNEL", 0)
    with use_backend("cpu"):
        yield fe


@pytest.fixture
def launches(monkeypatch):
    names = []

    def count(name):
        product = getattr(CpuBackend, name)
        monkeypatch.setattr(CpuBackend, name, lambda *a: names.append(name) or product(*a))

    count("gather_multiply")
    count("weight_gradient")
    return names


@pytest.fixture(params=["submanifold", "strided", "linear"])
def case(request, fe):
    """A function of features, a weight and a bias, and those three."""
    rng = np.random.default_rng(0)
    x = fe.sparse(np.zeros(30), random_sites(rng, 30, (4, 4, 4)))

    def convolution(feats, weight, bias):
        stride = 2 if request.param == "strided" else 1
        return fe.sparse_conv3d(x.replace(feats), weight, bias, stride).feats

    def linear(feats, weight, bias):
        layer = fe.SparseLinear(3, 5)
        layer.weight, layer.bias = weight, bias
        return layer(x.replace(feats)).feats

    layer, shapes = convolution, [(30, 3), (5, 3, 3, 3, 3), (5,)]
    if request.param == "linear":
        if sys.platform == "darwin":
            pytest.skip("MLX's own product serves there")
        layer, shapes = linear, [(30, 2, 3), (5, 3), (5,)]
    return layer, [fe.array(rng.standard_normal(shape)) for shape in shapes]


def test_only_needed_gradients_are_computed(fe, case, launches):
    layer, arrays = case
    for place, expected in enumerate([["gather_multiply"], ["weight_gradient"], []]):
        launches.clear()
        fe.xp.eval(fe.xp.grad(lambda *arrays: layer(*arrays).sum(), place)(*arrays))
        assert launches == ["gather_multiply", *expected]


def test_every_transform_agrees_with_the_portable_backend(fe, case):
    mx, (layer, arrays) = fe.xp, case
    steps, grad = [mx.cos(each) for each in arrays], mx.sin(layer(*arrays))

    def loss(*arrays):
        return (layer(*arrays) ** 2 * grad).sum()

    def results():
        yield layer(*arrays)
        yield from mx.jvp(layer, arrays, steps)[1]
        yield from mx.jvp(lambda bias: layer(*arrays[:2], bias), arrays[2:], steps[2:])[1]
        yield from mx.vmap(lambda grad: mx.vjp(layer, arrays, [grad])[1])(mx.stack([grad, -grad]))
        yield from mx.vjp(mx.checkpoint(layer), arrays, [grad])[1]
        for place, step in enumerate(steps):  # Each gradient, differentiated in every operand.
            yield from mx.vjp(mx.grad(loss, place), arrays, [step])[1]
            yield from mx.jvp(mx.grad(loss, place), arrays, steps)[1]

    actuals = [fe.numpy(each) for each in results()]
    with use_backend("portable"):
        for actual, expected in zip(actuals, results(), strict=True):
            assert_allclose(actual, fe.numpy(expected), rtol=1e-9, atol=1e-9)


def test_an_edit_after_the_forward_pass_reaches_no_gradient(fe, case):
    layer, (feats, weight, bias) = case

    def loss(weight, edits):
        own = feats + 0
        out = layer(own, weight, bias)
        if edits:
            own *= 0
        return out.sum()

    assert fe.list(fe.xp.grad(loss)(weight, True)) == fe.list(fe.xp.grad(loss)(weight, False))


def test_a_training_loop_keeps_no_arrays(fe):
    rng, net, held = np.random.default_rng(0), fe.SparseUNet(2, 3, (4, 6)), []
    x = fe.sparse(rng.standard_normal((60, 2)), random_sites(rng, 60, (6, 6, 6)))
    # MLX counts whole buffers, and its cache may serve an array with one of nearly twice the size,
    # depending on which its worker thread has freed so far.
    cache_limit = fe.xp.set_cache_limit(0)
    fe.xp.clear_cache()
    gc.collect()
    gc.disable()
    try:
        for _ in range(11):
            fe.parameter_grads(net, lambda: net(x).feats.sum())
            fe.xp.eval(net.state)
            fe.xp.synchronize()
            held.append(fe.xp.get_active_memory())
    finally:
        gc.enable()
        fe.xp.set_cache_limit(cache_limit)
    assert held[1] > 0 and held[1:] == [held[1]] * 10


def test_a_large_layer_copies_neither_its_weight_nor_its_input(fe):
    mx, x = fe.xp, fe.sparse(np.ones((64, 4096)), [(0, 0, 0, z) for z in range(64)])
    layer = fe.SparseConv3d(4096, 4, 3)
    mx.eval(layer(x).feats)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(layer(x).feats)
    assert mx.get_peak_memory() - before < min(x.feats.nbytes, layer.weight.nbytes) / 2
