"""Triton's kernels on a GPU, or in its interpreter, where test_triton.py runs them."""

import warnings
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

import sparse3d
from benchmarks import gpu_busy
from benchmarks.workloads import sphere_shell
from sparse3d import __main__ as command
from sparse3d._arrays.framework import TORCH
from sparse3d._backends import backend_for, cpu
from sparse3d._triton import (
    launch,
    matrix_kernels,
    neighbour_search,
    pieces,
    planning,
    products,
    recipes,
    row_reduce,
    schedules,
    tile_tuning,
)
from sparse3d._triton.cards import Card
from sparse3d_shared._backends import choice, first_run
from sparse3d_shared._backends.fused_product import Epilogue, FrozenWeight
from sparse3d_shared._backends.row_reduce import reduce_rows_portable
from sparse3d_shared._cli import tune
from sparse3d_shared._core.plan_ops import HOST
from sparse3d_shared._geometry.kernel_geometry import KernelGeometry
from sparse3d_shared._geometry.neighbours import NeighbourTable, search_sorted
from sparse3d_shared._geometry.row_maps import RowMap
from sparse3d_shared._geometry.site_rules import Covering
from sparse3d_shared._geometry.sites import SiteSet
from support.frontends import DEVICE, Torch
from support.loop_oracle import LoopConvolution
from support.oracle import assert_accurate, check_layer, line, random_sites
from support.strategies import geometries, layers_of_any_axes, site_arrays

fe = Torch(DEVICE)
OPS = TORCH.plan_ops(fe.array(0))


@pytest.fixture(autouse=True)
def forced():
    with sparse3d.use_backend("triton"):
        yield


def sites(count, extent=(4, 4, 4)):
    return random_sites(np.random.default_rng(count), count, extent)


def table_of(coords, kernel=3):
    search = backend_for(fe.array([1.0], "float32")).search
    return (
        SiteSet(OPS, OPS.adopt(coords))
        .submanifold_map(KernelGeometry.submanifold(kernel), search)
        .table
    )


@pytest.mark.parametrize(
    ("channels", "kernel", "options"),
    [
        ((19, 7), (3, 1, 3), {}),
        ((72, 136), (1, 1, 3), {"dtype": "float16"}),
        ((3, 5), (2, 4, 1), {"dtype": "bfloat16"}),
        ((2, 3), (4, 3, 3), {"dtype": "float16", "dilation": (1, 1, 2)}),
        ((5, 4), (3, 1, 2), {"dtype": "float16", "stride": 2, "padding": 1}),
        ((5, 4), 2, {"stride": 2, "inverse": True}),
        ((6, 40), (1, 3, 1), {"dtype": "float16", "groups": 2}),
        ((9, 9), (3, 1, 3), {"groups": 9}),
        ((4, 8), (1, 2, 2), {"dtype": "float16", "groups": 4, "stride": 2}),
    ],
    ids=str,
)
def test_layers(channels, kernel, options):
    check_layer(fe, sites(60), channels, kernel, **options)


@pytest.fixture
def splitting(monkeypatch):
    """Even small sums are split, for a card of 12 processors."""
    tuning = tile_tuning.TileTuning(Card("sm_86", 12), "made up")
    monkeypatch.setattr(products, "tuning_of", lambda device: tuning)
    monkeypatch.setattr(recipes, "_STEPS_PER_SPLIT", 1)


@pytest.mark.parametrize("groups", [1, 4])
def test_sums_split_or_whole(monkeypatch, splitting, groups):
    monkeypatch.setattr(pieces, "_LEAST_RUNS", 1)
    monkeypatch.setattr(products, "cut_into", pieces.cut_into.__wrapped__)
    monkeypatch.setattr(products, "launch", launches := Mock(wraps=products.launch))
    coords = sites(270, (8, 8, 5))
    assert schedules.pairs_of(table_of(coords, (1, 1, 3)), OPS.device).runs == (1, 3, 1)
    check_layer(fe, coords, (4, 4), (1, 1, 3), dtype="float16", groups=groups)
    # Both products were given room for three partial sums: of the taps, and of the centre's pairs.
    *gathers, gradient = (each.args for each in launches.call_args_list)
    assert len(gradient[5]) == 3 and (groups == 4 or len(gathers[-1][8]) == 3)


ACTIVATIONS = {
    "identity": lambda x: x,
    "relu": torch.relu,
    "leaky_relu": lambda x: torch.nn.functional.leaky_relu(x, 0.3),
    "silu": torch.nn.functional.silu,
}


def check_fused(widths, outs, dtype, activation, groups=1, kernel=(1, 3, 1), rows=30):
    """Against the formula in float64, with operands that are not contiguous, and a NaN."""
    rng, table = np.random.default_rng(0), table_of(sites(rows, (4, 4, rows // 7)), kernel)

    def random(*shape):
        return fe.array(rng.standard_normal((*shape, 2)), dtype)[..., 0]

    sources, residual = tuple(random(rows, width) for width in widths), random(rows, outs)
    weight = random(groups, outs // groups, table.taps, sum(widths) // groups)
    frozen = FrozenWeight(weight.contiguous() if len(widths) > 1 else weight, random(outs))
    residual[0, 0] = torch.nan
    kept, backend = residual.clone(), backend_for(residual)

    def by_formula(cast):
        feats = torch.nn.functional.pad(torch.cat(sources, 1), (0, 0, 0, 1)).to(cast)
        read = feats[table.entries.flip(1)].unflatten(2, (groups, -1))
        sums = torch.einsum("tkgi,goki->tgo", read, weight.to(cast)).flatten(1)
        return fe.numpy(ACTIVATIONS[activation](sums + frozen.bias.to(cast) + residual.to(cast)))

    out = backend.fused_multiply(sources, frozen, table, True, Epilogue(residual, activation, 0.3))
    assert out.dtype == residual.dtype and out.isnan().nonzero().tolist() == [[0, 0]]
    results = fe.numpy(out), by_formula(residual.dtype), by_formula(torch.float64)
    assert_accurate("output", *map(np.nan_to_num, results), dtype)
    torch.testing.assert_close(residual, kept, rtol=0, atol=0, equal_nan=True)
    return frozen


@pytest.mark.parametrize(
    ("widths", "outs", "dtype", "activation", "options"),
    [
        ((19,), 7, "float16", "relu", {}),
        ((32, 40), 72, "float16", "silu", {}),
        ((16, 3), 5, "float32", "leaky_relu", {}),
        ((5, 3, 2), 4, "float32", "identity", {}),
        ((32, 32), 40, "float16", "relu", {"groups": 2}),
        ((4, 5), 9, "float16", "leaky_relu", {"groups": 9}),
        ((4, 5), 3, "float16", "silu", {"kernel": 1}),
        ((4, 5), 3, "bfloat16", "relu", {}),
    ],
    ids=str,
)
def test_fused_products(widths, outs, dtype, activation, options):
    check_fused(widths, outs, dtype, activation, **options)


def test_a_fused_product_in_float64_stays_in_float64():
    table, tiny = table_of(line(0, 1), (3, 1, 1)), ones(2, 1).double() * 2.0**-40
    frozen, last_step = FrozenWeight(ones(1, 1, 3, 1).double(), None), Epilogue(tiny, "relu")
    out = backend_for(tiny).fused_multiply((1 + tiny,), frozen, table, False, last_step)
    assert out.tolist() == [[2 + 3 * 2.0**-40]] * 2


def test_a_split_sum_is_activated_once_it_is_whole(monkeypatch, splitting):
    monkeypatch.setattr(products, "finish", finish := Mock(wraps=products.finish))
    check_fused((32, 8), 24, "float16", "relu")
    assert finish.call_args.args[0].shape == (6, 30, 24)


def test_a_fused_layer_copies_neither_weights_nor_sources_again():
    table, frozen = table_of(line(0, 1), (3, 1, 1)), FrozenWeight(ones(1, 2, 3, 48), None)
    backend, sources = backend_for(frozen.weight), (ones(2, 32), 2 * ones(2, 16))
    backend.fused_multiply(sources, frozen, table, False, Epilogue())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        out = backend.fused_multiply(sources, frozen, table, False, Epilogue())
    copies = {"aten::cat", "aten::clone"} & {event.name for event in profile.events()}
    assert copies == (set() if products.tuning_of(out.device).card.is_nvidia else {"aten::cat"})
    assert out.tolist() == [[128, 128]] * 2


def ones(*shape):
    return fe.array(np.ones(shape), "float32")


def test_a_fault_in_the_fused_kernel_leaves_the_plain_ones(monkeypatch):
    verdicts = {key: None for key in first_run._faults if "fusion" not in str(key)}
    monkeypatch.setattr(first_run, "_faults", verdicts)
    monkeypatch.setattr(choice, "_warned", set())
    monkeypatch.setattr(cpu, "load", Mock(side_effect=choice.BackendUnfit))  # As on a GPU.
    monkeypatch.setattr(products, "fused_multiply", lambda *operands: operands[-1].residual)
    with sparse3d.use_backend("auto"), pytest.warns(match="its fused product differs"):
        check_fused((3, 2), 4, "float32", "relu")


def test_tuned_tiles_reach_later_launches(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("SPARSE3D_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tile_tuning, "_RESOLUTIONS", dict.fromkeys(tile_tuning.WIDTHS, (2,)))
    monkeypatch.setattr(tile_tuning, "_candidates", lambda card, tile, *_: [tile._replace(warps=1)])
    monkeypatch.setattr(tune, "_MOST_ROUNDS", 1)
    monkeypatch.setattr(tune, "BACKEND_NAMES", ["triton"])
    monkeypatch.setattr(products, "launch", launches := Mock(wraps=products.launch))

    def warps():
        return launches.call_args.kwargs["num_warps"]

    def clock(self, run):
        with monkeypatch.context() as patch:
            patch.setattr(launches, "side_effect", lambda *arguments, **constants: None)
            run()
        return warps()

    def as_a_new_process():
        tile_tuning.tuning_of.cache_clear()
        tile_tuning._shared_by_like_cards.cache_clear()

    monkeypatch.setattr(command._Device, "seconds", clock)
    table, feats = table_of(line(0, 1), (3, 1, 1)), ones(2, 9).half()
    try:
        as_a_new_process()
        assert command._main(["tune", "--only", "gather/half/16"]) == 0, capsys.readouterr().out
        as_a_new_process()
        for outs, is_tuned in ((9, True), (30, False)):
            out = products.gather_multiply(feats, feats.new_ones(1, outs, 3, 9), None, table, False)
            assert (warps() == 1, out.tolist()) == (is_tuned, [[18] * outs] * 2)
    finally:
        as_a_new_process()


@given(st.lists(st.integers(0, 5000), min_size=1, max_size=40), st.integers(0, 3000))
def test_pairs_are_cut_as_finely_as_the_pieces_allow(runs, allowed):
    def counts(size):
        return [-(-each // size) for each in runs]

    size, turns, partials = pieces.cut_into(tuple(runs), allowed)
    least, share = pieces._LEAST_RUNS, sum(runs) / max(allowed, 1)
    is_even = sum(counts(size)) <= allowed and size <= np.ceil(1.2 * share)
    assert size == least or is_even or size <= np.ceil(share / 3)
    assert size == least or sum(counts(size - 1)) > allowed
    assert (turns, partials) == (max(1, *counts(size)), sum(n for n in counts(size) if n > 1))


@pytest.mark.parametrize("width", [64, 256, 512])
def test_a_weight_gradient_keeps_a_modelled_card_busy(width):
    pairs = gpu_busy.pairs_by_tap(sphere_shell(64))
    tuning = tile_tuning.TileTuning(Card("sm_90", 132), "made up")
    assert 0.8 <= gpu_busy.busy_share(tuning, pairs, width) <= 1


def test_partial_sums_of_taps_past_the_first_32(monkeypatch):
    monkeypatch.setattr(pieces, "_LEAST_RUNS", 1)
    monkeypatch.setattr(products, "cut_into", lambda runs, _: pieces.cut_into.__wrapped__(runs, 99))
    rng, entries = np.random.default_rng(0), np.full((300, 35), -1, np.int32)
    for tap, count in {0: 200, 5: 9, 31: 300, 33: 130, 34: 290}.items():
        entries[rng.permutation(300)[:count], tap] = rng.permutation(300)[:count]
    grad, feats = rng.integers(-2, 3, (2, 300, 3))
    expected = np.einsum("to,tki->oki", grad, feats[entries] * (entries >= 0)[:, :, None])
    table = NeighbourTable(OPS, OPS.adopt(entries), 300)
    actual = products.weight_gradient(*(fe.array(a, "float16") for a in (grad, feats)), table, 1)
    np.testing.assert_array_equal(fe.numpy(actual)[0], expected)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_kernel_size_1_is_a_plain_matrix_product(monkeypatch, dtype):
    for each in (dtype, "float32"):
        backend_for(fe.array([1.0], each))  # The first-run check does launch the products.
    monkeypatch.setattr(products, "launch", Mock(side_effect=AssertionError))
    check_layer(fe, sites(20), (3, 5), 1, dtype=dtype)
    x, weight = fe.sparse([[1, 2]], line(0), dtype=dtype), fe.array([[1, 2], [3, 4]], dtype)
    assert fe.list(fe.sparse_inverse_conv3d(x, weight.view(2, 1, 1, 1, 2))) == [7, 10]


@pytest.mark.parametrize(("channels", "dtype"), [(1, "float32"), (20, "float16"), (300, "float32")])
@pytest.mark.parametrize("op", ["sum", "weighted", "max", "tied"])
def test_row_reductions_equal_portables(op, channels, dtype):
    rng = np.random.default_rng(0)
    starts = np.cumsum([0, 3, 0, 1, 9, 2, 0])
    weights = OPS.adopt(rng.integers(1, 5, 15) / 4) if op == "weighted" else None
    rows = RowMap(OPS, OPS.adopt(starts), OPS.adopt(rng.permutation(15) % 8), 8, weights)
    feats, *sides = (rng.integers(-3, 0, (n, channels)).astype(float) for n in (8, 8, 6))
    feats[:3, 0] = np.nan, np.inf, -np.inf
    operands = [fe.array(each, dtype) for each in [feats, *(sides if op == "tied" else ())]]
    op = "sum" if op == "weighted" else op
    expected = reduce_rows_portable(TORCH, op, rows, *operands)
    actual = row_reduce.reduce_rows(op, rows, *operands)
    np.testing.assert_array_equal(fe.numpy(actual), fe.numpy(expected))


@pytest.mark.parametrize(("rows", "launches"), [(256, 1), (257, 0)])
def test_only_short_lists_of_rows_go_to_the_kernel(monkeypatch, rows, launches):
    fe.SparseMaxPool3d(1)(fe.sparse([1], line(0)))  # The first-run check launches it too.
    x = fe.sparse(np.arange(rows + 1), line(*range(rows), 300))
    monkeypatch.setattr(row_reduce, "launch", launch := Mock(wraps=row_reduce.launch))
    pooled = fe.SparseMaxPool3d((300, 1, 1), padding=0)(x)
    assert (fe.list(pooled), launch.call_count) == ([rows - 1, rows], launches)


@pytest.mark.parametrize("swapped", [None, 0, 15, 16, 69])
def test_a_survey_sees_disorder_in_any_block(monkeypatch, swapped):
    monkeypatch.setattr(planning, "_SURVEY_ROWS", 16)
    monkeypatch.setattr(planning, "_SURVEY_PROGRAMS", 2)
    extremes = [[0, -(2**31), 0, 0], [1, 9, 2**31 - 1, -5]]
    coords = np.unique(np.concatenate([sites(69), extremes]), axis=0).astype(np.int32)
    if swapped is not None:
        coords[[swapped, swapped + 1]] = coords[[swapped + 1, swapped]]
    survey = planning.survey(OPS.adopt(coords))
    assert survey == (coords.min(0).tolist(), coords.max(0).tolist(), swapped is None)
    assert not planning.survey(OPS.adopt(line(1, 2, 2, 3))).is_ascending


def test_tf32_only_when_allowed_and_rounded_to_nearest(allow_tf32):
    nan = np.int32([0x7FFFFFFF]).view(np.float32)[0]  # Rounding must not carry out of it.
    x = fe.sparse([0, 0, 0], line(0, 5, 9))
    x = x.replace(fe.array(np.float32([[1 + 3 * 2.0**-12], [-1 - 2.0**-12], [nan]])))
    weight = fe.array(np.ones((1, 1, 1, 3, 1)), "float32")
    np.testing.assert_array_equal(fe.list(fe.sparse_conv3d(x, weight)), fe.list(x))
    if products.tuning_of(x.device).card.has_tf32:
        allow_tf32()
        np.testing.assert_array_equal(fe.list(fe.sparse_conv3d(x, weight)), [1 + 2**-10, -1, nan])


def test_offsets_past_2_to_the_31(monkeypatch):
    # Pages that nobody touches take no memory on the host.
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)
    count, half = 2**27 + 1, {"dtype": torch.float16, "device": DEVICE}
    feats, row = torch.empty(count, 16, **half), torch.arange(16, **half)
    feats[-1] = row
    table = NeighbourTable(OPS, OPS.full((1, 1), count - 1, "int32"), count)
    for weight in (torch.eye(16, **half).view(1, 16, 1, 16), torch.ones(16, 1, 1, 1, **half)):
        assert products.gather_multiply(feats, weight, None, table, False)[0].equal(row)
        grad = products.weight_gradient(torch.ones(1, 16, **half), feats, table, len(weight))
        assert grad.flatten()[:16].equal(row)


@settings(max_examples=12)
@given(site_arrays(min_size=1, max_size=20), geometries(), st.sampled_from([0, 2**31 - 20]))
@example(line(0, 900, -70), ((3, 3, 3), {"stride": 2, "padding": 1}), 0)
@example(line(0, 5, 7), ((5, 1, 1), {"stride": 6, "padding": 0, "dilation": 4}), 20 - 2**31)
def test_sites_and_tables_equal_the_shared_layers(coords, geometry, offset):
    coords = coords + np.int32([0, *[offset] * 3])
    rule = Covering(KernelGeometry.strided(geometry[0], **geometry[1]))
    host, ours = SiteSet(HOST, coords), SiteSet(OPS, OPS.adopt(coords))
    assert ours.index.keys.tolist() == host.index.keys.tolist()
    same = KernelGeometry.submanifold(rule.geometry.kernel, rule.geometry.dilation)
    expected = search_sorted(host.index, host.index, same)
    assert neighbour_search.search(ours.index, ours.index, same).tolist() == expected.tolist()
    child = host.child(rule)
    if len(child):
        box = child.index.box
        keys = planning.covering_keys(box, ours.coords, rule.geometry)
        assert planning.coords(box, keys).tolist() == child.coords.tolist()
        entries = neighbour_search.search(ours.index, ours.child(rule).index, rule.geometry)
        table = NeighbourTable.between(host.index, child.index, rule.geometry, search_sorted)
        assert entries.tolist() == table.entries.tolist()
        transposed = planning.transposed(entries, len(coords))
        assert transposed.tolist() == table.transposed().entries.tolist()


@settings(max_examples=24)
@given(layers_of_any_axes(max_size=12))
def test_plans_in_any_axes_equal_a_loop(case):
    coords, options = case
    loop, ours = LoopConvolution(coords, **options), SiteSet(OPS, OPS.adopt(coords))
    is_sorted = coords.tolist() == sorted(coords.tolist())
    assert planning.survey(ours.coords) == (*HOST.column_bounds(coords), is_sorted)
    box = ours.index.box
    assert planning.coords(box, planning.keys(box, ours.coords)).tolist() == coords.tolist()
    kernel, stride, dilation, padding, shape = (
        options[name] for name in ("kernel_size", "stride", "dilation", "padding", "kernel_shape")
    )
    if padding is None and max(stride) == 1:
        geometry, child = KernelGeometry.submanifold(kernel, dilation, shape == "cross"), ours
    else:
        geometry = KernelGeometry.strided(kernel, stride, padding, dilation, shape == "cross")
        child = ours.child(Covering(geometry))
    assert child.coords.tolist() == loop.out_coords
    if len(child):
        box = child.index.box
        if child is not ours and shape == "box":
            keys = planning.covering_keys(box, ours.coords, geometry)
            assert planning.coords(box, keys).tolist() == loop.out_coords
        expected = np.full((len(child), loop.taps), -1)
        for source, tap, target in loop.triples:
            expected[target, tap] = source
        assert (
            neighbour_search.search(ours.index, child.index, geometry).tolist() == expected.tolist()
        )


def test_output_sites_clipped_and_merged_from_chunks(monkeypatch):
    monkeypatch.setattr(planning, "_CANDIDATES_PER_SORT", 100)
    coords, rule = sites(40, (90, 90, 3)), Covering(KernelGeometry.strided(3, 2, 0))
    child = SiteSet(HOST, coords, extent=(90, 90, 3)).child(rule).index
    keys = planning.covering_keys(child.box, OPS.adopt(coords), rule.geometry)
    assert keys.tolist() == child.keys.tolist()


@pytest.mark.parametrize("kernel", [3, 5])
def test_schedules_hold_the_table_and_skip_taps(monkeypatch, kernel):
    monkeypatch.setattr(schedules, "_SEGMENT_ROWS", 64)
    # Lines along x and along y, their rows interleaved.
    coords = np.stack([line(*range(80)), line(*range(9, 89), axis=2)], 1).reshape(-1, 4)
    table = table_of(coords, kernel)
    entries = fe.numpy(table.entries)
    rows, counts, taps, sources = map(fe.numpy, schedules.tiles_of(table, 16, OPS.device))
    rebuilt = np.full_like(entries, -1)
    for tile, count in enumerate(counts):
        rebuilt[rows[tile], taps[tile, :count, None]] = sources[tile, :count]
    np.testing.assert_array_equal(rebuilt, entries)
    assert np.median(counts) == kernel  # Unsorted, every tile would have 2 * kernel - 1.

    pairs = schedules.pairs_of(table, OPS.device)
    for column, (start, end) in zip(
        entries.T, pairs.starts[:: pairs.pitch].unfold(0, 2, 1).tolist(), strict=True
    ):
        targets, padding = np.flatnonzero(column >= 0), [-1] * (-(column >= 0).sum() % 128)
        assert pairs.targets[start:end].tolist() == [*targets, *padding]
        assert pairs.sources[start:end].tolist() == [*column[targets], *padding]


class HostReads(TorchFunctionMode):
    """Records the size of each read that would make the host wait for a GPU."""

    NAMES = ("tolist", "item", "__bool__", "__int__", "cpu", "equal", "nonzero", "unique")

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in self.NAMES:
            self.sizes.append(args[0].numel() if function.__name__ in self.NAMES[:5] else 1)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(("order", "waits"), [(1, [12, 4]), (-1, [12, 1, 4])])
def test_waits_for_the_device(order, waits):
    coords, feats = OPS.adopt(line(*range(9)[::order])), fe.array(np.ones((9, 1)), "float32")
    site_set, weight, ours = SiteSet(OPS, coords), feats.new_ones(1, 1, 3, 1), backend_for(feats)
    for expected in (waits, []):
        with HostReads() as reads:
            table = site_set.submanifold_map(
                KernelGeometry.submanifold((3, 1, 1)), ours.search
            ).table
            ours.gather_multiply(feats, weight, None, table, False)
            ours.weight_gradient(feats, feats, table, 1)
        assert reads.sizes == expected


def test_a_strided_layer_waits_once():
    fine, rule = SiteSet(OPS, OPS.adopt(line(*range(9)))), Covering(KernelGeometry.strided(3, 2, 1))
    search = backend_for(fe.array([1.0], "float32")).search
    assert fine.index.order is None
    with HostReads() as reads:
        coarse = fine.child(rule)
        fine.child_map(rule, coarse, search)
        coarse.submanifold_map(KernelGeometry.submanifold(3), search)
    assert reads.sizes == [1]


@pytest.mark.parametrize(
    ("module", "name"), [(planning, "_keys"), (matrix_kernels, "gather_multiply")]
)
def test_running_out_of_memory_is_no_verdict(monkeypatch, module, name):
    x = fe.sparse([1], line(0))
    monkeypatch.setattr(first_run, "_faults", {})
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="out of memory"):
        patch.setattr(module, name, BrokenKernel("CUDA error: out of memory"))
        fe.backend_name(x)
    assert fe.backend_name(x) == "triton"


def test_a_wrong_row_reduction_is_caught_on_first_use(monkeypatch):
    x = fe.sparse([1, 2, 4], line(0, 1, 2))
    assert fe.backend_name(x) == "triton"
    verdicts = {key: None for key in first_run._faults if "reduction" not in str(key)}
    monkeypatch.setattr(first_run, "_faults", verdicts)
    monkeypatch.setattr(row_reduce, "reduce_rows", lambda op, rows, feats: feats[:4])
    with pytest.raises(ValueError, match="sum of rows differs"):
        fe.SparseMaxPool3d(2)(x)


class BrokenKernel:
    def __init__(self, message="out of registers"):
        self.message = message

    def fn(self):
        pass

    def __getitem__(self, grid):
        raise RuntimeError(self.message)


@pytest.mark.parametrize(
    ("module", "name", "fault", "reason", "first_use"),
    [
        (products, "gather_multiply", lambda *a: a[0].new_zeros(75, 24), "differs", True),
        (planning, "keys", lambda box, coords: coords[:, 0], "output sites differ", True),
        (planning, "_keys", BrokenKernel("no gcc"), "needs a C compiler", True),
        (matrix_kernels, "gather_multiply", BrokenKernel(), "out of registers", True),
        (matrix_kernels, "gather_multiply", BrokenKernel(), "out of registers", False),
    ],
)
def test_a_fault_warns_once_or_raises_if_forced(
    monkeypatch, module, name, fault, reason, first_use
):
    layer = fe.ones_layer("SparseConv3d", 3)
    assert fe.backend_name(fe.sparse([1], line(0))) == "triton"
    monkeypatch.setattr(module, name, fault)
    monkeypatch.setattr(launch, "_faults", {})
    monkeypatch.setattr(choice, "_warned", set())
    monkeypatch.setattr(cpu, "load", Mock(side_effect=choice.BackendUnfit))  # As on a GPU.
    if first_use:
        monkeypatch.setattr(first_run, "_faults", {})
    with pytest.raises(ValueError, match=f"forced but cannot run.*{reason}") as refusal:
        layer(fe.sparse([1, 2, 4], line(0, 1, 2)))
    assert isinstance(refusal.value.__cause__, choice.BackendFaulty)  # Fails the self-check.
    with sparse3d.use_backend("auto"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert fe.list(layer(fe.sparse([1, 2, 4], line(0, 1, 2)))) == [3, 7, 6]
    (warning,) = (each for each in caught if each.category is sparse3d.BackendWarning)
    assert reason in str(warning.message)
