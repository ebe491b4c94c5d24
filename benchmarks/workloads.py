"""Sites to measure on: generated sphere shells, or a folder of recorded ones."""

import argparse
from pathlib import Path

import numpy as np

from sparse3d_shared._cli.shells import sphere_shell


def workload_parser(description: str, rounds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", nargs="?", type=Path, help=".npz files with (N, 4) `coords`")
    parser.add_argument("--only", nargs="+", help="the workloads to take from the folder")
    parser.add_argument("--rounds", type=int, default=rounds)
    return parser


def load_workloads(folder: Path | None, names: list[str] | None = None) -> dict[str, np.ndarray]:
    """The (N, 4) `coords` of each .npz file in `folder`; with no folder, two sphere shells."""
    if folder is None:
        return {f"shell{resolution}": sphere_shell(resolution) for resolution in (96, 192)}
    files = [folder / f"{name}.npz" for name in names] if names else sorted(folder.glob("*.npz"))
    if not files or not all(file.is_file() for file in files):
        raise SystemExit(f"{folder} must hold {', '.join(names or ['some'])} .npz files.")
    return {file.stem: np.ascontiguousarray(np.load(file)["coords"], np.int32) for file in files}


def shuffled(coords: np.ndarray) -> np.ndarray:
    return np.random.default_rng(0).permutation(coords)
