"""Values that a narrower type on the way would not hold."""

import importlib

import numpy as np
import pytest
import torch

from support.frontends import front_end
from support.oracle import random_sites

LABEL = 19660811  # Odd, and above 2^24.
PAIR = [[0, 0, 0, 0], [0, 1, 0, 0]]


@pytest.mark.parametrize("windowed", [False, True])
def test_attention_scores_may_exceed_float16(fe, windowed):
    def attend(feats):
        qkv = fe.SparseTensor(feats, fe.array(PAIR))
        if windowed:
            return fe.sparse_windowed_scaled_dot_product_self_attention(qkv, 4).feats
        return fe.sparse_scaled_dot_product_attention(qkv).feats

    feats = fe.array(np.reshape([[300, 300, 1], [300, 300, 3]], (2, 3, 1, 1)), "float16")
    out, (grad,) = fe.vjp(attend, [feats])
    assert (fe.list(out), fe.dtype_name(out)) == ([2, 2], "float16")
    assert fe.list(grad) == pytest.approx([0, -300, 1, 0, 300, 1], rel=0.01, abs=0.01)


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
@pytest.mark.parametrize(("reduce", "expected"), [("max", LABEL), ("sum", LABEL + 2)])
def test_numpy_integers_are_voxelized_exactly(fe, dtype, reduce, expected):
    x, _ = fe.voxelize(np.zeros((2, 3)), np.array([[LABEL], [2]], dtype), 1.0, reduce=reduce)
    assert fe.list(x) == [expected]


@pytest.mark.parametrize("reduce", ["max", "sum", "mean"])
def test_numpy_integers_that_float32_holds_become_float32(fe, reduce):
    x, _ = fe.voxelize(np.zeros((2, 3)), np.array([[6], [2]]), 1.0, reduce=reduce)
    assert (fe.list(x), fe.dtype_name(x.feats)) == ([getattr(np, reduce)([6, 2])], "float32")


def test_the_deviation_of_large_integers():
    for fe in map(front_end, ["torch", "mlx"]):
        x = fe.SparseTensor(fe.array([[LABEL], [LABEL + 2]]), fe.array(PAIR))
        assert fe.list(x.std()) == fe.list(x.std(1)) == [1]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-8)])
def test_rotary_attention_is_the_same_far_from_the_origin(fe, dtype, tolerance):
    rng = np.random.default_rng(0)
    coords, rope = random_sites(rng, 30), fe.SparseRotaryPositionEmbedder(24)
    feats, outs = rng.standard_normal((len(coords), 1, 24)), []
    for shift in (0, [0, 1541000, 12555100, -(2**30)]):
        x = fe.sparse(feats, coords + shift, dtype=dtype)
        rope(x.replace(fe.array(feats, "float32")))  # Its cached phases must not serve float64.
        outs.append(fe.list(fe.sparse_scaled_dot_product_attention(*rope(x, x), x)))
    np.testing.assert_allclose(*outs, rtol=0, atol=tolerance)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("pooled", [False, True])
def test_a_gradient_penalty_on_an_l1_loss(device, pooled):
    """The second derivative of `abs` is a tensor of zeros with no memory."""
    fe = front_end("torch", device)
    x = fe.sparse([1, 2], PAIR)
    x.feats.requires_grad_()
    conv = fe.ones_layer("SparseConv3d", 3, bias=0)
    y = fe.SparseDownsample(2)(conv(x)) if pooled else conv(x)
    (slope,) = torch.autograd.grad(y.feats.abs().sum(), x.feats, create_graph=True)
    slope.square().sum().backward()
    assert fe.list(x.feats.grad) == [0, 0]
    assert conv.weight.grad.sum().item() == (4 if pooled else 16)


def test_no_kernel_is_handed_a_tensor_without_memory(monkeypatch):
    """A GPU kernel would read address 0, with no bridge to notice."""
    fe, addresses = front_end("torch"), []
    kind = type(importlib.import_module("sparse3d._backends.portable").PORTABLE)

    def spy(name):
        original = getattr(kind, name)

        def kernel(self, *args):
            addresses.extend(each.data_ptr() for each in args if isinstance(each, torch.Tensor))
            return original(self, *args)

        monkeypatch.setattr(kind, name, kernel)

    spy("gather_multiply"), spy("weight_gradient")
    with fe.use_backend("portable"):
        test_a_gradient_penalty_on_an_l1_loss("cpu", False)
    assert addresses and all(addresses)


def test_float64_attention_keeps_every_digit(fe):
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 5, 1, 3))
    weights = np.exp(q[0, :, 0] @ k[0, :, 0].T / np.sqrt(3))
    out = fe.sparse_scaled_dot_product_attention(*map(fe.array, (q, k, v)))
    expected = weights @ v[0, :, 0] / weights.sum(1, keepdims=True)
    np.testing.assert_allclose(fe.numpy(out)[0, :, 0], expected, rtol=0, atol=1e-14)
