"""The `triton` backend beside spconv-triton and dense matmul, in float16."""

import argparse
import importlib.util
import itertools
import math
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import sparse3d

from . import size
from .budget import Budget
from .gpu_rivals import PEER, Operands, Ours, Peer
from .gpu_timing import timed
from .measure import describe_machine, print_header, print_row, print_summary
from .workloads import load_workloads, sphere_shell

SHELLS = ["64:1024", "128:512", "256:256", "512:128", "1024:64"]
STEPS = {
    "train": "Map, forward and backward of two layers",
    "forward": "Forward, map cached",
    "strided": "Strided layer with its map",
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="?", type=Path, help="a folder of .npz files")
    parser.add_argument("--channels", nargs="+", type=int, default=[32, 128], help="for those")
    parser.add_argument("--shells", nargs="*", default=SHELLS, metavar="RESOLUTION:CHANNELS")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--size-rows", type=int, default=size.ROWS, help="0 skips the size check")
    parser.add_argument("--device", default="cuda")
    Budget.add_argument(parser)
    options = parser.parse_args(arguments)
    budget = Budget(options.minutes)
    if options.device != "cpu" and not torch.cuda.is_available():
        raise SystemExit("PyTorch finds no GPU.")

    shells = [tuple(map(int, each.split(":"))) for each in options.shells]
    cases = [(f"shell{side}", sphere_shell(side), channels) for side, channels in shells]
    if options.workloads:
        # The peer tunes itself on the first input of each width, so that is the largest.
        recorded = sorted(load_workloads(options.workloads).items(), key=lambda w: -len(w[1]))
        cases += [(*each, channels) for each in recorded for channels in options.channels]
    peer_widths: set[int] = set()
    print(describe_machine("torch", "triton", "spconv-triton"))
    with tempfile.TemporaryDirectory() as cache, sparse3d.use_backend("triton"):
        if options.device != "cpu":
            print(torch.cuda.get_device_name(options.device))
            peer_widths = _compile_in_parallel(cases, options.device, cache, budget)
        if not peer_widths:
            print("spconv-triton is not in use, so its columns are empty.")
        _compare(peer_widths, cases, options.device, options.rounds, budget)
        if options.size_rows and budget.allows("the size check"):
            size.check_last_rows(options.size_rows, options.device)


def _compare(
    peer_widths: set[int], cases: list[Any], device: str, rounds: int, budget: Budget
) -> None:
    ratios: dict[str, list[float]] = defaultdict(list)
    dense_rate = _dense_rate(device, rounds)
    print(f"Dense matmul: {dense_rate / 1e12:.0f} TFLOP/s. Each pair is ours, then the peer's.")
    columns = [title for step in STEPS for title in (f"{step} ms", "peer")]
    print_header("Input", "C", "Voxels", *columns, "peak MiB", "peer", "% of dense")
    for name, coords, channels in cases:
        if not budget.allows(f"{name} with {channels} channels"):
            continue
        operands = Operands(coords, channels, device)
        rivals = [Ours, Peer] if channels in peer_widths else [Ours]
        sides, cells = [rival(operands) for rival in rivals], []
        times = {}
        for step in STEPS:
            runs = {side.name: getattr(side, step) for side in sides}
            _require_agreement(f"{name}, {step}", [run() for run in runs.values()], step)
            times[step] = timed(runs, device, rounds)
            ours, theirs = (times[step].get(side.name) for side in (Ours, Peer))
            cells += [each and each * 1e3 for each in (ours, theirs)]
            ratios[step] += [theirs / ours] if ours and theirs else []
        peaks = [_peak_mebibytes(side.train, device) for side in sides]
        ratios["memory"] += [peaks[0] / peaks[1]] if len(peaks) == 2 else []
        share = 2 * _pair_count(operands) * channels**2 / times["forward"][Ours.name] / dense_rate
        ratios["dense"] += [100 * share] if name.startswith("shell") and channels >= 256 else []
        print_row(name, channels, len(coords), *cells, *[*peaks, None][:2], 100 * share)

    print_header("Measure", "Geometric mean", "Least", "Greatest")
    for step, title in STEPS.items():
        print_summary(f"{title}, speed over the peer's", ratios[step])
    print_summary("Useful FLOP/s on shells of 256 channels and up, % of dense", ratios["dense"])
    print_summary("Peak memory over the peer's", ratios["memory"])


def _require_agreement(case: str, results: list[tuple[torch.Tensor, ...]], step: str) -> None:
    for ours, theirs in zip(results[0], results[-1], strict=True):
        ours, theirs = ours.float(), theirs.float()
        if step == "strided":  # The peer promises no order of rows.
            ours, theirs = (each.norm(dim=1).sort().values for each in (ours, theirs))
        if ours.shape != theirs.shape or not (ours - theirs).norm() <= 5e-3 * theirs.norm():
            raise SystemExit(f"{case}: the results are not finite, or differ from the peer's.")


def _dense_rate(device: str, rounds: int) -> float:
    side = 64 if device == "cpu" else 8192
    matrix = torch.randn(side, side, dtype=torch.float16, device=device)
    return 2 * side**3 / timed({"dense": lambda: matrix @ matrix}, device, rounds)["dense"]


def _pair_count(operands: Operands) -> int:
    ones = operands.feats.new_ones(len(operands.feats), 1)
    x = sparse3d.SparseTensor(ones, operands.coords)
    return int(sparse3d.sparse_conv3d(x, ones.new_ones(1, 3, 3, 3, 1)).feats.long().sum())


def _peak_mebibytes(run: Callable[[], Any], device: str) -> float:
    """What a step allocates beyond its operands."""
    if device == "cpu":
        return math.nan
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    run()
    return (torch.cuda.max_memory_allocated(device) - before) / 2**20


def _compile_in_parallel(cases: list[Any], device: str, cache: str, budget: Budget) -> set[int]:
    """The widths at which the peer is ready. It compiles over a hundred kernels for each."""
    has_peer = importlib.util.find_spec(PEER) is not None
    os.environ["TRITON_CACHE_DIR"] = cache
    # It tunes on the first input of each width, and its kernels depend on that input's size.
    firsts: dict[int, Any] = {}
    for _, coords, channels in cases:
        firsts.setdefault(channels, coords)
    jobs = [
        (rival, step, *first, device)
        for rival, first, step in itertools.product(
            [Peer, Ours] if has_peer else [Ours], firsts.items(), ("train", "strided")
        )
    ]
    late = {channels for rival, _, channels, *_ in budget.prepare(_warm_up, jobs) if rival is Peer}
    if late:
        print(f"spconv-triton did not compile in time for {sorted(late)} channels.")
    # Those timings were taken on a crowded card. The peer tunes again, alone, on the real input.
    for choice in Path(cache).rglob("*.autotune.json"):
        choice.unlink()
    return set(firsts) - late if has_peer else set()


def _warm_up(rival: type[Ours], step: str, channels: int, coords: Any, device: str) -> None:
    getattr(rival(Operands(coords, channels, device)), step)()


if __name__ == "__main__":
    main()
