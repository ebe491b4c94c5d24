"""Turn a mesh file into voxels and back, and draw the mesh, its voxels and the result."""

import argparse
import time
from pathlib import Path

import numpy as np
import trimesh
from matplotlib.figure import Figure

import sparse3d
from examples.rendering import cube_sides, render


def read_mesh(path: Path | None) -> trimesh.Trimesh:
    if path is None:
        return trimesh.creation.torus(1.0, 0.4)
    if not path.is_file():
        raise ValueError(f"{path} is not a file.")
    try:
        mesh = trimesh.load(path, force="mesh")
    except Exception as error:  # Each of trimesh's readers fails in its own way.
        raise ValueError(f"trimesh cannot read {path}: {error}") from error
    if not len(getattr(mesh, "faces", ())):
        raise ValueError(f"{path} holds no triangles.")
    # Files repeat vertices along texture seams, which would count as boundaries.
    return trimesh.Trimesh(mesh.vertices, mesh.faces)


def draw(panels: dict[str, np.ndarray], up: str, path: Path) -> None:
    figure = Figure((15, 5.4), layout="constrained")
    images = render(list(panels.values()), "xyz".index(up))
    for axes, title, image in zip(figure.subplots(1, 3), panels, images, strict=True):
        axes.imshow(image, cmap="gray", vmin=0, vmax=1)
        axes.set_title(title)
        axes.set_axis_off()
    figure.savefig(path, dpi=100)


def convert(options: argparse.Namespace) -> None:
    mesh = read_mesh(options.mesh)
    # About the origin, since float32 would lose the detail of a mesh that lies far away.
    centre = mesh.bounds.mean(0)
    points = mesh.vertices - centre

    start = time.perf_counter()
    coords, dual, flags, grid_size, bounds = sparse3d.mesh_to_voxels(
        points, mesh.faces, options.grid_size
    )
    voxel_size = (bounds[1][0] - bounds[0][0]) / grid_size[0]
    vertices, faces = sparse3d.voxels_to_mesh(coords, dual, flags, grid_size, bounds)
    vertices, faces = sparse3d.fill_holes(vertices, faces, 0.03 * mesh.extents.max())
    print(
        f"{len(mesh.faces):,} faces > {len(coords):,} voxels of {voxel_size:.3g} > "
        f"{len(faces):,} faces, in {time.perf_counter() - start:.2f} s with loading the kernels"
    )

    if options.output:
        result = trimesh.Trimesh(vertices.double().numpy() + centre, faces.numpy(), process=False)
        result.export(options.output)
        print(f"Wrote {options.output}")
    panels = {
        f"Mesh: {len(mesh.faces):,} faces": points[mesh.faces],
        f"{len(coords):,} voxels": cube_sides(coords.numpy()) * voxel_size + bounds[0],
        f"Back to a mesh: {len(faces):,} faces": vertices.numpy()[faces.numpy()],
    }
    draw(panels, options.up, options.picture)
    print(f"Wrote {options.picture}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mesh", nargs="?", type=Path, help="OBJ, GLB, PLY, STL; default: a torus")
    parser.add_argument("--grid-size", type=int, default=64, help="voxels along the longest side")
    parser.add_argument("--picture", type=Path, default=Path("mesh.png"))
    parser.add_argument("--output", type=Path, help="a file for the resulting mesh")
    parser.add_argument("--up", choices=list("xyz"), default="y", help="the picture's upward axis")
    try:
        convert(parser.parse_args())
    except (ValueError, OSError) as error:
        raise SystemExit(error) from None


if __name__ == "__main__":
    main()
