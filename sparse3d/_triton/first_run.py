"""The guard on the planning kernels' first use: a tiny comparison with the shared layer."""

from types import ModuleType

import numpy as np
import torch

from sparse3d_shared._backends.choice import BackendFaulty
from sparse3d_shared._backends.first_run import require_no_fault
from sparse3d_shared._core.plan_ops import HOST
from sparse3d_shared._geometry.kernel_geometry import KernelGeometry
from sparse3d_shared._geometry.site_rules import Covering
from sparse3d_shared._geometry.sites import SiteSet

from . import planning


def checked_planner(device: torch.device) -> ModuleType:
    require_no_fault(_planner_fault, device)
    return planning


def _planner_fault(device: torch.device) -> str | None:
    try:
        return _wrong_plan(device)
    except BackendFaulty as reason:  # These are the first kernels, so Triton's setup fails here.
        return (
            f"{reason}. Triton needs a C compiler (gcc or clang, or CC) and Python.h, "
            "and on Windows the package `triton-windows`"
        )


def _wrong_plan(device: torch.device) -> str | None:
    rule = Covering(KernelGeometry.strided(3, 2, 1))
    # Close sites have their outputs marked in a grid, and distant ones have them sorted.
    for far in (3, 1001):
        coords = np.array([[1, -3, 0, 2], [0, 1, far, -1], [0, 2, -2, 0]], np.int32)
        child, inputs = SiteSet(HOST, coords).child(rule).index, torch.from_numpy(coords).to(device)
        sites = planning.coords(child.box, planning.covering_keys(child.box, inputs, rule.geometry))
        results = sites.tolist(), planning.keys(child.box, sites).tolist()
        if results != (child.coords.tolist(), child.keys.tolist()):
            return "its output sites differ from portable's on a tiny case"
        surveys = planning.survey(inputs), planning.survey(sites)
        if surveys != (
            (*HOST.column_bounds(coords), False),
            (*HOST.column_bounds(child.coords), True),
        ):
            return "its bounds differ from portable's on a tiny case"
    entries = torch.tensor([[2, -1], [0, 2]], dtype=torch.int32, device=device)
    if planning.transposed(entries, 3).tolist() != [[1, -1], [-1, -1], [0, 1]]:
        return "its transposed table is wrong on a tiny case"
    return None
