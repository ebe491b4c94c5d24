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
from sparse3d._arrays.framework import TORCH
from sparse3d._backends import cpu
from sparse3d._backends import triton as loader
from sparse3d._backends.triton import (
    backend,
    launch,
    matrix_kernels,
    planning,
    products,
    schedules,
)
from sparse3d._backends.triton.cards import Card
from sparse3d_shared._backends import choice, first_run
from sparse3d_shared._core.plan_ops import HOST
from sparse3d_shared._geometry.kernel_geometry import KernelGeometry
from sparse3d_shared._geometry.neighbours import NeighbourTable, search_sorted
from sparse3d_shared._geometry.site_rules import Covering
from sparse3d_shared._geometry.sites import SiteSet
from support.frontends import DEVICE, Torch
from support.oracle import check_layer, line, random_sites
from support.strategies import geometries, site_arrays

fe = Torch(DEVICE)
OPS = TORCH.plan_ops(fe.array(0))


@pytest.fixture(autouse=True)
def forced():
    with sparse3d.use_backend("triton"):
        yield


def sites(count, extent=(4, 4, 4)):
    return random_sites(np.random.default_rng(count), count, extent)


def table_of(coords, kernel=3):
    search = loader.load(fe.array([1.0], "float32")).search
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


@pytest.mark.parametrize("groups", [1, 4])
def test_sums_split_or_whole(monkeypatch, groups):
    monkeypatch.setattr(products, "_STEPS_PER_SPLIT", 1)
    monkeypatch.setattr(products, "_TARGETS_PER_SPLIT", 50)
    made, splits = [], products._splits
    monkeypatch.setattr(products, "_splits", lambda *a: made.append(splits(*a)) or made[-1])
    monkeypatch.setattr(products, "card_of", lambda device: Card("sm_86", 12))
    check_layer(fe, sites(170, (5, 5, 4)), (4, 4), (1, 1, 3), dtype="float16", groups=groups)
    assert made[-1] == 3 and min(made) > 1


def test_tf32_only_when_allowed_and_rounded_to_nearest(allow_tf32):
    nan = np.int32([0x7FFFFFFF]).view(np.float32)[0]  # Rounding must not carry out of it.
    x = fe.sparse([0, 0, 0], line(0, 5, 9))
    x = x.replace(fe.array(np.float32([[1 + 3 * 2.0**-12], [-1 - 2.0**-12], [nan]])))
    weight = fe.array(np.ones((1, 1, 1, 3, 1)), "float32")
    np.testing.assert_array_equal(fe.list(fe.sparse_conv3d(x, weight)), fe.list(x))
    if products.card_of(x.device).has_tf32:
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
    assert planning.search(ours.index, ours.index, same).tolist() == expected.tolist()
    child = host.child(rule)
    if len(child):
        box = child.index.box
        keys = planning.covering_keys(box, ours.coords, rule.geometry)
        assert planning.coords(box, keys).tolist() == child.coords.tolist()
        entries = planning.search(ours.index, ours.child(rule).index, rule.geometry)
        table = NeighbourTable.between(host.index, child.index, rule.geometry, search_sorted)
        assert entries.tolist() == table.entries.tolist()
        transposed = planning.transposed(entries, len(coords))
        assert transposed.tolist() == table.transposed().entries.tolist()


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

    NAMES = ("tolist", "item", "__bool__", "__int__", "numpy", "cpu", "equal", "nonzero", "unique")

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in self.NAMES:
            self.sizes.append(args[0].numel() if function.__name__ in self.NAMES[:6] else 1)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(("order", "waits"), [(1, [8, 1, 1]), (-1, [8, 1, 1, 1])])
def test_waits_for_the_device(order, waits):
    coords, feats = OPS.adopt(line(*range(9)[::order])), fe.array(np.ones((9, 1)), "float32")
    site_set, weight, ours = SiteSet(OPS, coords), feats.new_ones(1, 1, 3, 1), loader.load(feats)
    for expected in (waits, []):
        with HostReads() as reads:
            table = site_set.submanifold_map(
                KernelGeometry.submanifold((3, 1, 1)), ours.search
            ).table
            ours.gather_multiply(feats, weight, None, table, False)
            ours.weight_gradient(feats, feats, table, 1)
        assert reads.sizes == expected


class BrokenKernel:
    def fn(self):
        pass

    def __getitem__(self, grid):
        raise RuntimeError("out of registers")


@pytest.mark.parametrize(
    ("module", "name", "fault", "reason", "first_use"),
    [
        (products, "gather_multiply", lambda *a: a[0].new_zeros(75, 24), "differs", True),
        (planning, "keys", lambda box, coords: coords[:, 0], "output sites differ", True),
        (matrix_kernels, "gather_multiply", BrokenKernel(), "out of registers", True),
        (matrix_kernels, "gather_multiply", BrokenKernel(), "out of registers", False),
    ],
)
def test_a_fault_warns_once_or_raises_if_forced(
    monkeypatch, request, module, name, fault, reason, first_use
):
    layer = fe.ones_layer("SparseConv3d", 3)
    assert fe.backend_name(fe.sparse([1], line(0))) == "triton"
    monkeypatch.setattr(module, name, fault)
    monkeypatch.setattr(launch, "_faults", {})
    monkeypatch.setattr(choice, "_warned", set())
    monkeypatch.setattr(cpu, "load", Mock(side_effect=choice.BackendUnfit))  # As on a GPU.
    if first_use:
        monkeypatch.setattr(first_run, "_faults", {})
    if module is planning:
        backend._planner_fault.cache_clear()
        request.addfinalizer(backend._planner_fault.cache_clear)
    with pytest.raises(ValueError, match=f"forced but cannot run.*{reason}") as refusal:
        layer(fe.sparse([1, 2, 4], line(0, 1, 2)))
    assert isinstance(refusal.value.__cause__, choice.BackendFaulty)  # Fails the self-check.
    with sparse3d.use_backend("auto"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert fe.list(layer(fe.sparse([1, 2, 4], line(0, 1, 2)))) == [3, 7, 6]
    (warning,) = (each for each in caught if each.category is sparse3d.BackendWarning)
    assert reason in str(warning.message)
