"""From voxels with dual vertices to triangles: a quad about each flagged edge."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..._backends.choice import Backend
from ..._backends.row_reduce import ReduceRows
from ..._core.checks import check_row_count
from ..._core.framework import Array, Framework
from ..._core.plan_ops import PlanArray, PlanOps
from ..._core.tracing import untraced
from ..._geometry.kernel_geometry import KernelGeometry
from ..._geometry.neighbours import NeighbourTable, Search
from ..._geometry.row_maps import RowMap
from ..._geometry.sites import SiteSet
from ..._tensors.coordinates import int32_coords
from .grid import MeshGrid
from .triangles import as_floats, check_triples, placed_like, warn_if_far_off

# The voxels at a site and one step on. Tap 4x + 2y + z is the one at the offset (x, y, z).
_BLOCK = KernelGeometry.strided(2, 1, 0)
_QUAD_TAPS = np.array([[0, 1, 3, 2], [0, 4, 5, 1], [0, 2, 6, 4]])  # About each axis.
_ALONG_02, _ALONG_13 = [0, 1, 2, 0, 2, 3], [0, 1, 3, 3, 1, 2]
_FAN = [0, 1, 4, 1, 2, 4, 2, 3, 4, 3, 0, 4]


@untraced
def voxels_to_mesh(
    framework: Framework,
    reduce_rows: ReduceRows,
    backend_for: Callable[[Array], Backend],
    coords: Any,
    dual_vertices: Any,
    intersected: Any,
    grid: MeshGrid,
    split_weight: Any,
    train: bool,
) -> tuple[Array, Array]:
    """The public `voxels_to_mesh`."""
    _check_operands(framework, coords, dual_vertices, intersected, split_weight, train)
    like = placed_like(
        framework,
        dual_vertices=dual_vertices,
        coords=coords,
        intersected=intersected,
        split_weight=split_weight,
    )
    ops, xp = framework.plan_ops(like), framework.xp
    offsets = as_floats(framework, dual_vertices, like)
    cells = _planned(framework, ops, int32_coords(framework.owner(coords), coords))
    flags = _planned(framework, ops, intersected)
    quads = _quads(ops, backend_for(offsets).search, cells, flags, grid)

    if offsets.itemsize == 4 and len(cells):
        warn_if_far_off(grid.bounds, grid.voxel_size)
    lengths = np.array([grid.voxel_size, grid.origin], f"float{8 * offsets.itemsize}")
    voxel_size, origin = framework.from_plan(lengths, like)
    vertices = framework.astype(framework.from_plan(cells, like), offsets.dtype) + offsets
    vertices *= voxel_size
    vertices += origin
    if len(quads) == 0:
        return vertices, framework.from_plan(ops.full((0, 3), 0, "int32"), like)

    weights = None if split_weight is None else as_floats(framework, split_weight, like).reshape(-1)
    if weights is not None and train:
        return _fanned(framework, reduce_rows, ops, vertices, weights, quads)
    rows = framework.from_plan(quads, like)
    faces = framework.from_plan(ops.full((len(quads), 6), 0, "int32"), like)
    for start in range(0, len(quads), ops.chunk_rows):
        some = rows[start : start + ops.chunk_rows]
        is_along_02 = _splits_along_02(framework, vertices, weights, some)[:, None]
        faces[start : start + len(some)] = xp.where(
            is_along_02, some[:, _ALONG_02], some[:, _ALONG_13]
        )
    return vertices, faces.reshape(-1, 3)


def _check_operands(
    framework: Framework,
    coords: Any,
    dual_vertices: Any,
    intersected: Any,
    split_weight: Any,
    train: bool,
) -> None:
    check_triples(framework, "coords", coords, "integers")
    count = coords.shape[0]
    operands = [("dual_vertices", dual_vertices, [(count, 3)])]
    operands += [("intersected", intersected, [(count, 3)])]
    if split_weight is not None:
        operands += [("split_weight", split_weight, [(count,), (count, 1)])]
    elif train:
        raise ValueError("train=True needs a split_weight, to place each quad's centre. Pass ones.")
    for name, array, shapes in operands:
        framework.owner(array).check_array(name, array)
        if tuple(array.shape) not in shapes:
            raise ValueError(
                f"{name} must have a row for each of coords, shape "
                f"{' or '.join(map(str, shapes))}; got {tuple(array.shape)}."
            )
    if not str(intersected.dtype).endswith("bool"):
        raise TypeError(f"intersected must be bool, got {intersected.dtype}. Pass logits > 0.")


def _planned(framework: Framework, ops: PlanOps, array: Any) -> PlanArray:
    return ops.adopt(framework.owner(array).to_plan(array))


def _quads(
    ops: PlanOps, search: Search, cells: PlanArray, flags: PlanArray, grid: MeshGrid
) -> PlanArray:
    """The (L, 4) int32 rows of the voxels about each flagged edge, where the grid has all four."""
    coords = ops.full((len(cells), 4), 0, "int32")
    coords[:, 1:] = cells
    sites = SiteSet(ops, coords, 1)
    blocks = NeighbourTable.between(sites.index, sites.index, _BLOCK, search).entries
    lows, highs = sites.bounds()
    if min(lows) < 0 or any(high >= size for high, size in zip(highs[1:], grid.sizes, strict=True)):
        is_inside = ((cells >= 0) & (cells < ops.adopt(np.array(grid.sizes)))).all(1)
        blocks = ops.xp.where(is_inside[blocks], blocks, -1)
    taps, found = ops.adopt(_QUAD_TAPS), [ops.full((0, 4), 0, "int32")]
    for start in range(0, len(cells), ops.chunk_rows):
        chunk = slice(start, start + ops.chunk_rows)
        flagged = ops.nonzero(flags[chunk].reshape(-1))
        rows = flagged // 3
        slots = ops.take(taps, flagged - 3 * rows) + _BLOCK.taps * rows[:, None]
        quads = ops.take(blocks[chunk].reshape(-1), slots.reshape(-1)).reshape(-1, 4)
        is_whole = (quads[:, 0] | quads[:, 1] | quads[:, 2] | quads[:, 3]) >= 0
        found.append(ops.take(quads, ops.nonzero(is_whole)))
    return ops.xp.concatenate(found)


def _splits_along_02(
    framework: Framework, vertices: Array, weights: Array | None, quads: Array
) -> Array:
    """If that diagonal has the greater weight, or without weights, unless it leaves no area."""
    if weights is not None:
        a, b, c, d = (framework.take(framework.detached(weights), quads[:, n]) for n in range(4))
        return a * c > b * d
    a, b, c = (framework.take(framework.detached(vertices), quads[:, n]) for n in range(3))
    (x, y, z), (i, j, k) = (b - a).T, (c - a).T
    return (y * k != z * j) | (z * i != x * k) | (x * j != y * i)


def _fanned(
    framework: Framework,
    reduce_rows: ReduceRows,
    ops: PlanOps,
    vertices: Array,
    weights: Array,
    quads: PlanArray,
) -> tuple[Array, Array]:
    """Four triangles about a new vertex, which the weights slide from one diagonal to the other."""
    xp, count = framework.xp, vertices.shape[0]
    check_row_count("The mesh's array of vertices", count + len(quads))
    weighted = xp.concatenate(
        [vertices, framework.astype(weights, vertices.dtype)[:, None]], axis=1
    )
    corners = reduce_rows("sum", RowMap.picking(ops, quads.T.reshape(-1), count), weighted)
    a, b, c, d = framework.split(corners, [len(quads)] * 4)
    first, second = a[:, 3:] * c[:, 3:], b[:, 3:] * d[:, 3:]
    middle_02, middle_13 = (a + c)[:, :3] / 2, (b + d)[:, :3] / 2
    centres = middle_13 + first / (first + second) * (middle_02 - middle_13)
    new_rows = ops.astype(ops.arange(len(quads)) + count, "int32")[:, None]
    faces = ops.xp.concatenate([quads, new_rows], axis=1)[:, _FAN].reshape(-1, 3)
    return xp.concatenate([vertices, centres]), framework.from_plan(faces, vertices)
