"""A SparseUNet's training step on the CPU, in PyTorch and MLX, and on another checkout.

A step builds the maps, and runs forward, backward and AdamW. Each side has a process of its own.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from benchmarks.measure import check, describe_machine, print_header, print_row, race
from benchmarks.workloads import load_workloads, workload_parser

HERE = Path(__file__).resolve().parents[1]
FRAMEWORKS = [name for name, module in (("PyTorch", "torch"), ("MLX", "mlx")) if find_spec(module)]
FEATURES, CLASSES = 6, 3  # The tutorial's.


def write_batch(file: Path, coords: np.ndarray) -> None:
    """Random features, and classes that can be learned from them."""
    feats = np.random.default_rng(0).standard_normal((len(coords), FEATURES), np.float32)
    shares = np.eye(CLASSES, dtype=np.float32)[feats[:, :CLASSES].argmax(1)] / len(coords)
    np.savez(file, feats=feats, coords=coords, shares=shares)


@contextlib.contextmanager
def trainer(
    checkout: Path, framework: str, batch: Path, widths: list[int]
) -> Iterator[Callable[[], float]]:
    """A function that takes one step with that checkout's library, and returns its loss."""
    script = Path(__file__).with_name("training_worker.py")
    command = [sys.executable, str(script), framework, str(batch), *map(str, widths)]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (checkout, checkout / "shared")))}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=env, text=True) as worker:

        def answer() -> str:
            if not (worker.stdout and (line := worker.stdout.readline())):
                raise SystemExit(f"Training in {framework} failed with the library in {checkout}.")
            return line.strip()

        def step() -> float:
            print(file=worker.stdin, flush=True)
            return float(answer())

        if Path(answer()).resolve().parents[2] != checkout:
            raise SystemExit(f"{checkout} must be a checkout of sparse3d.")
        yield step


def race_steps(
    checkouts: dict[str, Path], coords: np.ndarray, widths: list[int], rounds: int
) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        write_batch(batch := Path(folder, "batch.npz"), coords)
        steps = {
            f"{framework}, {name}": stack.enter_context(trainer(path, framework, batch, widths))
            for name, path in checkouts.items()
            for framework in FRAMEWORKS
        }
        losses = {name: np.array([step(), step()]) for name, step in steps.items()}
        expected = next(iter(losses.values()))
        for name, actual in losses.items():
            check(f"the first loss in {name}", actual[:1], expected[:1], 1e-3)
            check(f"the first step's gain in {name}", np.diff(actual), np.diff(expected), 0.05)
        return race(steps, rounds)


def main() -> None:
    parser = workload_parser(__doc__, rounds=9)
    parser.add_argument("--widths", nargs="+", type=int, default=[16, 32, 48, 64])
    parser.add_argument("--against", type=Path, help="another checkout of the library")
    options = parser.parse_args()
    checkouts = {"here": HERE} | ({"there": options.against.resolve()} if options.against else {})
    print(describe_machine("torch", "mlx", "numba"))
    print(f"Widths {options.widths}, float32; in ms")
    print_header("Sites", "Framework", "Step", "Of PyTorch's", "The other checkout's", "Speed-up")
    for workload, coords in load_workloads(options.folder, options.only).items():
        times = race_steps(checkouts, coords, options.widths, options.rounds)
        for framework in FRAMEWORKS:
            ours, torchs = times[f"{framework}, here"], times.get("PyTorch, here")
            theirs = times.get(f"{framework}, there")
            ratios = torchs and ours / torchs, theirs and theirs * 1e3, theirs and theirs / ours
            print_row(workload, framework, ours * 1e3, *ratios)


if __name__ == "__main__":
    main()
