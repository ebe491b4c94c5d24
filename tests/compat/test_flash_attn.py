"""flash_attn's functions against the formula, one sequence at a time."""

import importlib
import math
from itertools import accumulate
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparse3d import compat
from sparse3d.compat._flash_attn import interface, scoring


def bounds(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


def formula(
    q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0, slopes=None
):
    heads = torch.arange(q.shape[1]) // (q.shape[1] // k.shape[1])
    scale = q.shape[2] ** -0.5 if softmax_scale is None else softmax_scale
    scores = torch.einsum("ihd,jhd->hij", q, k[:, heads]) * scale
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    ahead = torch.arange(len(k)) - (torch.arange(len(q))[:, None] + len(k) - len(q))
    scores = scores if slopes is None else scores - slopes[:, None, None] * ahead.abs()
    before, after = (math.inf if reach < 0 else reach for reach in window_size)
    weights = scores.exp() * (ahead >= -before) * (ahead <= (0 if causal else after))
    weights = weights / weights.sum(2, keepdim=True).clamp(min=1e-100)
    return torch.einsum("hij,jhd->ihd", weights, v[:, heads])


@settings(max_examples=120)
@given(
    lengths=st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1, max_size=3),
    key_heads=st.sampled_from([1, 2, 4]),
    options=st.fixed_dictionaries(
        {},
        optional={
            "softmax_scale": st.sampled_from([0.0, -0.3, 0.5, 1.0]),
            "causal": st.just(True),
            "window_size": st.tuples(st.integers(-1, 3), st.integers(-1, 3)),
            "softcap": st.just(1.5),
        },
    ),
    slope_shape=st.sampled_from([None, None, "heads", "sequences"]),
    block_entries=st.sampled_from([10, 1 << 24]),
)
def test_ragged_attention_matches_the_formula(
    lengths, key_heads, options, slope_shape, block_entries
):
    torch.manual_seed(0)
    queries, keys = zip(*lengths, lengths[0], strict=True)
    operands = [
        torch.randn(sum(rows), heads, 4, dtype=torch.float64, requires_grad=True)
        for rows, heads in ((queries, 4), (keys, key_heads), (keys, key_heads))
    ]
    shape = {"heads": [4], "sequences": [len(keys), 4]}.get(slope_shape)
    slopes = shape and torch.rand(shape)
    with mock.patch.object(scoring, "_BLOCK_ENTRIES", block_entries):
        actual = interface.flash_attn_varlen_func(
            *operands, bounds(queries), bounds(keys), 5, 5, alibi_slopes=slopes, **options
        )
    sides = [each.split(rows) for each, rows in zip(operands, (queries, keys, keys), strict=True)]
    sides.append([None] * len(keys) if slopes is None else slopes.double().expand(len(keys), 4))
    expected = torch.cat(
        [formula(*qkv, **options, slopes=s) for *qkv, s in zip(*sides, strict=True)]
    )
    torch.testing.assert_close(actual, expected)
    weights = torch.randn_like(expected)
    gradients = [torch.autograd.grad(each, operands, weights) for each in (actual, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("options", [(), (0.0, 0.7, True, (2, -1), 3.0, torch.tensor([0.5, 0.25]))])
def test_all_six_forms_take_their_options_in_order(options):
    compat.install("flash_attn")
    flash = importlib.import_module("flash_attn")
    qkv, edges = torch.randn(3, 5, 3, 2, 4), bounds([5, 5, 5])
    expected = torch.stack([formula(*each.unbind(1), *options[1:]) for each in qkv])
    rows, ragged = qkv.flatten(0, 1), (edges, edges, 5, 5, *options)
    for actual in (
        flash.flash_attn_func(*qkv.unbind(2), *options),
        flash.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], *options),
        flash.flash_attn_interface.flash_attn_qkvpacked_func(qkv, *options),
    ):
        torch.testing.assert_close(actual, expected)
        assert actual.is_contiguous()
    for actual in (
        flash.flash_attn_varlen_func(*rows.unbind(1), *ragged),
        flash.flash_attn_varlen_kvpacked_func(rows[:, 0], rows[:, 1:], *ragged),
        flash.flash_attn_varlen_qkvpacked_func(rows, edges, 5, *options),
    ):
        torch.testing.assert_close(actual, expected.flatten(0, 1))


@pytest.mark.parametrize("scale", [None, 0.9])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_rounded_once_whatever_autocast_says(dtype, scale):
    qkv = torch.randn(40, 3, 2, 8).to(dtype)
    with torch.autocast("cpu", torch.bfloat16):
        actual = interface.flash_attn_varlen_qkvpacked_func(qkv, bounds([40]), 40, 0.0, scale)
    assert actual.dtype == dtype
    expected = formula(*qkv.double().unbind(1), scale)
    torch.testing.assert_close(
        actual.double(), expected, rtol=torch.finfo(dtype).eps / 2, atol=1e-5
    )


def test_dropout_zeroes_weights_and_scales_the_rest():
    q, v = torch.zeros(1, 64, 1, 64), torch.eye(64).reshape(1, 64, 1, 64)
    weights = interface.flash_attn_func(q, q, v, 0.25)
    torch.testing.assert_close(weights.unique(), torch.tensor([0, 1 / 64 / 0.75]))
    assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)


def test_dropout_keeps_no_scores_and_drops_the_same_weights_in_the_backward_pass():
    q, v = torch.randn(3, 64, 1, 2), torch.randn(3, 64, 1, 2, requires_grad=True)
    sizes = [0]
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: sizes.append(saved.numel()) or saved, lambda saved: saved
    ):
        out = interface.flash_attn_func(q, q, v, 0.5)
    assert max(sizes) < 3 * 64 * 64
    # The result is linear in the values, so their gradient must give it back.
    weights = torch.randn_like(out)
    (gradient,) = torch.autograd.grad(out, v, weights)
    torch.testing.assert_close((gradient * v).sum(), (out * weights).sum())


def test_rows_outside_every_sequence_get_zeros():
    qkv = torch.randn(6, 3, 1, 4)
    actual = interface.flash_attn_varlen_qkvpacked_func(qkv, bounds([3]) + 1, 3)
    torch.testing.assert_close(actual[1:4], formula(*qkv[1:4].unbind(1)))
    assert not actual[[0, 4, 5]].any()


def test_what_is_not_provided_or_not_valid_is_refused():
    q, edges = torch.randn(4, 2, 4), bounds([4])
    attend = interface.flash_attn_varlen_func
    for name, value in (("return_attn_probs", True), ("block_table", edges)):
        with pytest.raises(NotImplementedError, match=name):
            attend(q, q, q, edges, edges, 4, 4, **{name: value})
    for name, value in (("dropout_p", 1.0), ("alibi_slopes", torch.ones(3))):
        with pytest.raises(ValueError, match=name):
            attend(q, q, q, edges, edges, 4, 4, **{name: value})
    for lengths in ([5], [3, -1]):
        with pytest.raises(ValueError, match="cu_seqlens"):
            attend(q, q, q, bounds(lengths), edges, 4, 4)
    with pytest.raises(ValueError, match="as many sequences"):
        attend(q, q, q, bounds([2, 2]), edges, 4, 4)
    with pytest.raises(ValueError, match="must divide"):
        attend(q[:, :1], q, q, edges, edges, 4, 4)
    with pytest.raises(TypeError, match="one floating-point dtype"):
        attend(q, q.half(), q, edges, edges, 4, 4)
