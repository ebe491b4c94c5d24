"""Checking results, timing rivals fairly, and printing tables."""

import ctypes
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np


def check(name: str, actual: Any, expected: Any, tolerance: float = 1e-4) -> None:
    """Stop unless two CPU arrays agree, relative to the RMS of the expected one."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    error = float(np.abs(actual - expected).max() / np.sqrt(np.square(expected).mean()))
    if actual.shape != expected.shape or not error < tolerance:
        raise SystemExit(f"Wrong result: {name} is off by {error:.2g} of its RMS.")


def race(rivals: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Each rival's median seconds. They take turns, so a change in the machine hits them all."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds + 1):
        for name, run in rivals.items():
            time.sleep(0.02)  # Lets the last rival's threads stop spinning.
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def peak_growth(run: Callable[[], Any]) -> int | None:
    """How many bytes the process's resident memory grows by at its peak. None except with glibc."""
    if platform.libc_ver()[0] != "glibc":
        return None
    ctypes.CDLL(None).malloc_trim(0)  # Freed memory would be used again unseen.
    Path("/proc/self/clear_refs").write_text("5")
    before = memory_status("VmRSS")
    run()
    return memory_status("VmHWM") - before


def memory_status(field: str) -> int:
    """A size from Linux's status page of this process, in bytes."""
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def print_header(*columns: str) -> None:
    print()
    print_row(*columns)
    print("|" + "---|" * len(columns))


def print_row(*cells: Any) -> None:
    """A Markdown table row. Floats get three digits, and None a dash."""
    texts = [
        "-" if c is None else _three_digits(c) if isinstance(c, float) else str(c) for c in cells
    ]
    print("| " + " | ".join(texts) + " |", flush=True)


def _three_digits(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def print_summary(measure: str, ratios: Iterable[float]) -> None:
    values = list(ratios)
    if values:
        print_row(measure, statistics.geometric_mean(values), min(values), max(values))


def describe_machine(*packages: str) -> str:
    name, cpuinfo = platform.processor() or platform.machine(), Path("/proc/cpuinfo")
    if cpuinfo.exists():
        models = [
            line for line in cpuinfo.read_text().splitlines() if line.startswith("model name")
        ]
        name = models[0].partition(":")[2].strip() if models else name
    versions = []
    for package in packages:
        try:
            versions.append(f"{package} {metadata.version(package)}")
        except metadata.PackageNotFoundError:
            versions.append(f"no {package}")
    return f"{name}, {os.cpu_count()} cores; " + ", ".join(versions)
