"""Whole networks beside spconv and plain PyTorch, with maps built on every pass."""

import argparse
import copy
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

import sparse3d
from benchmarks import plain
from benchmarks.baselines import HAS_SPCONV
from benchmarks.measure import check, describe_machine, print_header, print_row, race
from benchmarks.rate import dense_products
from benchmarks.spconv_networks import (
    DeepUNet,
    Detector,
    Scene,
    UNet,
    calibrate,
    count_operations,
    sorted_rows,
)
from benchmarks.workloads import load_workloads, shuffled, sphere_shell, workload_parser
from sparse3d.compat import _spconv

# What `install("spconv")` serves, taken directly so that the real one can be imported beside it.
ADAPTER = SimpleNamespace(**_spconv.modules()["spconv.pytorch"])
NETWORKS = {
    "Deep U-Net": (DeepUNet, ["aerial", "bust256"]),
    "U-Net": (UNet, ["aerial", "bust256"]),
    "Detector": (Detector, ["street"]),
}
# The network's name, the workload's, a function from a module to the network, and its input.
Case = tuple[str, str, Callable[..., Any], Scene]


def parse_options(description: str, networks: Iterable[str] = NETWORKS) -> argparse.Namespace:
    parser = workload_parser(description, rounds=5)
    parser.add_argument("--resolution", type=int, default=128, help="of the shell, with no folder")
    parser.add_argument("--widths", nargs="+", type=int, help="the channels of each stage")
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=networks)
    return parser.parse_args()


def cases(options: argparse.Namespace) -> Iterator[Case]:
    torch.manual_seed(0)
    print(describe_machine("torch", "numba", "spconv"))
    print(f"{torch.get_num_threads()} threads, float32; in ms")
    for name in options.networks:
        network, defaults = NETWORKS[name]
        if options.folder is None:
            workloads = {f"shell{options.resolution}": sphere_shell(options.resolution)}
        else:
            workloads = load_workloads(options.folder, options.only or defaults)
        if network is DeepUNet:
            workloads |= {f"{key}, shuffled": shuffled(sites) for key, sites in workloads.items()}
        build = partial(network, widths=options.widths) if options.widths else network
        for workload, coords in workloads.items():
            yield name, workload, build, Scene(coords, height_first=network is Detector)


@torch.no_grad()
def infer(network: nn.Module, spconv: Any, scene: Scene) -> tuple[torch.Tensor, torch.Tensor]:
    out = network(scene.tensor(spconv))
    return out.indices.clone(), out.features  # The adapter keeps maps while their indices live.


def train(network: nn.Module, spconv: Any, scene: Scene) -> None:
    network.zero_grad()
    network(scene.tensor(spconv)).features.square().mean().backward()


def check_rows(name: str, actual: tuple[Any, Any], expected: tuple[Any, Any]) -> None:
    (indices, features), (wanted_indices, wanted) = sorted_rows(*actual), sorted_rows(*expected)
    if not torch.equal(indices, wanted_indices):
        raise SystemExit(f"Wrong result: {name} has other sites.")
    check(name, features, wanted)


def spconv_rival(case: Case, ours: nn.Module) -> dict[str, Callable[[], Any]]:
    """The same network in spconv, if that is installed, once both give the same result."""
    if not HAS_SPCONV:
        return {}
    import spconv.pytorch as real

    name, workload, build, scene = case
    theirs = build(real).eval()
    theirs.load_state_dict(ours.state_dict())
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # spconv's CPU results are right only on one thread.
    expected = infer(theirs, real, scene)
    torch.set_num_threads(threads)
    check_rows(f"the {name} on {workload}", infer(ours, ADAPTER, scene), expected)
    return {"spconv": partial(infer, theirs, real, scene)}


def race_inference(case: Case, rounds: int) -> list[float | None]:
    """Our times unchanged and fused, spconv's, both speed-ups, and the fused share of dense."""
    name, workload, build, scene = case
    ours = build(ADAPTER)
    calibrate(ours, scene.tensor(ADAPTER))
    fused, operations = (
        sparse3d.fuse(ours, scene.tensor(ADAPTER)),
        count_operations(ours, scene.tensor(ADAPTER)),
    )
    dense, dense_operations = dense_products(operations)
    rivals: dict[str, Callable[[], Any]] = {
        "ours": partial(infer, ours, ADAPTER, scene),
        "fused": partial(infer, fused, ADAPTER, scene),
        "dense": dense,
    }
    check_rows(f"the fused {name} on {workload}", rivals["fused"](), rivals["ours"]())
    rivals |= spconv_rival(case, ours)
    ms = {rival: 1e3 * seconds for rival, seconds in race(rivals, rounds).items()}
    gains = [ms["spconv"] / ms[side] if HAS_SPCONV else None for side in ("ours", "fused")]
    share = operations / ms["fused"] / (dense_operations / ms["dense"])
    return [ms["ours"], ms["fused"], ms.get("spconv"), *gains, 100 * share]


def race_training(case: Case, rounds: int) -> dict[str, float]:
    """Forward, backward and an update, beside the same network in plain PyTorch."""
    name, workload, build, scene = case
    ours, theirs = build(ADAPTER), build(plain)
    theirs.load_state_dict(ours.state_dict())
    sides = {"ours": (ours, ADAPTER), "rival": (theirs, plain)}
    # In float64: rounding flips a few ReLUs, which moves float32 gradients by a percent.
    exact = copy.copy(scene)
    exact.features = scene.features.double()
    for network, spconv in sides.values():
        train(network.double(), spconv, exact)
    for (path, actual), expected in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        check(f"the gradient of {path} in the {name} on {workload}", actual.grad, expected.grad)

    def step(network: nn.Module, spconv: Any) -> None:
        train(network, spconv, scene)
        torch.optim.SGD(network.parameters(), lr=1e-3).step()

    rivals = {side: partial(step, net.float(), spconv) for side, (net, spconv) in sides.items()}
    return race(rivals, rounds)


def main() -> None:
    options = parse_options(__doc__)
    all_cases = list(cases(options))
    gains = "Speed-up", "Speed-up, fused", "Fused, % of dense"
    print_header("Network", "Sites", "Unchanged", "Fused", "spconv", *gains)
    for case in all_cases:
        print_row(*case[:2], *race_inference(case, options.rounds))
    print_header("Training step", "Sites", "sparse3d", "Plain PyTorch", "Speed-up")
    for case in all_cases:
        if case[0] == "U-Net":
            ours, theirs = race_training(case, options.rounds).values()
            print_row(*case[:2], ours * 1e3, theirs * 1e3, theirs / ours)


if __name__ == "__main__":
    main()
