"""Running one compiled function on several threads.

Numba's own threading layers are not used: its OpenMP layer kills a forked child, and its
workqueue layer aborts when two threads enter.
"""

import ctypes
import functools
import math
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

# In multiplications: what is worth waking another thread for, and the cost of scanning an entry.
_WORK_PER_THREAD = 1 << 20
_WORK_PER_ENTRY = 64

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# Where cgroups v2 and v1 keep a quota and its period.
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])

# Calls the C function at an address, with one pointer, on each of a number of threads.
_Parallel = Callable[[int, int, int], None]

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
        self._parallel = _find_parallel(library)

    def run(self, job: Any, workers: int) -> None:
        # After a fork, OpenMP waits for ever on threads that were not copied.
        if self._parallel is None or _is_forked_child or workers == 1:
            super().run(job, workers)
        else:
            # Always all of them: GNU OpenMP ends the threads that a smaller count leaves out.
            self._parallel(job.function_address, job.address, self.size())


def _find_parallel(library: str) -> _Parallel | None:
    try:
        if sys.platform == "linux":
            return _gnu_parallel(ctypes.CDLL(library))
        if sys.platform == "win32":
            # Windows does not look for symbols among a library's dependencies, so the runtime is
            # named. Only one that is already loaded will do.
            find = ctypes.WinDLL("kernel32").GetModuleHandleW
            find.restype = ctypes.c_void_p
            if handle := find("libiomp5md.dll"):
                return _microsoft_parallel(ctypes.CDLL("libiomp5md.dll", handle=handle))
    except (OSError, AttributeError):
        pass
    return None


def _gnu_parallel(runtime: ctypes.CDLL) -> _Parallel:
    fork = runtime.GOMP_parallel
    fork.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    fork.restype = None
    return lambda function, argument, threads: fork(function, argument, threads, 0)


def _microsoft_parallel(runtime: ctypes.CDLL) -> _Parallel:
    """The two calls that MSVC makes for `#pragma omp parallel num_threads(...)`."""
    set_count, fork = runtime._vcomp_set_num_threads, runtime._vcomp_fork
    fork.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p]
    set_count.restype = fork.restype = None

    def parallel(function: int, argument: int, threads: int) -> None:
        set_count(threads)
        fork(True, 1, function, argument)  # In parallel, and with one argument.

    return parallel


def default_thread_count() -> int:
    """`OMP_NUM_THREADS` if set, else the cores that this process may use and has a quota for."""
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    if requested.isdecimal() and int(requested) > 0:
        return int(requested)
    if hasattr(os, "sched_getaffinity"):
        return min([len(os.sched_getaffinity(0)), *_core_quotas()])
    return os.cpu_count() or 1


@functools.cache
def _core_quotas() -> list[int]:
    """The limits on this process's control group and those above it, rounded up to whole cores."""
    own = [line[4:] for line in _read(_OWN_CGROUPS).splitlines() if line.startswith("0::/")]
    group, quotas = Path(*own), []
    for folder in (group, *group.parents):
        for names in _QUOTA_FILES:
            words = " ".join(_read(_CGROUPS / folder / name) for name in names).split()
            # No limit reads "max" or -1.
            if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
                quotas.append(math.ceil(int(words[0]) / int(words[1])))
    return quotas


def _read(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="sparse3d")


def _after_fork() -> None:
    global _is_forked_child
    _is_forked_child = True
    _pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
