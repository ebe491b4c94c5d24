"""A 3x3x3 layer's arithmetic rate on the CPU, beside that of a dense matrix product."""

from collections.abc import Callable
from typing import Any

import torch

from benchmarks.layer import Layer
from benchmarks.measure import describe_machine, print_header, print_row, print_summary, race
from benchmarks.workloads import load_workloads, workload_parser

DENSE_SIDE = 2048
# Wider layers on the larger workloads take minutes.
MOST_OPERATIONS = 1.2e12


def dense_products(operations: int) -> tuple[Callable[[], Any], int]:
    """Square products to race, and their operations.

    About as many as the rival's, so that a busy moment on the machine costs both alike.
    """
    square, each = torch.randn(DENSE_SIDE, DENSE_SIDE), 2 * DENSE_SIDE**3
    repeats, product = max(1, operations // each), torch.empty_like(square)
    return lambda: [torch.mm(square, square, out=product) for _ in range(repeats)], repeats * each


def rates(name: str, layer: Layer, rounds: int) -> list[float]:
    """The GFLOP/s of the forward pass, of that with both gradients, and of the dense product."""
    layer.checked_step(name)
    dense, dense_operations = dense_products(layer.operations)
    rivals = {"forward": layer.forward, "step": layer.step, "dense": dense}
    work = layer.operations, 3 * layer.operations, dense_operations
    return [n / 1e9 / time for n, time in zip(work, race(rivals, rounds).values(), strict=True)]


def main() -> None:
    parser = workload_parser(__doc__, rounds=3)
    parser.add_argument("--channels", nargs="+", type=int, default=[64, 128, 256, 512, 1024])
    options = parser.parse_args()
    torch.manual_seed(0)
    print(describe_machine("torch", "numba"))
    print(f"{torch.get_num_threads()} threads, float32; in GFLOP/s")
    print_header("Sites", "Channels", "Forward", "Forward and both gradients", "Dense matmul")
    results = []
    for name, coords in load_workloads(options.folder, options.only).items():
        for channels in options.channels:
            layer = Layer(coords, channels)
            if layer.operations <= MOST_OPERATIONS:
                results.append(rates(name, layer, options.rounds))
                print_row(name, channels, *results[-1])
    print_header("Share of the dense rate", "Geometric mean", "Least", "Greatest")
    print_summary("Forward", (forward / dense for forward, _, dense in results))
    print_summary("Forward and both gradients", (step / dense for _, step, dense in results))


if __name__ == "__main__":
    main()
