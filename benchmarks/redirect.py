"""What `redirect_cuda` adds to the time of a whole network."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.measure import print_header, print_row, print_summary, race
from benchmarks.networks import ADAPTER, cases, check_rows, infer, parse_options, train
from benchmarks.spconv_networks import calibrate
from sparse3d.compat import redirect_cuda


def seconds(run: Callable[[], Any], rounds: int) -> tuple[float, float]:
    """The median without and with redirection, by turns. Switching is not timed."""
    plain: list[float] = []
    redirected: list[float] = []
    for _ in range(rounds):
        plain += race({"plain": run}, 1).values()
        with redirect_cuda("cpu"):
            redirected += race({"redirected": run}, 1).values()
    return statistics.median(plain), statistics.median(redirected)


def main() -> None:
    options = parse_options(__doc__)
    all_cases, ratios = list(cases(options)), []
    print_header("Network", "Sites", "Pass", "Plain", "Redirected", "Redirected over plain")
    for name, workload, build, scene in all_cases:
        network = build(ADAPTER)
        calibrate(network, scene.tensor(ADAPTER))
        expected = infer(network, ADAPTER, scene)
        with redirect_cuda("cpu"):
            check_rows(f"the {name} on {workload}", infer(network, ADAPTER, scene), expected)
        for label, step in (("Inference", infer), ("Forward and backward", train)):
            run = partial(step, network.train(step is train), ADAPTER, scene)
            plain, redirected = seconds(run, options.rounds)
            ratios.append(redirected / plain)
            print_row(name, workload, label, plain * 1e3, redirected * 1e3, ratios[-1])
    print_header("Measure", "Geometric mean", "Least", "Greatest")
    print_summary("Redirected time over plain time", ratios)


if __name__ == "__main__":
    main()
