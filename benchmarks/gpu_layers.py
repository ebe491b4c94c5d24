"""Networks, pooling and attention on a GPU, and what a small layer costs the host. In float16."""

import argparse
import itertools
from collections.abc import Callable
from typing import Any

import torch

import sparse3d

from .budget import Budget
from .gpu_timing import timed
from .measure import check, describe_machine, print_header, print_row
from .workloads import sphere_shell

BACKENDS = ("triton", "portable")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resolution", type=int, default=256, help="of the sphere shell")
    parser.add_argument("--rounds", type=int, default=5)
    Budget.add_argument(parser)
    options = parser.parse_args(arguments)
    budget = Budget(options.minutes)
    if not torch.cuda.is_available():
        raise SystemExit("PyTorch finds no GPU.")
    torch.manual_seed(0)
    print(describe_machine("torch", "triton"), torch.cuda.get_device_name(), sep="\n")
    _compare_backends(options.resolution, options.rounds)
    if budget.allows("attention"):
        _attention(options.rounds)
    if budget.allows("small layers"):
        _small_layers(options.rounds)


def _shell(resolution: int, *channels: int) -> sparse3d.SparseTensor:
    coords = torch.from_numpy(sphere_shell(resolution)).cuda()
    feats = torch.randn(len(coords), *channels, dtype=torch.float16, device="cuda")
    return sparse3d.SparseTensor(feats.requires_grad_(), coords)


def _compare_backends(resolution: int, rounds: int) -> None:
    network = sparse3d.SparseUNet(32, 32, (32, 64, 128, 256)).cuda().half()
    cases = [
        ("U-Net of 32 to 256 channels, maps included", network, 32, False),
        ("Max pool, kernel 2", sparse3d.SparseMaxPool3d(2), 64, True),
        ("Average pool, kernel 3, stride 2", sparse3d.SparseAvgPool3d(3, 2), 64, True),
        ("Depthwise 3x3x3", sparse3d.SparseConv3d(64, 64, 3, groups=64).cuda().half(), 64, True),
    ]
    print_header("Layer", "Forward, ms", "`portable`", "With backward", "`portable`")
    for name, layer, channels, is_cached in cases:
        x, cells = _shell(resolution, channels), []
        for backward in (False, True):
            runs = {each: _step(layer, x, each, is_cached, backward) for each in BACKENDS}
            ours, theirs = (run().float().numpy(force=True) for run in runs.values())
            check(name, ours, theirs, tolerance=0.1)  # The worst element, after many layers.
            cells += [each * 1e3 for each in timed(runs, "cuda", rounds).values()]
        print_row(name, *cells)


def _step(
    layer: torch.nn.Module, x: sparse3d.SparseTensor, backend: str, is_cached: bool, backward: bool
) -> Callable[[], torch.Tensor]:
    def run() -> torch.Tensor:
        with sparse3d.use_backend(backend), torch.set_grad_enabled(backward):
            out = layer(x if is_cached else sparse3d.SparseTensor(x.feats, x.coords)).feats
        if backward:
            torch.autograd.grad(out, [x.feats, *layer.parameters()], out.detach())
        return out

    return run


def _attention(rounds: int) -> None:
    """Every cloud of a training run is new, so a cost for each shape would be paid on each step."""
    forms: dict[str, Callable[[Any], Any]] = {
        "Windows of 8": lambda x: sparse3d.sparse_windowed_scaled_dot_product_self_attention(x, 8),
        "Full": sparse3d.sparse_scaled_dot_product_attention,
    }
    print_header("Attention, forward and backward", "Known sites, ms", "New sites")
    for name, attend in forms.items():
        known = _shell(64, 3, 12, 64)

        def step(x: sparse3d.SparseTensor, attend: Callable[[Any], Any] = attend) -> None:
            out = attend(x).feats
            torch.autograd.grad(out, x.feats, out.detach())

        def on_new_sites(x: Any = known, dropped: Any = itertools.count(1)) -> None:  # noqa: B008
            first = next(dropped) * 7 % 1000
            step(sparse3d.SparseTensor(x.feats[first:], x.coords[first:]))

        runs = {"known": lambda x=known: step(x), "new": on_new_sites}
        print_row(name, *(each * 1e3 for each in timed(runs, "cuda", rounds).values()))


@torch.no_grad()
def _small_layers(rounds: int) -> None:
    depth, x, graph = 8, _shell(12, 32), torch.cuda.CUDAGraph()
    layers = [sparse3d.SparseConv3d(32, 32, 3) for _ in range(depth)]
    stack = torch.nn.Sequential(*layers).cuda().half()
    compiled, expected = torch.compile(stack, fullgraph=True), stack(x).feats
    with torch.cuda.graph(graph):
        replayed = stack(x).feats
    graph.replay()
    if not (replayed.equal(expected) and compiled(x).feats.equal(expected)):
        raise SystemExit("Wrong result: a compiled or replayed stack differs from the eager one.")
    runs = {"Eager": lambda: stack(x), "Compiled": lambda: compiled(x), "CUDA graph": graph.replay}
    print_header(f"A layer of 32 channels on {len(x.feats)} voxels, map cached", "µs")
    for name, seconds in timed(runs, "cuda", rounds).items():
        print_row(name, seconds / depth * 1e6)


if __name__ == "__main__":
    main()
