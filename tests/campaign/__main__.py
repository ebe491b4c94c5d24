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
    parser.add_argument("--seed", type=int, default=0, help="of the first round; each adds 1")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--count", type=int, help="how many rounds to run")
    length.add_argument("--minutes", type=float, default=15, help="how long to run (default: 15)")
    parser.add_argument("--no-shrink", action="store_true", help="print failures as first found")
    parser.add_argument("--exit-first", action="store_true", help="stop at the first failure")
    options = parser.parse_args(arguments)
    # Numba and OpenMP read these as they load.
    os.environ.update(NUMBA_BOUNDSCHECK="1", OMP_WAIT_POLICY="passive")
    end = time.monotonic() + 60 * options.minutes
    seeds = itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(options.seed))
    if options.count is not None:
        seeds = range(options.seed, options.seed + options.count)
    return run(seeds, not options.no_shrink, options.exit_first)


def run(seeds, shrinks, exits_first):
    """Print each failure and a summary, and return the exit status."""
    from support.frontends import FRONT_ENDS, INSTALLED

    from .checking import check_program
    from .machines import run_round
    from .subjects import Adapter, Native

    natives, adapter = [Native(FRONT_ENDS[name]()) for name in INSTALLED], Adapter()
    if "mlx" in INSTALLED:  # A GPU has no float64.
        mx = natives[INSTALLED.index("mlx")].xp
        mx.set_default_device(mx.cpu)
    passed, failures, kinds, modes = set(), 0, Counter(), Counter()

    def check(program):
        if program.digest() in passed:  # Each round begins with the simplest program.
            return
        for subject in [adapter] if program.in_adapter else natives:
            check_program(subject, program)
        passed.add(program.digest())
        kinds.update(step.kind if step.result else "refusal" for step in program.steps)
        modes.update(program.modes())

    for seed in seeds:
        try:
            run_round(seed, check, shrinks)
        except Exception:
            failures += 1
            print(f"FAILED: --seed {seed} --count 1\n{traceback.format_exc()}", flush=True)
            if exits_first:
                break
    for kind, count in kinds.most_common() + modes.most_common():
        print(f"{count:9} {kind}")
    frameworks = " and ".join(INSTALLED)
    print(f"{len(passed)} programs of {kinds.total()} steps on {frameworks}: {failures} failures")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
