"""The CPU's panels, its fused last step, and its route through the framework's matrix product."""

import sys

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import sparse3d
from sparse3d._arrays.framework import TORCH
from sparse3d._autograd.products import gather_multiply
from sparse3d._backends import cpu
from sparse3d._backends.portable import PORTABLE
from sparse3d_shared._backends.cpu import backend as cpu_backend
from sparse3d_shared._backends.cpu import load_kernels, matmul_route
from sparse3d_shared._backends.cpu.panels import panel_edges
from sparse3d_shared._backends.cpu.settings import MatmulFrom, matmul_defaults
from sparse3d_shared._backends.cpu.vectors import TILE_VECTORS, lanes_of
from sparse3d_shared._backends.fused_product import Epilogue, FrozenWeight, multiply_fused
from sparse3d_shared._core.plan_ops import HOST
from sparse3d_shared._geometry.neighbours import NeighbourMap, NeighbourTable
from support.accuracy_cases import (
    check_half_precision_accumulates_in_float32,
    check_non_finite_values_reach_only_their_neighbours,
)
from support.frontends import front_end
from support.oracle import check_layer, random_sites

CPU = cpu.load(torch.device("cpu"))
ACTIVATIONS = {
    "identity": lambda x: x,
    "relu": torch.relu,
    "leaky_relu": lambda x: torch.nn.functional.leaky_relu(x, 0.25),
    "silu": torch.nn.functional.silu,
}
WIDTHS = st.sampled_from([1, 3, 4, 8, 16, 17, 20, 32, 48, 80, 131])


def random_table(rng, rows, sources, taps, share):
    entries = rng.integers(0, sources, (rows, taps), np.int32)
    entries[rng.random((rows, taps)) >= share] = -1
    return NeighbourTable(HOST, entries, sources)


def small_integers(rng, *shape):
    """Their sums are exact in any order, so a result is right or wrong with no tolerance."""
    return torch.from_numpy(rng.integers(-3, 4, shape)).float()


def windows(feats, table, groups):
    padded = torch.nn.functional.pad(feats, (0, 0, 0, 1))
    return padded[torch.from_numpy(table.entries).long()].unflatten(2, (groups, -1))


@given(st.integers(1, 600))
def test_panels_pad_by_less_than_a_vector_and_are_even(channels):
    lanes, edges = lanes_of(np.float32), panel_edges(channels, np.float32)
    widths = np.diff(edges)
    assert edges[0] == 0 and 0 <= edges[-1] - channels < lanes
    assert not (widths % lanes).any() and widths.max() <= TILE_VECTORS * lanes
    assert np.ptp(widths) <= lanes


@settings(max_examples=120)
@given(
    WIDTHS, WIDTHS, st.integers(1, 2), st.integers(1, 90), st.sampled_from([1, 8, 35]), st.data()
)
def test_all_three_products_at_any_width(group_in, group_out, groups, rows, taps, data):
    rng = np.random.default_rng(rows)
    table = random_table(rng, rows, 11, taps, data.draw(st.sampled_from([0.05, 0.5, 1])))
    feats, grad = (
        small_integers(rng, 11, groups * group_in),
        small_integers(rng, rows, groups * group_out),
    )
    weight, bias = small_integers(rng, groups, group_out, taps, group_in), grad[0]
    if data.draw(st.booleans()):  # As the input gradient sees it.
        weight = weight.swapaxes(1, 3).contiguous().swapaxes(1, 3)
    mirrored, read = data.draw(st.booleans()), windows(feats, table, groups)
    expected = torch.einsum("tkgi,goki->tgo", read, weight.flip(2) if mirrored else weight)
    out = CPU.gather_multiply(feats, weight, bias, table, mirrored)
    assert torch.equal(out, expected.flatten(1) + bias)
    expected = torch.einsum("tkgi,tgo->goki", read, grad.unflatten(1, (groups, -1)))
    assert torch.equal(CPU.weight_gradient(grad, feats, table, groups), expected)
    order = tuple(data.draw(st.permutations(range(4))))
    assert torch.equal(CPU.weight_gradient(grad, feats, table, groups, order), expected)


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (0, 3, 2, 1)])
def test_a_gradient_is_laid_out_as_its_weight_so_autograd_copies_nothing(order, backwards):
    rng, shape = np.random.default_rng(0), (1, 20, 8, 17)
    neighbours = NeighbourMap(NeighbourTable(HOST, np.arange(16, dtype="i4").reshape(2, 8), 16))
    neighbours = neighbours.reversed() if backwards else neighbours
    feats = small_integers(rng, neighbours.reversed().result_count, 17)
    weight = torch.empty_permuted(shape, order).fill_(1).requires_grad_()
    grads = []
    for backend in (CPU, PORTABLE):
        out = gather_multiply(feats, weight, None, neighbours, backend)
        grads += torch.autograd.grad(out.square().sum(), weight)
    assert torch.equal(*grads) and grads[0].stride()[1:] == weight.stride()[1:]


@given(
    st.lists(WIDTHS, min_size=1, max_size=3),
    WIDTHS,
    st.integers(1, 2),
    st.sampled_from(list(ACTIVATIONS)),
    st.booleans(),
    st.sampled_from([torch.float32, torch.bfloat16]),
)
@example([1], 1, 2, "relu", True, torch.float32)  # Depthwise.
def test_the_fused_product(widths, group_out, groups, activation, has_residual, dtype):
    rng = np.random.default_rng(0)
    table, outputs = random_table(rng, 70, 9, 5, 0.4), groups * group_out
    sources = [small_integers(rng, groups * width, 9).T for width in widths]
    weight, bias = (
        small_integers(rng, groups, group_out, 5, sum(widths)),
        small_integers(rng, outputs),
    )
    residual = small_integers(rng, outputs, 70).T * has_residual
    product = torch.einsum("tkgi,goki->tgo", windows(torch.cat(sources, 1), table, groups), weight)
    expected = ACTIVATIONS[activation](product.flatten(1) + bias + residual)

    frozen = FrozenWeight(weight.to(dtype), bias.to(dtype))
    epilogue = Epilogue(residual.to(dtype) if has_residual else None, activation, 0.25)
    sources = tuple(each.to(dtype) for each in sources)
    out = multiply_fused(TORCH, CPU, sources, frozen, NeighbourMap(table), epilogue)
    exact = {} if activation == "silu" else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(out, expected.to(dtype), **exact)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_over_the_whole_range(activation, dtype):
    limits = torch.finfo(dtype)
    extremes = [np.nan, np.inf, -np.inf, limits.max, limits.min, 1e30, -1e30, 0, limits.tiny]
    parts = [np.linspace(-100, 100, 2001), np.linspace(-800, 800, 301), extremes]
    x = torch.from_numpy(np.concatenate(parts)).to(dtype)[:, None]
    table = NeighbourTable(HOST, np.arange(len(x), dtype=np.int32)[:, None], len(x))
    frozen = FrozenWeight(torch.ones(1, 1, 1, 1, dtype=dtype), None)
    out = CPU.fused_multiply((x,), frozen, table, False, Epilogue(None, activation, 0.25))
    expected = ACTIVATIONS[activation](x.double()).to(dtype)
    # Past the largest exponential, SiLU is zero.
    bounds = {"rtol": 4 * limits.eps, "atol": 2000 / limits.max}
    torch.testing.assert_close(out, expected, equal_nan=True, **bounds)


def test_frozen_weights_are_packed_once(monkeypatch):
    kernels, calls = load_kernels(), []
    pack = kernels.pack_weight
    monkeypatch.setattr(kernels, "pack_weight", lambda *args: calls.append(1) or pack(*args))
    frozen = FrozenWeight(torch.ones(1, 4, 3, 4), None)
    for rows in (5, 50):
        table = random_table(np.random.default_rng(0), rows, 6, 3, 1)
        out = CPU.fused_multiply((torch.ones(6, 4),), frozen, table, False, Epilogue())
        assert out.unique().tolist() == [12]
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("widths", "residual", "error"),
    [((3,), None, ValueError), ((2, 3), None, ValueError), ((4,), torch.ones(1, 4), ValueError),
     ((4,), torch.ones(5, 4).half(), TypeError)],
)  # fmt: skip
def test_a_wrong_operand_never_reaches_the_fused_kernel(widths, residual, error):
    table = random_table(np.random.default_rng(0), 5, 6, 3, 1)
    sources, frozen = (
        tuple(torch.ones(6, n) for n in widths),
        FrozenWeight(torch.ones(1, 4, 3, 4), None),
    )
    with pytest.raises(error, match="A kernel needs"):
        CPU.fused_multiply(sources, frozen, table, False, Epilogue(residual))


@pytest.fixture(params=["torch", "mlx"])
def routed(request, monkeypatch):
    """A front end whose every layer takes the matmul route, in several blocks."""
    fe = front_end(request.param)
    values = sys.modules[f"{fe.api.__name__}._backends.cpu"]._instance().tuning(None).values
    for precision in ("float32", "bfloat16"):
        monkeypatch.setitem(values, f"matmul/{precision}", MatmulFrom(1, 0))
    monkeypatch.setattr(cpu_backend, "_FEWEST_MATMUL_ROWS", 1)
    monkeypatch.setattr(matmul_route, "_BLOCK_ELEMENTS", 1)
    for tiled in ("checked_gather_multiply", "checked_weight_gradient"):
        monkeypatch.delattr(load_kernels(), tiled)
    with fe.api.use_backend("cpu"):
        yield fe


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_matmul_route_meets_the_accuracy_rule(routed, dtype):
    coords = random_sites(np.random.default_rng(0), 600, (9, 9, 9))
    check_layer(routed, coords, (19, 7), 3, dtype=dtype)
    check_layer(routed, coords, (5, 12), 2, True, dtype, stride=2)
    check_non_finite_values_reach_only_their_neighbours(routed, dtype)


def test_the_matmul_route_accumulates_in_float32(routed):
    check_half_precision_accumulates_in_float32(routed, "bfloat16")


@pytest.mark.parametrize(
    ("rows", "channels", "share", "is_routed"),
    [(300, (8, 8), 1, True), (300, (8, 7), 1, False), (300, (7, 8), 1, False),
     (300, (8, 8), 0.3, False), (20, (8, 8), 1, False)],
)  # fmt: skip
def test_only_wide_and_filled_layers_take_the_matmul_route(rows, channels, share, is_routed):
    table = random_table(np.random.default_rng(0), rows, 6, 3, share)
    feats, weight = torch.ones(6, channels[0]), torch.ones(1, channels[1], 3, channels[0])
    with (
        CPU.tuning(feats).trying("matmul/float32", MatmulFrom(8, 50)),
        torch.profiler.profile() as seen,
    ):
        CPU.gather_multiply(feats, weight, None, table, False)
    assert any(event.name == "aten::mm" for event in seen.events()) == is_routed


def test_features_choose_the_route_only_beside_matrix_units():
    def routed(features, is_apple=False):
        return [name for name, least in matmul_defaults(features, is_apple).items() if least]

    assert routed({"avx2", "avx512f"}) == []
    assert routed({"amx-bf16"}) == routed({"avx512bf16"}) == ["bfloat16"]
    assert routed(set(), is_apple=True) == ["float32"]


@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_cached_convolution_makes_few_python_calls(has_gradients):
    x = sparse3d.SparseTensor(torch.ones(1, 32), torch.zeros(1, 4, dtype=torch.int32))
    layer, calls = sparse3d.SparseConv3d(32, 32, 3), []

    def note(frame, event, _):
        if event == "call" and "torch" not in frame.f_globals["__name__"].split("."):
            calls.append(frame.f_code.co_name)

    with torch.set_grad_enabled(has_gradients):
        layer(x)
        sys.setprofile(note)
        try:
            layer(x)
        finally:
            sys.setprofile(None)
    assert "convolve" in calls and len(calls) <= 70, calls
