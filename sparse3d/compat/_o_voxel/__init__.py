"""`o_voxel`: TRELLIS.2's conversions between meshes and voxels, and its orders of voxels."""

from typing import Any, NoReturn

from .._importer import Modules, named, unavailable, under
from .convert import flexible_dual_grid_to_mesh, mesh_to_flexible_dual_grid
from .serialize import decode_seq, encode_seq

_FILES = [f"{verb}{kind}" for verb in ("read", "write") for kind in ("", "_npz", "_ply", "_vxz")]


def to_glb(*args: Any, **kwargs: Any) -> NoReturn:
    """sparse3d does not bake textures."""
    raise NotImplementedError(
        "sparse3d does not provide o_voxel.postprocess.to_glb, which bakes textures on a CUDA GPU. "
        "Export a GLB with vertex colours instead: mesh.query_vertex_attrs() gives the colours and "
        'trimesh writes the file. The recipe is under "Export a coloured GLB" in sparse3d\'s '
        "docs/migrating/trellis2.md."
    )


def modules() -> Modules:
    textured = "textured_mesh_to_volumetric_attr", "blender_dump_to_volumetric_attr"
    return under(
        "o_voxel",
        {
            "": {},
            "convert": named(mesh_to_flexible_dual_grid, flexible_dual_grid_to_mesh)
            | unavailable("o_voxel.convert", *textured),
            "serialize": named(encode_seq, decode_seq),
            "postprocess": named(to_glb),
            "io": unavailable("o_voxel.io", *_FILES, "read_vxz_info"),
            "rasterize": unavailable("o_voxel.rasterize", "VoxelRenderer"),
        },
    )
