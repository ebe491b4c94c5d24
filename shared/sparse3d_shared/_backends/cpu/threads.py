"""Running one compiled function on several threads.

Numba's own threading layers are not used: its OpenMP layer kills a forked child, and its
workqueue layer aborts when two threads enter.
"""

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

# In multiplications: what is worth waking another thread for, and the cost of scanning an entry.
_WORK_PER_THREAD = 1 << 20
_WORK_PER_ENTRY = 64

_is_forked_child = False


class Threads:
    """The calling thread and helpers from a pool. Compiled code runs without the GIL."""

    def __init__(self, size: Callable[[], int]) -> None:
        self.size = size

    def count_for(self, rows: int, taps: int, weights: int) -> int:
        """How many threads a product over a table deserves."""
        return min(self.size(), 1 + rows * (weights + _WORK_PER_ENTRY * taps) // _WORK_PER_THREAD)

    def run(self, job: Any, workers: int) -> None:
        """Call `job.work` on up to `workers` threads. One call alone must finish the job."""
        helpers = []
        try:
            for _ in range(workers - 1):
                helpers.append(_pool().submit(job.work))
        except RuntimeError:  # The interpreter is exiting, or has no thread to spare.
            pass
        job.work()
        for helper in helpers:
            if not helper.cancel():
                helper.result()


class OpenMPThreads(Threads):
    """The threads of a library's OpenMP runtime, which would otherwise spin against ours."""

    def __init__(self, size: Callable[[], int], library: str) -> None:
        super().__init__(size)
        self._parallel = _find_gomp_parallel(library)

    def run(self, job: Any, workers: int) -> None:
        # After a fork, OpenMP waits for ever on threads that were not copied.
        if self._parallel is None or _is_forked_child or workers == 1:
            super().run(job, workers)
        else:
            # Always all of them: GNU OpenMP ends the threads that a smaller count leaves out.
            self._parallel(job.function_address, job.address, self.size(), 0)


def _find_gomp_parallel(library: str) -> Any:
    if sys.platform != "linux":
        return None
    try:
        parallel = ctypes.CDLL(library).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel


def default_thread_count() -> int:
    """`OMP_NUM_THREADS` if set, else the cores that this process may use."""
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    if requested.isdecimal() and int(requested) > 0:
        return int(requested)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="sparse3d")


def _after_fork() -> None:
    global _is_forked_child
    _is_forked_child = True
    _pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
