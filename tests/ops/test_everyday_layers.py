"""Instance norm, dropout, leaky ReLU, powers and initialisers, in both frameworks."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from support.fusing import assert_agree, cloud, randomised, work_of
from support.oracle import random_sites


def on_axes(fe, feats, axes=3, dtype="float32"):
    """In three samples, whose rows are mixed and the last of which is empty."""
    coords = random_sites(np.random.default_rng(0), len(feats), (len(feats) + 1,) * axes)
    return fe.SparseTensor(fe.array(feats, dtype), fe.array(coords), (3,)), coords[:, 0]


def standardised(values, axes, eps=1e-5):
    centred = values - values.mean(axes, keepdims=True)
    return centred / np.sqrt(values.var(axes, keepdims=True) + eps)


@given(axes=st.integers(1, 4), rows=st.integers(0, 30), training=st.booleans())
def test_instance_norm_standardises_each_sample(fe, axes, rows, training):
    rng = np.random.default_rng(rows)
    feats, weight, bias = rng.normal(size=(rows, 3)), rng.normal(size=3), rng.normal(size=3)
    (x, samples), expected = on_axes(fe, feats, axes), np.zeros_like(feats)
    for sample in set(samples):
        expected[samples == sample] = standardised(feats[samples == sample], 0, 0.1)
    plain, affine = (fe.SparseInstanceNorm(3, 0.1, affine=each) for each in (False, True))
    assert fe.state(plain) == {}
    assert_allclose(fe.numpy(plain.train(training)(x).feats), expected, atol=1e-5)
    assert_allclose(fe.numpy(affine(x).feats), expected, atol=1e-5)
    fe.load(affine, {"weight": np.float32(weight), "bias": np.float32(bias)})
    assert_allclose(fe.numpy(affine(x).feats), expected * weight + bias, atol=1e-5)


@pytest.mark.parametrize("axes", [1, 2, 3, 4])
def test_the_other_norms_take_any_axes(fe, axes):
    feats = np.random.default_rng(0).normal(size=(20, 4))
    (x, samples), grouped = on_axes(fe, feats, axes), feats.reshape(20, 2, 2).copy()
    for sample in set(samples):
        grouped[samples == sample] = standardised(grouped[samples == sample], (0, 2))
    for norm, expected in [
        (fe.SparseBatchNorm(4), standardised(feats, 0)),
        (fe.SparseLayerNorm(4), standardised(feats, 1)),
        (fe.SparseGroupNorm(2, 4), grouped.reshape(20, 4)),
    ]:
        assert_allclose(fe.numpy(norm(x).feats), expected, atol=1e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda fe: fe.SparseInstanceNorm(3, affine=True),
        lambda fe: fe.SparseLeakyReLU(),
        lambda fe: fe.SparseLeakyReLU(2),
        lambda fe: fe.SparseDropout(1.0),
        lambda fe: lambda x: x**3 + 2**x + (x * x + 1) ** x,
    ],
)
def test_the_frameworks_agree(both, make):
    feats, cotangent = np.random.default_rng(0).normal(size=(2, 20, 3))
    feats[0], results = 0, []
    for fe in both:
        (x, _), layer = on_axes(fe, feats), make(fe)
        out, (grad,) = fe.vjp(
            lambda f, x=x, layer=layer: layer(x.replace(f)).feats,
            [x.feats],
            fe.array(cotangent, "float32"),
        )
        results.append([fe.numpy(out), fe.numpy(grad)])
    assert_allclose(*results, rtol=1e-5, atol=1e-5)


def test_powers_take_what_other_operators_do(fe):
    feats, each = np.random.default_rng(0).uniform(0.5, 2, (2, 8, 2))
    (x, samples), dense = on_axes(fe, feats), fe.array(each[:3], "float32")
    for actual, expected in [
        (x**2, feats**2),
        (np.float32(2) ** x, 2**feats),
        (x**x, feats**feats),
        (x**dense, feats ** each[samples]),
    ]:
        assert_allclose(fe.numpy(actual.feats), expected, rtol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_dropout_drops_values_and_keeps_sites(fe, dtype):
    (fe.xp.manual_seed if fe.name == "torch" else fe.xp.random.seed)(0)
    (x, _), layer = on_axes(fe, np.ones((200, 20)), dtype=dtype), fe.SparseDropout(0.75)
    y = layer(x)
    assert y._sites is x._sites and y.dtype == x.dtype and fe.list(layer(x)) != fe.list(y)
    assert set(fe.list(y)) == {0, 4} and np.mean(fe.list(y)) == pytest.approx(1, abs=0.1)
    out, (grad,) = fe.vjp(lambda feats: layer(x.replace(feats)).feats, [x.feats])
    assert_array_equal(fe.numpy(grad), fe.numpy(out))
    assert fe.list(layer.eval()(x)) == fe.list(x)


def test_bad_arguments(fe):
    with pytest.raises(ValueError, match="between 0 and 1"):
        fe.SparseDropout(1.5)
    with pytest.raises(ValueError, match="num_features"):
        fe.SparseInstanceNorm(0)
    with pytest.raises(ValueError, match="4 channels"):
        fe.SparseInstanceNorm(4)(cloud(fe))
    for layer in (fe.SparseInstanceNorm(3), fe.SparseDropout(), fe.SparseLeakyReLU()):
        with pytest.raises(TypeError, match="x must be"):
            layer(cloud(fe).feats)


@pytest.mark.parametrize("slope", [0.1, 2])
def test_a_fused_convolution_takes_leaky_relu_across_dropout(fe, slope):
    layers = fe.SparseConv3d(3, 4, 3), fe.SparseDropout(), fe.SparseLeakyReLU(slope)
    net, x = randomised(fe, fe.SparseSequential(*layers)), cloud(fe, 1)
    fused = fe.fuse(net, cloud(fe))
    assert_agree(fe, fused(x), net(x))
    assert work_of(fe, fused, x) == {"product": 1, "leaky_relu": 1}


@pytest.mark.parametrize(
    ("kind", "options", "taps"),
    [
        ("SparseConv3d", {}, 27),
        ("SparseConv3d", {"groups": 4}, 27),
        ("SparseInverseConv3d", {"groups": 2}, 27),
        ("SparseConvTranspose2d", {}, 9),
        ("SparseConv1d", {}, 3),
        ("SparseConv4d", {"kernel_shape": "cross"}, 9),
    ],
)
@pytest.mark.parametrize("draw", ["kaiming_normal_", "kaiming_uniform_"])
def test_initialisers_read_the_layout(fe, draw, kind, options, taps):
    (fe.xp.manual_seed if fe.name == "torch" else fe.xp.random.seed)(0)
    layer, groups = getattr(fe, kind)(32, 96, 3, **options), options.get("groups", 1)
    fans = taps * 32 // groups, taps * 96 // groups
    assert fe.conv_fans(layer) == fans
    for mode, fan in zip(("fan_in", "fan_out"), fans, strict=True):
        weight = fe.state(getattr(fe, draw)(layer, 0.5, mode))["weight"]
        assert weight.std() == pytest.approx((2 / 1.25 / fan) ** 0.5, rel=0.03)
        assert (abs(weight).max() < 1.8 * weight.std()) == ("uniform" in draw)


def test_an_initialiser_finds_a_models_convolutions_and_leaves_the_rest(fe):
    net = fe.SparseSequential(fe.SparseUNet(3, 2, widths=(4, 8)), fe.SparseLinear(2, 2))
    before = fe.state(net)
    assert fe.kaiming_normal_(net, nonlinearity="relu") is net
    for key, value in fe.state(net).items():
        assert np.array_equal(value, before[key]) == (value.ndim != 5), key


def test_an_initialiser_refuses_what_it_cannot_read(fe):
    layer = fe.SparseConv3d(2, 2, 3)
    with pytest.raises(TypeError, match="Pass the layer"):
        fe.kaiming_normal_(layer.weight)
    with pytest.raises(ValueError, match="hold a sparse convolution"):
        fe.kaiming_normal_(fe.SparseLinear(2, 2))
    for name in ("mode", "nonlinearity"):
        with pytest.raises(ValueError, match=name):
            fe.kaiming_uniform_(layer, **{name: "other"})
