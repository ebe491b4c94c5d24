"""Voxels to meshes, and filling holes."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from sparse3d._arrays.framework import TORCH
from sparse3d._arrays.plan_ops import DevicePlanOps
from sparse3d_shared._core.plan_ops import PlanOps
from support.frontends import front_end
from support.meshes import (
    CASES,
    RECORDED,
    assert_same_meshes,
    faces_per_edge,
    recorded_mesh,
    recorded_voxels,
    sheet,
    there_and_back,
)

QUADS = [
    [(0, 0, 0), (0, 0, 1), (0, 1, 1), (0, 1, 0)],
    [(0, 0, 0), (1, 0, 0), (1, 0, 1), (0, 0, 1)],
    [(0, 0, 0), (0, 1, 0), (1, 1, 0), (1, 0, 0)],
]
ONE_QUAD = {
    "coords": np.array(QUADS[2]),
    "dual_vertices": np.full((4, 3), 0.5),
    "intersected": np.arange(12).reshape(4, 3) == 2,
    "grid_size": 2,
    "bounds": (0, 2),
}


def recorded_call(fe, case):
    """A function of the dual vertices and the weights, and those."""
    (coords, dual, flags), args = (
        map(fe.array, recorded_voxels(case)),
        CASES["to_mesh"][case]["args"],
    )
    weight = RECORDED.get(f"{case}/split_weight")

    def call(dual, weight):
        grid = args["grid_size"], args["aabb"]
        return fe.voxels_to_mesh(
            coords, dual, flags, *grid, split_weight=weight, train=args["train"]
        )

    return call, [dual, None if weight is None else fe.array(weight)]


@pytest.mark.parametrize("case", CASES["to_mesh"])
def test_recorded(fe, backend, case, monkeypatch):
    monkeypatch.setattr(PlanOps, "chunk_rows", 200)
    call, operands = recorded_call(fe, case)
    vertices, faces = call(*operands)
    assert (fe.dtype_name(vertices), fe.dtype_name(faces)) == ("float32", "int32")
    assert_array_equal(fe.numpy(faces), RECORDED[f"{case}/out_faces"])
    assert_allclose(fe.numpy(vertices), RECORDED[f"{case}/out_vertices"], atol=1e-6)


def test_recorded_gradients(fe, backend):
    call, operands = recorded_call(fe, "sheet_train")
    _, grads = fe.vjp(lambda *operands: call(*operands)[0] ** 2, operands)
    for grad, name in zip(grads, ("dual_vertices", "split_weight"), strict=True):
        assert_allclose(fe.numpy(grad), RECORDED[f"sheet_train/grad_{name}"], atol=1e-6)


@settings(max_examples=15)
@given(st.integers(0, 10**6))
def test_quads_need_four_voxels_within_the_grid(fe, seed):
    rng = np.random.default_rng(seed)
    cells = rng.permutation(list(itertools.product(range(-1, 4), repeat=3)))[:110]
    flags, weights = rng.random((110, 3)) < 0.6, rng.integers(1, 3, 110)
    rows = {tuple(cell): n for n, cell in enumerate(cells) if 0 <= min(cell) <= max(cell) < 3}
    expected = []
    for row, axis in np.argwhere(flags):
        a, b, c, d = quad = [rows.get(tuple(cell)) for cell in cells[row] + QUADS[axis]]
        if None not in quad:
            is_first = weights[a] * weights[c] > weights[b] * weights[d]
            expected += [[a, b, c], [a, c, d]] if is_first else [[a, b, d], [d, b, c]]
    dual = rng.uniform(-0.5, 1.5, (110, 3))
    vertices, faces = fe.voxels_to_mesh(cells, dual, flags, 3, (1, 7), split_weight=weights)
    assert fe.numpy(faces).tolist() == expected
    assert_allclose(fe.numpy(vertices), (cells + dual) * 2 + 1, atol=1e-5)


def test_an_unweighted_quad_avoids_a_first_triangle_with_no_area(fe):
    assert fe.list(fe.voxels_to_mesh(**ONE_QUAD)[1]) == [0, 1, 2, 0, 2, 3]
    dual = np.array([[0.5, 1, 0], [0.5, 0, 0], [0.5, 0.5, 0], [0.5, 0.5, 0]])
    assert fe.list(fe.voxels_to_mesh(**ONE_QUAD | {"dual_vertices": dual})[1]) == [0, 1, 3, 3, 1, 2]


@pytest.mark.parametrize(
    ("dtype", "result"), [("float16", "float32"), ("bfloat16", "float32"), ("float64", "float64")]
)
def test_half_precision_does_not_round_the_vertices(fe, dtype, result):
    far = {"coords": ONE_QUAD["coords"] + 4000, "grid_size": 4096, "bounds": (0, 4096)}
    far |= {"dual_vertices": fe.array(ONE_QUAD["dual_vertices"], dtype), "train": True}
    vertices, _ = fe.voxels_to_mesh(**ONE_QUAD | far, split_weight=fe.array([300] * 4, dtype))
    assert fe.dtype_name(vertices) == result
    assert fe.list(vertices[::4]) == [4000.5] * 3 + [4001, 4001, 4000.5]


def test_training_with_no_quad(fe):
    bare = ONE_QUAD | {"intersected": np.zeros((4, 3), bool)}
    mesh = fe.voxels_to_mesh(**bare, split_weight=np.ones(4), train=True)
    assert [tuple(array.shape) for array in mesh] == [(4, 3), (0, 3)]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"coords": np.zeros((4, 4), int)}, ValueError, "without its batch column"),
        ({"coords": np.zeros((4, 3), int)}, ValueError, "coords must be distinct"),
        ({"coords": np.array(QUADS[2]) * 2**40}, ValueError, "must fit in int32"),
        ({"coords": np.zeros((4, 3))}, TypeError, "coords must hold integers"),
        ({"dual_vertices": np.zeros((3, 3))}, ValueError, "dual_vertices must have a row for each"),
        ({"intersected": np.zeros((4, 3))}, TypeError, "intersected must be bool"),
        ({"split_weight": np.ones((4, 2))}, ValueError, "split_weight must have a row for each"),
        ({"train": True}, ValueError, "needs a split_weight"),
        ({"bounds": None}, ValueError, "bounds must be two corners"),
    ],
)
def test_bad_input(fe, change, error, message):
    with pytest.raises(error, match=message):
        fe.voxels_to_mesh(**ONE_QUAD | change)


def holed_sheet(size, *cells):
    vertices, faces = sheet(size)
    return vertices, np.delete(faces.reshape(-1, 6), cells, 0).reshape(-1, 3)


def test_a_hole_gets_a_fan_if_it_is_strictly_shorter(fe):
    vertices, faces = holed_sheet(3, 4)
    faces[::3] = faces[::3, ::-1]
    filled = fe.fill_holes(fe.array(vertices), fe.array(faces), 4.001)
    assert (fe.dtype_name(filled[0]), fe.dtype_name(filled[1])) == ("float32", "int32")
    assert fe.numpy(filled[0]).tolist() == [*vertices.tolist(), [1.5, 1.5, 0]]
    fan = [[6, 5, 16], [9, 5, 16], [10, 6, 16], [10, 9, 16]]
    assert fe.numpy(filled[1]).tolist() == faces.tolist() + fan
    assert_array_equal(fe.numpy(fe.fill_holes(vertices, faces, 4)[1]), faces)


def test_holes_that_touch_at_a_vertex_are_filled_apart(fe):
    vertices, _ = fe.fill_holes(*holed_sheet(4, 5, 10), 5)
    assert fe.numpy(vertices)[25:].tolist() == [[1.5, 1.5, 0], [2.5, 2.5, 0]]


def plain_loops(faces):
    """The loops, as the rule words them."""
    counts = faces_per_edge(faces)
    edges = [edge for edge, count in counts.items() if count == 1 and edge[0] != edge[1]]
    crowded = {end for edge, n in counts.items() if n > 2 and edge[0] != edge[1] for end in edge}
    chains = [{edge} for edge in edges]
    for vertex in set(faces.ravel().tolist()) - crowded:
        if len(pair := {edge for edge in edges if vertex in edge}) == 2:
            joined = set().union(*(chain for chain in chains if chain & pair))
            chains = [chain for chain in chains if not chain & pair] + [joined]
    return [
        sorted(chain)
        for chain in chains
        if all(any(end in other for other in chain - {edge}) for edge in chain for end in edge)
    ]


@given(st.integers(0, 10**6), st.floats(0, 0.5), st.integers(0, 3))
def test_loops_of_a_damaged_mesh(fe, seed, lost, added):
    rng, (vertices, faces) = np.random.default_rng(seed), sheet(6)
    extra = rng.choice(faces, added), rng.integers(0, 9, (added, 3))
    faces = np.concatenate([faces[rng.random(len(faces)) >= lost], *extra])
    names = rng.permutation(len(vertices))
    vertices, faces = vertices[np.argsort(names)], names[faces]
    new_vertices, new_faces = map(fe.numpy, fe.fill_holes(vertices, faces, np.inf))
    fans, loops = new_faces[len(faces) :], sorted(plain_loops(faces))
    assert fans.tolist() == [[b, a, 49 + n] for n, loop in enumerate(loops) for a, b in loop]
    centres = [vertices[np.ravel(loop)].mean(0) for loop in loops]
    assert_allclose(new_vertices[49:], np.reshape(centres, (-1, 3)), atol=1e-5)


def test_filling_closes_a_sphere_and_passes_gradients(fe):
    vertices, faces = recorded_mesh("sphere")
    assert set(faces_per_edge(fe.numpy(fe.fill_holes(vertices, faces[1:], 1)[1])).values()) == {2}
    _, (grad,) = fe.vjp(lambda v: fe.fill_holes(v, faces[1:], 1)[0], [fe.array(vertices)])
    assert_allclose(fe.numpy(grad)[:, 0], 1 + np.isin(range(162), faces[0]) / 3, rtol=1e-6)


def test_filling_refuses_bad_input(fe):
    vertices, faces = sheet(1)
    with pytest.raises(ValueError, match="vertices must be finite"):
        fe.fill_holes(vertices * np.nan, faces)
    with pytest.raises(ValueError, match="faces must name rows"):
        fe.fill_holes(vertices, faces + 1)
    with pytest.raises(ValueError, match="max_perimeter must be a length"):
        fe.fill_holes(vertices, faces, np.nan)


def test_planning_on_a_device_changes_nothing(monkeypatch):
    fe = front_end("torch")
    expected = there_and_back(fe)
    monkeypatch.setattr(TORCH, "plan_ops", lambda like: DevicePlanOps(torch.device("cpu")))
    assert_same_meshes(there_and_back(fe), expected)


def test_fixed_voxels_compile_in_mlx():
    fe = front_end("mlx")
    call, operands = recorded_call(fe, "sheet_damaged")
    assert_array_equal(fe.xp.compile(call)(*operands)[1], RECORDED["sheet_damaged/out_faces"])


@pytest.mark.filterwarnings("error:This mesh lies")
def test_a_mesh_too_far_off_for_float32_gets_a_warning(fe):
    vertices, faces = sheet(2)
    far = vertices + np.array([0, 4e6, 0])
    with pytest.warns(UserWarning, match=r"lies 4e\+06 from the origin"):
        fe.voxels_to_mesh(*fe.mesh_to_voxels(far, faces, 8))
    with pytest.warns(UserWarning, match="Move it to the origin"):
        fe.fill_holes(far, faces)

    coords, dual, *rest = fe.mesh_to_voxels(far, faces, 8)
    fe.fill_holes(*fe.voxels_to_mesh(coords, fe.array(fe.numpy(dual), "float64"), *rest))
    fe.fill_holes(np.float32(far), faces)  # Nothing more is lost.
    fe.fill_holes(np.float64(vertices) + 1000, faces)
