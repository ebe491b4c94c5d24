"""Inference of whole networks on real spconv and on the adapter, with maps built on every pass."""

import argparse
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from benchmarks.cpu import check
from benchmarks.measure import describe_machine, print_header, print_row, race
from benchmarks.spconv_networks import Detector, Scene, UNet, calibrate, sorted_rows
from benchmarks.workloads import load_workloads, sphere_shell
from sparse3d.compat import _spconv

# What `install("spconv")` serves, taken directly so that the real one can be imported beside it.
ADAPTER = SimpleNamespace(**_spconv.modules()["spconv.pytorch"])
NETWORKS = {"U-Net": (UNet, ["aerial", "bust256"]), "Detector": (Detector, ["street"])}


def parse_options(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", nargs="?", type=Path, help="holds aerial, bust256 and street.npz")
    parser.add_argument("--only", nargs="+", help="other workloads of the folder, for each network")
    parser.add_argument("--resolution", type=int, default=128, help="of the shell, with no folder")
    parser.add_argument("--widths", nargs="+", type=int, help="the channels of each stage")
    parser.add_argument("--rounds", type=int, default=5)
    return parser.parse_args()


def cases(options: argparse.Namespace) -> Iterator[tuple[str, str, Callable[..., Any], Scene]]:
    """The network's name, the workload's, a function from a module to the network, its input."""
    torch.manual_seed(0)
    print(describe_machine("torch", "numba", "spconv"))
    print(f"{torch.get_num_threads()} threads, float32; in ms")
    for name, (network, defaults) in NETWORKS.items():
        if options.folder is None:
            workloads = {f"shell{options.resolution}": sphere_shell(options.resolution)}
        else:
            workloads = load_workloads(options.folder, options.only or defaults)
        build = partial(network, widths=options.widths) if options.widths else network
        for workload, coords in workloads.items():
            yield name, workload, build, Scene(coords, height_first=network is Detector)


@torch.no_grad()
def infer(network: nn.Module, spconv: Any, scene: Scene) -> tuple[torch.Tensor, torch.Tensor]:
    out = network(scene.tensor(spconv))
    return out.indices.clone(), out.features  # The adapter keeps maps while their indices live.


def check_rows(name: str, actual: tuple[Any, Any], expected: tuple[Any, Any]) -> None:
    (indices, features), (wanted_indices, wanted) = sorted_rows(*actual), sorted_rows(*expected)
    if not torch.equal(indices, wanted_indices):
        raise SystemExit(f"Wrong result: {name} has other sites.")
    check(name, features, wanted)


def main() -> None:
    options = parse_options(__doc__)
    if importlib.util.find_spec("spconv") is None:
        raise SystemExit("This comparison needs spconv: pip install spconv==2.3.8")
    import spconv.pytorch as real

    threads, all_cases = torch.get_num_threads(), list(cases(options))
    print_header("Network", "Sites", "Voxels", "Adapter", "spconv", "Speed over spconv")
    for name, workload, build, scene in all_cases:
        ours, theirs = build(ADAPTER), build(real).eval()
        calibrate(ours, scene.tensor(ADAPTER))
        theirs.load_state_dict(ours.state_dict())
        rivals: dict[str, Callable[[], Any]] = {
            "ours": partial(infer, ours, ADAPTER, scene),
            "spconv": partial(infer, theirs, real, scene),
        }
        torch.set_num_threads(1)  # spconv's CPU results are right only on one thread.
        expected = rivals["spconv"]()
        torch.set_num_threads(threads)
        check_rows(f"the {name} on {workload}", rivals["ours"](), expected)
        times = race(rivals, options.rounds)
        ms = times["ours"] * 1e3, times["spconv"] * 1e3
        print_row(name, workload, len(scene.indices), *ms, ms[1] / ms[0])


if __name__ == "__main__":
    main()
