"""How output channels are cut into panels, each as wide as one register tile."""

import functools
from typing import Any

import numpy as np

from .vectors import TILE_VECTORS, lanes_of


@functools.lru_cache(1024)
def panel_edges(channels: int, dtype: Any) -> np.ndarray:
    """Each panel's first column, and then the channels rounded up to whole vectors.

    The panels are as few and as even as can be, since a narrow one loads more for each product.
    """
    lanes = lanes_of(dtype)
    vectors = -(-channels // lanes)
    panels = -(-vectors // TILE_VECTORS)
    return np.arange(panels + 1) * vectors // panels * np.int64(lanes)
