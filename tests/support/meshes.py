"""Recorded mesh cases, small meshes, and an independent dual grid made by plain loops."""

import itertools
import json
from collections import Counter, defaultdict
from fractions import Fraction
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file

from sparse3d_shared import use_backend

_GOLDEN = Path(__file__).parents[1] / "golden"
CASES = json.loads((_GOLDEN / "o_voxel.json").read_text(encoding="utf-8"))
RECORDED = load_file(_GOLDEN / "o_voxel.safetensors")
UNIT_BOX = (-0.5, 0.5)


def recorded_mesh(name):
    return RECORDED[f"mesh/{name}/vertices"].copy(), RECORDED[f"mesh/{name}/faces"].copy()


def recorded_voxels(case):
    return [RECORDED[f"{case}/{key}"].copy() for key in ("coords", "dual_vertices", "intersected")]


def assert_recorded_voxels(case, coords, positions, flags, voxel_size):
    """For sorted voxels, whose dual vertices are at `positions` from the grid's low corner."""
    order = np.lexsort(RECORDED[f"{case}/coords"].T[::-1])
    expected = [array[order] for array in recorded_voxels(case)]
    assert_array_equal(coords, expected[0])
    assert_allclose(positions / voxel_size, expected[1] / voxel_size, rtol=0, atol=0.01)
    assert_array_equal(flags, expected[2])


def faces_per_edge(faces):
    sides = np.asarray(faces)[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2)
    return Counter(map(tuple, np.sort(sides).tolist()))


def sheet(size):
    """A flat square of size x size unit cells; cell n has faces 2n and 2n + 1."""
    vertices = [(x, y, 0) for x in range(size + 1) for y in range(size + 1)]
    firsts = np.array([x * (size + 1) + y for x in range(size) for y in range(size)])
    faces = firsts[:, None] + [0, size + 1, size + 2, 0, size + 2, 1]
    return np.float32(vertices), faces.reshape(-1, 3)


def crossings(triangle, sizes):
    """Each (lowest voxel, axis, point) of a triangle in voxel units, in exact arithmetic."""
    corners = [[Fraction(value) for value in corner] for corner in triangle.tolist()]
    for axis in range(3):
        u, v = (axis + 1) % 3, (axis + 2) % 3
        for j in range(1, sizes[v]):
            ends = sorted(
                [p[n] + (j - p[v]) / (q[v] - p[v]) * (q[n] - p[n]) for n in (u, axis)]
                for p, q in itertools.permutations(corners, 2)
                if p[v] < j <= q[v]
            )
            for i in range(1, sizes[u]):
                if ends and ends[0][0] < i <= ends[1][0]:
                    (left, near), (right, far) = ends
                    depth = near + (i - left) / (right - left) * (far - near)
                    point = np.roll([float(depth), i, j], axis)
                    if 0 <= int(depth) < sizes[axis]:
                        yield np.roll([int(depth), i - 1, j - 1], axis), axis, point


def _meets(polygon, voxel):
    """Whether anything is left of a triangle or segment after clipping it to a voxel."""
    for axis, side in itertools.product(range(3), (0, 1)):
        heights = [(p[axis] - voxel[axis] - side) * (1 - 2 * side) for p in polygon]
        kept = []
        for n, (p, height) in enumerate(zip(polygon, heights, strict=True)):
            if (height >= 0) != (heights[n - 1] >= 0):
                kept.append(p + (polygon[n - 1] - p) * height / (height - heights[n - 1]))
            if height >= 0:
                kept.append(p)
        polygon = kept
    return bool(polygon)


def dual_grid_terms(points, faces, sizes, lengths, boundary_weight, regularization_weight):
    """Each voxel's flags, and its energy as terms (M, q) that stand for |M @ (p - q)|^2."""
    flags, terms, seen = defaultdict(lambda: [False] * 3), defaultdict(list), defaultdict(list)
    planes = []
    for triangle in points[faces]:
        normal = np.cross(*((triangle[1:] - triangle[0]) * lengths))
        planes.append((normal * lengths / (np.linalg.norm(normal) or 1))[None])
        for lowest, axis, point in crossings(triangle, sizes):
            flags[tuple(lowest)][axis] = True
            for step in itertools.product([0], (0, 1), (0, 1)):
                voxel = tuple(lowest + np.roll(step, axis))
                terms[voxel].append((planes[-1], triangle[0]))
                seen[voxel].append(point)
    edges = [points[[a, b]] for (a, b), n in faces_per_edge(faces).items() if n == 1 and a != b]
    for voxel, own in terms.items():
        for plane, triangle in zip(planes, points[faces], strict=True):
            own += [(plane, triangle[0])] * _meets(list(triangle), voxel)
        for start, end in edges:
            along = (end - start) * lengths / np.linalg.norm((end - start) * lengths)
            across = (np.eye(3) - np.outer(along, along)) * lengths * boundary_weight**0.5
            own += [(across, start)] * _meets([start, end], voxel)
        pull = np.diag(lengths) * (regularization_weight * len(seen[voxel])) ** 0.5
        own.append((pull, np.mean(seen[voxel], 0)))
    return {voxel: (flags[voxel], terms[voxel]) for voxel in sorted(terms)}


def there_and_back(fe):
    """Through every path, on a grid that cuts the mesh."""
    with use_backend("portable"):
        *voxels, _, _ = fe.mesh_to_voxels(*map(fe.array, recorded_mesh("sphere")), 9, UNIT_BOX)
        weight = fe.array(np.random.default_rng(0).random(len(voxels[0])), "float32")
        results = []
        for options in ({}, {"split_weight": weight}, {"split_weight": weight, "train": True}):
            mesh = fe.voxels_to_mesh(*voxels, (9, 9, 6), UNIT_BOX, **options)
            results += fe.fill_holes(*mesh, 10)
            assert len(results[-1]) > len(mesh[1])
    return list(map(fe.numpy, results))


def assert_same_meshes(results, expected):
    for found, wanted in zip(results[::2], expected[::2], strict=True):
        assert_allclose(found, wanted, atol=1e-6)
    for found, wanted in zip(results[1::2], expected[1::2], strict=True):
        assert_array_equal(found, wanted, strict=True)
