"""`o_voxel` against its recordings, and `cumesh`."""

import importlib
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import sparse3d
from sparse3d.compat import install
from support.meshes import (
    CASES,
    RECORDED,
    assert_recorded_voxels,
    faces_per_edge,
    recorded_mesh,
    recorded_voxels,
    sheet,
)

BOX = [[-0.5] * 3, [0.5] * 3]


@pytest.fixture
def o_voxel():
    install("trellis2")
    return importlib.import_module("o_voxel")


@pytest.fixture
def cumesh():
    install("trellis2")

    def build(vertices, faces):
        mesh = importlib.import_module("cumesh").CuMesh()
        mesh.init(torch.as_tensor(vertices), torch.as_tensor(faces))
        return mesh

    return build


def tensors(arrays, device="cpu"):
    return [torch.from_numpy(array).to(device) for array in arrays]


@pytest.mark.parametrize("case", CASES["to_grid"])
def test_recorded_dual_grids(o_voxel, case, device):
    arguments = CASES["to_grid"][case]["args"]
    mesh = recorded_mesh(CASES["to_grid"][case]["mesh"])
    result = o_voxel.convert.mesh_to_flexible_dual_grid(*tensors(mesh, device), **arguments)
    assert [each.dtype for each in result] == [torch.int32, torch.float32, torch.bool]
    extent = np.ptp(arguments.get("aabb", mesh[0]), axis=0)
    size = arguments.get("voxel_size") or extent / arguments["grid_size"]
    assert_recorded_voxels(case, *(each.cpu().numpy() for each in result), size)


@pytest.mark.parametrize("case", CASES["to_mesh"])
def test_recorded_meshes(o_voxel, case, device):
    coords, dual, flags = tensors(recorded_voxels(case), device)
    weight = RECORDED.get(f"{case}/split_weight")
    weight = None if weight is None else torch.tensor(weight, device=device, requires_grad=True)
    vertices, faces = o_voxel.convert.flexible_dual_grid_to_mesh(
        coords, dual.requires_grad_(), flags, weight, **CASES["to_mesh"][case]["args"]
    )
    assert_array_equal(faces.cpu().numpy(), RECORDED[f"{case}/out_faces"], strict=True)
    assert_allclose(vertices.detach().cpu(), RECORDED[f"{case}/out_vertices"], atol=1e-6)
    if case == "sheet_train":
        vertices.square().sum().backward()
        assert_allclose(dual.grad.cpu(), RECORDED[f"{case}/grad_dual_vertices"], atol=1e-6)
        assert_allclose(weight.grad.cpu(), RECORDED[f"{case}/grad_split_weight"], atol=1e-6)


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_sizes_come_in_any_form(o_voxel, kind):
    mesh, convert = tensors(recorded_mesh("sphere")), o_voxel.convert.mesh_to_flexible_dual_grid
    expected = convert(*mesh, grid_size=8, aabb=BOX)
    for size in ({"grid_size": kind([8] * 3)}, {"voxel_size": kind([0.125] * 3)}):
        assert all(map(torch.equal, convert(*mesh, aabb=kind(BOX), **size), expected))


def test_with_both_sizes_the_voxel_size_sets_the_spacing(o_voxel):
    mesh = tensors(recorded_mesh("sphere"))
    coords, *rest = o_voxel.convert.mesh_to_flexible_dual_grid(*mesh, 0.125, 4, BOX)
    half = o_voxel.convert.mesh_to_flexible_dual_grid(*mesh, None, 4, [BOX[0], [0] * 3])
    assert torch.equal(coords, half[0]) and len(coords)
    operands = coords, torch.zeros(len(coords), 3), rest[1], None, BOX, 0.125, 2
    vertices, faces = o_voxel.convert.flexible_dual_grid_to_mesh(*operands)
    assert torch.equal(vertices, coords / 8 - 0.5) and len(faces) == 2 * rest[1].sum()


@pytest.mark.parametrize("size", [{"grid_size": 8}, {"voxel_size": 0.25}])
def test_flat_and_empty_meshes_with_no_box(o_voxel, size):
    convert, (vertices, faces) = o_voxel.convert.mesh_to_flexible_dual_grid, tensors(sheet(2))
    coords, dual, _ = convert(vertices, faces, **size)
    assert len(coords) == 64 and float(dual[:, 2].std()) < 1e-6
    assert [each.shape for each in convert(vertices[:0], faces[:0], **size)] == [(0, 3)] * 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "voxel_size or grid_size"),
        ({"grid_size": 8, "aabb": BOX[::-1]}, "aabb must be"),
        ({"voxel_size": -1.0}, "voxel_size must be positive"),
        ({"voxel_size": 1e-8}, "voxel_size gives a grid"),
        ({"grid_size": 10**5}, "the limit is 2"),
    ],
)
def test_bad_grids(o_voxel, arguments, message):
    with pytest.raises(ValueError, match=message):
        o_voxel.convert.mesh_to_flexible_dual_grid(*tensors(recorded_mesh("box")), **arguments)


@pytest.mark.parametrize("case", CASES["serialize"])
def test_recorded_codes(o_voxel, case, device):
    coords, arguments = torch.tensor(RECORDED["serialize/coords"]), CASES["serialize"][case]
    code = o_voxel.serialize.encode_seq(coords.to(device), **arguments)
    assert_array_equal(code.cpu().numpy(), RECORDED[f"serialize/{case}"], strict=True)
    decoded = o_voxel.serialize.decode_seq(code, **arguments)
    assert_array_equal(decoded.cpu().numpy(), RECORDED["serialize/coords"], strict=True)


@given(st.integers(0, 2**30 - 20), st.permutations([0, 1, 2]))
def test_the_hilbert_curve_moves_one_cell_at_a_time(o_voxel, start, permute):
    code = torch.arange(start, start + 20)
    coords = o_voxel.serialize.decode_seq(code, permute, "hilbert")
    assert coords.diff(dim=0).abs().sum(1).tolist() == [1] * 19
    assert o_voxel.serialize.encode_seq(coords, permute, "hilbert").tolist() == code.tolist()


def test_what_o_voxel_refuses(o_voxel):
    with pytest.raises(ValueError, match="coords must be from 0 to 1023"):
        o_voxel.serialize.encode_seq(torch.tensor([[0, 1024, 0]]))
    with pytest.raises(ValueError, match="permute must be"):
        o_voxel.serialize.decode_seq(torch.tensor([0]), [0, 0, 1])
    with pytest.raises(NotImplementedError, match="does not provide o_voxel.io.read_vxz"):
        o_voxel.io.read_vxz("file.vxz")


def test_cumesh_counts_and_fills_holes(cumesh):
    vertices, faces = sheet(3)
    mesh = cumesh(vertices, np.delete(faces, [8, 9], 0))
    assert (mesh.num_boundaries, mesh.num_boundary_loops) == (16, 2)
    mesh.fill_holes()
    assert mesh.num_faces == 16
    mesh.fill_holes(max_hole_perimeter=5)
    assert (mesh.num_vertices, mesh.num_faces, mesh.num_boundary_loops) == (17, 20, 1)
    assert [each.dtype for each in mesh.read()] == [torch.float32, torch.int32]
    with pytest.raises(AttributeError, match="does not provide cumesh.CuMesh.uv_unwrap"):
        mesh.uv_unwrap()
    with pytest.raises(ValueError, match="faces must name rows"):
        cumesh(vertices, faces + 1)


def test_remove_faces_keeps_those_of_the_mask(cumesh):
    vertices, faces = tensors(sheet(3))
    mesh, mask = cumesh(vertices, faces), torch.arange(18) % 7 == 3
    mesh.remove_faces(mask)
    kept = mesh.read()
    assert torch.equal(kept[0][kept[1]], vertices[faces[mask]])
    assert len(kept[0]) == len(faces[mask].unique()) and kept[1].dtype == torch.int32
    with pytest.raises(ValueError, match="a bool for each of the 3 faces"):
        mesh.remove_faces(mask)


def test_only_a_mesh_above_the_target_needs_the_extra(cumesh, monkeypatch):
    monkeypatch.setitem(sys.modules, "fast_simplification", None)
    mesh = cumesh(*sheet(3))
    mesh.simplify(18, options={"thresh": 1})
    with pytest.raises(ImportError, match="extra `simplify`"):
        mesh.simplify(17)
    with pytest.raises(NotImplementedError, match="thresh"):
        mesh.simplify(17, options={"thresh": 1})
    assert_array_equal(mesh.read()[1], sheet(3)[1])


@pytest.mark.parametrize("unit", [1e-3, 1, 1e4])
def test_simplifying_a_dual_grids_mesh_keeps_its_shape(cumesh, unit):
    pytest.importorskip("fast_simplification")
    corners, faces = recorded_mesh("box")
    dense = sparse3d.voxels_to_mesh(*sparse3d.mesh_to_voxels(corners * unit, faces, 48))
    assert 1 in faces_per_edge(dense[1]).values()  # It has flaps.
    mesh = cumesh(*dense)
    mesh.simplify(200)
    vertices, faces = mesh.read()
    assert 100 < len(faces) <= 200 and len(faces.unique()) == len(vertices)
    distances = torch.cdist(torch.from_numpy(corners), vertices / unit)
    assert distances.min(1).values.max() < 0.03


def test_simplifying_warns_when_it_falls_short(cumesh, monkeypatch):
    package = pytest.importorskip("fast_simplification")
    monkeypatch.setattr(package, "simplify", lambda points, faces, **_: (points, faces))
    with pytest.warns(UserWarning, match="stopped at 18 faces"):
        cumesh(*sheet(3)).simplify(4)
