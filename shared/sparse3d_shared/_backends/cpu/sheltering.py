"""Importing Numba and compiling, out of reach of Ctrl-C and of a fork.

Either would leave Numba half set up, or its lock held, for the rest of the process.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")

_busy = threading.RLock()


def sheltered(work: Callable[[], Result]) -> Result:
    """Do `work` on a thread of its own, which no signal reaches. Only the wait is interrupted."""

    def alone() -> Result:
        with _busy:
            return work()

    pool = ThreadPoolExecutor(1, thread_name_prefix="sparse3d")
    try:
        future = pool.submit(alone)
    except RuntimeError:  # The interpreter is exiting, or has no thread to spare.
        return alone()
    pool.shutdown(wait=False)
    return future.result()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_busy.acquire, after_in_parent=_busy.release, after_in_child=_busy.release
    )
