"""Sinusoids of the time and of a voxel's position."""

import math

import mlx.core as mx
import numpy as np
from mlx import nn

from .._parts import PARTS

_LONGEST_PERIOD = 10000


class MlxTimestepEmbedder(nn.Module):
    """An MLP on the cosines and sines of (B,) times, which gives (B, hidden_size)."""

    def __init__(self, hidden_size: int, frequency_embedding_size: int = 256) -> None:
        super().__init__()
        self.frequency_embedding_size = frequency_embedding_size
        first = PARTS.linear(frequency_embedding_size, hidden_size)
        self.mlp = [first, PARTS.silu(), PARTS.linear(hidden_size, hidden_size)]

    def __call__(self, t: mx.array) -> mx.array:
        count = self.frequency_embedding_size // 2
        # Rounded as TRELLIS.2 rounds them: at t = 1000, a rate's last bit moves its angle by 1e-4.
        logs = np.float32(-math.log(_LONGEST_PERIOD)) * np.arange(count, dtype=np.float32) / count
        angles = t.astype(mx.float32)[:, None] * mx.array(
            np.exp(logs, dtype=np.float64), mx.float32
        )
        h = mx.concatenate([mx.cos(angles), mx.sin(angles)], 1)
        h = _padded(h, self.frequency_embedding_size)
        for layer in self.mlp:
            h = layer(h)
        return h


def position_embedding(cells: mx.array, channels: int) -> mx.array:
    """(N, channels) float32: for each axis of (N, 3) cells its sines and then its cosines."""
    count = channels // 6
    rates = mx.array(float(_LONGEST_PERIOD) ** -(np.arange(count) / max(count, 1)), mx.float32)
    angles = cells.astype(mx.float32)[:, :, None] * rates
    waves = mx.concatenate([mx.sin(angles), mx.cos(angles)], 2)
    return _padded(waves.reshape(len(cells), 6 * count), channels)


def _padded(rows: mx.array, width: int) -> mx.array:
    return mx.pad(rows, [(0, 0), (0, width - rows.shape[1])])
