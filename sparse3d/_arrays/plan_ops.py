"""The planners' array operations in PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from sparse3d_shared._core.plan_ops import PlanArray, PlanOps

from .bridge import from_numpy


@dataclass(frozen=True)
class DevicePlanOps(PlanOps):
    """Keeps coordinates on their GPU."""

    device: torch.device

    @property
    def xp(self) -> Any:
        return torch

    @property
    def chunk_rows(self) -> int:
        return 1 << 21

    def fused(self, step: str, *operands: Any) -> torch.Tensor | None:
        from .._backends import fused_step  # The backends import this module.

        return fused_step(self.device, step, *operands)

    def adopt(self, array: PlanArray) -> torch.Tensor:
        if isinstance(array, np.ndarray):
            return from_numpy(array, self.device)
        return array.to(self.device)

    def copy(self, array: torch.Tensor) -> torch.Tensor:
        return array.clone(memory_format=torch.contiguous_format)

    def astype(self, array: torch.Tensor, dtype: str) -> torch.Tensor:
        return array.to(getattr(torch, dtype))

    def arange(self, count: int) -> torch.Tensor:
        return torch.arange(count, device=self.device)

    def full(self, shape: Sequence[int], value: int, dtype: str = "int64") -> torch.Tensor:
        return torch.full(tuple(shape), value, dtype=getattr(torch, dtype), device=self.device)

    def take(self, array: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        return array.index_select(0, rows)

    def equal(self, left: torch.Tensor, right: torch.Tensor) -> bool:
        return torch.equal(left, right)

    def nonzero(self, mask: torch.Tensor) -> torch.Tensor:
        return mask.nonzero()[:, 0]

    def bincount(self, values: torch.Tensor, length: int) -> torch.Tensor:
        return torch.bincount(values, minlength=length)

    def searchsorted(self, ascending: torch.Tensor, queries: torch.Tensor) -> torch.Tensor:
        return torch.searchsorted(ascending, queries)

    def column_bounds(self, rows: torch.Tensor) -> tuple[list[Any], list[Any]]:
        lows, highs = torch.stack(torch.aminmax(rows, dim=0)).tolist()
        return lows, highs

    def sort(self, keys: torch.Tensor, limit: int) -> tuple[torch.Tensor, torch.Tensor]:
        # A radix sort's time goes with the width of its keys.
        ascending, order = torch.sort(keys.int() if limit <= 2**31 else keys, stable=True)
        return ascending.long(), order

    def distinct_keys(self, keys: torch.Tensor) -> torch.Tensor:
        # One certain -1, to be cut from the front, spares a second wait for the device.
        return torch.unique(torch.cat([keys, keys.new_full((1,), -1)]).clamp_(min=-1))[1:]
