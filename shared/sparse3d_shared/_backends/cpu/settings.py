"""What `sparse3d tune` may choose on a CPU, and the defaults that its features suggest."""

import sys
from collections.abc import Collection
from types import ModuleType
from typing import NamedTuple

import numba

from ..tuning import Setting, Tuning, Workload
from .vectors import CPU_NAME, FEATURES, IS_ARM


class MatmulFrom(NamedTuple):
    """The layers that the framework's matrix product takes from our tiles."""

    channels: int  # At least this many, in and out.
    filled_percent: int  # At least this much of the table is present.


def cpu_tuning(framework: ModuleType) -> Tuning:
    # Only PyTorch has a matrix product that uses x86's bfloat16 units.
    features = FEATURES if framework.__name__ == "torch" else ()
    defaults = matmul_defaults(features, IS_ARM and sys.platform == "darwin")
    blocks = [Workload("gather", "float32", channels, 96) for channels in (32, 128)]
    settings = [Setting("block rows", 512, (128, 256, 512, 1024), blocks)]
    # The other matrix products cannot win, and would take minutes to show it.
    may_win = {
        "float32": framework.__name__ == "torch" or sys.platform == "darwin",
        "bfloat16": any(name.endswith("bf16") for name in features),
    }
    # Half precision multiplies absent entries too, and the workloads say nothing of emptier tables.
    for precision, percent in (("float32", 0), ("bfloat16", 40)):
        candidates = [None, *(MatmulFrom(channels, percent) for channels in (128, 256, 512))]
        widths = (128, 256, 512) if may_win[precision] else ()
        wide = [Workload("gather", precision, channels, 24) for channels in widths]
        settings.append(Setting(f"matmul/{precision}", defaults[precision], candidates, wide))
    return Tuning("cpu", CPU_NAME, [numba, framework], settings)


def matmul_defaults(features: Collection[str], is_apple: bool) -> dict[str, MatmulFrom | None]:
    """Estimates from published rates: AMX has about eight times the tiles', AVX-512 BF16 twice."""
    bfloat16 = MatmulFrom(128, 65) if "avx512bf16" in features else None
    return {
        "float32": MatmulFrom(256, 0) if is_apple else None,
        "bfloat16": MatmulFrom(128, 25) if "amx-bf16" in features else bfloat16,
    }
