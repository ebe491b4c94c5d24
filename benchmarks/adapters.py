"""What the spconv adapter adds to the time of the same whole network on native layers."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import nn

import sparse3d
from benchmarks.measure import print_header, print_row, print_summary, race
from benchmarks.networks import ADAPTER, cases, check_rows, infer, parse_options, train
from benchmarks.spconv_networks import calibrate
from sparse3d.convert import load_foreign_weights


class _Tensor(sparse3d.SparseTensor):
    """The native tensor, with the three names that the networks use as plain aliases."""

    features, indices = sparse3d.SparseTensor.feats, sparse3d.SparseTensor.coords
    replace_feature = sparse3d.SparseTensor.replace


class _Pointwise(sparse3d.SparseConv3d):
    """A 1x1 layer as a matrix product, as the adapter runs it. A map would slow the baseline."""

    def forward(self, x: Any, onto: Any = None) -> Any:
        return x.replace(nn.functional.linear(x.feats, self.weight.flatten(1), self.bias))


def _submanifold(inputs: int, width: int, kernel: int, padding: int = 0, **options: Any) -> Any:
    return (_Pointwise if kernel == 1 else sparse3d.SparseConv3d)(inputs, width, kernel, **options)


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


def main() -> None:
    options = parse_options(__doc__)
    all_cases, ratios = list(cases(options)), []
    print_header("Network", "Sites", "Pass", "Native", "Adapter", "Adapter over native")
    for name, workload, build, scene in all_cases:
        adapted, native = build(ADAPTER), build(NATIVE).eval()
        calibrate(adapted, scene.tensor(ADAPTER))
        load_foreign_weights(native, adapted.state_dict(), "spconv2.3")
        outputs = infer(adapted, ADAPTER, scene), infer(native, NATIVE, scene)
        check_rows(f"the {name} on {workload}", *outputs)
        for label, run in (("Inference", infer), ("Forward and backward", train)):
            rivals: dict[str, Callable[[], Any]] = {
                "native": partial(run, native.train(run is train), NATIVE, scene),
                "adapter": partial(run, adapted.train(run is train), ADAPTER, scene),
            }
            times = race(rivals, options.rounds)
            ratios.append(times["adapter"] / times["native"])
            print_row(name, workload, label, *(each * 1e3 for each in times.values()), ratios[-1])
    print_header("Measure", "Geometric mean", "Least", "Greatest")
    print_summary("Adapter time over native time", ratios)


if __name__ == "__main__":
    main()
