"""Every case that was recorded from MinkowskiEngine 0.5.4."""

import pytest
import torch

from sparse3d import use_backend
from sparse3d._arrays.framework import TORCH
from sparse3d._arrays.plan_ops import DevicePlanOps
from sparse3d.compat import install
from support.recorded_layers import recorded_cases, replay

pytestmark = pytest.mark.parametrize("name", recorded_cases("minkowski"))


def test_a_recorded_case_holds(name, backend):
    install("minkowski")
    replay("minkowski", name)


def test_it_holds_when_planned_as_on_a_gpu(name, monkeypatch):
    on_device = DevicePlanOps(torch.device("cpu"))
    monkeypatch.setattr(type(TORCH), "plan_ops", lambda self, like: on_device)
    install("minkowski")
    with use_backend("portable"):
        replay("minkowski", name)
