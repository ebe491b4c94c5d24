"""Loops of boundary edges, and fans that close them. Winding plays no part."""

import numbers
from typing import Any, NamedTuple

import numpy as np

from ..._backends.row_reduce import ReduceRows
from ..._core.framework import Array, Framework
from ..._core.plan_ops import HOST
from ..._core.tracing import untraced
from ..._geometry.row_maps import RowMap, offsets
from .triangles import as_floats, checked_mesh, odd_edges, placed_like, warn_if_far_off

_SAMPLED_FACES = 1000  # Enough to tell how large a mesh's faces are.


class Boundary(NamedTuple):
    """A mesh's boundary edges, and those of them that form loops."""

    edge_count: int
    edges: np.ndarray  # Rows (smaller vertex, larger vertex), one loop after another.
    loop_sizes: np.ndarray

    @classmethod
    def of(cls, faces: np.ndarray, vertex_count: int) -> "Boundary":
        edges, crowded = odd_edges(faces)
        ends = edges.ravel()
        # A chain passes through a vertex only where there is one way to go on.
        is_link = np.bincount(ends, minlength=vertex_count) == 2
        is_link[crowded.ravel()] = False
        chains = _chains(ends, is_link[ends])
        # A chain has no loose end or two, and is a loop if those are one vertex.
        loose = np.flatnonzero(~is_link[ends])
        one, other = loose[HOST.sort(chains[loose // 2], len(edges))[1]].reshape(-1, 2).T
        is_loop = np.ones(len(edges), bool)
        is_loop[chains[one // 2]] = ends[one] == ends[other]
        kept = np.flatnonzero(is_loop[chains])
        loops, order = HOST.sort(chains[kept], len(edges))
        return cls(len(edges), edges[kept[order]], np.unique(loops, return_counts=True)[1])

    def shorter_than(self, limit: float, points: np.ndarray) -> "Boundary":
        lengths = np.linalg.norm(points[self.edges[:, 0]] - points[self.edges[:, 1]], axis=1)
        is_short = np.bincount(self.loop_of_edge(), lengths, len(self.loop_sizes)) < limit
        edges = self.edges[is_short.repeat(self.loop_sizes)]
        return Boundary(self.edge_count, edges, self.loop_sizes[is_short])

    def loop_of_edge(self) -> np.ndarray:
        return np.arange(len(self.loop_sizes)).repeat(self.loop_sizes)


def _chains(ends: np.ndarray, is_linked: np.ndarray) -> np.ndarray:
    """The first edge of each edge's chain. Edge e has the ends 2e and 2e + 1."""
    linked = np.flatnonzero(is_linked)
    one, other = linked[HOST.sort(ends[linked], 2**31)[1]].reshape(-1, 2).T
    # Leaving an edge by one end leads to the far end of the next. Each round doubles the stride.
    onward = np.arange(len(ends))
    onward[one], onward[other] = other ^ 1, one ^ 1
    first = np.arange(len(ends)) // 2
    while ((ahead := first[onward]) < first).any():
        first, onward = np.minimum(first, ahead), onward[onward]
    return np.minimum(first[::2], first[1::2])


@untraced
def fill_holes(
    framework: Framework,
    reduce_rows: ReduceRows,
    vertices: Any,
    faces: Any,
    max_perimeter: float,
    boundary: Boundary | None = None,
) -> tuple[Array, Array]:
    """The public `fill_holes`, for a caller that may have found the boundary already."""
    if not isinstance(max_perimeter, numbers.Real):
        raise TypeError(f"max_perimeter must be a number, got {max_perimeter!r}.")
    if not max_perimeter >= 0:
        raise ValueError(f"max_perimeter must be a length of 0 or more, got {max_perimeter}.")
    points, corners = checked_mesh(framework, vertices, faces)
    like = placed_like(framework, vertices=vertices, faces=faces)
    holes = (boundary or Boundary.of(corners, len(points))).shorter_than(max_perimeter, points)
    fans = np.column_stack([holes.edges[:, ::-1], len(points) + holes.loop_of_edge()])
    faces = framework.from_plan(np.concatenate([corners, fans], dtype=np.int32), like)
    floats, ops = as_floats(framework, vertices, like), framework.plan_ops(like)
    if floats.itemsize < vertices.itemsize and len(corners):
        sample = points[corners[:: 1 + len(corners) // _SAMPLED_FACES]]
        warn_if_far_off(sample, np.ptp(sample, axis=1).max(1).mean() or np.inf)
    if len(fans) == 0:
        return floats, faces
    # Each vertex of a loop ends two of its edges, so this is the mean of their midpoints.
    starts, ends = ops.adopt(offsets(HOST, 2 * holes.loop_sizes)), ops.adopt(holes.edges.ravel())
    centres = reduce_rows("sum", RowMap(ops, starts, ends, len(points)).averaged(), floats)
    return framework.xp.concatenate([floats, centres]), faces
