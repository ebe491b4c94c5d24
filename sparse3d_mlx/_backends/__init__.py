"""MLX's backends, fastest first."""

import mlx.core as mx

from sparse3d_shared._backends.choice import Backend, choose_backend

from . import cpu, metal
from .portable import PORTABLE


def backend_for(feats: mx.array, *others: mx.array | None) -> Backend:
    fast = {"metal": lambda: metal.load(feats), "cpu": lambda: cpu.load(feats, *others)}
    return choose_backend(fast, PORTABLE)
