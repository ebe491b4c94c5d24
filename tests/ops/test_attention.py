"""Norms, attention and transformer blocks: TRELLIS.2's recordings, and dense equivalents."""

import inspect
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from safetensors.numpy import load_file

import sparse3d.transformer
from support.frontends import EPSILON, mlx_name
from support.oracle import line, random_sites, value_and_grads
from support.processes import ROOT
from support.strategies import site_arrays, triples

GOLDEN = ROOT / "tests" / "golden"
CASES = {
    name: case
    for name, case in json.loads((GOLDEN / "trellis2.json").read_text()).items()
    if "sample" not in name and "channel" not in name
}


def build(fe, layer, kwargs):
    owner = fe.api.transformer if layer in sparse3d.transformer.__all__ else fe.api
    module = getattr(owner, layer if fe.name == "torch" else mlx_name(layer))(**kwargs)
    return module.to(fe.array(0).device) if fe.name == "torch" else module


def recorded(fe, name, **options):
    """The case's layer with its weights, its inputs, and the expected features."""
    case, arrays = CASES[name], load_file(GOLDEN / "trellis2.safetensors")
    prefix = f"{name}/state/"
    state = {key.removeprefix(prefix): v for key, v in arrays.items() if key.startswith(prefix)}
    layer = fe.load(build(fe, case["layer"], case["kwargs"] | options), state)
    extras = [fe.array(arrays[f"{name}/{extra}"]) for extra in case["extra_inputs"]]
    x = fe.sparse(arrays[f"{name}/feats"], arrays["coords"])
    return layer, [x, *extras], arrays[f"{name}/out_feats"]


@pytest.mark.parametrize("name", CASES)
def test_recordings(fe, name):
    layer, inputs, expected = recorded(fe, name)
    assert_allclose(fe.numpy(layer(*inputs).feats), expected, rtol=0, atol=1e-4)


def gradients(fe, name, **options):
    layer, (x, *extras), expected = recorded(fe, name, **options)
    probe = fe.array(np.cos(np.arange(expected.size)).reshape(expected.shape), "float32")
    _, grads = fe.vjp(lambda f, *rest: layer(x.replace(f), *rest).feats, [x.feats, *extras], probe)
    by_key = fe.parameter_grads(layer, lambda: (layer(x, *extras).feats * probe).sum())
    return by_key | dict(enumerate(map(fe.numpy, grads)))


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        allowed = 1e-4 * max(1, abs(value).max())
        assert_allclose(actual[key], value, 0, allowed, equal_nan=False, err_msg=str(key))


@pytest.mark.parametrize("name", CASES)
def test_gradients_agree_across_frameworks(both, name):
    assert_same(*(gradients(fe, name) for fe in both))


@pytest.mark.parametrize("name", ["block", "modulated_cross_block"])
def test_checkpointed_blocks_run_again_and_give_the_same(fe, name, monkeypatch):
    mlp, calls = type(recorded(fe, name)[0].mlp), []
    call = mlp.__call__
    monkeypatch.setattr(mlp, "__call__", lambda *args: calls.append(1) or call(*args))
    expected = gradients(fe, name)
    plain_calls = len(calls)
    calls.clear()
    assert_same(gradients(fe, name, use_checkpoint=True), expected)
    assert len(calls) > plain_calls


@pytest.mark.parametrize("name", CASES)
def test_row_order_empty_samples_and_no_rows(fe, name):
    layer, (x, *extras), expected = recorded(fe, name)
    # Reversed rows, and an empty sample in front.
    coords = fe.numpy(x.coords)[::-1] + np.int32([1, 0, 0, 0])
    extras = [fe.xp.concatenate([extra[:1], extra]) for extra in extras]
    moved = fe.sparse(fe.numpy(x.feats)[::-1], coords)
    assert_allclose(fe.numpy(layer(moved, *extras).feats)[::-1], expected, rtol=0, atol=1e-4)
    empty = moved.replace(moved.feats[:0], moved.coords[:0])
    assert tuple(layer(empty, *extras).feats.shape) == (0, expected.shape[1])
    grads = fe.parameter_grads(layer, lambda: layer(empty, *extras).feats.sum())
    assert not any(grad.any() for grad in grads.values())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", CASES)
def test_half_precision(fe, name, dtype):
    layer, (x, *extras), expected = recorded(fe, name)
    half = getattr(fe.xp, dtype)
    layer.to(half) if fe.name == "torch" else layer.set_dtype(half)
    y = layer(x.to(half), *(fe.array(fe.numpy(extra), dtype) for extra in extras))
    assert fe.dtype_name(y) == dtype
    assert abs(fe.numpy(y.feats) - expected).mean() < 4 * EPSILON[dtype] * expected.std()


def masked_attention(allowed):
    """Dense attention over all rows at once, where `allowed` is true."""

    def attend(q, k, v):
        scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
        weights = scores.exp() * torch.from_numpy(allowed)
        return torch.einsum("hqk,khd->qhd", weights / weights.sum(-1, True).clamp(min=1e-30), v)

    return attend


def check_attention(fe, function, allowed):
    rng, (queries, keys) = np.random.default_rng(0), allowed.shape
    *arrays, probe = (rng.standard_normal((n, 2, 4)) for n in (queries, keys, keys, queries))
    out, grads = fe.vjp(
        function, [fe.array(a, "float32") for a in arrays], fe.array(probe, "float32")
    )
    expected = value_and_grads(masked_attention(allowed), arrays, probe, "float64")
    for ours, theirs in zip([out, *grads], expected, strict=True):
        assert_allclose(fe.numpy(ours), theirs, rtol=0, atol=1e-5)


@given(site_arrays(max_size=120), triples(2, 9), triples(-3, 3))
def test_windows_equal_masked_dense_attention(fe, coords, size, shift):
    x, cells = (
        fe.sparse(np.zeros(len(coords)), coords),
        (coords + np.array([0, *shift])) // [1, *size],
    )

    def attend(*parts):
        qkv = x.replace(fe.xp.stack(parts, 1))
        return fe.sparse_windowed_scaled_dot_product_self_attention(qkv, size, shift).feats

    check_attention(fe, attend, (cells[:, None] == cells).all(2))


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 20)), min_size=1, max_size=6))
def test_cross_attention_equals_masked_dense_attention(fe, lengths):
    sides = list(zip(*lengths, strict=True))
    layouts = [fe.VarLenTensor.layout_from_seqlen(side) for side in (*sides, sides[1])]
    queries, keys = (np.repeat(np.arange(len(side)), side) for side in sides)

    def attend(*parts):
        q, k, v = map(fe.VarLenTensor, parts, layouts)
        return fe.sparse_scaled_dot_product_attention(q, v=v, k=k).feats

    check_attention(fe, attend, queries[:, None] == keys)


def test_dense_queries(fe):
    def attend(q, k, v):
        kv = fe.VarLenTensor(fe.xp.stack([k, v], 1), [slice(0, 1), slice(1, 5)])
        return fe.sparse_scaled_dot_product_attention(q.reshape(2, 3, 2, 4), kv).reshape(6, 2, 4)

    check_attention(fe, attend, np.repeat([0, 1], 3)[:, None] == [0, 1, 1, 1, 1])


def test_windowed_cross_attention(fe):
    fine = random_sites(np.random.default_rng(0), 150)
    coarse = np.unique(fine // [1, 2, 2, 2], axis=0)[::-1]
    x, context = (fe.sparse(np.zeros(len(coords)), coords) for coords in (fine, coarse))

    def attend(q, k, v, kv_size=2):
        operands = x.replace(q), context.replace(fe.xp.stack([k, v], 1))
        return fe.sparse_windowed_scaled_dot_product_cross_attention(*operands, 4, kv_size).feats

    check_attention(fe, attend, (fine[:, None] // [1, 4, 4, 4] == coarse // [1, 2, 2, 2]).all(2))
    with pytest.raises(ValueError, match="same number of non-empty windows"):
        attend(*(fe.array(np.ones((len(c), 1, 2)), "float32") for c in (fine, coarse, coarse)), 1)


def test_rotary_embedding_depends_on_offsets_alone(fe):
    rope, feats = fe.SparseRotaryPositionEmbedder(14), np.ones((2, 1, 14))
    dots = []
    for start in (0, -9):
        x = fe.sparse(feats, [[0, start, 0, 2], [0, start + 3, 0, 1]])
        first, second = fe.numpy(rope(x).feats)
        dots.append((first * second).sum())
    assert dots == pytest.approx([2 * np.cos([3, 0.03, 0, 0, 1, 0.01, 0]).sum()] * 2, 1e-5)


@pytest.mark.parametrize("layer", ["SparseLayerNorm", "SparseLayerNorm32"])
def test_layer_norm_is_per_row(fe, layer):
    rng = np.random.default_rng(0)
    feats, weight, bias = rng.standard_normal((6, 2, 3)), *rng.standard_normal((2, 2, 3))
    norm = fe.load(build(fe, layer, {"normalized_shape": [2, 3]}), {"weight": weight, "bias": bias})
    centred = feats - feats.mean((1, 2), keepdims=True)
    expected = centred / np.sqrt(feats.var((1, 2), keepdims=True) + 1e-5) * weight + bias
    x = fe.VarLenTensor(fe.array(feats, "float32"))
    assert_allclose(fe.numpy(norm(x).feats), expected, rtol=0, atol=1e-5)
    assert tuple(norm(x[:0]).feats.shape) == (0, 2, 3)
    with pytest.raises(ValueError, match="normalized_shape"):
        norm(x.reshape(6))


@pytest.mark.parametrize("layer", ["SparseLayerNorm32", "SparseGroupNorm32"])
def test_the_32_forms_do_not_overflow_float16(fe, layer):
    kwargs = {"normalized_shape": 2} if "Layer" in layer else {"num_groups": 1, "num_channels": 2}
    y = build(fe, layer, kwargs)(fe.VarLenTensor(fe.array([[60000, -60000]], "float16")))
    assert (fe.dtype_name(y), fe.list(y)) == ("float16", [1, -1])


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"num_heads": 3}, "must divide"),
        ({"attn_mode": "swin"}, "attn_mode"),
        ({"attn_mode": "windowed"}, "window_size"),
        ({"attn_mode": "double_windowed", "window_size": 3}, "even"),
        ({"type": "cross", "use_rope": True}, "Cross-attention"),
        ({"num_heads": 8, "use_rope": True}, "even"),
    ],
)
def test_bad_settings(fe, kwargs, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fe.SparseMultiHeadAttention(**{"channels": 8, "num_heads": 2} | kwargs)


def test_bad_operands(fe):
    layer, (x, mod, context), _ = recorded(fe, "modulated_cross_block")
    for inputs, message in [
        ((x, mod[:, :5], context), "mod must have shape"),
        ((x, mod, context[:1]), "batch size"),
        ((x, mod, context[..., :3]), "context must have 12"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer(*inputs)
    with pytest.raises(ValueError, match=r"\(T, 3, H, D\)"):
        fe.sparse_scaled_dot_product_attention(x)
    with pytest.raises(TypeError, match=r"\(q, kv\)"):
        fe.sparse_scaled_dot_product_attention(x, qkv=x)


def test_both_transformer_modules_have_the_same_names_and_arguments(both):
    ours, theirs = (fe.api.transformer for fe in both)
    assert [mlx_name(name) for name in ours.__all__] == theirs.__all__
    for name in ours.__all__:
        twins = getattr(ours, name), getattr(theirs, mlx_name(name))
        assert len({str(inspect.signature(twin)) for twin in twins}) == 1


@pytest.mark.parametrize("name", ["SparseLayerNorm", "SparseLayerNorm32"])
def test_layer_norm_keeps_float64_precision(fe, name):
    feats = 1e6 + np.random.default_rng(0).standard_normal((2, 5))
    y = getattr(fe, name)(5, 1e-5, False)(fe.sparse(feats, line(0, 1), dtype="float64"))
    expected = (feats - feats.mean(1, keepdims=True)) / np.sqrt(feats.var(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(fe.numpy(y.feats), expected, rtol=0, atol=1e-8)
