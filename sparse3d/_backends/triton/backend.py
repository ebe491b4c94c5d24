"""The backend itself: its checks on first use, and its way back to `portable`."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import torch

from sparse3d_shared._backends.choice import (
    Backend,
    BackendBroken,
    BackendFaulty,
    forced_backend,
    refusal,
    warn_broken,
)
from sparse3d_shared._backends.first_run import require_working
from sparse3d_shared._core.plan_ops import HOST, PlanArray
from sparse3d_shared._geometry.kernel_geometry import KernelGeometry
from sparse3d_shared._geometry.keys import SiteIndex
from sparse3d_shared._geometry.neighbours import NeighbourTable
from sparse3d_shared._geometry.site_rules import Covering
from sparse3d_shared._geometry.sites import SiteSet

from ..._arrays.framework import TORCH
from ..._autograd.products import own_precision
from ..portable import PORTABLE
from . import planning, products


class _Triton:
    """Kernels compile per layer shape, so one can fail after the first run; `on_fault` is told."""

    name = "triton"

    def __init__(self, on_fault: Callable[[BackendBroken], None]) -> None:
        self._on_fault = on_fault

    def search(self, sources: SiteIndex, targets: SiteIndex, geometry: KernelGeometry) -> PlanArray:
        entries = self._attempt(planning.search, PORTABLE.search, sources, targets, geometry)
        return sources.ops.adopt(entries)

    def gather_multiply(
        self,
        feats: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        table: NeighbourTable,
        mirrored: bool,
    ) -> torch.Tensor:
        return self._product("gather_multiply", feats, weight, bias, table, mirrored)

    def weight_gradient(
        self,
        target_feats: torch.Tensor,
        source_feats: torch.Tensor,
        table: NeighbourTable,
        groups: int,
    ) -> torch.Tensor:
        return self._product("weight_gradient", target_feats, source_feats, table, groups)

    def _product(self, name: str, *operands: Any) -> torch.Tensor:
        dtype, plain = operands[0].dtype, getattr(PORTABLE, name)
        if dtype == torch.float64:  # Bound by arithmetic, where the vendor's library does best.
            return plain(*operands)
        if dtype == torch.bfloat16 and operands[0].is_cpu:  # The interpreter gets it wrong.
            widened = (each.float() if torch.is_tensor(each) else each for each in operands)
            return self._product(name, *widened).to(dtype)
        return self._attempt(getattr(products, name), plain, *operands)

    def _attempt(self, fast: Callable[..., Any], plain: Callable[..., Any], *operands: Any) -> Any:
        try:
            return fast(*operands)
        except BackendBroken as reason:
            self._on_fault(reason)
        return plain(*operands)


def _pass_on(reason: BackendBroken) -> None:
    raise reason


def _refuse(reason: BackendBroken) -> None:
    raise refusal(_Triton.name, reason) from reason


# Separate objects, because a backward pass runs on a thread that cannot see `use_backend`.
_ON_TRIAL, _FORCED = _Triton(_pass_on), _Triton(_refuse)
_CHOSEN = _Triton(functools.partial(warn_broken, _Triton.name))


def checked_backend(feats: torch.Tensor) -> Backend:
    checked_planner(feats.device)
    with own_precision(feats.device):
        require_working(TORCH, _ON_TRIAL, PORTABLE, feats)
    return _CHOSEN if forced_backend() is None else _FORCED


def checked_planner(device: torch.device) -> ModuleType:
    fault = _planner_fault(device)
    if fault is not None:
        raise BackendFaulty(fault)
    return planning


@functools.cache
def _planner_fault(device: torch.device) -> str | None:
    rule = Covering(KernelGeometry.strided(3, 2, 1))
    entries = torch.tensor([[2, -1], [0, 2]], dtype=torch.int32, device=device)
    # Close sites have their outputs marked in a grid, and distant ones have them sorted.
    for far in (3, 1001):
        coords = np.array([[1, -3, 0, 2], [0, 1, far, -1], [0, 2, -2, 0]], np.int32)
        child = SiteSet(HOST, coords).child(rule).index
        box = child.box
        try:
            keys = planning.covering_keys(box, torch.from_numpy(coords).to(device), rule.geometry)
            sites = planning.coords(box, keys)
            results = sites.tolist(), planning.keys(box, sites).tolist()
            transposed = planning.transposed(entries, 3).tolist()
        except Exception as error:  # Compilers and drivers fail in every way.
            return f"its first run failed ({type(error).__name__}: {error})"
        if results != (child.coords.tolist(), child.keys.tolist()):
            return "its output sites differ from portable's on a tiny case"
        if transposed != [[1, -1], [-1, -1], [0, 1]]:
            return "its transposed table is wrong on a tiny case"
    return None
