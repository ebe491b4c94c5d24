"""MLX's backends, fastest first."""

import mlx.core as mx

from sparse3d_shared._backends import Backend, choose_backend

from . import cpu
from .portable import PORTABLE


def backend_for(*operands: mx.array | None) -> Backend:
    return choose_backend({"cpu": lambda: cpu.load(*operands)}, PORTABLE)
