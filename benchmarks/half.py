"""A 3x3x3 layer on float16 and bfloat16 features beside float32, on the CPU: time and memory."""

import torch

from benchmarks.layer import Layer
from benchmarks.measure import (
    describe_machine,
    peak_growth,
    print_header,
    print_row,
    print_summary,
    race,
)
from benchmarks.workloads import load_workloads, workload_parser

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
PASSES = {"forward": "Forward", "step": "Forward and backward"}


def scratch_share(layer: Layer) -> float | None:
    """A forward pass's memory beyond its output, over a float32 copy of the features."""
    growth = peak_growth(layer.forward)
    return None if growth is None else (growth - layer.feats.nbytes) / (4 * layer.feats.numel())


def main() -> None:
    parser = workload_parser(__doc__, rounds=7)
    parser.add_argument("--channels", nargs="+", type=int, default=[16, 64, 256])
    options = parser.parse_args()
    torch.manual_seed(0)
    print(describe_machine("torch", "numba"))
    print(f"{torch.get_num_threads()} threads; time over that of float32")
    halves = list(DTYPES)[1:]
    columns = [f"{label}, {half}" for label in PASSES.values() for half in halves]
    print_header("Sites", "Channels", *columns, "Scratch over a float32 copy")
    rows = []
    for name, coords in load_workloads(options.folder, options.only).items():
        for channels in options.channels:
            layers = {key: Layer(coords, channels, dtype) for key, dtype in DTYPES.items()}
            for half in halves:
                # Rounding alone is half an epsilon of a value, and values reach many times the RMS.
                layers[half].checked_step(f"{name} in {half}", 16 * torch.finfo(DTYPES[half]).eps)
            ratios = []
            for method in PASSES:
                rivals = {key: getattr(layer, method) for key, layer in layers.items()}
                times = race(rivals, options.rounds)
                ratios += [times[half] / times["float32"] for half in halves]
            rows.append(ratios)
            print_row(name, channels, *ratios, scratch_share(layers["float16"]))
    print_header("Time over float32", "Geometric mean", "Least", "Greatest")
    for column, values in zip(columns, zip(*rows, strict=True), strict=True):
        print_summary(column, values)


if __name__ == "__main__":
    main()
