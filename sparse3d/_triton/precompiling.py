"""Compiling the candidates of `sparse3d tune` on several cores, into Triton's cache on disk."""

import contextlib
import functools
import multiprocessing
import os
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from sparse3d_shared._backends.tuning import Setting
from sparse3d_shared._core.plan_ops import HOST
from sparse3d_shared._geometry.neighbours import NeighbourTable

from . import products
from .tile_tuning import tuning_of

_MOST_WORKERS = 16
_BYTES_PER_WORKER = 2 << 30  # Each has a context on the card, and the workloads need room too.


def compile_all(device: torch.device, settings: Sequence[Setting]) -> Iterator[None]:
    # A tile's last field only sets how often it is launched.
    jobs = {
        (setting.name, value[:-1]): (setting.name, value)
        for setting in settings
        for value in setting.choices
        if isinstance(value, tuple)
    }
    free, _ = torch.cuda.mem_get_info(device)
    workers = min(_MOST_WORKERS, os.cpu_count() or 1, free // _BYTES_PER_WORKER, len(jobs) // 4)
    if workers > 1:
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
        try:
            yield from pool.map(functools.partial(_compile, device), jobs.values())
        finally:
            pool.shutdown(cancel_futures=True)  # Or Ctrl-C would wait for every job.


def _compile(device: torch.device, job: tuple[str, Any]) -> None:
    tuning = tuning_of(device)
    product, dtype, width, _ = tuning.settings[job[0]].workloads[0]
    torch.set_float32_matmul_precision("high" if dtype == "tf32" else "highest")
    # The timed run meets any fault again, and reports it.
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        kind = torch.float16 if dtype == "float16" else torch.float32
        weight = torch.zeros((1, width, 1, width), dtype=kind, device=device)
        feats, table = weight[0, 0], NeighbourTable(HOST, HOST.full((1, 1), 0, "int32"), 1)
        with tuning.trying(*job):
            if product == "weight":
                products.weight_gradient(feats, feats, table, 1)
            else:
                for each in (weight, weight.swapaxes(1, 3)):
                    products.gather_multiply(feats, each, None, table, False)
