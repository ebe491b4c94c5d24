"""Timing work on a GPU, with the host's time."""

import functools
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .measure import race


def timed(runs: Mapping[str, Callable[[], Any]], device: str, rounds: int) -> dict[str, float]:
    """Median seconds per call, host time included, over bursts of about 30 ms."""

    def burst(run: Callable[[], Any], calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            run()
        if device != "cpu":
            torch.cuda.synchronize(device)
        return time.perf_counter() - start

    if device == "cpu":  # The interpreter only shows that the script runs.
        return {name: burst(run, 1) for name, run in runs.items()}
    slowest = max(min(burst(run, 1) for _ in range(3)) for run in runs.values())
    calls = math.ceil(0.03 / slowest)
    bursts = {name: functools.partial(burst, run, calls) for name, run in runs.items()}
    return {name: seconds / calls for name, seconds in race(bursts, rounds).items()}
