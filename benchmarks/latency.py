"""Fixed costs on the CPU: a call on a small input, and a process's first convolution."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import torch

import sparse3d
from benchmarks.baselines import HAS_SPCONV, Spconv
from benchmarks.layer import Layer
from benchmarks.measure import check, describe_machine, print_header, print_row, race
from benchmarks.workloads import load_workloads, workload_parser

VOXELS, CHANNELS, CALLS = 500, 32, 200
FIRST_CONVOLUTION = """
import time, torch, sparse3d
x = sparse3d.SparseTensor(torch.ones(3, 32), torch.tensor([[0, n, 0, 0] for n in (2, 0, 1)]))
start = time.perf_counter()
out = sparse3d.sparse_conv3d(x, torch.ones(32, 3, 3, 3, 32))
seconds = time.perf_counter() - start
if sparse3d.backend_name(x) == "cpu" and out.feats[:, 0].tolist() == [64, 64, 96]:
    print(seconds)
"""


def first_convolution(cache: str) -> float:
    """Its seconds in a new process, after the imports, with this folder for compiled kernels."""
    command, environment = [sys.executable, "-c", FIRST_CONVOLUTION], {"NUMBA_CACHE_DIR": cache}
    return float(subprocess.check_output(command, env=os.environ | environment))


def repeated(run: Callable[[], Any]) -> Callable[[], None]:
    def calls() -> None:
        for _ in range(CALLS):
            run()

    return calls


@torch.no_grad()
def small_layers(options: argparse.Namespace) -> None:
    print_header("Sites", "Neighbours", "sparse3d, µs", "spconv, µs")
    for name, coords in load_workloads(options.folder, options.only).items():
        distances = abs(coords - coords[len(coords) // 2]) @ [1 << 20, 1, 1, 1]
        layer = Layer(coords[sorted(distances.argsort()[:VOXELS])], CHANNELS)
        module = sparse3d.SparseConv3d(CHANNELS, CHANNELS, 3, bias=False)
        module.weight.copy_(layer.weight)
        x = sparse3d.SparseTensor(layer.feats, layer.coords)
        check(f"the small layer on {name}", module(x).feats, layer.plain_forward())
        rivals = [lambda module=module, x=x: module(x).feats]
        if HAS_SPCONV:
            rivals.append(Spconv(layer.coords.numpy()).forward(x.feats, layer.weight, cached=True))
        times = race({str(n): repeated(run) for n, run in enumerate(rivals)}, 5 * options.rounds)
        microseconds = [seconds / CALLS * 1e6 for seconds in times.values()]
        neighbours = layer.operations / 2 / CHANNELS**2 / len(x.feats)
        print_row(name, neighbours, *[*microseconds, None][:2])


def main() -> None:
    options = workload_parser(__doc__, rounds=3).parse_args()
    torch.manual_seed(0)
    print(describe_machine("torch", "numba", "spconv"))
    print(f"{torch.get_num_threads()} threads; {VOXELS} voxels, {CHANNELS} channels, map cached")
    small_layers(options)
    print_header("First convolution", "Seconds")
    with tempfile.TemporaryDirectory() as cache:
        print_row("Ever, with compilation", first_convolution(cache))
        later = statistics.median(first_convolution(cache) for _ in range(options.rounds))
        print_row("Of a later process", later)


if __name__ == "__main__":
    main()
