"""Keys, lookup and neighbour tables in the shared layer."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparse3d._arrays.plan_ops import DevicePlanOps
from sparse3d._triton import load_planner
from sparse3d_shared._backends.cpu import load_kernels
from sparse3d_shared._backends.cpu.threads import Threads
from sparse3d_shared._core.plan_ops import HOST
from sparse3d_shared._geometry.kernel_geometry import KernelGeometry
from sparse3d_shared._geometry.neighbours import search_sorted
from sparse3d_shared._geometry.site_rules import Covering
from sparse3d_shared._geometry.sites import SiteSet
from support.frontends import DEVICE, ON_GPU
from support.oracle import brute_force_table, random_sites
from support.strategies import geometries, site_arrays


def numba_search(sources, targets, geometry):
    return load_kernels().search(Threads(lambda: 3), sources, targets, geometry)


def triton_search(sources, targets, geometry):
    return load_planner(torch.device(DEVICE)).search(sources, targets, geometry)


# The device planner runs the code that a GPU would, on CPU tensors.
CPU_PLANNERS = [
    (HOST, search_sorted),
    (HOST, numba_search),
    (DevicePlanOps(torch.device("cpu")), search_sorted),
]
GPU_SEARCHES = [search_sorted, triton_search] if ON_GPU else []
GPU_PLANNERS = [(DevicePlanOps(torch.device(DEVICE)), search) for search in GPU_SEARCHES]
PLANNERS = CPU_PLANNERS + GPU_PLANNERS
FAR = st.sampled_from([0, 2**31 - 20, -(2**31) + 20])


def tables(ops, search, coords, geometry):
    """The kernel's submanifold table, output sites, strided table and its transpose."""
    sites = SiteSet(ops, ops.adopt(coords))
    same = sites.submanifold_map(
        KernelGeometry.submanifold(geometry.kernel, geometry.dilation), search
    )
    child = sites.child(Covering(geometry))
    table = sites.child_map(Covering(geometry), child, search).table
    arrays = same.table.entries, child.coords, table.entries, table.transposed().entries
    return [HOST.adopt(array) for array in arrays]


@pytest.mark.slow
@pytest.mark.gpu
@settings(max_examples=150)
@given(site_arrays(), geometries(), FAR)
def test_every_search_equals_brute_force(coords, drawn, offset):
    kernel, options = drawn
    coords[:, 1:] += offset
    geometry, same = (
        KernelGeometry.strided(kernel, **options),
        KernelGeometry.submanifold(kernel, options["dilation"]),
    )
    results = [tables(ops, search, coords, geometry) for ops, search in PLANNERS]
    targets = results[0][1]
    strided = brute_force_table(
        coords, targets, kernel, geometry.stride, geometry.padding, geometry.dilation
    )
    transposed = np.full((len(coords), geometry.taps), -1)
    rows, taps = np.nonzero(strided >= 0)
    transposed[strided[rows, taps], taps] = rows
    submanifold = brute_force_table(
        coords, coords, kernel, same.stride, same.padding, same.dilation
    )
    assert (strided >= 0).any(1).all()
    for result in results:
        for actual, expected in zip(
            result, [submanifold, targets, strided, transposed], strict=True
        ):
            assert actual.dtype == np.int32
            np.testing.assert_array_equal(actual, expected)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize(
    "geometry",
    [
        KernelGeometry.strided(3, 2, 1),
        KernelGeometry.strided(2, 5, 0, 3),
        KernelGeometry.strided((4, 3, 3), 1, 0),
    ],
)
def test_searches_agree_over_many_tasks_and_chunks(geometry):
    coords = random_sites(np.random.default_rng(0), 40000, (60, 50, 40))
    expected, *others = (tables(ops, search, coords, geometry) for ops, search in PLANNERS)
    for result in others:
        for actual, wanted in zip(result, expected, strict=True):
            np.testing.assert_array_equal(actual, wanted)


@pytest.mark.parametrize(
    ("ops", "search"),
    CPU_PLANNERS + [pytest.param(*each, marks=pytest.mark.gpu) for each in GPU_PLANNERS],
)
def test_a_box_just_under_the_key_limit(ops, search):
    far = 2**20 - 1
    coords = np.int32([[0, far, far, 2**22 - 2], [0, 0, 0, 0], [0, far, far, 2**22 - 3]])
    table = (
        SiteSet(ops, ops.adopt(coords)).submanifold_map(KernelGeometry.submanifold(3), search).table
    )
    assert HOST.adopt(table.entries)[:, 12:15].tolist() == [[2, 0, -1], [-1, 1, -1], [-1, 2, 0]]
    assert int((table.entries >= 0).sum()) == 5


@given(site_arrays(), site_arrays(-6, 6))
def test_lookup(coords, queries):
    queries = np.concatenate([queries, coords[::2]])
    rows = {tuple(site): row for row, site in enumerate(coords.tolist())}
    expected = [rows.get(tuple(site), -1) for site in queries.tolist()]
    assert SiteSet(HOST, coords).index.lookup(queries).tolist() == expected
