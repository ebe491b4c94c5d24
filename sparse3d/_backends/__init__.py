"""PyTorch's backends, fastest first."""

import torch

from sparse3d_shared._backends import Backend, choose_backend

from . import cpu
from .portable import PORTABLE


def backend_for(feats: torch.Tensor) -> Backend:
    return choose_backend({"cpu": lambda: cpu.load(feats.device)}, PORTABLE)
