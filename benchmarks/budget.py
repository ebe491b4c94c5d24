"""A limit on a benchmark's time, which leaves out the last cases and says which."""

import argparse
import math
import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from typing import Any


class Budget:
    def __init__(self, minutes: float) -> None:
        self._end = time.monotonic() + 60 * minutes

    @staticmethod
    def add_argument(parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--minutes", type=float, default=math.inf, help="start no case after this long"
        )

    def allows(self, case: str) -> bool:
        if time.monotonic() < self._end:
            return True
        print(f"Out of time, so left out: {case}. --minutes gives more.")
        return False

    def prepare(self, function: Callable[..., Any], jobs: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Run the jobs on every core, for half of the time left. Returns those that did not end."""
        seconds = (self._end - time.monotonic()) / 2
        others = set(multiprocessing.active_children())
        workers = min(len(jobs), os.cpu_count() or 1)
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            futures = {pool.submit(function, *job): job for job in jobs}
            done, late = wait(futures, None if seconds == math.inf else seconds)
            for worker in set(multiprocessing.active_children()) - others if late else ():
                worker.terminate()
        for future in done:
            future.result()
        return [job for future, job in futures.items() if future in late]
