"""PyTorch's backends, fastest first."""

from typing import Any

import torch

from sparse3d_shared._backends.choice import (
    Backend,
    BackendBroken,
    BackendUnfit,
    choose_backend,
    forced_backend,
    refusal,
    warn_broken,
)

from . import cpu, metal, triton
from .portable import PORTABLE


def backend_for(feats: torch.Tensor) -> Backend:
    if feats.is_meta:  # Its maps are planned on the host, for a later pass there.
        feats = torch.empty(0, device="cpu")
    fast = {
        "cpu": lambda: cpu.load(feats.device),
        "triton": lambda: triton.load(feats),
        "metal": lambda: metal.load(feats),
    }
    return choose_backend(fast, PORTABLE)


def fused_step(device: torch.device, step: str, *operands: Any) -> torch.Tensor | None:
    """A planning step by its Triton kernel, or None where portable operations must do it."""
    forced = forced_backend()
    if forced not in (None, "triton"):
        return None
    try:
        return getattr(triton.load_planner(device), step)(*operands)
    except BackendUnfit:
        pass
    except BackendBroken as reason:
        if forced:
            raise refusal(forced, reason) from reason
        warn_broken("triton", reason)
    return None
