"""What each adapter adds to the time of the same whole network on native layers."""

from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

import sparse3d
from benchmarks.layered_unet import LIBRARIES, NATIVE_LAYERS, LayeredUNet, Library, Pointwise
from benchmarks.measure import check, print_header, print_row, print_summary, race
from benchmarks.networks import ADAPTER, Case, cases, check_rows, infer, parse_options, train
from benchmarks.spconv_networks import DEEP_WIDTHS, calibrate
from sparse3d.convert import load_foreign_weights

Times = dict[str, float]


class _Tensor(sparse3d.SparseTensor):
    """The native tensor, with the three names that the networks use as plain aliases."""

    features, indices = sparse3d.SparseTensor.feats, sparse3d.SparseTensor.coords
    replace_feature = sparse3d.SparseTensor.replace


def _submanifold(inputs: int, width: int, kernel: int, padding: int = 0, **options: Any) -> Any:
    return (Pointwise if kernel == 1 else sparse3d.SparseConv3d)(inputs, width, kernel, **options)


def _strided(
    inputs: int, width: int, kernel: Any, stride: Any, padding: Any = 0, **options: Any
) -> Any:
    return sparse3d.SparseConv3d(inputs, width, kernel, stride, padding=padding, **options)


# Builds native layers from spconv's arguments, so nothing is adapted when they run.
NATIVE = SimpleNamespace(
    SparseConvTensor=lambda feats, coords, shape, batch_size: _Tensor(
        feats, coords, (batch_size,), spatial_shape=shape
    ),
    SubMConv3d=_submanifold,
    SparseConv3d=_strided,
    SparseInverseConv3d=partial(sparse3d.SparseInverseConv3d, stride=2),
    SparseSequential=sparse3d.SparseSequential,
    Identity=nn.Identity,
)


def race_spconv(case: Case, rounds: int) -> Iterator[Times]:
    name, workload, build, scene = case
    adapted, native = build(ADAPTER), build(NATIVE).eval()
    calibrate(adapted, scene.tensor(ADAPTER))
    load_foreign_weights(native, adapted.state_dict(), "spconv2.3")
    outputs = infer(adapted, ADAPTER, scene), infer(native, NATIVE, scene)
    check_rows(f"the {name} on {workload}", *outputs)
    for run in (infer, train):
        rivals: dict[str, Callable[[], Any]] = {
            "native": partial(run, native.train(run is train), NATIVE, scene),
            "adapter": partial(run, adapted.train(run is train), ADAPTER, scene),
        }
        yield race(rivals, rounds)


def race_layered(case: Case, rounds: int, library: Library, widths: Any) -> Iterator[Times]:
    scene, sides = case[3], {"native": NATIVE_LAYERS, "adapter": library}
    networks = {side: LayeredUNet(each, widths or DEEP_WIDTHS) for side, each in sides.items()}
    native, adapted = networks.values()
    load_foreign_weights(native, adapted.state_dict(), library.source)

    def run(network: nn.Module) -> torch.Tensor:
        network.zero_grad()
        with torch.set_grad_enabled(network.training):
            scores = network(scene.features, scene.indices)
        if network.training:
            scores.square().mean().backward()
        return scores.detach()

    check(f"the {library.source} U-Net on {case[1]}", run(adapted), run(native), 1e-3)
    for trains in (False, True):
        yield race({side: partial(run, n.train(trains)) for side, n in networks.items()}, rounds)


def main() -> None:
    options = parse_options(__doc__)
    all_cases, summaries = list(cases(options)), {}
    races: dict[str, Callable[..., Iterator[Times]]] = {"spconv": race_spconv}
    for name, library in LIBRARIES.items():
        races[name] = partial(race_layered, library=library, widths=options.widths)
    print_header("Library", "Network", "Sites", "Pass", "Native", "Adapter", "Adapter over native")
    for name, timed in races.items():
        ratios = summaries[name] = list[float]()
        for case in (each for each in all_cases if name == "spconv" or each[0] == "Deep U-Net"):
            passes = "Inference", "Forward and backward"
            for label, times in zip(passes, timed(case, options.rounds), strict=True):
                ratios.append(times["adapter"] / times["native"])
                print_row(name, *case[:2], label, *(t * 1e3 for t in times.values()), ratios[-1])
    print_header("Adapter time over native time", "Geometric mean", "Least", "Greatest")
    for name, ratios in summaries.items():
        print_summary(name, ratios)


if __name__ == "__main__":
    main()
