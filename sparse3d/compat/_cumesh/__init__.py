"""`cumesh`, as far as TRELLIS.2's meshes use it. Results stay on the device that they came on."""

from collections.abc import Mapping
from typing import Any

import torch

from sparse3d_shared._core.checks import checked_int
from sparse3d_shared._ops.meshes.holes import Boundary, fill_holes
from sparse3d_shared._ops.meshes.triangles import checked_mesh

from ..._arrays.framework import TORCH
from ..._autograd.row_reduce import reduce_rows
from .._importer import Modules, named
from .simplifying import simplified


class CuMesh:
    """A mesh that its methods change in place."""

    def __init__(self) -> None:
        self.init(torch.zeros(0, 3), torch.zeros(0, 3, dtype=torch.int32))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"sparse3d does not provide cumesh.CuMesh.{name}.")

    def init(self, vertices: torch.Tensor, faces: torch.Tensor) -> None:
        TORCH.check_array("vertices", vertices)
        TORCH.check_array("faces", faces)
        TORCH.check_same_device("faces", faces, "vertices", vertices)
        checked_mesh(TORCH, vertices, faces)
        self._keep(vertices.detach().to(torch.float32, copy=True), faces.to(torch.int32, copy=True))

    def _keep(self, vertices: torch.Tensor, faces: torch.Tensor) -> None:
        self._vertices, self._faces = vertices, faces
        self._boundary: Boundary | None = None

    def read(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self._vertices.clone(), self._faces.clone()

    @property
    def num_vertices(self) -> int:
        return len(self._vertices)

    @property
    def num_faces(self) -> int:
        return len(self._faces)

    @property
    def num_boundaries(self) -> int:
        return self._found_boundary().edge_count

    @property
    def num_boundary_loops(self) -> int:
        return len(self._found_boundary().loop_sizes)

    def _found_boundary(self) -> Boundary:
        if self._boundary is None:
            self._boundary = Boundary.of(self._faces.cpu().numpy(), self.num_vertices)
        return self._boundary

    def _prepare(self) -> None:
        """Nothing: what the real step would build is found when it is needed."""

    get_edges = get_boundary_info = get_vertex_edge_adjacency = _prepare
    get_vertex_boundary_adjacency = get_manifold_boundary_adjacency = _prepare
    get_boundary_connected_components = get_boundary_loops = _prepare
    read_manifold_boundary_adjacency = _prepare  # TRELLIS.2 discards its result.

    def fill_holes(self, max_hole_perimeter: float = 3e-2) -> None:
        mesh = self._vertices, self._faces
        self._keep(*fill_holes(TORCH, reduce_rows, *mesh, max_hole_perimeter, self._boundary))

    def remove_faces(self, face_mask: torch.Tensor) -> None:
        """Keep the faces where the mask is true, and the vertices that they use."""
        TORCH.check_array("face_mask", face_mask)
        if face_mask.dtype != torch.bool or face_mask.shape != (self.num_faces,):
            raise ValueError(
                f"face_mask must be a bool for each of the {self.num_faces} faces, got "
                f"{face_mask.dtype} of shape {tuple(face_mask.shape)}."
            )
        # On the host, since `unique` has been wrong on MPS above 2^24.
        used, faces = self._faces.cpu()[face_mask.cpu()].unique(return_inverse=True)
        self._keep(self._vertices[used.to(self._faces.device)], faces.to(self._faces))

    def simplify(
        self, target_num_faces: int, verbose: bool = False, options: Mapping[str, Any] | None = None
    ) -> None:
        if self.num_faces <= checked_int("target_num_faces", target_num_faces, 1, 2**63):
            return
        if options:
            raise NotImplementedError(
                f"sparse3d simplifies with fast-simplification, which lacks CuMesh's options "
                f"{sorted(options)}. Leave them out."
            )
        mesh = checked_mesh(TORCH, self._vertices, self._faces)
        vertices, faces = map(torch.from_numpy, simplified(*mesh, int(target_num_faces), verbose))
        self._keep(vertices.float().to(self._vertices.device), faces.to(self._faces))


def modules() -> Modules:
    return {"cumesh": named(CuMesh)}
