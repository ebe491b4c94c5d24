"""Timing rivals fairly, and printing the results."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any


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


def print_summary(measure: str, target: str, ratios: Iterable[float]) -> None:
    values = list(ratios)
    if values:
        print_row(measure, target, statistics.geometric_mean(values), min(values), max(values))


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
