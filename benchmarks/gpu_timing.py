"""Timing work on a GPU, with the host's time or without."""

import functools
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .measure import race

_HEAD_START_CYCLES = 1_500_000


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


def device_seconds(run: Callable[[], Any], calls: int = 3) -> float:
    """The card's own time for a call that never waits for it."""
    run()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_HEAD_START_CYCLES)  # The host queues every call meanwhile.
    start.record()
    for _ in range(calls):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / calls
