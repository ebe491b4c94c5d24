"""How a kernel is compiled, given its arguments and shared among threads.

A kernel is a C function of one pointer, to a job: int64 counters, then two words per argument.
Every thread runs the same function and claims tasks from the counters. Kernels never allocate.
"""

import array
import ctypes
import functools
import hashlib
import pickle
from collections.abc import Callable
from importlib import resources
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array
from numba.np.numpy_support import as_dtype

from .arguments import Scratch, declared_fields
from .memory import CACHE_LINE
from .sheltering import sheltered
from .threads import Threads

_NEXT_WORKER, _NEXT_TASK, _FINISHED, _TASKS, _WORKERS, _ARGUMENTS = range(6)
_KERNEL_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@functools.cache
def compiled(build: Callable[..., Any], *variant: str) -> Any:
    """The kernel that `build(*variant)` defines, from the disk cache if it is there."""
    return sheltered(lambda: _compile(build, variant))


def _compile(build: Callable[..., Any], variant: tuple[str, ...]) -> Any:
    kernel = build(*variant)
    kernel.__qualname__ = "_".join((build.__name__, *variant, _cache_digest()))
    signature = types.void(types.CPointer(types.int64))
    cfunc = functools.partial(numba.cfunc, signature, error_model="numpy")
    try:
        try:
            return cfunc(cache=True)(kernel)
        except (EOFError, pickle.UnpicklingError):  # A damaged file, which this replaces.
            FunctionCache(kernel).flush()
            return cfunc(cache=True)(kernel)
    except (RuntimeError, OSError):  # No folder can hold the cache.
        return cfunc()(kernel)


@functools.cache
def _cache_digest() -> str:
    """Part of the cache files' names.

    Numba notices neither edits to the helpers in other files nor the bounds-check switch. It tells
    CPUs apart, but numbers their files without a lock, so in a shared folder they could swap code.
    """
    cpu = cpu_target.target_context.codegen().magic_tuple()
    digest = hashlib.sha256(str((cpu, numba.config.BOUNDSCHECK)).encode())
    for file in sorted(resources.files(__package__).iterdir(), key=lambda file: file.name):
        if file.name.endswith(".py"):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:12]


@functools.cache
def _entry_point(kernel: Any) -> tuple[int, Callable[[int], None]]:
    return kernel.address, _KERNEL_TYPE(kernel.address)


class Job:
    """A kernel with its arguments: ints, scratch, and arrays that it sees flat, in memory order."""

    def __init__(self, kernel: Any, tasks: int, workers: int, arguments: tuple[Any, ...]) -> None:
        words, scratch_words, scratch_bytes = [0, 0, 0, tasks, min(workers, tasks)], [], 0
        for argument in arguments:
            if isinstance(argument, np.ndarray):  # The interface costs a third of `ctypes.data`.
                words += argument.__array_interface__["data"][0], argument.size
            elif isinstance(argument, Scratch):
                size = -(-argument.size // CACHE_LINE) * CACHE_LINE
                scratch_words.append(len(words))
                words += scratch_bytes, size
                scratch_bytes += workers * size * np.dtype(argument.dtype).itemsize
            else:
                words += argument, 0
        if scratch_words:
            # One allocation for all: each costs as much as multiplying a few hundred pairs.
            self._scratch = np.empty(scratch_bytes + CACHE_LINE, np.uint8)
            start = -(-self._scratch.__array_interface__["data"][0] // CACHE_LINE) * CACHE_LINE
            for word in scratch_words:
                words[word] += start
        self._words = array.array("q", words)
        # A helper thread holds the job, so its arrays outlive an interrupted caller.
        self._kernel, self._arguments = kernel, arguments
        self.function_address, self._function = _entry_point(kernel)
        self.address = self._words.buffer_info()[0]

    def work(self) -> None:
        self._function(self.address)

    def run(self, threads: Threads) -> None:
        workers = self._words[_WORKERS]
        if workers > 1 and (most := threads.size()) > 1:
            threads.run(self, min(workers, most))
        else:
            self._function(self.address)
        # A C function cannot raise; it prints the error and returns early.
        if self._words[_FINISHED] != self._words[_TASKS]:
            raise RuntimeError("A sparse3d CPU kernel stopped early. Please report this as a bug.")


@intrinsic
def _fetch_and_increment(typing_context: Any, job: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        one = context.get_constant(types.int64, 1)
        return builder.atomic_rmw("add", builder.gep(values[0], [values[1]]), one, "acq_rel")

    return types.int64(job, types.int64), generate


@intrinsic
def unpack(typing_context: Any, job: Any, declaration: Any, dtypes: Any, worker: Any) -> Any:
    """The job's arguments as a `declaration`, with this worker's part of each `Scratch`.

    `dtypes` is the kernel's (stored, compute) pair, or () if the declaration uses neither.
    """
    fields = declared_fields(declaration.instance_class, [as_dtype(each) for each in dtypes])
    members = [
        types.int64 if kind is int else types.Array(numba.from_dtype(np.dtype(dtype)), 1, "C")
        for kind, dtype in fields
    ]
    result = types.BaseTuple.from_types(members, declaration.instance_class)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words, worker = values[0], values[-1]

        def read(position: int, kind: type, member: Any) -> Any:
            first = _ARGUMENTS + 2 * position
            value, size = (builder.load(cgutils.gep(builder, words, first + n)) for n in (0, 1))
            if kind is int:
                return value
            flat = context.make_array(member)(context, builder)
            data, itemsize = builder.inttoptr(value, flat.data.type), member.dtype.bitwidth // 8
            if kind is Scratch:
                data = builder.gep(data, [builder.mul(worker, size)])
            populate_array(flat, data, [size], [size.type(itemsize)], itemsize, meminfo=None)
            return flat._getvalue()

        items = [read(n, kind, members[n]) for n, (kind, _) in enumerate(fields)]
        return context.make_tuple(builder, result, items)

    return result(job, declaration, dtypes, types.int64), generate


@numba.njit
def claim_worker(job: Any) -> int:
    """This thread's worker number, or -1 if the job has enough workers."""
    worker = _fetch_and_increment(job, _NEXT_WORKER)
    return worker if worker < job[_WORKERS] else -1


@numba.njit
def claim_task(job: Any) -> int:
    """A task that nobody has taken, or -1."""
    task = _fetch_and_increment(job, _NEXT_TASK)
    return task if task < job[_TASKS] else -1


@numba.njit
def finish_task(job: Any) -> int:
    """Count a task as done, and claim the next."""
    _fetch_and_increment(job, _FINISHED)
    return claim_task(job)
