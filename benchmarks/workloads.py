"""Sites to measure on: generated sphere shells, or a folder of recorded ones."""

from pathlib import Path

import numpy as np


def sphere_shell(resolution: int) -> np.ndarray:
    """The sorted (0, x, y, z) voxels whose centres lie within 1.25 of a sphere's inner face."""
    squares = (np.arange(resolution) + 0.5 - resolution / 2) ** 2
    plane = squares[:, None] + squares[None, :]
    outer, inner = (resolution / 2) ** 2, (resolution / 2 - 1.25) ** 2
    slices = [np.argwhere((plane <= outer - x) & (plane >= inner - x)) for x in squares]
    xs = np.repeat(np.arange(resolution), [len(cells) for cells in slices])
    return np.column_stack([np.zeros_like(xs), xs, np.concatenate(slices)]).astype(np.int32)


def load_workloads(folder: Path | None, names: list[str] | None = None) -> dict[str, np.ndarray]:
    """The (N, 4) `coords` of each .npz file in `folder`; with no folder, two sphere shells."""
    if folder is None:
        return {f"shell{resolution}": sphere_shell(resolution) for resolution in (96, 192)}
    files = [folder / f"{name}.npz" for name in names] if names else sorted(folder.glob("*.npz"))
    if not files or not all(file.is_file() for file in files):
        raise SystemExit(f"{folder} must hold {', '.join(names or ['some'])} .npz files.")
    return {file.stem: np.ascontiguousarray(np.load(file)["coords"], np.int32) for file in files}
