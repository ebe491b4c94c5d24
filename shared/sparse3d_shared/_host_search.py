"""Neighbour search on the host, for backends whose products run elsewhere."""

import numpy as np

from ._backends import BackendBroken, forced_backend
from ._cpu import load_kernels
from ._cpu.teams import Team, default_thread_count
from ._keys import SiteIndex
from ._neighbours import search_sorted
from ._window import Window


def search_on_host(sources: SiteIndex, targets: SiteIndex, window: Window) -> np.ndarray:
    """Numba's search, or NumPy's if Numba does not load or `portable` is forced."""
    if forced_backend() == "portable":
        return search_sorted(sources, targets, window)
    try:
        kernels = load_kernels()
    except BackendBroken:
        return search_sorted(sources, targets, window)
    return kernels.search(Team(default_thread_count), sources, targets, window)
