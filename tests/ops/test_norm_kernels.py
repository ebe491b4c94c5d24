"""Batch and layer norm in training, alone and with the sum and ReLU that follow."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from torch import nn
from torch.utils.checkpoint import checkpoint

import sparse3d
from sparse3d_shared import use_backend
from sparse3d_shared._backends.cpu import norms
from sparse3d_shared._layers.rectified import normalise_and_rectify
from support.frontends import front_end
from support.oracle import assert_accurate, random_sites, rounded, value_and_grads

# The axis of the statistics, whether a ReLU follows, and the number of operands.
KINDS = {"layer": (1, False, 3), "batch": (0, False, 3), "relu": (0, True, 3), "sum": (0, True, 4)}


@pytest.fixture(params=["torch", "mlx"])
def fe(request):
    return front_end(request.param)


@pytest.fixture
def passes(monkeypatch):
    """The names of the kernels' passes so far."""
    names, run = [], norms.run_pass
    monkeypatch.setattr(norms, "run_pass", lambda *a, **k: names.append(a[3]) or run(*a, **k))
    return names


def layer_of(fe, kind):
    def layer(feats, weight, bias, *residual):
        x = fe.VarLenTensor(feats)
        norm = (fe.SparseLayerNorm if kind == "layer" else fe.SparseBatchNorm)(len(weight))
        owner = getattr(norm, "bn", norm)
        del owner.weight, owner.bias
        owner.weight, owner.bias = weight, bias
        if not KINDS[kind][1]:
            return norm(x).feats
        return normalise_and_rectify(norm, fe.SparseReLU(), x, *map(x.replace, residual)).feats

    return layer


def formula_of(kind, is_open=None):
    axis, rectifies, _ = KINDS[kind]

    def formula(x, weight, bias, residual=0):
        centred = x - x.mean(axis, keepdim=True)
        out = centred * (centred.square().mean(axis, keepdim=True) + 1e-5).rsqrt() * weight + bias
        out = out + residual
        return out * (out > 0 if is_open is None else is_open) if rectifies else out

    return formula


def operands_of(kind, rows, channels, dtype="float64", mean=0.0):
    """The operands, and a cotangent."""
    rng, shape = np.random.default_rng(rows), (rows, channels)
    feats, residual, cotangent = rng.standard_normal((3, *shape))
    arrays = [feats + mean, *rng.standard_normal((2, channels)), residual][: KINDS[kind][2]]
    return [rounded(each, dtype) for each in arrays], rounded(cotangent + feats + 1, dtype)


def check(fe, kind, rows, channels, dtype, mean=0.0):
    operands, cotangent = operands_of(kind, rows, channels, dtype, mean)
    arrays = [fe.array(each, dtype) for each in operands]
    out, grads = fe.vjp(layer_of(fe, kind), arrays, fe.array(cotangent, dtype))
    assert {fe.dtype_name(each) for each in (out, *grads)} == {dtype}
    actuals = [fe.numpy(each) for each in (out, *grads)]
    # Rounding may flip a ReLU at its kink. The outputs are compared with no such help.
    gated = formula_of(kind, torch.from_numpy(actuals[0] > 0))
    expected = [
        [
            value_and_grads(formula_of(kind), operands, cotangent, each)[0],
            *value_and_grads(gated, operands, cotangent, each)[1:],
        ]
        for each in (dtype, "float64")
    ]
    for number, results in enumerate(zip(actuals, *expected, strict=True)):
        if dtype == "float64":
            assert_allclose(results[0], results[2], rtol=1e-9, atol=1e-9)
        else:
            assert_accurate(f"result {number} of {kind}", *results, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@settings(max_examples=8)
@given(rows=st.integers(8, 700), channels=st.sampled_from([5, 8, 20, 23, 64, 131, 515]))
def test_every_shape_and_dtype_is_accurate(fe, dtype, rows, channels):
    for kind in KINDS:
        check(fe, kind, min(rows, 140_000 // channels), channels, dtype)


@pytest.mark.parametrize("kind", KINDS)
def test_the_formula_serves_a_forced_portable_backend(fe, kind, passes):
    with use_backend("portable"):
        check(fe, kind, 50, 5, "float32")
    assert passes == []


@pytest.mark.parametrize(("dtype", "mean"), [("float32", 1e6), ("float64", 1e13)])
@pytest.mark.parametrize("kind", ["batch", "layer"])
def test_a_huge_mean_costs_no_digit(fe, kind, dtype, mean):
    (feats, *parameters), cotangent = operands_of(kind, 3000, 24, dtype, mean)
    arrays = [fe.array(each, dtype) for each in (feats, *parameters)]
    out, grads = fe.vjp(layer_of(fe, kind), arrays, fe.array(cotangent, dtype))
    expected = value_and_grads(formula_of(kind), [feats - mean, *parameters], cotangent, "float64")
    for actual, wanted in zip((out, *grads), expected, strict=True):
        tolerance = 4 * np.finfo(dtype).eps * np.abs(wanted).max()
        assert_allclose(fe.numpy(actual), wanted, rtol=0, atol=4 * tolerance)


@pytest.mark.parametrize("kind", KINDS)
def test_a_nan_stays_in_its_channel_or_row(fe, kind):
    operands, _ = operands_of(kind, 40, 21, "float32")
    operands[0][3, 17] = np.nan
    out = fe.numpy(layer_of(fe, kind)(*(fe.array(each, "float32") for each in operands)))
    expected = np.isnan(operands[0]).any(KINDS[kind][0], keepdims=True)
    assert (np.isnan(out) == expected).all()


@pytest.mark.parametrize("kind", KINDS)
def test_higher_and_batched_derivatives_in_pytorch(kind):
    operands = [torch.from_numpy(each).requires_grad_() for each in operands_of(kind, 4, 3)[0]]
    layer = layer_of(front_end("torch"), kind)
    assert torch.autograd.gradcheck(layer, operands, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(layer, operands, fast_mode=True)


@pytest.mark.parametrize("kind", KINDS)
def test_mlx_transforms_agree_with_the_formula(kind):
    fe = front_end("mlx")
    mx, layer = fe.xp, layer_of(fe, kind)
    operands, cotangent = operands_of(kind, 9, 5)
    arrays, grad = [fe.array(each) for each in operands], fe.array(cotangent)
    steps, places = [mx.cos(each) for each in arrays], range(len(arrays))
    gradient = mx.grad(lambda *arrays: (layer(*arrays) ** 2 * grad).sum(), places)

    def results():
        yield from mx.jvp(layer, arrays, steps)[1]
        yield from mx.jvp(lambda feats: layer(feats, *arrays[1:]), arrays[:1], steps[:1])[1]
        yield from mx.jvp(gradient, arrays, steps)[1]
        yield from mx.vjp(gradient, arrays, steps)[1]
        yield from mx.vmap(lambda grad: mx.vjp(layer, arrays, [grad])[1])(mx.stack([grad, -grad]))
        yield from mx.vmap(gradient)(*(mx.stack([each, 2 * each]) for each in arrays))
        yield from mx.vjp(mx.checkpoint(layer), arrays, [grad])[1]

    actuals = [fe.numpy(each) for each in results()]
    with use_backend("portable"):
        for actual, expected in zip(actuals, results(), strict=True):
            assert_allclose(actual, fe.numpy(expected), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("shape", [(30, 4), (30, 4, 3)])
@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}]
)
def test_statistics_are_tracked_as_pytorch_tracks_them(fe, options, shape):
    ours, theirs = fe.SparseBatchNorm(4, **options), nn.BatchNorm1d(4, **options)
    for feats in np.random.default_rng(0).normal(2, 3, (3, *shape)).astype(np.float32):
        out = fe.numpy(ours(fe.VarLenTensor(fe.array(feats))).feats)
        assert_allclose(out, theirs(torch.from_numpy(feats)).detach(), rtol=0, atol=2e-6)
    for name, value in theirs.state_dict().items():
        assert_allclose(fe.state(ours)[f"bn.{name}"], value, rtol=1e-6)


def network_and_cloud(fe):
    rng = np.random.default_rng(0)
    x = fe.sparse(rng.standard_normal((60, 2)), random_sites(rng, 60, (6, 6, 6)))
    return fe.SparseUNet(2, 3, (4, 6)), x


def test_a_unet_trains_in_four_passes_for_each_norm_and_calls_no_relu(fe, passes, monkeypatch):
    net, x = network_and_cloud(fe)
    with monkeypatch.context() as patch:
        patch.setattr(fe.SparseReLU, "forward" if fe.name == "torch" else "__call__", None)
        fe.parameter_grads(net, lambda: net(x).feats.sum())
    assert sorted(passes) == sorted(["moments", "output", "gradient sums", "gradient"] * 10)
    net.eval()(x)
    assert len(passes) == 40


def test_replaced_children_are_called(fe):
    net, x = network_and_cloud(fe)
    before = fe.numpy(net(x).feats)
    net.relu = fe.SparseActivation(lambda feats: feats * (feats > 0))
    assert_allclose(fe.numpy(net(x).feats), before, rtol=0, atol=1e-5)
    net.relu = fe.SparseActivation(lambda feats: feats * 0)
    assert (fe.numpy(net(x).feats) == fe.numpy(net.head.bias)).all()


@pytest.mark.parametrize("path", ["relu", "stem.norm", "stem.norm.bn", "decoders.0.0.second.norm"])
@pytest.mark.parametrize("hook", ["forward", "forward_pre", "global"])
def test_hooks_see_what_comes_before_the_relu(path, hook):
    net, x = network_and_cloud(front_end("torch"))
    child, seen, before = net.get_submodule(path), [], net(x).feats

    def note(module, inputs, *outputs):
        value = (*inputs, *outputs)[-1]
        if module is child:
            seen.append(bool(getattr(value, "feats", value).min() < 0))

    register = nn.modules.module.register_module_forward_hook
    with (register if hook == "global" else getattr(child, f"register_{hook}_hook"))(note):
        assert torch.equal(net(x).feats, before)
    assert seen == ([hook == "forward_pre"] * 9 if path == "relu" else [True])


def test_a_checkpoint_may_be_recomputed_on_another_backend():
    net, x = network_and_cloud(front_end("torch"))
    net = sparse3d.SparseSequential(net, sparse3d.SparseLayerNorm(3)).double()
    x, twin = x.replace(x.feats.double()), copy.deepcopy(net)
    twin(x).feats.sin().sum().backward()
    with use_backend("portable"):
        out = checkpoint(lambda feats: net(x.replace(feats)).feats, x.feats, use_reentrant=False)
    out.sin().sum().backward()
    for ours, theirs in zip(net.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


def test_the_thread_count_changes_no_bit_of_any_pass():
    fe, before = front_end("torch"), torch.get_num_threads()

    def bits(threads, kind):
        torch.set_num_threads(threads)
        operands, cotangent = operands_of(kind, 9000, 24)
        out, grads = fe.vjp(layer_of(fe, kind), [*map(fe.array, operands)], fe.array(cotangent))
        return [fe.numpy(each).tobytes() for each in (out, *grads)]

    try:
        for kind in ("layer", "sum"):
            assert bits(1, kind) == bits(3, kind)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("is_sparse", [True, False])
def test_a_sequence_gives_its_norm_the_relu_that_follows(fe, is_sparse, monkeypatch):
    relu = fe.SparseReLU() if is_sparse else getattr(fe, "nn", nn).ReLU()
    norm, (_, x) = fe.SparseBatchNorm(2), network_and_cloud(fe)
    monkeypatch.setattr(type(relu), "forward" if fe.name == "torch" else "__call__", None)
    out = fe.SparseSequential(norm, relu, fe.SparseActivation(lambda feats: -feats))(x)
    assert (fe.numpy(out.feats) == -np.maximum(fe.numpy(norm(x).feats), 0)).all()
