"""The planners' array operations in PyTorch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
import torch

from sparse3d_shared._backends.choice import (
    BackendBroken,
    BackendUnfit,
    forced_backend,
    refusal,
    warn_broken,
)
from sparse3d_shared._core.plan_ops import PlanArray, PlanOps, Survey

from .._triton import load_planner
from .bridge import from_numpy

Result = TypeVar("Result")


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

    def fused_keys(self, box: Any, coords: torch.Tensor) -> torch.Tensor | None:
        return self._by_triton(lambda planner: planner.keys(box, coords))

    def fused_coords(self, box: Any, keys: torch.Tensor) -> torch.Tensor | None:
        return self._by_triton(lambda planner: planner.coords(box, keys))

    def fused_covering_keys(
        self, box: Any, coords: torch.Tensor, geometry: Any
    ) -> torch.Tensor | None:
        return self._by_triton(lambda planner: planner.covering_keys(box, coords, geometry))

    def fused_transposed(self, entries: torch.Tensor, source_count: int) -> torch.Tensor | None:
        return self._by_triton(lambda planner: planner.transposed(entries, source_count))

    def survey(self, coords: torch.Tensor) -> Survey:
        return self._by_triton(lambda planner: planner.survey(coords)) or super().survey(coords)

    def _by_triton(self, step: Callable[[ModuleType], Result]) -> Result | None:
        forced = forced_backend()
        if forced not in (None, "triton"):
            return None
        try:
            return step(load_planner(self.device))
        except BackendUnfit:
            pass
        except BackendBroken as reason:
            if forced:
                raise refusal(forced, reason) from reason
            warn_broken("triton", reason)
        return None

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
