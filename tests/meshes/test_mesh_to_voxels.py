"""Meshes to voxels: the recorded cases, a plain oracle, and awkward and bad input."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from sparse3d_shared._backends.cpu.threads import Threads
from sparse3d_shared._ops.meshes import to_voxels
from sparse3d_shared._ops.meshes.grid import MeshGrid
from support.meshes import (
    CASES,
    UNIT_BOX,
    assert_recorded_voxels,
    crossings,
    dual_grid_terms,
    faces_per_edge,
    recorded_mesh,
    sheet,
)


def voxels(fe, *args, **kwargs):
    *arrays, grid_size, bounds = fe.mesh_to_voxels(*args, **kwargs)
    return (*map(fe.numpy, arrays), grid_size, np.array(bounds))


def round_trip(fe, *args, **kwargs):
    return map(fe.numpy, fe.voxels_to_mesh(*fe.mesh_to_voxels(*args, **kwargs)))


# The two cases with no box follow o_voxel's own padding, and are among its adapter's tests.
@pytest.mark.parametrize("case", [n for n, c in CASES["to_grid"].items() if "aabb" in c["args"]])
def test_recorded(fe, case):
    arguments = dict(CASES["to_grid"][case]["args"])
    mesh = map(fe.array, recorded_mesh(CASES["to_grid"][case]["mesh"]))
    result = fe.mesh_to_voxels(*mesh, bounds=arguments.pop("aabb"), **arguments)
    assert [fe.dtype_name(array) for array in result[:3]] == ["int32", "float32", "bool"]
    coords, dual, flags = map(fe.numpy, result[:3])
    size = np.ptp(result[4], axis=0) / result[3]
    assert_recorded_voxels(case, coords, (coords + dual) * size, flags, size)


@settings(max_examples=12)
@given(st.integers(0, 10**6), st.sampled_from([0, 0.2, 3]), st.sampled_from([0, 0.01, 0.5]))
def test_each_dual_vertex_is_the_least_point_of_its_voxel(fe, seed, boundary, regularization):
    rng, sizes = np.random.default_rng(seed), (5, 4, 6)
    points, faces = rng.uniform(-1.5, 6.5, (5, 3)), rng.integers(0, 5, (4, 3))
    lengths = rng.choice([0.5, 1, 2], 3)
    weights = {"boundary_weight": boundary, "regularization_weight": regularization}
    found = voxels(fe, points * lengths, faces, sizes, (0, lengths * sizes), **weights)
    expected = dual_grid_terms(points, faces, sizes, lengths, **weights)
    assert list(map(tuple, found[0])) == list(expected)
    for voxel, dual, flags, (own_flags, terms) in zip(*found[:3], expected.values(), strict=True):
        assert flags.tolist() == own_flags and 0 <= dual.min() <= dual.max() <= 1
        slope = sum(matrix.T @ matrix @ (voxel + dual - point) for matrix, point in terms)
        assert_allclose(np.clip(dual - slope, 0, 1), dual, atol=1e-5)


@given(st.lists(st.integers(-2, 12), min_size=9, max_size=9))
def test_ties_on_the_grid_follow_the_stated_rule(fe, halves):
    triangle = np.reshape(halves, (3, 3)) / 2
    coords, _, flags, *_ = voxels(fe, triangle, np.array([[0, 1, 2]]), 5, (0, 5))
    found = {(*coords[row], axis) for row, axis in np.argwhere(flags)}
    expected = list(crossings(triangle, (5, 5, 5)))
    # A crossing at a corner of the grid may round to the layer on either side.
    assert len(found) == len(expected)
    assert {(*low, axis) for low, axis, point in expected if point[axis] % 1} <= found


@pytest.mark.parametrize("name", ["box", "sphere", "aligned"])
@pytest.mark.parametrize(
    "grid", [{"grid_size": 21}, {"grid_size": (9, 30, 14)}, {"voxel_size": 0.05}]
)
def test_a_mesh_comes_back_in_place_from_a_grid_of_cubes(fe, name, grid):
    vertices, faces = recorded_mesh(name)
    *_, sizes, bounds = voxels(fe, vertices, faces, **grid)
    lengths = np.ptp(bounds, axis=0) / sizes
    assert_allclose(lengths, grid.get("voxel_size", lengths[0]))
    new_vertices, new_faces = round_trip(fe, vertices, faces, **grid)
    if name == "aligned":  # The others cross some edges twice, which one flag cannot tell.
        assert set(faces_per_edge(new_faces).values()) == {2}
    for extreme in (np.min, np.max):
        assert_allclose(extreme(new_vertices, 0), extreme(vertices, 0), atol=lengths[0])


@pytest.mark.parametrize("grid_size", [8, 9])  # On one of the grid's planes, and between two.
def test_a_flat_sheet_keeps_its_plane_and_outline(fe, grid_size):
    vertices, faces = round_trip(fe, *sheet(2), grid_size, regularization_weight=0)
    assert len(faces) == 2 * (grid_size - 1) ** 2
    assert_allclose([vertices.min(0), vertices.max(0)], [[0, 0, 0], [2, 2, 0]], atol=1e-5)
    sides = vertices[faces[:, 1:]] - vertices[faces[:, :1]]
    assert_allclose(np.abs(np.cross(sides[:, 0], sides[:, 1])).sum() / 2, 4, rtol=1e-5)


def test_a_boundary_through_the_grids_corners_counts_in_one_voxel_at_each_step(fe):
    triangle, faces = np.array([[1, 1, 0.5], [7, 7, 0.5], [7, 1, 0.5]]), np.array([[0, 1, 2]])
    coords, free, *_ = voxels(fe, triangle, faces, 8, (0, 8), boundary_weight=0)
    _, pulled, *_ = voxels(fe, triangle, faces, 8, (0, 8), boundary_weight=1)
    moved = coords[np.abs(free - pulled).max(1) > 1e-3]
    assert not [(x, y) for x, y, _ in moved if x == y + 1 and 1 < y < 6]
    assert [(x, y) for x, y, _ in moved if x == y]


def test_degenerate_and_repeated_triangles_change_nothing(fe):
    vertices, faces = recorded_mesh("sphere")
    vertices = np.concatenate([vertices, np.outer([-0.375, 0.125, 0.25], [1, 0.5, 0.25])])
    odd = [[3, 3, 3], [3, 90, 3], [162, 163, 164], [162, 164, 163]]
    expected = voxels(fe, vertices, faces, 20, UNIT_BOX)
    found = voxels(fe, vertices, np.concatenate([faces, odd, faces[:, ::-1]]), 20, UNIT_BOX)
    for one, other in zip(found[:3], expected[:3], strict=True):
        assert_allclose(one, other, atol=1e-6)


@pytest.mark.parametrize("points", [np.zeros((0, 3)), np.ones((1, 3)), np.eye(3)])
@pytest.mark.parametrize("grid", [{"grid_size": 8}, {"voxel_size": 1}])
def test_an_empty_mesh(fe, points, grid):
    result = fe.mesh_to_voxels(points, np.zeros((0, 3), int), **grid)
    mesh = fe.fill_holes(*fe.voxels_to_mesh(*result))
    assert [tuple(array.shape) for array in (*result[:3], *mesh)] == [(0, 3)] * 5


def test_precision_does_not_depend_on_the_place_in_the_grid(fe):
    vertices, faces = recorded_mesh("box")
    near = voxels(fe, np.float64(vertices) * 16 + 8, faces, 16, (0, 16))
    far = voxels(fe, np.float64(vertices) * 16 + 1_000_008, faces, 1_000_016, (0, 1_000_016))
    assert_array_equal(far[0], near[0] + 1_000_000)
    assert_allclose(far[1], near[1], atol=1e-6)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_units_do_not_matter(fe, unit):
    vertices, faces = recorded_mesh("sheet")
    expected, found = (voxels(fe, np.float64(vertices) * u, faces, 23) for u in (1, unit))
    assert_allclose(found[1], expected[1], atol=1e-6)


def test_bounds_cut_a_part_from_a_huge_mesh(fe):
    vertices, faces = sheet(1)
    coords, dual, *_ = voxels(fe, (vertices - [0.5, 0.5, 0]) * 1e9, faces, 9, UNIT_BOX)
    assert coords.tolist() == [[x, y, 4] for x, y in itertools.product(range(9), repeat=2)]
    assert_allclose(dual[:, 2], 0.5)


@pytest.mark.parametrize("name", ["sheet", "sphere"])
def test_slabs_and_threads_change_no_bit(name, monkeypatch):
    points, faces = recorded_mesh(name)
    operands = (
        np.float64(points),
        faces,
        MeshGrid.dividing(UNIT_BOX, 150),
        to_voxels.Weights(1, 1, 1),
    )
    module = "sparse3d_shared._backends.cpu.meshing.dual_vertices"
    monkeypatch.setattr(f"{module}._SLAB_VOXELS", 1)
    in_layers = to_voxels.dual_grid(Threads(lambda: 3), *operands)
    monkeypatch.setattr(f"{module}._SLAB_VOXELS", 10**9)
    monkeypatch.setattr(type(to_voxels.HOST), "chunk_rows", 100)
    for one, other in zip(
        in_layers, to_voxels.dual_grid(Threads(lambda: 1), *operands), strict=True
    ):
        assert_array_equal(one, other)


def test_strided_and_narrow_inputs_are_read_and_not_changed(fe):
    vertices, faces = recorded_mesh("aligned")
    expected = voxels(fe, vertices, faces, 12)
    given = np.asfortranarray(vertices, np.float64), np.repeat(faces, 2, 0).astype(np.uint8)[::2]
    for mesh in (given, (fe.array(vertices, "bfloat16"), fe.array(faces, "int64"))):
        assert_array_equal(voxels(fe, *mesh, 12)[1], expected[1])
    assert_array_equal(given[0], vertices)


TRIANGLE = {"vertices": np.eye(3), "faces": np.array([[0, 1, 2]]), "grid_size": 8}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"vertices": np.diag([1, np.nan, 1])}, ValueError, "vertices must be finite, but row 1"),
        ({"vertices": np.diag([1, 1, np.inf])}, ValueError, "vertices must be finite, but row 2"),
        ({"vertices": np.eye(3) * 1e300, "bounds": (0, 1e-9)}, ValueError, "vertices reach"),
        ({"vertices": np.eye(3)[:, :2]}, ValueError, r"vertices must have shape \(N, 3\)"),
        ({"vertices": np.eye(3).tolist()}, TypeError, "vertices must be a"),
        ({"faces": np.array([[0, 1, 3]])}, ValueError, r"3 vertices.*face 0 is \[0, 1, 3\]"),
        ({"faces": np.array([[0, 1, -1]])}, ValueError, "counted from 0"),
        ({"faces": np.array([[0, 1, 2**32]])}, ValueError, "4294967296"),
        ({"faces": np.array([[0, 1, 2, 0]])}, ValueError, "Split polygons"),
        ({"faces": np.array([[0.0, 1, 2]])}, TypeError, "faces must hold integers"),
        ({"grid_size": None}, ValueError, "one of grid_size and voxel_size"),
        ({"voxel_size": 0.1}, ValueError, "one of grid_size and voxel_size"),
        ({"grid_size": 0.5}, TypeError, "grid_size must be an int"),
        ({"grid_size": 2**20}, ValueError, "grid_size must be from"),
        ({"grid_size": None, "voxel_size": 0}, ValueError, "voxel_size must be positive"),
        ({"grid_size": None, "voxel_size": 1e-9}, ValueError, "voxel_size gives a grid"),
        ({"bounds": (1, 0)}, ValueError, "low < high"),
        ({"boundary_weight": np.nan}, ValueError, "boundary_weight must be finite"),
        ({"face_weight": None}, TypeError, "face_weight must be a number"),
    ],
)
def test_bad_input(fe, change, error, message):
    with pytest.raises(error, match=message):
        fe.mesh_to_voxels(**TRIANGLE | change)


def test_too_many_voxels_are_refused_before_any_kernel_runs(fe, monkeypatch):
    monkeypatch.setattr(to_voxels, "load_kernels", None)
    with pytest.raises(ValueError, match=r"needs about 15,000,000,000 voxels; the limit is 2\^27"):
        fe.mesh_to_voxels(**TRIANGLE | {"grid_size": 100_000, "bounds": (0, 1)})


def test_slivers_that_cross_too_many_lines_are_refused(fe, monkeypatch):
    monkeypatch.setattr(to_voxels, "MAX_CROSSINGS", 100)
    sliver = np.array([[0, 1 - 1e-3, 0.5], [0, 1 + 1e-3, 0.5], [200, 1, 0.5]])
    with pytest.raises(ValueError, match="needs about 199 voxels"):
        fe.mesh_to_voxels(sliver, TRIANGLE["faces"], 200, (0, 200))


@pytest.mark.parametrize("sign", [1, -1])
def test_only_the_part_of_a_triangle_within_the_grid_counts_toward_the_limit(fe, sign):
    def cutting_the_corner(size):
        """The plane x + y + z = 6.5, or its mirror image, within a far larger triangle."""
        plane = 8 * size * (3 * np.eye(3) - 1) + 6.5 / 3
        bounds = sorted((0, sign * size))
        coords, dual, flags = voxels(fe, sign * plane, TRIANGLE["faces"], size, bounds)[:3]
        return coords + bounds[0], dual, flags

    expected, found = cutting_the_corner(16), cutting_the_corner(2**16)
    assert len(expected[0]) > 30
    assert_array_equal(found[0], expected[0])
    assert_allclose(found[1], expected[1], atol=1e-5)
    assert_array_equal(found[2], expected[2])


def test_a_triangle_that_leaves_the_grid_is_refused_by_its_count_within(fe):
    wide = np.array([[-9, -9, 0.5], [9, -9, 0.5], [0, 9, 0.5]])
    with pytest.raises(ValueError, match="needs about 10,000,000,000 voxels"):
        fe.mesh_to_voxels(wide, TRIANGLE["faces"], 100_001, (0, 1))
