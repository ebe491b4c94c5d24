"""What makes MLX's `portable` path fit a GPU: its graph, its waste and its memory."""

import io
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.workloads import sphere_shell
from sparse3d_shared import use_backend
from sparse3d_shared._backends import host_search
from sparse3d_shared._backends.choice import BackendBroken
from sparse3d_shared._backends.tap_batches import plan_tap_batches
from support.frontends import front_end
from support.oracle import check_layer, line, random_sites

mx = pytest.importorskip("mlx.core")

from benchmarks import decoder, decoder_model  # noqa: E402
from sparse3d_mlx._backends import portable  # noqa: E402


@pytest.fixture
def fe():
    with use_backend("portable"):
        yield front_end("mlx")


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 9), st.integers(0, 99))
def test_tap_batches_cover_each_pair_once(rows, taps, most_taps, seed):
    rng = np.random.default_rng(seed)
    present = rng.random((rows, taps)) < rng.uniform(-0.2, 1.2, taps)
    entries = np.where(present, rng.integers(0, 50, (rows, taps)), -1).astype(np.int32)
    rebuilt = np.full_like(entries, -1)
    for batch in plan_tap_batches(entries, most_taps):
        assert len(batch.taps) <= most_taps
        assert batch.sources.size - len(batch.taps) <= 1.25 * present[:, batch.taps].sum()
        assert (rebuilt[:, batch.taps] == -1).all()
        rebuilt[:, batch.taps] = np.append(batch.sources.ravel()[:-1], -1)[batch.slots].T
    np.testing.assert_array_equal(rebuilt, entries)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("channels", "groups"), [((5, 3), 1), ((4, 8), 4), ((8, 4), 4), ((4, 6), 2)]
)
def test_many_small_tap_batches(fe, monkeypatch, channels, groups, dtype):
    monkeypatch.setattr(portable, "_BATCH_ELEMENTS", 256)
    monkeypatch.setattr(portable, "_CHAIN_ROWS", 8)
    coords = random_sites(np.random.default_rng(0), 150)
    check_layer(fe, coords, channels, 3, dtype=dtype, groups=groups)
    check_layer(fe, coords, channels, 2, True, dtype, groups=groups, stride=2)


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("rows", [32, 33, 256, 100_000])
def test_a_long_weight_gradient_keeps_its_digits(fe, rows, groups):
    """Equal terms round the same way, so one chain of 100,000 would lose three digits."""
    rng = np.random.default_rng(0)
    feats, grad = (fe.array(rng.random((1, 4)).repeat(rows, 0), "float32") for _ in range(2))
    x = fe.SparseTensor(feats, fe.array(line(*range(rows))))
    weight = mx.ones((4, 1, 1, 1, 4 // groups))
    _, (actual,) = fe.vjp(lambda w: fe.sparse_conv3d(x, w, groups=groups).feats, [weight], grad)
    left, right = (fe.numpy(side[0]).reshape(groups, -1) for side in (grad, feats))
    expected = rows * left[:, :, None] * right[:, None]
    # No term meets over 128 roundings: 32 in its chain, and the rest in adding the chains.
    np.testing.assert_allclose(fe.list(actual), expected.ravel(), rtol=128 * 2.0**-24)


@pytest.mark.parametrize("surface", [True, False])
def test_few_multiplications_are_wasted(fe, surface):
    scattered = random_sites(np.random.default_rng(0), 8000, (40, 40, 40), 1)
    coords = sphere_shell(48) if surface else scattered
    x = fe.sparse(np.ones((len(coords), 64)), coords)
    useful = sum(sources.size for sources, _ in decoder_model.ScatterAdd().pairs(x)) * 64 * 64
    done = decoder.multiplication_count(lambda: fe.SparseConv3d(64, 64, 3)(x))
    assert useful <= done <= 1.3 * useful


def test_no_scatter_and_nothing_is_evaluated(fe):
    x, weight = fe.sparse(np.ones((50, 4)), line(*range(50))), mx.ones((4, 3, 3, 3, 4))

    def loss(feats, weight):
        return fe.sparse_conv3d(x.replace(feats), weight).feats.sum()

    value, grads = mx.value_and_grad(loss, (0, 1))(mx.erf(x.feats), weight)
    dot = io.StringIO()
    mx.export_to_dot(dot, value, *grads)
    operations = set(re.findall(r'label ="(\w+)", shape=rectangle', dot.getvalue()))
    assert {"Erf", "Gather", "Matmul"} <= operations  # An evaluated array leaves the graph.
    assert not [name for name in operations if "Scatter" in name]


@pytest.mark.slow
@pytest.mark.parametrize("transform", [None, mx.compile])
def test_scratch_memory_does_not_grow_with_the_rows(fe, monkeypatch, transform):
    monkeypatch.setattr(portable, "_BATCH_ELEMENTS", 1 << 15)
    x = fe.SparseTensor(mx.ones((200_000, 16)), mx.array(line(*range(200_000))))
    weight = mx.ones((16, 3, 1, 1, 16))
    mx.eval(x.feats, weight)

    def layer(feats, weight):
        return fe.sparse_conv3d(x.replace(feats), weight).feats

    def backward(feats, weight):
        return mx.vjp(layer, [feats, weight], [feats])[1]

    for function in (lambda *operands: [layer(*operands)], backward):
        function = transform(function) if transform else function
        scratch = decoder.scratch_megabytes(lambda f=function: f(x.feats, weight))
        # Well under one more copy of the input or the output.
        assert 0 < scratch < x.feats.nbytes / 2e6


@pytest.mark.parametrize(
    ("forced", "loads", "expected"), [(None, True, 0), (None, False, 1), ("portable", True, 1)]
)
def test_maps_use_numba_unless_portable_is_forced(fe, monkeypatch, forced, loads, expected):
    calls, search = [], host_search.search_sorted

    def broken():
        raise BackendBroken("Numba did not load")

    monkeypatch.setattr(host_search, "search_sorted", lambda *a: calls.append(1) or search(*a))
    if not loads:
        monkeypatch.setattr(host_search, "load_kernels", broken)
    x, layer = fe.sparse([1, 2, 4], line(0, 1, 2)), fe.ones_layer("SparseConv3d", 3)
    with use_backend(forced):  # Under vmap, the choice is `portable`.
        out = mx.vmap(lambda feats: layer(x.replace(feats)).feats)(x.feats[None])
    assert (fe.list(out), len(calls)) == ([3, 7, 6], expected)


def test_the_decoder_ends_on_its_sites_and_agrees_with_the_baseline(fe):
    mx.random.seed(0)
    coords = sphere_shell(20)
    network = decoder._Network(coords, mx.float32, 16)
    ours = network.decoder(network.x, network.masks)
    with decoder_model.convolving_by(baseline := decoder_model.ScatterAdd()):
        theirs = network.decoder(network.x, network.masks)
    assert len(coords) in baseline._pairs
    np.testing.assert_array_equal(np.unique(fe.numpy(ours.coords), axis=0), coords)
    np.testing.assert_allclose(fe.numpy(ours.feats), fe.numpy(theirs.feats), atol=1e-3)


@pytest.mark.slow
def test_the_benchmark_runs(capsys):
    sizes = ["--narrow", "16", "--channels", "4", "--resolution", "6", "--map-resolution", "8"]
    decoder.main([*sizes, "--rounds", "1"])
    output = capsys.readouterr().out
    assert output.count("\n|---") + output.count("not installed") == len(decoder.MEASURES)
