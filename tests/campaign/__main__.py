"""Run random programs on every installed framework, with Numba's bounds checks on."""

import argparse
import itertools
import os
import sys
import time
import traceback
from collections import Counter


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m campaign", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the first program; each adds 1")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--count", type=int, help="how many programs to run")
    length.add_argument("--minutes", type=float, default=15, help="how long to run (default: 15)")
    options = parser.parse_args(arguments)
    # Numba and OpenMP read these as they load.
    os.environ.update(NUMBA_BOUNDSCHECK="1", OMP_WAIT_POLICY="passive")
    if options.count is not None:
        return run(range(options.seed, options.seed + options.count))
    end = time.monotonic() + 60 * options.minutes
    return run(itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(options.seed)))


def run(seeds):
    """Print each failure and a summary, and return the exit status."""
    from support.frontends import FRONT_ENDS, INSTALLED

    from .checking import check_program
    from .drawing import draw_program

    front_ends = [FRONT_ENDS[name]() for name in INSTALLED]
    if "mlx" in INSTALLED:  # A GPU has no float64.
        mx = front_ends[INSTALLED.index("mlx")].xp
        mx.set_default_device(mx.cpu)
    programs, failures, kinds = 0, 0, Counter()
    for seed in seeds:
        program = draw_program(seed)
        programs += 1
        kinds.update(step.kind if step.result else "refusal" for step in program.steps)
        for fe in front_ends:
            try:
                check_program(fe, program)
            except Exception:
                failures += 1
                print(f"FAILED on {fe.name}: --seed {seed} --count 1\n{program}")
                print(traceback.format_exc(), flush=True)
    for kind, count in kinds.most_common():
        print(f"{count:9} {kind}")
    frameworks = " and ".join(INSTALLED)
    print(f"{programs} programs of {kinds.total()} steps on {frameworks}: {failures} failures")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
